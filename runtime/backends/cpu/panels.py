"""The layout of weights in memory, and how kernels read it.

Sixteen rows lie together as a panel, so that each vector lane serves one output and nothing is summed across lanes.
In FP8 and NVFP4, a panel starts with the 16 float32 scales of its rows. A float panel holds 16 numbers per column.

A quantized panel holds a block after another, each a run of lines. A line has the same few bytes of every row, and
small numbers fill those bytes from the lowest bits up. In order:
- a plane of lines for each piece of the codes, with four bytes per row. Bits `w*s` and up of byte b are a w-bit piece
  of code 4s+b. A grid type has one byte per row instead, and then its signs: see `grids.sign_bit`;
- the scales, then the mins, with a line for each pair of groups;
- d, then dmin.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from longdraft.gguf_loader.blocks import BLOCK_TYPES, FLOAT_BYTES, BlockType, packed_row_bytes, row_scale_bytes
from longdraft.runtime.backends.cpu import grids
from longdraft.runtime.backends.cpu.builder import F32, I8, I16, I32, LANES, Value, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import load_floats


def panel_bytes(type_name: str, columns: int) -> int:
    return LANES * packed_row_bytes(type_name, columns)


def after_row_scales(panel: Value, type_name: str) -> Value:
    return panel + LANES * row_scale_bytes(type_name)


def float_column(panel: Value, type_name: str, column: Value) -> Value:
    """The address of one column's 16 numbers in a float panel."""
    return after_row_scales(panel, type_name) + column * (LANES * FLOAT_BYTES[type_name])


@dataclass(frozen=True)
class PanelBlock:
    """Byte offsets within one block of a panel."""

    kind: BlockType
    planes: tuple[int, ...]
    signs: int
    scales: int
    mins: int
    d: int
    dmin: int
    nbytes: int
    lanes = LANES  # the outputs that it serves

    @classmethod
    def of(cls, type_name: str) -> "PanelBlock":
        kind = BLOCK_TYPES[type_name]
        codes, small = kind.values // kind.code_values * LANES, kind.groups * kind.scale_bits * LANES // 8
        *planes, signs = (sum(kind.planes[:n]) * codes // 8 for n in range(len(kind.planes) + 1))
        scales = signs + bool(kind.signs) * kind.values * LANES // 8
        d = scales + small * (1 + bool(kind.mins))
        dmin = d + kind.d_bytes * LANES
        return cls(kind, tuple(planes), signs, scales, scales + small, d, dmin, kind.packed_bytes * LANES)

    def begin(self, k: Kernel, block: Value) -> None:
        """Call this before a block's quads are read."""
        if self.kind.is_grid:
            grids.look_up_block(k, self.kind, [block + start for start in self.planes])

    def quads(self, k: Kernel, block: Value, run: Value) -> Callable[[int], Value]:
        """Return a function from n to levels 4n to 4n+3 of each row, as its lane's bytes. They count from 32 * run."""
        if self.kind.is_grid:
            return partial(grids.quad, k, self.kind, block + self.signs, run)

        def quad(index: int) -> Value:
            codes, low_bits = k.constant(vec(I32)), self.kind.code_shift
            for start, width in zip(self.planes, self.kind.planes, strict=True):
                line, shift = divmod(index * width, 8)
                words = (block + (run * width + line) * (4 * LANES) + start).load(vec(I32))
                moved = words >> shift - low_bits if shift >= low_bits else words << low_bits - shift
                codes |= moved & ((1 << width) - 1 << low_bits) * 0x01010101
                low_bits += width
            return k.isa.look_up(self.kind.table, codes.view(I8)).view(I32) if self.kind.table else codes

        return quad

    def multiplied_quads(self, k: Kernel, block: Value, run: Value) -> Callable[[int], Value]:
        """As `quads`, but less the zero point if the instruction set takes signed codes."""
        quads = self.quads(k, block, run)
        if not k.isa.takes_signed(self.kind.bits):
            return quads
        return lambda index: (quads(index).view(I8) - self.kind.zero).view(I32)

    def scale_pair(self, block: Value, pair: Value | int) -> Value:
        """The scales of two groups, as the 16-bit halves of each lane."""
        return self._pair(block + self.scales, pair) * self.kind.scale_step + self.kind.scale_base

    def scale(self, block: Value, pair: Value, odd: int) -> Value:
        """One of a pair's scales, in both halves of each lane."""
        return self.scale_pair(block, pair).pick([lane & ~1 | odd for lane in range(2 * LANES)]).view(I32)

    def min_pair(self, block: Value, pair: Value | int) -> Value:
        return self._pair(block + self.mins, pair)

    def _pair(self, lines: Value, pair: Value | int) -> Value:
        if self.kind.scale_bits == 8:
            return (lines + pair * (2 * LANES)).load(vec(I8, 2 * LANES)).to(I16)
        both = (lines + pair * LANES).load(vec(I8)).to(I32, unsigned=True)
        return ((both | both << 12) & 0x000F000F).view(I16)

    def load_d(self, k: Kernel, block: Value) -> Value:
        if self.kind.float_scales:
            return k.constant(vec(F32), 1)
        if self.kind.d_bytes == 2:
            return load_floats(k, block + self.d, "F16") * float(self.kind.d_factor)
        power = (block + self.d).load(vec(I8)).to(I32, unsigned=True)
        return (power < 2).choose(power + 1 << 21, power - 1 << 23).view(F32)

    def load_dmin(self, k: Kernel, block: Value) -> Value:
        return load_floats(k, block + self.dmin, "F16")
