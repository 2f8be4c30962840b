"""Where each quantized GGUF type keeps its bits.

The types are described as data, so each back end needs one repacker and one kernel family for all of them.
A value is `d * d_factor * scale * (level - zero) - dmin * min`, where `scale` and `min` belong to a group within the
block. A level is the code itself, or what the code looks up in a table or a grid.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf import quants

FP8, FP8_ID = "F8_E4M3", 43  # llama.cpp has this type, and the gguf package does not
FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, FP8: 1}
ROW_SCALE_BYTES = 4  # each packed row of FP8 has a float32 scale


@dataclass(frozen=True)
class Bits:
    """Some bits of each number in a list: those of number i start at bit `shifts[i]` of byte `offsets[i]`."""

    width: int
    offsets: tuple[int, ...]
    shifts: tuple[int, ...]


Field = tuple[Bits, ...]  # the pieces of a list of numbers, lowest bits first


def width_of(field: Field) -> int:
    return sum(piece.width for piece in field)


@dataclass(frozen=True)
class BlockType:
    name: str
    values: int  # in a block
    nbytes: int
    d: int  # byte offset
    codes: Field
    zero: int = 0
    flip: int = 0  # XORed into the stored codes, which makes signed ones unsigned
    table: tuple[int, ...] = ()  # the level of each 4-bit code
    signs: Field = ()  # a grid type's, eight to a number; if only seven are stored, the last makes their count even
    scales: Field = ()  # signed if they fill a byte
    scale_step: int = 1  # a scale is its stored number times this, plus the next
    scale_base: int = 0
    mins: Field = ()
    dmin: int = 0  # byte offset of a float16, or 0 for none. Without mins, it is added to every value.
    d_bytes: int = 2  # a float16, or the one byte e that stands for 2 ** (e - 128)
    d_factor: float = 1

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the pieces of a code."""
        return tuple(piece.width for piece in self.codes)

    @property
    def code_values(self) -> int:
        """How many values one code stands for: several in a grid type."""
        return self.values // len(self.codes[0].offsets)

    @property
    def grid(self) -> bytes:
        """The sizes of the values that each code stands for. A level is `zero` plus or minus a size."""
        source = getattr(quants, self.name)
        source.init_grid()
        return source.grid.astype("uint8").tobytes()

    @property
    def highest_level(self) -> int:
        if self.signs:
            return 2 * self.zero
        return max(self.table) if self.table else 2 ** width_of(self.codes) - 1

    @property
    def bits(self) -> int:
        return self.highest_level.bit_length()

    @property
    def groups(self) -> int:
        return len(self.scales[0].offsets) if self.scales else 1

    @property
    def group_values(self) -> int:
        return self.values // self.groups

    @property
    def scale_bits(self) -> int:
        """What a scale or a min takes once repacked."""
        return 0 if not self.scales else 4 if width_of(self.scales) == 4 else 8

    @property
    def packed_bytes(self) -> int:
        """Of a block once repacked, on any back end."""
        codes = self.values // self.code_values * width_of(self.codes) + bool(self.signs) * self.values
        return (codes + self.groups * self.scale_bits * (1 + bool(self.mins))) // 8 + self.d_bytes + 2 * bool(self.dmin)


def _bits(count: int, width: int, place: Callable[[int], tuple[int, int]]) -> Bits:
    offsets, shifts = zip(*map(place, range(count)), strict=True)
    return Bits(width, offsets, shifts)


def _spaced(count: int, width: int, start: int, stride: int = 1, shift: int = 0) -> Bits:
    return _bits(count, width, lambda i: (start + i * stride, shift))


def _dense(count: int, width: int, start: int) -> Bits:
    return _striped(count, width, start, 1)


def _sevens(place: Callable[[int], int]) -> Field:
    """32 numbers of seven bits, which may straddle bytes. `place` gives the block's bit at which each starts."""
    starts = [place(i) for i in range(32)]
    return tuple(Bits(1, tuple((s + n) // 8 for s in starts), tuple((s + n) % 8 for s in starts)) for n in range(7))


def _striped(count: int, width: int, start: int, stripe: int) -> Bits:
    """Numbers fill the lowest bits of `stripe` bytes, then their next bits, and so on to the next `stripe` bytes."""
    full = stripe * 8 // width
    return _bits(count, width, lambda i: (start + i // full * stripe + i % stripe, i % full // stripe * width))


# Q4_K and Q5_K squeeze eight 6-bit scales and eight 6-bit mins into bytes 4 to 15.
_K_SCALES = (
    _bits(8, 4, lambda i: (4 + i, 0) if i < 4 else (8 + i, 0)),
    _bits(8, 2, lambda i: (4 + i, 4) if i < 4 else (i, 6)),
)
_K_MINS = (
    _bits(8, 4, lambda i: (8 + i, 0) if i < 4 else (8 + i, 4)),
    _bits(8, 2, lambda i: (8 + i, 4) if i < 4 else (4 + i, 6)),
)
_IQ4_LEVELS = tuple(value + 128 for value in quants.IQ4_NL.kvalues)
_FP4_LEVELS = tuple(value + 12 for value in quants.MXFP4.kvalues)


def _grid(name: str, nbytes: int, codes: Field, signs: Field, scales: Bits, zero: int, d_factor: float) -> BlockType:
    """The stored scale s of these types stands for 2s + 1."""
    fields: dict[str, Any] = {"signs": signs, "scales": (scales,), "scale_step": 2, "scale_base": 1}
    return BlockType(name, 256, nbytes, 0, codes, zero, d_factor=d_factor, **fields)


# fmt: off
_TYPES = (
    BlockType("Q8_0", 32, 34, d=0, codes=(_spaced(32, 8, 2),), zero=128, flip=128),
    BlockType("Q4_0", 32, 18, d=0, codes=(_striped(32, 4, 2, 16),), zero=8),
    BlockType("Q4_1", 32, 20, d=0, codes=(_striped(32, 4, 4, 16),), dmin=2),
    BlockType("Q5_0", 32, 22, d=0, codes=(_striped(32, 4, 6, 16), _dense(32, 1, 2)), zero=16),
    BlockType("Q5_1", 32, 24, d=0, codes=(_striped(32, 4, 8, 16), _dense(32, 1, 4)), dmin=2),
    BlockType("Q2_K", 256, 84, d=80, codes=(_striped(256, 2, 16, 32),),
              scales=(_spaced(16, 4, 0),), mins=(_spaced(16, 4, 0, shift=4),), dmin=82),
    BlockType("Q3_K", 256, 110, d=108, codes=(_striped(256, 2, 32, 32), _striped(256, 1, 0, 32)), zero=4,
              scales=(_striped(16, 4, 96, 8), _striped(16, 2, 104, 4)), scale_base=-32),
    BlockType("Q4_K", 256, 144, d=0, codes=(_striped(256, 4, 16, 32),), scales=_K_SCALES, mins=_K_MINS, dmin=2),
    BlockType("Q5_K", 256, 176, d=0, codes=(_striped(256, 4, 48, 32), _striped(256, 1, 16, 32)),
              scales=_K_SCALES, mins=_K_MINS, dmin=2),
    BlockType("Q6_K", 256, 210, d=208, codes=(_striped(256, 4, 0, 64), _striped(256, 2, 128, 32)), zero=32,
              scales=(_spaced(16, 8, 192),)),
    BlockType("IQ4_NL", 32, 18, d=0, codes=(_striped(32, 4, 2, 16),), table=_IQ4_LEVELS, zero=128),
    BlockType("IQ4_XS", 256, 136, d=0, codes=(_striped(256, 4, 8, 16),), table=_IQ4_LEVELS, zero=128,
              scales=(_dense(8, 4, 4), _dense(8, 2, 2)), scale_base=-32),
    BlockType("MXFP4", 32, 17, d=0, codes=(_striped(32, 4, 1, 16),), table=_FP4_LEVELS, zero=12, d_bytes=1),
    _grid("IQ2_XXS", 66, (_bits(32, 8, lambda i: (2 + i // 4 * 8 + i % 4, 0)),),
          _sevens(lambda i: 48 + i // 4 * 64 + i % 4 * 7), _spaced(8, 4, 9, 8, 4), zero=43, d_factor=1 / 8),
    _grid("IQ2_XS", 74, (_spaced(32, 8, 2, 2), _spaced(32, 1, 3, 2)),
          _sevens(lambda i: 25 + i * 16), _dense(16, 4, 66), zero=43, d_factor=1 / 8),
    _grid("IQ2_S", 82, (_spaced(32, 8, 2), _dense(32, 2, 66)),
          (_spaced(32, 8, 34),), _dense(16, 4, 74), zero=43, d_factor=1 / 8),
    _grid("IQ3_XXS", 98, (_spaced(64, 8, 2),),
          _sevens(lambda i: 528 + i // 4 * 32 + i % 4 * 7), _spaced(8, 4, 69, 4, 4), zero=62, d_factor=1 / 4),
    _grid("IQ3_S", 110, (_spaced(64, 8, 2), _dense(64, 1, 66)),
          (_spaced(32, 8, 74),), _dense(8, 4, 106), zero=15, d_factor=1),
)
# fmt: on
BLOCK_TYPES = {kind.name: kind for kind in _TYPES}

PACKED_TYPES = (*FLOAT_BYTES, *BLOCK_TYPES)  # those that the back ends have kernels for
WIDENED_TYPES = ("IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0", "NVFP4")  # those that become F16 at load
NEWER_TYPES = {42: "Q2_0"}  # llama.cpp has these, and the gguf package does not
OTHER_QUANTIZATION = "Use another quantization of the model, such as Q4_K_M or Q8_0."


def packed_row_bytes(type_name: str, columns: int) -> int:
    if kind := BLOCK_TYPES.get(type_name):
        return columns // kind.values * kind.packed_bytes
    if type_name == FP8:
        return ROW_SCALE_BYTES + columns
    return columns * FLOAT_BYTES[type_name]
