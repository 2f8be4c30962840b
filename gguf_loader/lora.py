"""LoRA adapters. An adapted matrix W acts as `W + scale * B A`, and W itself stays as it is stored.

An adapter's tensors and scale join the opened model's own. So they reach the worker, and count in the identity.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from math import isfinite
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader.blocks import PACKED_TYPES
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import PickedRows, StoredTensor, TensorView, dequantize

_IN_ADAPTER = re.compile(r"(.+)\.lora_[ab]")
_IN_MODEL = re.compile(r"(.+)\.lora_[ab]\.\d+")  # ends with the adapter's number


class Adapter(NamedTuple):
    path: Path
    scale: float = 1


def add_adapters(file: ModelFile, adapters: Sequence[Adapter]) -> None:
    """An adapter with a scale of 0 is checked, and then left out."""
    number = 0
    for path, scale in adapters:
        adapter = ModelFile.open(path)
        _check_metadata(adapter, file)
        _check_tensors(adapter, file)
        if scale == 0:
            continue
        file.metadata[_key(file, number, "scale")] = float(scale)
        file.metadata[_key(file, number, "alpha")] = adapter.value("adapter.lora.alpha", float, 0.0)
        file.tensors.update({f"{name}.{number}": tensor for name, tensor in adapter.tensors.items()})
        number += 1


def adapted_name(name: str) -> str | None:
    """The name of the matrix that one of a model's tensors adapts, if it came from an adapter."""
    match = _IN_MODEL.fullmatch(name)
    return match[1] if match else None


def cannot_adapt(path: Path, name: str) -> BadInput:
    return BadInput(
        f"{path} adapts {name:.80}. Only dense projections can be adapted, not embeddings, norms, convolutions, "
        "routed experts or other stacked matrices. Merge the adapter into the model instead."
    )


def _key(file: ModelFile, number: int, name: str) -> str:
    return f"{file.architecture}.lora.{number}.{name}"


def _check_metadata(adapter: ModelFile, file: ModelFile) -> None:
    path = adapter.path
    for key, wanted in (("general.type", "adapter"), ("adapter.type", "lora")):
        if (found := adapter.value(key, str, "")) != wanted:
            raise BadInput(
                f"{path} is not a LoRA adapter: its {key} is {found!r:.40}, not {wanted!r}. "
                "llama.cpp's convert_lora_to_gguf.py makes one."
            )
    if adapter.architecture != file.architecture:
        raise BadInput(
            f"{path} is an adapter for {adapter.architecture:.60}, but {file.path} is a {file.architecture:.60} model. "
            "Use the model that it was trained on."
        )
    if adapter.metadata.get("adapter.alora.invocation_tokens"):
        raise BadInput(f"{path} is an activated LoRA (aLoRA), which is not supported. Use a plain LoRA adapter.")
    if not isfinite(alpha := adapter.value("adapter.lora.alpha", float, 0.0)):
        raise BadInput(f"{path} has an adapter.lora.alpha of {alpha}. Convert it again.")


def _check_tensors(adapter: ModelFile, file: ModelFile) -> None:
    path = adapter.path
    if not adapter.tensors:
        raise BadInput(f"{path} holds no tensors. Convert it again.")
    for tensor in adapter.tensors.values():
        match = _IN_ADAPTER.fullmatch(tensor.name)
        if not match:
            raise cannot_adapt(path, tensor.name)
        if tensor.type not in PACKED_TYPES:
            raise BadInput(f"{path}: {tensor.name:.80} has the type {tensor.type}. Convert it to F16 or F32.")
        _check_pair(adapter, file, match[1])


def _check_pair(adapter: ModelFile, file: ModelFile, name: str) -> None:
    path, remedy = adapter.path, "Use the model that it was trained on."
    matrix = file.tensors.get(name)
    if matrix is None:
        raise BadInput(f"{path} adapts {name:.80}, which {file.path} does not have. {remedy}")
    if len(matrix.shape) > 2 or name.endswith(("token_embd.weight", "_norm.weight")):
        raise cannot_adapt(path, name)
    a, b = (adapter.tensors.get(f"{name}.lora_{half}") for half in "ab")
    if a is None or b is None:
        raise BadInput(f"{path} has only one of lora_a and lora_b for {name}. Convert it again.")
    rank = a.rows
    if not rank or (a.shape, b.shape) != ((rank, matrix.shape[-1]), (matrix.rows, rank)):
        raise BadInput(
            f"{path} does not fit {file.path}: {name} has shape {matrix.shape}, "
            f"but its lora_b is {b.shape} and its lora_a is {a.shape}. {remedy}"
        )


def _floats(tensor: StoredTensor, first: int, rows: int) -> NDArray[np.float32]:
    return dequantize(tensor.read_rows(first, rows), tensor.type)


@dataclass(frozen=True)
class _JoinedA(TensorView):
    """The A of each adapter, one below the other, and then rows of zeros."""

    parts: tuple[StoredTensor, ...]

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        values = np.zeros(self.shape, np.float32)
        joined = np.concatenate([_floats(part, 0, part.rows) for part in self.parts])
        values[: len(joined)] = joined
        return values[first : first + count].view(np.uint8)


@dataclass(frozen=True)
class _JoinedB(TensorView):
    """The B of each adapter times its scale, side by side, and then columns of zeros."""

    parts: tuple[StoredTensor, ...]
    scales: tuple[float, ...]

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        values = np.zeros((count, self.shape[1]), np.float32)
        scaled = [scale * _floats(part, first, count) for part, scale in zip(self.parts, self.scales, strict=True)]
        joined = np.concatenate(scaled, axis=1)
        values[:, : joined.shape[1]] = joined
        return values.view(np.uint8)


def factors(file: ModelFile, matrix: StoredTensor, alignment: int) -> tuple[StoredTensor, StoredTensor] | None:
    """A and the scaled B for a matrix of the file, or for a view of its rows. None if no adapter changes it.

    All adapters are joined into one float32 pair, whose rank is padded to a multiple of `alignment`.
    """
    name, a_parts, b_parts, scales = matrix.name, [], [], []
    for number in takewhile(lambda number: _key(file, number, "scale") in file.metadata, count()):
        if a := file.tensors.get(f"{name}.lora_a.{number}"):
            scale, alpha = (file.value(_key(file, number, key), float) for key in ("scale", "alpha"))
            a_parts.append(a)
            b_parts.append(file.tensor(f"{name}.lora_b.{number}", None, a.rows))
            scales.append(scale * alpha / a.rows if alpha else scale)
    if not a_parts:
        return None
    whole, rank = file.tensors[name], sum(part.rows for part in a_parts)
    rank += -rank % alignment
    a, b, columns = a_parts[0], b_parts[0], whole.shape[-1]
    joined_a = _JoinedA(a.name, "F32", (rank, columns), a.path, a.offset, 4 * columns, a, tuple(a_parts))
    joined_b = _JoinedB(b.name, "F32", (whole.rows, rank), b.path, b.offset, 4 * rank, b, tuple(b_parts), tuple(scales))
    return joined_a, _same_rows(joined_b, matrix, whole)


def _same_rows(b: StoredTensor, view: StoredTensor, whole: StoredTensor) -> StoredTensor:
    """Take from `b` the rows that `view` takes from `whole`."""
    if isinstance(view, PickedRows):
        return _same_rows(b, view.source, whole).picked(view.run, view.within)
    first = (view.offset - whole.offset) // whole.row_bytes
    return b.picked(b.rows, range(first, first + view.rows))
