"""The layout of weights in memory, and the kernels that pack and unpack it.

Sixteen rows lie together as a panel, so that each vector lane serves one output and nothing is summed across lanes.
A float panel holds 16 numbers per column. A quantized one holds a block after another, each made of:
- planes of 64-byte lines, four bytes per row. Bits `w*s` and up of a row's byte b are a w-bit piece of code 4s+b;
- the scales, then the mins: for each pair of groups, two bytes per row;
- d, then dmin: a float16 per row.
"""

from dataclasses import dataclass

from gguf_loader.blocks import BLOCK_TYPES, FLOAT_BYTES, Bits, BlockType, Field
from runtime.backends.cpu.builder import F32, I8, I16, I32, I64, LANES, Value, vec
from runtime.backends.cpu.kernel import Kernel
from runtime.backends.cpu.maths import load_floats

LINE = 4 * LANES


@dataclass(frozen=True)
class PanelBlock:
    """Byte offsets within one block of a panel."""

    kind: BlockType
    planes: tuple[int, ...]
    scales: int
    mins: int
    d: int
    dmin: int
    nbytes: int

    @classmethod
    def of(cls, type_name: str) -> "PanelBlock":
        kind = BLOCK_TYPES[type_name]
        *planes, scales = (sum(kind.planes[:n]) * kind.values * LANES // 8 for n in range(len(kind.planes) + 1))
        mins = scales + bool(kind.scales) * kind.groups * LANES
        d = mins + bool(kind.mins) * kind.groups * LANES
        dmin = d + 2 * LANES
        return cls(kind, tuple(planes), scales, mins, d, dmin, dmin + bool(kind.mins) * 2 * LANES)

    def quad(self, block: Value, index: int, first_run: Value | int = 0, lanes: int = LANES) -> Value:
        """Codes 4*index to 4*index+3 of each row, as the bytes of its lane, counted from a run of 32 codes."""
        codes, low_bits = block.k.constant(vec(I32, lanes)), 0
        for start, width in zip(self.planes, self.kind.planes, strict=True):
            line, shift = divmod(index * width, 8)
            words = (block + first_run * (width * LINE) + (start + line * LINE)).load(vec(I32, lanes))
            moved = words >> shift - low_bits if shift >= low_bits else words << low_bits - shift
            codes |= moved & ((1 << width) - 1 << low_bits) * 0x01010101
            low_bits += width
        return codes


def panel_bytes(type_name: str, columns: int) -> int:
    if type_name in FLOAT_BYTES:
        return LANES * columns * FLOAT_BYTES[type_name]
    return columns // BLOCK_TYPES[type_name].values * PanelBlock.of(type_name).nbytes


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


def _pack_block(layout: PanelBlock, source: Value, block: Value, lane: Value) -> None:
    kind = layout.kind
    for piece, start in zip(kind.codes, layout.planes, strict=True):
        per_byte, lines = 8 // piece.width, kind.values * piece.width // 32
        for first in range(0, lines, 4):
            batch = range(first, min(first + 4, lines))
            packed = source.k.constant(vec(I8, 4 * len(batch)), kind.flip)
            for slot in range(per_byte):
                indices = [4 * (line * per_byte + slot) + byte for line in batch for byte in range(4)]
                packed ^= _gather(source, piece, indices) << slot * piece.width
            for line in batch:
                (block + lane * 4 + (start + line * LINE)).store(packed.view(I32)[line - first])
    for field, start in ((kind.scales, layout.scales), (kind.mins, layout.mins)):
        if field:
            pairs = _numbers(source, field).view(I16)
            for pair in range(pairs.lanes):
                (block + lane * 2 + (start + pair * 2 * LANES)).store(pairs[pair])
    (block + lane * 2 + layout.d).store((source + kind.d).load(I16))
    if kind.mins:
        (block + lane * 2 + layout.dmin).store((source + kind.dmin).load(I16))


def repack(k: Kernel, type_name: str) -> None:
    """Turn rows as the file has them into panels, in one call. The rows that fill up the last panel stay zero."""
    source = k.matrix()
    panels = k.matrix()
    (rows,) = k.words(1)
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
    first, live = k.span()
    tokens, columns = k.words(2)
    panels, out = k.matrix(), k.matrix()
    row = k.tile(live)
    token = (tokens + (first + row) * 4).load(I32).to(I64)
    panel, lane = panels[token // LANES], token % LANES
    if size := FLOAT_BYTES.get(type_name):
        with k.loop(0, columns) as column:
            (out[row] + column * 4).store(load_floats(k, panel + (column * LANES + lane) * size, type_name, 1))
        return
    layout = PanelBlock.of(type_name)
    kind = layout.kind
    with k.loop(0, columns // kind.values) as index, k.loop(0, kind.values // 32) as run:
        block = panel + index * layout.nbytes
        halves = block + lane * 2
        for quad in range(8):
            group = (run * 32 + quad * 4) // kind.group_values
            small = halves + group // 2 * 2 * LANES + group % 2
            scale = load_floats(k, halves + layout.d, "F16", 1)[0]
            if kind.scales:
                scale *= (small + layout.scales).load(I8).to(F32)
            codes = layout.quad(block + lane * 4, quad, run, 1).view(I8).to(I32, unsigned=True)
            values = (codes - kind.zero).to(F32) * scale
            if kind.mins:
                values -= load_floats(k, halves + layout.dmin, "F16", 1)[0] * (small + layout.mins).load(I8).to(F32)
            (out[row] + (index * kind.values + run * 32 + quad * 4) * 4).store(values)
