"""Repacks weights on the device into aligned planes. GGUF's own block sizes would force narrow loads.

Rows are padded to whole panels. Planes are [panel, step, row, word], so a program reads one stretch of memory. Bits
`16h + w*s` and up of a word are a w-bit piece of its code `2s + h`, so one shift and one mask make two float16 values.
Scales, mins, d and dmin are [panel, group or block, row]. A float matrix is one plane of numbers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gguf_loader.blocks import BLOCK_TYPES, Bits, BlockType, Field
from gguf_loader.header import StoredTensor
from runtime.backends.backend import ceil_div, round_up
from runtime.backends.cuda.tiles import PANEL

_PIECE_VALUES = 1 << 24  # repacked at a time
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Planes(NamedTuple):
    """A type that lacks one of these repeats another in its place."""

    low: Tensor
    high: Tensor
    scales: Tensor
    mins: Tensor
    d: Tensor
    dmin: Tensor


def layout_of(type_name: str) -> dict[str, int]:
    """The constants that tell a kernel how to unpack this type."""
    kind = BLOCK_TYPES.get(type_name)
    if kind is None:
        return dict.fromkeys(("LOW", "HIGH", "ZERO", "GROUP", "BLOCK", "MINS"), 0)
    low, high = (*kind.planes, 0)[:2]
    sizes = {"GROUP": kind.group_values, "BLOCK": kind.values}
    return {"LOW": low, "HIGH": high, "ZERO": kind.zero, "MINS": int(bool(kind.mins)), **sizes}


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


def _quantized(blocks: Tensor, kind: BlockType, step_columns: int) -> dict[str, Tensor]:
    parts = {}
    for name, piece in zip(("low", "high"), kind.codes, strict=False):
        codes = (_bits(blocks, piece) ^ kind.flip).int().unflatten(1, (-1, 32 // piece.width))
        index = torch.arange(codes.shape[-1], dtype=torch.int32, device=blocks.device)
        words = (codes << index // 2 * piece.width + index % 2 * 16).sum(-1, dtype=torch.int32)
        parts[name] = _panels(words, step_columns * piece.width // 32)
    for name, field in (("scales", kind.scales), ("mins", kind.mins)):
        if field:
            parts[name] = _panels(_numbers(blocks, field).view(torch.int8), 1)
    for name, offset in (("d", kind.d), ("dmin", kind.dmin))[: 1 + bool(kind.mins)]:
        parts[name] = _panels(blocks[..., offset : offset + 2].flatten(1).contiguous().view(torch.float16), 1)
    return parts
