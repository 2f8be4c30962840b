"""The matrix product. Each output adds its blocks from first to last in one lane, whatever the rows and the threads."""

from collections.abc import Callable

from gguf_loader.blocks import BLOCK_TYPES, FLOAT_BYTES, FP8
from runtime.backends.cpu.batch import BatchTable
from runtime.backends.cpu.builder import F32, I8, I32, I64, LANES, Value, Variable, vec
from runtime.backends.cpu.isa import Group
from runtime.backends.cpu.kernel import Kernel, Matrix
from runtime.backends.cpu.layout import ROWS_PER_TILE, StagedBlock
from runtime.backends.cpu.maths import load_floats
from runtime.backends.cpu.panels import PanelBlock, float_column

_PREFETCH_BYTES = 3072

_Place = Callable[[Value, int], Value]  # from a batch's first row and a row within the batch to an address


def matmul(k: Kernel, type_name: str) -> None:
    live = BatchTable(k).live
    panel_count, panels_per_tile, columns, add, bias = k.words(5)
    panels, staged, out = k.matrix(), k.matrix(), k.matrix()
    across = panel_count.ceil_div(panels_per_tile)
    tile = k.tile(across * live.ceil_div(ROWS_PER_TILE))
    first_panel, first_row = tile % across * panels_per_tile, tile // across * ROWS_PER_TILE
    block_bytes = StagedBlock.of(type_name).nbytes

    def write(row: Value, offset: Value, total: Value) -> None:
        address = out[row] + offset
        address.store((add > 0).choose(address.load(vec(F32)) + total, total))
        with k.when(bias > 0):
            address.store(address.load(vec(F32)) + (bias + offset).load(vec(F32)))

    def inputs(row: Value, token: int) -> Value:
        return staged[row // k.isa.tokens] + token * block_bytes

    own_panels = first_panel, (first_panel + panels_per_tile).at_most(panel_count)
    rows = first_row, (first_row + ROWS_PER_TILE).at_most(live)
    _multiply(k, type_name, panels, own_panels, columns, rows, inputs, write)


def matmul_stacked(k: Kernel, type_name: str) -> None:
    """Each pair of a row and a rank has its own matrix of the stack. `experts.group_pairs` lists the work."""
    groups, order, panel_count, panels_per_tile, columns, pairs_per_input = k.words(6)
    biases, panels, staged, out = k.matrix(), k.matrix(), k.matrix(), k.matrix()
    across = panel_count.ceil_div(panels_per_tile)
    tile = k.tile(across * groups.load(I64))
    index, start, end = ((groups + (tile // across * 3 + word) * 8).load(I64) for word in (1, 2, 3))
    first_panel, pass_rows = tile % across * panels_per_tile, k.isa.tokens

    def pair(slot: Value) -> Value:
        return (order + slot * 8).load(I64)

    def inputs(slot: Value, token: int) -> Value:
        row = pair(slot + token) // pairs_per_input
        return staged[row // pass_rows] + row % pass_rows * StagedBlock.of(type_name).nbytes

    def write(slot: Value, offset: Value, total: Value) -> None:
        address = out[pair(slot)] + offset
        address.store(total)
        with k.when(biases.address > 0):
            address.store(total + (biases[index] + offset).load(vec(F32)))

    matrix = Matrix(panels[index * panel_count], panels.row_bytes)
    own_panels = first_panel, (first_panel + panels_per_tile).at_most(panel_count)
    _multiply(k, type_name, matrix, own_panels, columns, (start, end), inputs, write)


def _multiply(
    k: Kernel,
    type_name: str,
    panels: Matrix,
    own_panels: tuple[Value, Value],
    columns: Value,
    rows: tuple[Value, Value],
    inputs: _Place,
    write: Callable[[Value, Value, Value], None],
) -> None:
    (first_row, end_row), pass_rows = rows, k.isa.tokens
    # With several passes over a panel, the next one is fetched at a pace that keeps memory busy during all of them.
    passes = (end_row - first_row).ceil_div(pass_rows)
    lead = (passes > 1).choose(panels.row_bytes, 0) + _PREFETCH_BYTES
    product = _quantized_product if type_name in BLOCK_TYPES else _float_product
    with k.loop(*own_panels) as panel:
        ahead = _Prefetcher(k, panels[panel] + lead, passes)
        with k.loop(first_row, end_row, pass_rows) as row:
            for tokens in k.cases((end_row - row).at_most(pass_rows), pass_rows):
                starts = [inputs(row, token) for token in range(tokens)]
                for token, total in enumerate(product(k, type_name, panels[panel], starts, columns, ahead)):
                    write(row + token, panel * (4 * LANES), total)


class _Prefetcher:
    def __init__(self, k: Kernel, start: Value, passes: Value) -> None:
        self._k, self._address, self._pace = k, Variable(start), k.constant(start.type, 1024) // passes

    def keep_up(self, bytes_read: int) -> None:
        self._k.prefetch(self._address.value, bytes_read)
        self._address.value += self._pace * bytes_read >> 10


def _float_product(
    k: Kernel, type_name: str, panel: Value, starts: list[Value], columns: Value, ahead: _Prefetcher
) -> list[Value]:
    totals = [k.variable(vec(F32)) for _ in starts]
    block_bytes = StagedBlock.of(type_name).nbytes
    with k.loop(0, columns, LANES) as first:
        ahead.keep_up(LANES * LANES * FLOAT_BYTES[type_name])
        block = first // LANES * (k.isa.tokens * block_bytes)
        with k.loop(0, (columns - first).at_most(LANES)) as column:
            weights = load_floats(k, float_column(panel, type_name, first + column), type_name)
            for start, total in zip(starts, totals, strict=True):
                total.value = k.fma(weights, (start + (block + column * 4)).load(F32), total.value)
    if type_name == FP8:
        row_scales = panel.load(vec(F32))
        return [total.value * row_scales for total in totals]
    return [total.value for total in totals]


def _quantized_product(
    k: Kernel, type_name: str, panel: Value, starts: list[Value], columns: Value, ahead: _Prefetcher
) -> list[Value]:
    layout, x_layout = PanelBlock.of(type_name), StagedBlock.of(type_name)
    kind = layout.kind
    totals = [k.variable(vec(F32)) for _ in starts]
    with k.loop(0, columns // kind.values) as index:
        block = panel + index * layout.nbytes
        inputs = [start + index * (k.isa.tokens * x_layout.nbytes) for start in starts]
        dots = (_grouped_dots if kind.scales else _simple_dots)(k, layout, block, inputs, ahead)
        d = layout.load_d(k, block)
        values = [dot.to(F32) * d for dot in dots]
        if kind.dmin:
            if kind.mins:
                sums = [0 - s for s in _weighted_sums(k, layout, layout.min_pair, block, inputs)]
            else:
                sums = [(x + x_layout.sums).load(I32).spread() for x in inputs]
            dmin = layout.load_dmin(k, block)
            values = [k.fma(s.to(F32), dmin, value) for s, value in zip(sums, values, strict=True)]
        for total, value, x in zip(totals, values, inputs, strict=True):
            total.value = k.fma(value, (x + x_layout.scale).load(F32), total.value)
    return [total.value for total in totals]


def _signed(k: Kernel, layout: PanelBlock) -> bool:
    return layout.kind.bits >= k.isa.signed_from


def _group(k: Kernel, layout: PanelBlock, block: Value, run: Value, first_quad: int, scale: Value | None) -> Group:
    quads = layout.quads(k, block, run)

    def quad(index: int) -> Value:
        levels = quads(first_quad + index)
        return (levels.view(I8) - layout.kind.zero).view(I32) if _signed(k, layout) else levels

    return Group(layout.kind.group_values // 4, quad, layout.kind.bits, scale)


def _simple_dots(k: Kernel, layout: PanelBlock, block: Value, inputs: list[Value], ahead: _Prefetcher) -> list[Value]:
    ahead.keep_up(layout.nbytes)
    starts = [k.constant(vec(I32))] * len(inputs)
    if layout.kind.zero and not _signed(k, layout):
        starts = [(x + StagedBlock.of(layout.kind.name).sums).load(I32).spread() for x in inputs]
    return k.isa.add_group(starts, _group(k, layout, block, k.constant(I64), 0, None), inputs)


def _grouped_dots(k: Kernel, layout: PanelBlock, block: Value, inputs: list[Value], ahead: _Prefetcher) -> list[Value]:
    kind = layout.kind
    dots = [k.variable(vec(I32)) for _ in inputs]
    with k.loop(0, kind.groups // 2) as pair:
        ahead.keep_up(layout.nbytes * 2 // kind.groups)
        sums = [dot.value for dot in dots]
        for odd in range(2):
            scale = layout.scale_pair(block, pair).pick([lane & ~1 | odd for lane in range(2 * LANES)]).view(I32)
            group = _group(k, layout, block, pair * (kind.group_values // 16), odd * kind.group_values // 4, scale)
            sums = k.isa.add_group(sums, group, [x + (pair * 2 + odd) * kind.group_values for x in inputs])
        for dot, new in zip(dots, sums, strict=True):
            dot.value = new
    if _signed(k, layout) or not kind.zero:
        return [dot.value for dot in dots]
    excess = _weighted_sums(k, layout, layout.scale_pair, block, inputs)
    return [dot.value - extra * kind.zero for dot, extra in zip(dots, excess, strict=True)]


def _weighted_sums(
    k: Kernel, layout: PanelBlock, numbers: Callable[[Value, int], Value], block: Value, inputs: list[Value]
) -> list[Value]:
    """For each token, add up each group's number times the sum of that group's inputs."""
    sums = StagedBlock.of(layout.kind.name).sums
    totals = [k.constant(vec(I32))] * len(inputs)
    for pair in range(layout.kind.groups // 2):
        factors = numbers(block, pair).view(I32)
        for token, x in enumerate(inputs):
            totals[token] = k.isa.add_pairs(totals[token], factors, (x + sums + 4 * pair).load(I32).spread())
    return totals
