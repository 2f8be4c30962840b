"""The matrix product. Each output adds its blocks from first to last in one lane, whatever the rows and the threads.

For quantized weights, it takes steps 3 and 4 of `backends/portable.py`, as a card does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from longdraft.gguf_loader.blocks import BLOCK_TYPES, FLOAT_BYTES, ROW_SCALED_TYPES, BlockType
from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, I16, I32, I64, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.experts import group_record
from longdraft.runtime.backends.cpu.isa import Group
from longdraft.runtime.backends.cpu.kernel import Kernel, Matrix
from longdraft.runtime.backends.cpu.layout import ROWS_PER_TILE, StagedBlock
from longdraft.runtime.backends.cpu.maths import load_floats
from longdraft.runtime.backends.cpu.panels import PanelBlock, after_row_scales, float_column
from longdraft.runtime.backends.cpu.prefetch import WeightPrefetcher, prefetch_inputs
from longdraft.runtime.backends.cpu.unpacked import UnpackedBlock

_PASSES_WORTH_UNPACKING = 3
_UNPACKED_BYTES = 19 << 10  # at a time, which leaves room for their inputs in the first-level cache

# It is called before each part of each block: with the block's index, the part's index, and the number of parts.
_Prefetch = Callable[[Value, Value, int], None]
_PartPrefetch = Callable[[Value, int], None]  # the same, within one block
_Layout = PanelBlock | UnpackedBlock


@dataclass(frozen=True)
class _Rows:
    """The rows of activations that a tile multiplies."""

    first: Value
    end: Value
    input: Callable[[Value, int], Value]  # from a pass's first row, and a row within that pass, to its staged values
    output: Callable[[Value], Value]  # from a row to the address of its results
    write: Callable[[Value, Value, Value], None]  # takes a row, a byte offset within its results, and 16 totals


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
        return staged[row // k.isa.tokens] + (row % k.isa.tokens + token) * block_bytes

    own_panels = first_panel, (first_panel + panels_per_tile).at_most(panel_count)
    rows = _Rows(first_row, (first_row + ROWS_PER_TILE).at_most(live), inputs, lambda row: out[row], write)
    _multiply(k, type_name, panels, own_panels, columns, rows)


def matmul_stacked(k: Kernel, type_name: str) -> None:
    """Each pair of a row and a rank has its own matrix of the stack. `experts.group_pairs` lists the work."""
    groups, order, panel_count, panels_per_tile, columns, pairs_per_input = k.words(6)
    biases, panels, staged, out = k.matrix(), k.matrix(), k.matrix(), k.matrix()
    across = panel_count.ceil_div(panels_per_tile)
    tile = k.tile(across * groups.load(I64))
    index, start, end = group_record(groups, tile // across)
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
    rows = _Rows(start, end, inputs, lambda slot: out[pair(slot)], write)
    _multiply(k, type_name, matrix, own_panels, columns, rows)


def _multiply(
    k: Kernel, type_name: str, panels: Matrix, own_panels: tuple[Value, Value], columns: Value, rows: _Rows
) -> None:
    pass_rows, count = k.isa.tokens, rows.end - rows.first
    # With several passes over a panel, the next one is fetched at a pace that keeps memory busy during all of them.
    passes = count.ceil_div(pass_rows)
    lead = (passes > 1).choose(panels.row_bytes, 0) + k.isa.weight_prefetch.bytes_ahead
    product = _quantized_product if type_name in BLOCK_TYPES else _float_product
    may_unpack = type_name in BLOCK_TYPES and _gains_from_unpacking(k, type_name)
    rest = Variable(rows.first)  # The rows before this one multiply unpacked weights.
    if may_unpack:
        with k.when(count >= _PASSES_WORTH_UNPACKING * pass_rows):
            rest.value = rows.end - count % k.isa.panel_tokens
    with k.loop(*own_panels, k.isa.panels) as first_panel:
        end_panel = (first_panel + k.isa.panels).at_most(own_panels[1])
        if may_unpack:
            with k.when(rest.value > rows.first):
                _multiply_unpacked(
                    k, type_name, panels, (first_panel, end_panel), columns, replace(rows, end=rest.value)
                )
        with k.loop(first_panel, end_panel) as panel:
            ahead = WeightPrefetcher(k, panels[panel] + lead, passes)
            with k.loop(rest.value, rows.end, pass_rows) as row:
                for tokens in k.cases((rows.end - row).at_most(pass_rows), pass_rows):
                    starts = [rows.input(row, token) for token in range(tokens)]
                    for token, total in enumerate(product(k, type_name, panels[panel], starts, columns, ahead)):
                        rows.write(row + token, panel * (4 * LANES), total)


class _StoredTotal:
    """It is used like a `Variable`, but stays in memory. That leaves the registers to the integer sums."""

    def __init__(self, address: Value, lanes: int) -> None:
        self._address, self._lanes = address, lanes

    @property
    def value(self) -> Value:
        return self._address.load(vec(F32, self._lanes))

    @value.setter
    def value(self, new: Value) -> None:
        self._address.store(new)


def _float_product(
    k: Kernel, type_name: str, panel: Value, starts: list[Value], columns: Value, ahead: WeightPrefetcher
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
    return [_with_row_scales(total.value, panel, type_name) for total in totals]


def _with_row_scales(total: Value, panel: Value, type_name: str) -> Value:
    return total * panel.load(vec(F32)) if type_name in ROW_SCALED_TYPES else total


def _gains_from_unpacking(k: Kernel, type_name: str) -> bool:
    kind = BLOCK_TYPES[type_name]
    is_packed = sum(kind.planes) < 8 or kind.is_grid
    return is_packed or k.isa.panels > 1 or UnpackedBlock.of(kind, k.isa).has_split_signs


def _quantized_product(
    k: Kernel, type_name: str, panel: Value, starts: list[Value], columns: Value, ahead: WeightPrefetcher
) -> list[Value]:
    layout, totals = PanelBlock.of(type_name), [k.variable(vec(F32)) for _ in starts]

    def prefetch(block: Value, part: Value, parts: int) -> None:
        ahead.keep_up(layout.nbytes // parts)

    _add_blocks(k, layout, after_row_scales(panel, type_name), columns // layout.kind.values, starts, totals, prefetch)
    return [_with_row_scales(total.value, panel, type_name) for total in totals]


def _multiply_unpacked(
    k: Kernel, type_name: str, panels: Matrix, own_panels: tuple[Value, Value], columns: Value, rows: _Rows
) -> None:
    """For whole passes of rows, and up to `Isa.panels` panels. A few blocks are unpacked at a time.

    Every pass then multiplies those blocks. If there are fewer panels, the last is multiplied twice.
    """
    layout, pass_rows, (first_panel, end_panel) = PanelBlock.of(type_name), k.isa.panel_tokens, own_panels
    unpacked, input_bytes = UnpackedBlock.of(layout.kind, k.isa), StagedBlock.of(type_name).nbytes
    blocks, at_once = columns // layout.kind.values, _UNPACKED_BYTES // unpacked.nbytes
    totals = Matrix(k.scratch, k.constant(I64, 4 * unpacked.lanes))
    weights, offset = k.scratch + ROWS_PER_TILE * 4 * unpacked.lanes, first_panel * (4 * LANES)
    ahead = WeightPrefetcher(k, panels[end_panel], (rows.end - rows.first) // pass_rows)

    def panel(index: Value | int) -> Value:
        return panels[(first_panel + index).at_most(end_panel - 1)]

    def inputs(row: Value, block: Value) -> list[Value]:
        return [rows.input(row, token) + block * (k.isa.tokens * input_bytes) for token in range(pass_rows)]

    with k.loop(0, rows.end - rows.first) as row:
        totals[row].store(k.constant(vec(F32, unpacked.lanes)))
    with k.loop(0, blocks, at_once) as first:
        count, has_last_blocks = (blocks - first).at_most(at_once), first + at_once >= blocks
        with k.loop(0, k.isa.panels) as which, k.loop(0, count) as index:
            packed = after_row_scales(panel(which), type_name) + (first + index) * layout.nbytes
            unpacked.fill(k, weights + index * unpacked.nbytes + which * (4 * LANES), layout, packed)

        with k.loop(rows.first, rows.end, pass_rows) as row:
            ahead.keep_up_exactly(count * (k.isa.panels * layout.nbytes))
            # Each row's results lie in cache lines of their own, which are seldom cached.
            with k.when(has_last_blocks):
                for token in range(pass_rows):
                    k.prefetch(rows.output(row + token) + offset, 4 * unpacked.lanes)
            wraps = row + pass_rows >= rows.end
            next_inputs = inputs(wraps.choose(rows.first, row + pass_rows), wraps.choose(first + at_once, first))
            prefetch = partial(prefetch_inputs, k, next_inputs if k.isa.prefetches_inputs else [], input_bytes)
            own = [_StoredTotal(totals[row - rows.first + token], unpacked.lanes) for token in range(pass_rows)]
            _add_blocks(k, unpacked, weights, count, inputs(row, first), own, prefetch)
            with k.when(has_last_blocks), k.loop(0, end_panel - first_panel) as which:
                for token in range(pass_rows):
                    total = (totals[row - rows.first + token] + which * (4 * LANES)).load(vec(F32))
                    rows.write(
                        row + token, offset + which * (4 * LANES), _with_row_scales(total, panel(which), type_name)
                    )


def _add_blocks(
    k: Kernel,
    layout: _Layout,
    blocks: Value,
    count: Value,
    starts: list[Value],
    totals: Sequence[Variable | _StoredTotal],
    prefetch: _Prefetch,
) -> None:
    kind, x_layout = layout.kind, StagedBlock.of(layout.kind.name)
    with k.loop(0, count) as index:
        block = blocks + index * layout.nbytes
        layout.begin(k, block)
        inputs = [start + index * (k.isa.tokens * x_layout.nbytes) for start in starts]
        if kind.float_scales:
            values = _float_scaled_dots(k, layout, block, inputs, partial(prefetch, index))
        else:
            dots = (_grouped_dots if kind.scales else _simple_dots)(k, layout, block, inputs, partial(prefetch, index))
            d = layout.load_d(k, block)
            values = [dot.to(F32) * d for dot in dots]
        if kind.dmin:
            if kind.mins:
                sums = [0 - s for s in _weighted_sums(k, layout, layout.min_pair, block, inputs)]
            else:
                sums = [(x + x_layout.sums).load(I32).spread(layout.lanes) for x in inputs]
            dmin = layout.load_dmin(k, block)
            values = [k.fma(s.to(F32), dmin, value) for s, value in zip(sums, values, strict=True)]
        for total, value, x in zip(totals, values, inputs, strict=True):
            total.value = k.fma(value, (x + x_layout.scale).load(F32), total.value)


def _group(k: Kernel, layout: _Layout, block: Value, inputs: list[Value], pair: Value, odd: int) -> Group:
    """Group `2 * pair + odd` of a block."""
    kind = layout.kind
    count = kind.group_values // 4
    quads = layout.multiplied_quads(k, block, pair * (kind.group_values // 16))
    scale = layout.scale(block, pair, odd) if kind.scales and not kind.float_scales else None
    group = Group(count, lambda index: quads(odd * count + index), kind.bits, scale)
    if not k.isa.uses_start_offsets(kind):
        return group
    offset = (pair * 2 + odd) * 4 + StagedBlock.of(kind.name).sums
    return replace(group, start_offsets=[x + offset for x in inputs])


def _caller_subtracts_zero_point(k: Kernel, kind: BlockType) -> bool:
    """Whether `add_group` leaves it to the caller to subtract the zero point."""
    return kind.zero > 0 and not k.isa.takes_signed(kind.bits) and not k.isa.uses_start_offsets(kind)


def _simple_dots(k: Kernel, layout: _Layout, block: Value, inputs: list[Value], prefetch: _PartPrefetch) -> list[Value]:
    prefetch(k.constant(I64), 1)
    starts = [k.constant(vec(I32, layout.lanes))] * len(inputs)
    if _caller_subtracts_zero_point(k, layout.kind):
        starts = [(x + StagedBlock.of(layout.kind.name).sums).load(I32).spread(layout.lanes) for x in inputs]
    group = _group(k, layout, block, inputs, k.constant(I64), 0)
    if isinstance(layout, UnpackedBlock) and layout.has_split_signs:
        starts = [layout.negative_sizes(block)] * len(inputs)
        group = replace(group, negatives=partial(layout.negatives, k, block))
    return k.isa.add_group(starts, group, inputs)


def _grouped_dots(
    k: Kernel, layout: _Layout, block: Value, inputs: list[Value], prefetch: _PartPrefetch
) -> list[Value]:
    kind = layout.kind
    dots = [k.variable(vec(I32, layout.lanes)) for _ in inputs]
    with k.loop(0, kind.groups // 2) as pair:
        prefetch(pair, kind.groups // 2)
        sums = [dot.value for dot in dots]
        for odd in range(2):
            group = _group(k, layout, block, inputs, pair, odd)
            sums = k.isa.add_group(sums, group, [x + (pair * 2 + odd) * kind.group_values for x in inputs])
        for dot, new in zip(dots, sums, strict=True):
            dot.value = new
    if not _caller_subtracts_zero_point(k, kind):
        return [dot.value for dot in dots]
    excess = _weighted_sums(k, layout, layout.scale_pair, block, inputs)
    return [dot.value - extra * kind.zero for dot, extra in zip(dots, excess, strict=True)]


def _float_scaled_dots(
    k: Kernel, layout: _Layout, block: Value, inputs: list[Value], prefetch: _PartPrefetch
) -> list[Value]:
    """Each group's integer sum is multiplied by its own E4M3 scale. `ScaledRows` describes the shift."""
    kind, sums = layout.kind, StagedBlock.of(layout.kind.name).sums
    prefetch(k.constant(I64), 1)
    values = [k.constant(vec(F32, layout.lanes))] * len(inputs)
    for index in range(kind.groups):
        pair, odd = k.constant(I64, index // 2), index % 2
        starts = [k.constant(vec(I32, layout.lanes))] * len(inputs)
        if _caller_subtracts_zero_point(k, kind):
            starts = [(x + sums + 4 * index).load(I32).spread(layout.lanes) for x in inputs]
        group = _group(k, layout, block, inputs, pair, odd)
        dots = k.isa.add_group(starts, group, [x + index * kind.group_values for x in inputs])
        scale = k.isa.from_half(layout.scale(block, pair, odd).to(I16) << 7)
        values = [k.fma(dot.to(F32), scale, value) for dot, value in zip(dots, values, strict=True)]
    return values


def _weighted_sums(
    k: Kernel, layout: _Layout, numbers: Callable[[Value, int], Value], block: Value, inputs: list[Value]
) -> list[Value]:
    """For each token, add up each group's number times the sum of that group's inputs."""
    sums = StagedBlock.of(layout.kind.name).sums
    totals = [k.constant(vec(I32, layout.lanes))] * len(inputs)
    for pair in range(layout.kind.groups // 2):
        factors = numbers(block, pair).view(I32)
        for token, x in enumerate(inputs):
            totals[token] = k.isa.add_pairs(
                totals[token], factors, (x + sums + 4 * pair).load(I32).spread(layout.lanes)
            )
    return totals
