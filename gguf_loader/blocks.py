"""Where each quantized GGUF type keeps its bits.

The types are described as data, so each back end needs one repacker and one kernel family for all of them.
A value is `d * d_factor * scale * (level - zero) - dmin * min`, where `scale` and `min` belong to a group within the
block. A level is the code itself, or what the code looks up in a table or a grid.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

FP8 = "F8_E4M3"
FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, FP8: 1}
_NEWER_TYPE_IDS = {"Q2_0": 42, FP8: 43}  # llama.cpp has these types, and the gguf package does not
ROW_SCALED_TYPES = FP8, "NVFP4"  # these may come with a scale tensor, so each packed row starts with a float32 scale
ROW_SCALE_BYTES = 4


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
    d: int | Field  # a byte offset, or else where the bits of its bytes lie
    codes: Field
    zero: int = 0
    flip: int = 0  # XORed into the stored codes, which makes signed ones unsigned
    code_shift: int = 0  # a code is shifted left by this, to give its level
    table: tuple[int, ...] = ()  # the level of each 4-bit code
    signs: Field = ()  # a grid type's, eight to a number; if only seven are stored, the last makes their count even
    scales: Field = ()  # signed if they fill a byte
    float_scales: bool = False  # whether they are unsigned E4M3 numbers. Such a type has no d.
    scale_step: int = 1  # a scale is its stored number times this, plus the next
    scale_base: int = 0
    mins: Field = ()
    dmin: int = 0  # byte offset of a float16, or 0 for none. Without mins, it is added to every value.
    d_bytes: int = 2  # a float16, or the one byte e that stands for 2 ** (e - 128)
    d_factor: float = 1

    @property
    def is_grid(self) -> bool:
        return self.code_values > 1

    @property
    def plane_fields(self) -> tuple[Field, ...]:
        """The parts in which a code is repacked. A grid type has a byte, and all of its higher bits together."""
        if self.is_grid and len(self.codes) > 1:
            return self.codes[:1], self.codes[1:]
        return tuple((piece,) for piece in self.codes)

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of those parts."""
        return tuple(map(width_of, self.plane_fields))

    @property
    def d_field(self) -> Field:
        return (_spaced(self.d_bytes, 8, self.d),) if isinstance(self.d, int) else self.d

    @property
    def code_values(self) -> int:
        """How many values one code stands for: several in a grid type."""
        return self.values // len(self.codes[0].offsets)

    @property
    def grid(self) -> bytes:
        """What each code stands for: the levels, or, if the type has signs, their distances from `zero`."""
        source = getattr(quants, self.name)
        source.init_grid()
        if self.signs:
            return source.grid.astype("uint8").tobytes()
        # IQ1's values are -1, 0 and 1, plus an eighth. A code's highest bit makes that minus an eighth.
        return (8 * np.stack([source.grid + 1 / 8, source.grid - 1 / 8]) + self.zero).astype("uint8").tobytes()

    @property
    def highest_level(self) -> int:
        if self.is_grid:
            return 2 * self.zero
        return max(self.table) if self.table else 2 ** width_of(self.codes) - 1 << self.code_shift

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
        return 0 if not self.scales else 4 if width_of(self.scales) <= 4 else 8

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


def _straddling(count: int, width: int, place: Callable[[int], int]) -> Field:
    """Numbers that may straddle bytes. `place` gives the block's bit at which each starts."""
    starts = [place(i) for i in range(count)]
    return tuple(Bits(1, tuple((s + n) // 8 for s in starts), tuple((s + n) % 8 for s in starts)) for n in range(width))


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


def _grid(
    name: str, nbytes: int, codes: Field, signs: Field, scales: Field, zero: int, d_factor: float, d: int | Field = 0
) -> BlockType:
    """The stored scale s of these types stands for 2s + 1."""
    fields: dict[str, Any] = {"signs": signs, "scales": scales, "scale_step": 2, "scale_base": 1}
    return BlockType(name, 256, nbytes, d, codes, zero, d_factor=d_factor, **fields)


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
          _straddling(32, 7, lambda i: 48 + i // 4 * 64 + i % 4 * 7), (_spaced(8, 4, 9, 8, 4),),
          zero=43, d_factor=1 / 8),
    _grid("IQ2_XS", 74, (_spaced(32, 8, 2, 2), _spaced(32, 1, 3, 2)),
          _straddling(32, 7, lambda i: 25 + i * 16), (_dense(16, 4, 66),), zero=43, d_factor=1 / 8),
    _grid("IQ2_S", 82, (_spaced(32, 8, 2), _dense(32, 2, 66)),
          (_spaced(32, 8, 34),), (_dense(16, 4, 74),), zero=43, d_factor=1 / 8),
    _grid("IQ3_XXS", 98, (_spaced(64, 8, 2),),
          _straddling(32, 7, lambda i: 528 + i // 4 * 32 + i % 4 * 7), (_spaced(8, 4, 69, 4, 4),),
          zero=62, d_factor=1 / 4),
    _grid("IQ3_S", 110, (_spaced(64, 8, 2), _dense(64, 1, 66)),
          (_spaced(32, 8, 74),), (_dense(8, 4, 106),), zero=15, d_factor=1),
    _grid("IQ1_S", 50, (_spaced(32, 8, 2), *_straddling(32, 3, lambda i: 272 + i // 4 * 16 + i % 4 * 3),
                        _bits(32, 1, lambda i: (35 + i // 4 * 2, 7))),
          (), (_spaced(8, 3, 35, 2, 4),), zero=9, d_factor=1 / 8),
    _grid("IQ1_M", 56, (_spaced(32, 8, 0), _dense(32, 4, 32)),
          (), _straddling(16, 3, lambda i: 384 + i // 4 * 16 + i % 4 * 3), zero=9, d_factor=1 / 8,
          d=(_spaced(2, 4, 49, 4, 4), _spaced(2, 4, 51, 4, 4))),
    BlockType("Q1_0", 128, 18, d=0, codes=(_dense(128, 1, 2),), zero=1, code_shift=1),
    BlockType("Q2_0", 64, 18, d=0, codes=(_dense(64, 2, 2),), zero=1),
    BlockType("TQ2_0", 256, 66, d=64, codes=(_striped(256, 2, 0, 32),), zero=1),
    BlockType("NVFP4", 64, 36, d=0, codes=(_striped(64, 4, 4, 8),), table=_FP4_LEVELS, zero=12, d_bytes=0,
              scales=(_spaced(4, 8, 0),), float_scales=True),
)
# fmt: on
BLOCK_TYPES = {kind.name: kind for kind in _TYPES}

TYPE_IDS = {kind.name: kind.value for kind in GGMLQuantizationType} | _NEWER_TYPE_IDS
PACKED_TYPES = (*FLOAT_BYTES, *BLOCK_TYPES)  # those that the back ends have kernels for
WIDENED_TYPES = {"TQ1_0": "TQ2_0"}  # each is converted at load to the other, which holds its values exactly
OTHER_QUANTIZATION = "Use another quantization of the model, such as Q4_K_M or Q8_0."


def stored_row_bytes(type_name: str, columns: int) -> int:
    """In a file. Raises ValueError if the row is not made of whole blocks."""
    if kind := BLOCK_TYPES.get(type_name):
        values, nbytes = kind.values, kind.nbytes
    else:
        values, nbytes = (1, 1) if type_name == FP8 else GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    if columns % values:
        raise ValueError(f"a row of {columns:,} values is not made of whole {type_name} blocks")
    return columns // values * nbytes


def row_scale_bytes(type_name: str) -> int:
    return ROW_SCALE_BYTES if type_name in ROW_SCALED_TYPES else 0


def packed_row_bytes(type_name: str, columns: int) -> int:
    if kind := BLOCK_TYPES.get(type_name):
        return row_scale_bytes(type_name) + columns // kind.values * kind.packed_bytes
    return row_scale_bytes(type_name) + columns * FLOAT_BYTES[type_name]
