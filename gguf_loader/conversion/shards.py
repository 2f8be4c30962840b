"""Finds the text model's tensors in a checkpoint's files, and reads them a piece at a time."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

_SHARDS = "model*.safetensors"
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
            tensor: Tensor = shard.get_slice(self.key)[index]
        return tensor


def _shards(folder: Path) -> list[Path]:
    paths, index = sorted(folder.glob(_SHARDS)), folder / "model.safetensors.index.json"
    if index.exists() and folder / "model.safetensors" not in paths:
        for name in set(json.loads(index.read_bytes())["weight_map"].values()):
            if Path(name).match(_SHARDS) and folder / name not in paths:
                raise ValueError(f"{name} is missing")
    return paths


def text_tensors(folder: Path) -> dict[str, Stored]:
    """The tensors by their names after `model.`, in the order of the files. Image and audio towers are left out."""
    found = []
    for path in _shards(folder):
        with safe_open(path, "pt") as shard:
            for key in sorted(shard.keys()):
                view = shard.get_slice(key)
                found.append(Stored(path, key, tuple(view.get_shape()), view.get_dtype()))
    is_wrapped = any("language_model." in stored.key for stored in found)
    tensors = {}
    for stored in found:
        name = _PREFIX.sub("", stored.key, count=1)
        is_text = not is_wrapped or "language_model." in stored.key or name.startswith(_BESIDE_LANGUAGE_MODEL)
        if is_text and not name.endswith("rotary_emb.inv_freq"):
            tensors[name] = stored
    return tensors


def read_mxfp4(blocks: Stored, scales: Stored, expert: int) -> Tensor:
    """One expert's rows as GGUF's blocks: a scale, then 16 bytes of codes. No value changes.

    A checkpoint's byte i holds codes 2i and 2i + 1. GGUF's holds codes i and i + 16.
    """
    pairs = blocks.read(expert)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return torch.cat([scales.read(expert)[..., None], codes[..., :16] | codes[..., 16:] << 4], -1).flatten(-2)
