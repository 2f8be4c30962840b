"""Finds the text model's tensors in a checkpoint's files, and reads them a piece at a time."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from longdraft.gguf_loader.conversion.shard_index import weight_files

EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")

_PREFIX = re.compile(r"(?:model\.|language_model\.|backbone\.)*")
_BESIDE_LANGUAGE_MODEL = ("lm_head.", "mtp.")


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, index: int | slice = slice(None)) -> Tensor:
        """The file is mapped anew for each read, so that its pages don't pile up in the process."""
        with safe_open(self.path, "pt") as shard:
            tensor: Tensor = shard.get_slice(self.key)[index] if self.shape else shard.get_tensor(self.key)
        return tensor


@dataclass(frozen=True)
class Joined(Stored):
    """Matrices that read as one: each below the one before, or else side by side."""

    parts: tuple[Stored, ...]
    axis: int

    @classmethod
    def of(cls, parts: Sequence[Stored], axis: int) -> "Joined":
        first = parts[0]
        if any(
            (len(part.shape), part.shape[1 - axis], part.dtype) != (2, first.shape[1 - axis], first.dtype)
            for part in parts
        ):
            raise ValueError(f"{first.key} does not fit the tensors that it is joined with")
        length = sum(part.shape[axis] for part in parts)
        shape = (first.shape[0], length) if axis else (length, first.shape[1])
        return cls(first.path, first.key, shape, first.dtype, tuple(parts), axis)

    def read(self, index: int | slice = slice(None)) -> Tensor:
        assert isinstance(index, slice)
        if self.axis:
            return torch.cat([part.read(index) for part in self.parts], 1)
        pieces, (start, stop, _) = [], index.indices(self.shape[0])
        for part in self.parts:
            if start < part.shape[0] and stop > 0:
                pieces.append(part.read(slice(max(start, 0), min(stop, part.shape[0]))))
            start, stop = start - part.shape[0], stop - part.shape[0]
        return torch.cat(pieces)


def text_names(keys: Collection[str]) -> dict[str, str]:
    """The keys by their names after `model.`. Image and audio towers are left out."""
    is_wrapped = any("language_model." in key for key in keys)
    names = {}
    for key in keys:
        name = _PREFIX.sub("", key, count=1)
        is_text = not is_wrapped or "language_model." in key or name.startswith(_BESIDE_LANGUAGE_MODEL)
        if is_text and not name.endswith("rotary_emb.inv_freq"):
            names[name] = key
    return names


def text_tensors(folder: Path) -> dict[str, Stored]:
    """The tensors by their `text_names`, in the order of the files."""
    found = {}
    for name in weight_files(folder, os.listdir(folder)):
        with safe_open(folder / name, "pt") as shard:
            for key in sorted(shard.keys()):
                view = shard.get_slice(key)
                found[key] = Stored(folder / name, key, tuple(view.get_shape()), view.get_dtype())
    return {name: found[key] for name, key in text_names(found).items()}


def read_mxfp4(blocks: Stored, scales: Stored, expert: int) -> Tensor:
    """One expert's rows as GGUF's blocks: a scale, then 16 bytes of codes. No value changes.

    A checkpoint's byte i holds codes 2i and 2i + 1. GGUF's holds codes i and i + 16.
    """
    pairs = blocks.read(expert)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return torch.cat([scales.read(expert)[..., None], codes[..., :16] | codes[..., 16:] << 4], -1).flatten(-2)
