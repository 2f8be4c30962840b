"""The kernels that pack weights into panels, and unpack one row again."""

from longdraft.gguf_loader.blocks import BLOCK_TYPES, FLOAT_BYTES, FP8, ROW_SCALE_BYTES, Bits, Field, width_of
from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, I8, I16, I32, LANES, Value, vec
from longdraft.runtime.backends.cpu.kernel import Kernel, Matrix
from longdraft.runtime.backends.cpu.maths import load_floats
from longdraft.runtime.backends.cpu.panels import PanelBlock, float_column, panel_bytes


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


def _pack_block(layout: PanelBlock, source: Value, block: Value, lane: Value) -> None:
    kind = layout.kind
    for piece, start in zip(kind.codes, layout.planes, strict=True):
        if kind.signs:
            _store_lines(block + start, lane, _numbers(source, (piece,)), piece.width)
        else:
            _store_plane(source, piece, kind.flip, block + lane * 4 + start)
    if kind.signs:
        signs = _numbers(source, kind.signs)
        if width_of(kind.signs) == 7:
            signs |= source.k.call(f"llvm.ctpop.v{signs.lanes}i8", signs.type, signs) << 7
        _store_lines(block + layout.signs, lane, signs, 8)
    for field, start in ((kind.scales, layout.scales), (kind.mins, layout.mins)):
        if field:
            _store_lines(block + start, lane, _numbers(source, field), kind.scale_bits, kind.scale_bits // 4)
    (block + lane * kind.d_bytes + layout.d).store((source + kind.d).load(vec(I8, kind.d_bytes)))
    if kind.dmin:
        (block + lane * 2 + layout.dmin).store((source + kind.dmin).load(I16))


def _repack_fp8(k: Kernel, source: Matrix, panels: Matrix, rows: Value) -> None:
    """The source is `Fp8Rows`."""
    with k.loop(0, rows) as row:
        panel, lane = panels[row // LANES], row % LANES
        (panel + lane * ROW_SCALE_BYTES).store(source[row].load(F32))
        with k.loop(0, source.row_bytes - ROW_SCALE_BYTES) as column:
            (float_column(panel, FP8, column) + lane).store((source[row] + ROW_SCALE_BYTES + column).load(I8))


def repack(k: Kernel, type_name: str) -> None:
    """Turn rows as the file has them into panels, in one call. The rows that fill up the last panel stay zero."""
    source = k.matrix()
    panels = k.matrix()
    (rows,) = k.words(1)
    if type_name == FP8:
        _repack_fp8(k, source, panels, rows)
        return
    kind = BLOCK_TYPES.get(type_name)
    size, step = (
        (kind.nbytes, PanelBlock.of(type_name).nbytes) if kind else (FLOAT_BYTES[type_name], panel_bytes(type_name, 1))
    )
    with (
        k.loop(0, rows.ceil_div(LANES)) as panel,
        k.loop(0, source.row_bytes // size) as index,
        k.loop(0, (rows - panel * LANES).at_most(LANES)) as lane,
    ):
        stored, block = source[panel * LANES + lane] + index * size, panels[panel] + index * step
        # The sixteen rows are read side by side, which the processor's own prefetching follows poorly.
        k.prefetch(source[(panel + 1) * LANES] + (index * LANES + lane) * size, size)
        if kind:
            _pack_block(PanelBlock.of(type_name), stored, block, lane)
        else:
            (block + lane * size).store(stored.load(I32 if size == 4 else I16))


def embed(k: Kernel, type_name: str) -> None:
    batch = BatchTable(k)
    (columns,) = k.words(1)
    panels, out = k.matrix(), k.matrix()
    row = k.tile(batch.live)
    token = batch.row(row).token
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
        block = panel + index * layout.nbytes
        quads = layout.quads(k, block, run)
        for quad in range(8):
            group = (run * 32 + quad * 4) // kind.group_values
            scale, half = layout.load_d(k, block)[lane], lane * 2 + group % 2
            if kind.scales:
                scale *= layout.scale_pair(block, group // 2)[half].to(F32)
            values = (quads(quad)[lane].view(I8).to(I32, unsigned=True) - kind.zero).to(F32) * scale
            if kind.dmin:
                times = layout.min_pair(block, group // 2)[half].to(F32) if kind.mins else -1.0
                values -= layout.load_dmin(k, block)[lane] * times
            (out[row] + (index * kind.values + run * 32 + quad * 4) * 4).store(values)
