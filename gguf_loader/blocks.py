"""Where each quantized GGUF type keeps its bits.

The types are described as data, so each back end needs one repacker and one kernel family for all of them.
A value is `d * scale * (code - zero) - dmin * min`, where `scale` and `min` belong to a group within the block.
"""

from collections.abc import Callable
from dataclasses import dataclass

FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True)
class Bits:
    """Some bits of each number in a list: those of number i start at bit `shifts[i]` of byte `offsets[i]`."""

    width: int
    offsets: tuple[int, ...]
    shifts: tuple[int, ...]


Field = tuple[Bits, ...]  # the pieces of a list of numbers, lowest bits first


@dataclass(frozen=True)
class BlockType:
    name: str
    values: int  # in a block
    nbytes: int
    d: int  # byte offset of a float16
    codes: Field
    zero: int = 0
    flip: int = 0  # XORed into the stored codes, which makes signed ones unsigned
    scales: Field = ()  # signed bytes
    mins: Field = ()
    dmin: int = 0  # byte offset of a float16, if there are mins

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the pieces of a code."""
        return tuple(piece.width for piece in self.codes)

    @property
    def bits(self) -> int:
        return sum(self.planes)

    @property
    def groups(self) -> int:
        return len(self.scales[0].offsets) if self.scales else 1

    @property
    def group_values(self) -> int:
        return self.values // self.groups


def _bits(count: int, width: int, place: Callable[[int], tuple[int, int]]) -> Bits:
    offsets, shifts = zip(*map(place, range(count)), strict=True)
    return Bits(width, offsets, shifts)


def _bytes(count: int, start: int) -> Bits:
    return _bits(count, 8, lambda i: (start + i, 0))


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
_Q5_K_CODES = (_striped(256, 4, 48, 32), _striped(256, 1, 16, 32))
_Q6_K_CODES = (_striped(256, 4, 0, 64), _striped(256, 2, 128, 32))

BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("Q8_0", 32, 34, d=0, codes=(_bytes(32, 2),), zero=128, flip=128),
        BlockType("Q4_0", 32, 18, d=0, codes=(_striped(32, 4, 2, 16),), zero=8),
        BlockType("Q5_0", 32, 22, d=0, codes=(_striped(32, 4, 6, 16), _striped(32, 1, 2, 1)), zero=16),
        BlockType("Q4_K", 256, 144, d=0, codes=(_striped(256, 4, 16, 32),), scales=_K_SCALES, mins=_K_MINS, dmin=2),
        BlockType("Q5_K", 256, 176, d=0, codes=_Q5_K_CODES, scales=_K_SCALES, mins=_K_MINS, dmin=2),
        BlockType("Q6_K", 256, 210, d=208, codes=_Q6_K_CODES, zero=32, scales=(_bytes(16, 192),)),
    )
}

WEIGHT_TYPES = (*FLOAT_BYTES, *BLOCK_TYPES)
