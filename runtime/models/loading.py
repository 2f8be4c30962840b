"""Hands a layer its tensors, checked against the shapes that it expects, and the memory that it works in.

A layer asks in the same way whether it is being loaded on a device or only counted, so the plan cannot miss anything.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader.blocks import WIDENED_TYPES
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.lora import factors
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor, WidenedTensor
from longdraft.runtime.backends.ops import Batch, KvCache, Lora, Ops, RopeAngles, Weight
from longdraft.runtime.backends.scratch import LinearSizes, OpSizes
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT
from longdraft.runtime.models.shape import checked_tensor

if TYPE_CHECKING:
    from torch import Tensor

    from longdraft.runtime.backends.backend import Backend
    from longdraft.runtime.models.ngram_table import NgramTable
    from longdraft.runtime.models.rope import Rope

Layer = Callable[[Ops, Batch], None]
Numbers = NDArray[Any]


@dataclass(frozen=True)
class OffloadedLayer:
    """A layer that runs on another device. Each pair is a buffer at home and its twin there. The last comes back."""

    layer: Layer
    backend: Backend
    batch: Batch
    sent: list[tuple[Tensor, Tensor]]
    offload_index: int | None = None  # its number in the stage's `ExpertOffload`, if the card works on it too


PlacedLayer = Layer | OffloadedLayer


class BatchKind(IntEnum):
    """The batches of a stage."""

    FED = 0  # all the rows of a step
    SCORED = 1  # those that get logits
    BLOCK = 2  # those that a draft head starts a draft from


@dataclass(frozen=True)
class StateSpec:
    """A matrix that outlasts a step."""

    columns: int
    rows: int = 0
    holds_a_step: bool = False  # whether it also has room for the widest step
    positions_per_row: int = 0  # if set, it grows with the context, and is paged
    is_ring: bool = False
    cached: bool = False  # whether it has the type of cached keys, and not float32
    halves: bool = False  # whether it is float16, whatever the type of cached keys


def tensor_name(name: str) -> str:
    """Most names in a file end in `.weight`, which the layers leave out."""
    return name if name.endswith((".bias", ".scale", "ssm_a", "ssm_d", "d2t", "conv_base")) else f"{name}.weight"


class Loader(ABC):
    def __init__(self, file: ModelFile) -> None:
        self.file, self.prefix, self.is_short = file, "", False

    def under(self, prefix: str, file: ModelFile | None = None) -> Self:
        """The same place, for the tensors whose names start with `prefix`."""
        other = copy.copy(self)
        other.file, other.prefix = file or self.file, prefix
        return other

    def short(self) -> Self:
        """The same place, with buffers of their own that hold only the scored rows."""
        other = copy.copy(self)
        other.is_short = True
        return other

    def full_name(self, name: str) -> str:
        return self.prefix + tensor_name(name)

    def has(self, name: str) -> bool:
        return self.full_name(name) in self.file.tensors

    def stored(self, name: str, *shape: int | None) -> StoredTensor:
        return checked_tensor(self.file, self.full_name(name), *shape)

    def matrix(self, name: str, rows: int, columns: int, biased: bool = False) -> Weight:
        return self.weight(self.stored(name, rows, columns), self.vector(f"{name}.bias", rows) if biased else None)

    def pair(self, fused: str, names: tuple[str, str], rows: list[int], columns: int) -> list[StoredTensor]:
        """Two matrices, which a file may keep stacked under a third name."""
        if self.has(fused):
            return self.stored(fused, sum(rows), columns).split(rows)
        return [self.stored(name, count, columns) for name, count in zip(names, rows, strict=True)]

    def one_row(self, name: str, columns: int) -> StoredTensor:
        """A matrix of one row, which some files store flat."""
        flat = self.has(name) and len(self.file.tensors[self.full_name(name)].shape) == 1
        stored = self.stored(name, columns) if flat else self.stored(name, 1, columns)
        return replace(stored, shape=(1, columns))

    def weight(self, tensor: StoredTensor, bias: Tensor | None = None) -> Weight:
        """For a stack, the caller must also `expect` the op that reads it."""
        lora = None
        if len(tensor.shape) == 2:
            self.expect(LinearSizes(loaded_type(tensor), tensor.shape[1]))
            lora = self._lora(tensor)
        return self._weight(WidenedTensor.of(tensor) if tensor.type in WIDENED_TYPES else tensor, bias, lora)

    def _lora(self, matrix: StoredTensor) -> Lora | None:
        pair = factors(self.file, matrix, ROW_ALIGNMENT)
        if pair is None:
            return None
        a, b = pair
        for factor in pair:
            self.expect(LinearSizes(factor.type, factor.shape[1]))
        # One `linear` can have several adapted weights. So each has its own buffer, which all layers share.
        reduced = self.rows(a.name.removeprefix(self.prefix), a.rows)
        return Lora(self._weight(a, None, None), self._weight(b, None, None), reduced)

    def vector(self, name: str, *shape: int, arrange: Callable[[Numbers], Numbers] = np.asarray) -> Tensor:
        """Float32 numbers, flattened once they are arranged."""
        tensor = self.stored(name, *shape)
        return self._vector(tensor, lambda: arrange(tensor.read_floats()).flatten())

    def stack_bias(self, name: str, count: int, rows: int) -> Tensor | None:
        """The biases of a stack of matrices, with padded rows."""
        padding = (0, 0), (0, -rows % ROW_ALIGNMENT)
        flat: Tensor | None = self.vector(name, count, rows, arrange=lambda x: np.pad(x, padding))
        return None if flat is None else flat.view(count, -1)[:, :rows]  # a dry run has no tensors

    def indices(self, name: str, *shape: int | None, below: int) -> Tensor:
        """Int32 numbers, flattened. Kernels follow them unchecked."""
        tensor = self.file.tensor(self.full_name(name), *shape)
        if tensor.type not in ("I32", "I64"):
            raise BadInput(f"{self.file.path}: {tensor.name} should hold integers, but its type is {tensor.type}.")

        def read() -> Numbers:
            values = tensor.read_rows(0, tensor.rows).view(np.int32 if tensor.type == "I32" else np.int64)
            if not 0 <= values.min() <= values.max() < below:
                raise BadInput(f"{self.file.path}: {tensor.name} is not within 0 to {below - 1}. Download it again.")
            return values.astype(np.int32).flatten()

        return self._vector(tensor, read)

    @abstractmethod
    def _weight(self, tensor: StoredTensor, bias: Tensor | None, lora: Lora | None) -> Any: ...

    @abstractmethod
    def _vector(self, tensor: StoredTensor, read: Callable[[], Numbers]) -> Any: ...

    @abstractmethod
    def constant(self, values: Numbers) -> Tensor:
        """A small vector that is not in the file."""

    @abstractmethod
    def filled(self, length: int, value: float) -> Tensor:
        """A vector of one number."""

    @abstractmethod
    def rows(self, name: str, columns: int, integers: bool = False, fill: float = 0) -> Tensor:
        """A buffer with a row for each token. The layers of a stage share those of one name and size."""

    @abstractmethod
    def looked_up(self, table: NgramTable) -> Tensor:
        """A buffer that the host fills with each row's embedding before a step."""

    @abstractmethod
    def rotation(self, rope: Rope) -> RopeAngles:
        """Angles that are worked out at the start of each step."""

    @abstractmethod
    def cache(self, heads: int, kv_heads: int, head_size: int, window: int = 0) -> KvCache:
        """The KV cache of the layer that the prefix names. With a window, it does not grow with the context."""

    @abstractmethod
    def shared_cache(self, owner: str, heads: int, kv_heads: int, head_size: int, window: int = 0) -> KvCache:
        """The cache of the layer with the prefix `owner`, for a later layer to read.

        Any exact copies are the reader's own, since the owner has moved its ring past the step's first rows by then.
        """

    @abstractmethod
    def memory(self, name: str, kind: StateSpec) -> Tensor:
        """The state of this name in the layer that the prefix names: [slot, row, column], or a paged matrix."""

    @abstractmethod
    def batch(self, which: BatchKind) -> Batch: ...

    @abstractmethod
    def movable(
        self, index: int, load: Callable[[Loader], Layer], sent: Callable[[Loader], list[Tensor]]
    ) -> PlacedLayer:
        """The experts of a layer, which may be kept on the CPU. They read what is sent, and change the last of it."""

    def expect(self, op: OpSizes) -> None:  # noqa: B027
        """Tell the memory plan of an op that the layer will call, since the op may need scratch buffers."""


def loaded_type(tensor: StoredTensor) -> str:
    return WIDENED_TYPES.get(tensor.type, tensor.type)
