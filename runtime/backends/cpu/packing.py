"""The kernels that pack weights into panels, and unpack one row again."""

from longdraft.gguf_loader.blocks import (
    BLOCK_TYPES,
    FLOAT_BYTES,
    FP8,
    ROW_SCALE_BYTES,
    Bits,
    Field,
    row_scale_bytes,
    width_of,
)
from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, I8, I16, I32, I64, LANES, Value, vec
from longdraft.runtime.backends.cpu.grids import sign_bit
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import load_floats
from longdraft.runtime.backends.cpu.panels import PanelBlock, after_row_scales, float_column


def _gather(source: Value, piece: Bits, indices: list[int]) -> Value:
    offsets = [piece.offsets[i] for i in indices]
    window = (source + min(offsets)).load(vec(I8, max(offsets) - min(offsets) + 1))
    picked = window.pick([offset - min(offsets) for offset in offsets])
    return picked >> [piece.shifts[i] for i in indices] & (1 << piece.width) - 1


def _numbers(source: Value, field: Field) -> Value:
    count = len(field[0].offsets)
    numbers, low_bits = source.k.constant(vec(I8, count)), 0
    for piece in field:
        numbers |= _gather(source, piece, list(range(count))) << low_bits
        low_bits += piece.width
    return numbers


def _store_lines(lines: Value, lane: Value, numbers: Value, width: int, line_bytes: int = 1) -> None:
    """Pack bytes that hold `width` bits each, and deal them out to this row's place in each line."""
    packed = numbers.pick(range(0, numbers.lanes, 8 // width))
    for slot in range(1, 8 // width):
        packed |= numbers.pick(range(slot, numbers.lanes, 8 // width)) << slot * width
    words = packed.view(I16) if line_bytes == 2 else packed
    for line in range(words.lanes):
        (lines + (lane + line * LANES) * line_bytes).store(words[line])


def _store_plane(source: Value, piece: Bits, flip: int, plane: Value) -> None:
    per_byte, lines = 8 // piece.width, len(piece.offsets) * piece.width // 32
    for first in range(0, lines, 4):
        batch = range(first, min(first + 4, lines))
        packed = source.k.constant(vec(I8, 4 * len(batch)), flip)
        for slot in range(per_byte):
            indices = [4 * (line * per_byte + slot) + byte for line in batch for byte in range(4)]
            packed ^= _gather(source, piece, indices) << slot * piece.width
        for line in batch:
            (plane + line * 4 * LANES).store(packed.view(I32)[line - first])


def _store_signs(plane: Value, signs: Value) -> None:
    """Each byte of `signs` has those of two quads. Each line gets four bytes, for 32 values."""
    places, packed = range(signs.lanes), signs.k.constant(signs.type)
    for quad in range(8):
        own = signs.pick([place // 4 * 4 + quad // 2 for place in places])
        packed |= (own >> [quad % 2 * 4 + place % 4 for place in places] & 1) << sign_bit(quad)
    for line in range(signs.lanes // 4):
        (plane + line * 4 * LANES).store(packed.view(I32)[line])


def _pack_block(layout: PanelBlock, source: Value, block: Value, lane: Value) -> None:
    kind = layout.kind
    for plane, start in zip(kind.plane_fields, layout.planes, strict=True):
        if kind.is_grid:
            _store_lines(block + start, lane, _numbers(source, plane), width_of(plane))
        else:
            _store_plane(source, plane[0], kind.flip, block + lane * 4 + start)
    if kind.signs:
        signs = _numbers(source, kind.signs)
        if width_of(kind.signs) == 7:
            signs |= source.k.call(f"llvm.ctpop.v{signs.lanes}i8", signs.type, signs) << 7
        _store_signs(block + layout.signs + lane * 4, signs)
    for field, start in ((kind.scales, layout.scales), (kind.mins, layout.mins)):
        if field:
            _store_lines(block + start, lane, _numbers(source, field), kind.scale_bits, kind.scale_bits // 4)
    if kind.d_bytes:
        (block + lane * kind.d_bytes + layout.d).store(_numbers(source, kind.d_field))
    if kind.dmin:
        (block + lane * 2 + layout.dmin).store((source + kind.dmin).load(I16))


def repack(k: Kernel, type_name: str) -> None:
    """Turn rows as the file has them into panels, in one call. The rows that fill up the last panel stay zero."""
    source = k.matrix()
    panels = k.matrix()
    (rows,) = k.words(1)
    scale_bytes = row_scale_bytes(type_name)
    if scale_bytes:  # the source is `ScaledRows`
        with k.loop(0, rows) as row:
            (panels[row // LANES] + row % LANES * scale_bytes).store(source[row].load(F32))
    kind = BLOCK_TYPES.get(type_name)
    size = kind.nbytes if kind else FLOAT_BYTES[type_name]
    step = PanelBlock.of(type_name).nbytes if kind else LANES * size
    with (
        k.loop(0, rows.ceil_div(LANES)) as panel,
        k.loop(0, (source.row_bytes - scale_bytes) // size) as index,
        k.loop(0, (rows - panel * LANES).at_most(LANES)) as lane,
    ):
        stored = source[panel * LANES + lane] + scale_bytes + index * size
        block = after_row_scales(panels[panel], type_name) + index * step
        # The sixteen rows are read side by side, which the processor's own prefetching follows poorly.
        k.prefetch(source[(panel + 1) * LANES] + (index * LANES + lane) * size, size)
        if kind:
            _pack_block(PanelBlock.of(type_name), stored, block, lane)
        else:
            (block + lane * size).store(stored.load({4: I32, 2: I16, 1: I8}[size]))


def embed(k: Kernel, type_name: str) -> None:
    batch = BatchTable(k)
    (columns,) = k.words(1)
    panels, out, ids = k.matrix(), k.matrix(), k.matrix()
    row = k.tile(batch.live)
    token = (ids.address > 0).choose(ids[row], batch.row(row).address_of("token")).load(I32).to(I64)
    panel, lane = panels[token // LANES], token % LANES
    if size := FLOAT_BYTES.get(type_name):
        with k.loop(0, columns) as column:
            value = load_floats(k, float_column(panel, type_name, column) + lane * size, type_name, 1)
            if type_name == FP8:
                value *= (panel + lane * ROW_SCALE_BYTES).load(F32)
            (out[row] + column * 4).store(value)
        return
    layout = PanelBlock.of(type_name)
    kind = layout.kind
    with k.loop(0, columns // kind.values) as index, k.loop(0, kind.values // 32) as run:
        block = after_row_scales(panel, type_name) + index * layout.nbytes
        with k.when(run.equals(0)):
            layout.begin(k, block)
        quads = layout.quads(k, block, run)
        for quad in range(8):
            group = (run * 32 + quad * 4) // kind.group_values
            scale, half = layout.load_d(k, block)[lane], lane * 2 + group % 2
            if kind.float_scales:
                scale = k.isa.from_half(layout.scale_pair(block, group // 2) << 7)[half]
            elif kind.scales:
                scale *= layout.scale_pair(block, group // 2)[half].to(F32)
            values = (quads(quad)[lane].view(I8).to(I32, unsigned=True) - kind.zero).to(F32) * scale
            if kind.dmin:
                times = layout.min_pair(block, group // 2)[half].to(F32) if kind.mins else -1.0
                values -= layout.load_dmin(k, block)[lane] * times
            if row_scale_bytes(type_name):
                values *= (panel + lane * ROW_SCALE_BYTES).load(F32)
            (out[row] + (index * kind.values + run * 32 + quad * 4) * 4).store(values)
