"""Repacks weights on the device into aligned planes. GGUF's own block sizes would force narrow loads.

Rows are padded to whole panels, and every plane is [panel, tile, ...], so a program reads one stretch of each.

| plane | a tile's order |
|---|---|
| codes | [run of 32 columns, row, word]. A warp then reads its words from shared memory with no bank conflict. |
| scales, mins, d, dmin; a grid type's codes and signs | [number, row], filling words from the lowest bits up |
| an F32, F16 or BF16 matrix | [row, column] |

Bits `16h + w*s` and up of a word of codes are a w-bit piece of its code `2s + h`, so one shift and one mask make two
float16 values. A table type's codes fill a word in order instead.

FP8 has a plane of 8-bit codes. In FP8 and NVFP4, the plane d is [panel, row]: the float32 scales of `ScaledRows`.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from longdraft.gguf_loader.blocks import (
    BLOCK_TYPES,
    FLOAT_BYTES,
    FP8,
    ROW_SCALE_BYTES,
    ROW_SCALED_TYPES,
    Bits,
    BlockType,
    Field,
    width_of,
)
from longdraft.runtime.backends.cuda.tiles import PANEL, Tiles
from longdraft.runtime.backends.sizes import round_up

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Planes(NamedTuple):
    """A type that lacks one of these repeats another in its place."""

    low: Tensor
    high: Tensor
    signs: Tensor
    scales: Tensor
    mins: Tensor
    d: Tensor
    dmin: Tensor


@dataclass(frozen=True)
class Format:
    """The constants that tell a kernel how to unpack a weight. F32, F16 and BF16 have only the first four."""

    name: str
    step: int  # columns in a tile
    tile_elements: int  # in one tile of the first plane
    tensor_cores: bool
    low: int = 0  # bits of a code in the first plane
    high: int = 0  # and in the second
    zero: int = 0
    has_table: bool = False
    level_words: tuple[int, ...] = ()  # a table type's 16 levels, as the bytes of four int32
    grid_values: int = 0  # how many values a grid type's code stands for
    group: int = 0
    block: int = 0
    d_bits: int = 0
    scale_bits: int = 0
    scale_step: int = 0
    scale_base: int = 0
    d_factor: float = 0
    mins: bool = False
    dmin: bool = False
    is_fp8: bool = False
    has_signs: bool = False
    code_shift: int = 0
    float_scales: bool = False
    has_row_scales: bool = False

    @classmethod
    def of(cls, type_name: str, columns: int, tiles: Tiles) -> "Format":
        step, tensor_cores = tiles.step_columns(type_name, columns), tiles.uses_tensor_cores(type_name)
        if type_name == FP8:
            return cls(type_name, step, PANEL * step // 4, tensor_cores, low=8, is_fp8=True, has_row_scales=True)
        kind = BLOCK_TYPES.get(type_name)
        if kind is None:
            return cls(type_name, step, PANEL * step, tensor_cores)
        low, high = (*kind.planes, 0)[:2]
        return cls(
            type_name,
            step,
            PANEL * step // kind.code_values * low // 32,
            tensor_cores,
            low,
            high,
            kind.zero,
            has_table=bool(kind.table),
            level_words=struct.unpack("<4i", bytes(kind.table)) if kind.table else (),
            grid_values=kind.code_values if kind.is_grid else 0,
            group=min(kind.group_values, 32),  # the narrowest tile. A larger block's d is read for each part of it.
            block=kind.values,
            d_bits=8 * kind.d_bytes,
            scale_bits=kind.scale_bits,
            scale_step=kind.scale_step,
            scale_base=kind.scale_base,
            d_factor=kind.d_factor,
            mins=bool(kind.mins),
            dmin=bool(kind.dmin),
            has_signs=bool(kind.signs),
            code_shift=kind.code_shift,
            float_scales=kind.float_scales,
            has_row_scales=type_name in ROW_SCALED_TYPES,
        )


@dataclass(frozen=True)
class Formats:
    """Those of one launch. Triton takes an object as a constant, but not a tuple of objects."""

    each: tuple[Format, ...]


def codebook(type_name: str) -> Tensor:
    """The values that a grid type's codes stand for, before any signs, as pairs of float16. Others get one pair."""
    kind, values = BLOCK_TYPES.get(type_name), [0, 0]
    if kind and kind.is_grid:
        values = [each if kind.signs else each - kind.zero for each in kind.grid]
    return torch.tensor(values, dtype=torch.float16).view(torch.int32)


def plane_sizes(kind: Format, columns: int) -> dict[str, int]:
    """The bytes that one panel takes in each plane that the type has."""
    if kind.is_fp8:
        return {"low": PANEL * round_up(columns, kind.step), "d": PANEL * ROW_SCALE_BYTES}
    block = BLOCK_TYPES.get(kind.name)
    if block is None:
        return {"low": PANEL * round_up(columns, kind.step) * FLOAT_BYTES[kind.name]}
    bits = {
        "low": columns // block.code_values * kind.low,
        "high": columns // block.code_values * kind.high,
        "signs": columns if block.signs else 0,
        "scales": columns // kind.group * kind.scale_bits,
        "mins": columns // kind.group * kind.scale_bits if kind.mins else 0,
        "d": 8 * ROW_SCALE_BYTES if kind.has_row_scales else columns // kind.block * kind.d_bits,
        "dmin": columns // kind.block * kind.d_bits if kind.dmin else 0,
    }
    return {name: PANEL * count // 8 for name, count in bits.items() if count}


def kernel_planes(kind: Format, planes: dict[str, Tensor]) -> Planes:
    """The planes as kernels take them: as words, or as a float type's numbers."""
    dtype = _FLOATS.get(kind.name, torch.int32)
    return Planes(*(planes.get(name, planes["low"]).view(dtype) for name in Planes._fields))


def _tiled(rows: Tensor, per_tile: int) -> Tensor:
    """From [row, number] to [panel, tile, row, number]."""
    return rows.unflatten(0, (-1, PANEL)).unflatten(2, (-1, per_tile)).transpose(1, 2)


def _in_pairs(codes: Tensor, width: int) -> Tensor:
    """Order tiled codes so that a word's even codes go to its low half, and the odd ones to its high half."""
    return codes.unflatten(3, (-1, 16 // width, 2)).transpose(4, 5)


class Repacker:
    """Repacks rows with torch ops that never wait for the device: the index vectors are uploaded only once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._vectors: dict[tuple[tuple[int, ...], torch.dtype], Tensor] = {}

    def repack(self, raw: Tensor, kind: Format, planes: dict[str, Tensor]) -> None:
        """Fill the bytes of some panels' planes, from the file's bytes for their rows. Missing rows become zeros."""
        if len(raw) % PANEL:
            raw = pad(raw, (0, 0, 0, -len(raw) % PANEL))
        for name, plane in planes.items():
            packed = self._plane(name, raw, kind)
            plane.view(packed.shape).copy_(packed)

    def _plane(self, name: str, raw: Tensor, kind: Format) -> Tensor:
        if kind.has_row_scales:
            if name == "d":
                return raw[:, :ROW_SCALE_BYTES]
            raw = raw[:, ROW_SCALE_BYTES:]
        if kind.is_fp8:
            return _in_pairs(_tiled(pad(raw, (0, -raw.shape[1] % kind.step)), 32), 8)
        block = BLOCK_TYPES.get(kind.name)
        if block is None:
            tile_bytes = kind.step * FLOAT_BYTES[kind.name]
            return _tiled(pad(raw, (0, -raw.shape[1] % tile_bytes)), tile_bytes)
        blocks = raw.unflatten(1, (-1, block.nbytes))
        if name == "d":
            return _tiled(self._numbers(blocks, block.d_field), block.d_bytes)
        if name == "dmin":
            return _tiled(blocks[..., block.dmin : block.dmin + 2].flatten(1), 2)
        if name in ("scales", "mins"):
            numbers = self._numbers(blocks, block.scales if name == "scales" else block.mins)
            return self._packed(_tiled(numbers, 1), kind.scale_bits)
        if name == "signs":
            return _tiled(self._signs(blocks, block), 1)
        plane = block.plane_fields[0 if name == "low" else 1]
        codes, width = self._numbers(blocks, plane), width_of(plane)
        if block.flip:
            codes ^= block.flip
        if block.is_grid:
            return self._packed(_tiled(codes, 1), width)
        codes = _tiled(codes, 32)
        if not block.table:
            codes = _in_pairs(codes, width)
        return self._packed(codes, width)

    def _signs(self, blocks: Tensor, block: BlockType) -> Tensor:
        signs = self._numbers(blocks, block.signs)
        if width_of(block.signs) == 7:
            for piece in block.signs:
                signs ^= self._bits(blocks, piece) << 7
        return signs

    def _vector(self, values: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (values, dtype) not in self._vectors:
            self._vectors[values, dtype] = torch.tensor(values, dtype=dtype, device=self._device)
        return self._vectors[values, dtype]

    def _bits(self, blocks: Tensor, piece: Bits) -> Tensor:
        numbers = blocks.index_select(2, self._vector(piece.offsets, torch.int64))
        if any(piece.shifts):
            numbers >>= self._vector(piece.shifts, torch.uint8)
        if piece.width < 8:
            numbers &= (1 << piece.width) - 1
        return numbers.flatten(1)

    def _numbers(self, blocks: Tensor, field: Field) -> Tensor:
        low = self._bits(blocks, field[0])
        return low | self._numbers(blocks, field[1:]) << field[0].width if field[1:] else low

    def _packed(self, numbers: Tensor, width: int) -> Tensor:
        """Fill bytes with numbers of `width` bits, from the lowest bits up."""
        if width == 8:
            return numbers
        shifts = self._vector(tuple(range(0, 8, width)), torch.uint8)
        return (numbers.reshape(-1, len(shifts)) << shifts).sum(-1, dtype=torch.uint8)
