"""Repacks weights on the device into aligned planes. GGUF's own block sizes would force narrow loads.

Rows are padded to whole panels. Planes are [panel, step, row, word], so a program reads one stretch of memory. Bits
`16h + w*s` and up of a word are a w-bit piece of its code `2s + h`, so one shift and one mask make two float16 values.
All else is [panel, index, row], with small numbers filling bytes from the lowest bits up: scales, mins, d, dmin, and a
grid type's codes and signs. A float matrix is one plane of numbers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gguf_loader.blocks import BLOCK_TYPES, Bits, BlockType, Field, width_of
from gguf_loader.tensors import StoredTensor
from runtime.backends.cuda.tiles import PANEL
from runtime.backends.sizes import ceil_div, round_up

_PIECE_VALUES = 1 << 23  # repacked at a time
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
    """The constants that tell a kernel how to unpack a type. Those of a float type are all zero."""

    low: int = 0
    high: int = 0
    zero: int = 0
    looked_up: int = 0  # how many values a code looks up
    group: int = 0
    block: int = 0
    scale_bits: int = 0
    scale_step: int = 0
    scale_base: int = 0
    d_factor: float = 0
    mins: bool = False
    dmin: bool = False

    @classmethod
    def of(cls, type_name: str) -> "Format":
        kind = BLOCK_TYPES.get(type_name)
        if kind is None:
            return cls()
        low, high = (*kind.planes, 0)[:2]
        looked_up = kind.code_values * bool(kind.table or kind.signs)
        scales = kind.scale_bits, kind.scale_step, kind.scale_base, kind.d_factor
        return cls(
            low, high, kind.zero, looked_up, kind.group_values, kind.values, *scales, bool(kind.mins), bool(kind.dmin)
        )


def lookup_table(type_name: str) -> Tensor:
    """What the codes of a table type or a grid type stand for, with the zero point taken off."""
    kind = BLOCK_TYPES.get(type_name)
    values = [] if kind is None else list(kind.grid) if kind.signs else [level - kind.zero for level in kind.table]
    return torch.tensor(values or [0], dtype=torch.float16)


def repack(tensor: StoredTensor, step_columns: int, device: torch.device) -> Planes:
    piece = round_up(ceil_div(_PIECE_VALUES, tensor.shape[-1]), PANEL)
    whole: dict[str, Tensor] = {}
    for first in range(0, tensor.rows, piece):
        raw = torch.from_numpy(tensor.read_rows(first, min(piece, tensor.rows - first))).to(device)
        raw = torch.nn.functional.pad(raw, (0, 0, 0, -len(raw) % PANEL))
        if kind := BLOCK_TYPES.get(tensor.type):
            parts = _quantized(raw.unflatten(1, (-1, kind.nbytes)), kind, step_columns)
        else:
            numbers = torch.nn.functional.pad(raw.view(_FLOATS[tensor.type]), (0, -tensor.shape[-1] % step_columns))
            parts = {"low": _panels(numbers, step_columns)}
        for name, part in parts.items():
            if name not in whole:
                whole[name] = part.new_empty((ceil_div(tensor.rows, PANEL), *part.shape[1:]))
            whole[name][first // PANEL : first // PANEL + len(part)] = part
    return Planes(*(whole.get(name, whole["low"]) for name in Planes._fields))


def _panels(matrix: Tensor, per_step: int) -> Tensor:
    return matrix.unflatten(0, (-1, PANEL)).unflatten(2, (-1, per_step)).transpose(1, 2)


def _bits(blocks: Tensor, piece: Bits) -> Tensor:
    offsets = torch.tensor(piece.offsets, device=blocks.device)
    shifts = torch.tensor(piece.shifts, dtype=torch.uint8, device=blocks.device)
    return (blocks.index_select(2, offsets) >> shifts & (1 << piece.width) - 1).flatten(1)


def _numbers(blocks: Tensor, field: Field) -> Tensor:
    low = _bits(blocks, field[0])
    return low | _numbers(blocks, field[1:]) << field[0].width if field[1:] else low


def _lines(numbers: Tensor, width: int) -> Tensor:
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=numbers.device)
    return _panels((numbers.unflatten(1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8), 1)


def _plane(codes: Tensor, width: int, step_columns: int) -> Tensor:
    index = torch.arange(32 // width, dtype=torch.int32, device=codes.device)
    shifted = codes.int().unflatten(1, (-1, len(index))) << index // 2 * width + index % 2 * 16
    return _panels(shifted.sum(-1, dtype=torch.int32), step_columns * width // 32)


def _quantized(blocks: Tensor, kind: BlockType, step_columns: int) -> dict[str, Tensor]:
    parts = {}
    for name, piece in zip(("low", "high"), kind.codes, strict=False):
        codes = _bits(blocks, piece) ^ kind.flip
        parts[name] = _lines(codes, piece.width) if kind.signs else _plane(codes, piece.width, step_columns)
    if kind.signs:
        signs = _numbers(blocks, kind.signs)
        if width_of(kind.signs) == 7:
            for piece in kind.signs:
                signs ^= _bits(blocks, piece) << 7
        parts["signs"] = _lines(signs, 8)
    for name, field in (("scales", kind.scales), ("mins", kind.mins)):
        if field:
            parts[name] = _lines(_numbers(blocks, field), kind.scale_bits)
    for name, offset in (("d", kind.d), ("dmin", kind.dmin))[: 1 + bool(kind.dmin)]:
        stored = blocks[..., offset : offset + kind.d_bytes].flatten(1).contiguous()
        parts[name] = _panels(stored.view(torch.float16) if kind.d_bytes == 2 else stored, 1)
    return parts
