"""Hands a model its tensors, checked against the shapes that it expects."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gguf_loader.blocks import PACKED_TYPES, WIDENED_TYPES
from gguf_loader.errors import BadInput
from gguf_loader.header import StoredTensor, WidenedTensor
from gguf_loader.model_file import ModelFile
from runtime.backends.ops import Weight

if TYPE_CHECKING:
    from torch import Tensor

    from runtime.backends.backend import Backend


class Loader(ABC):
    def __init__(self, file: ModelFile) -> None:
        self.file = file

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.file.tensors

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        return self.stacked(name, [rows], columns)[0]

    def stacked(self, name: str, row_counts: list[int], columns: int) -> list[Weight]:
        """Several matrices that the file stores as one."""
        parts = checked_tensor(self.file, name, sum(row_counts), columns).split(row_counts)
        return [self._load(WidenedTensor.of(part) if part.type in WIDENED_TYPES else part) for part in parts]

    def vector(self, name: str, length: int) -> Tensor:
        return self._load(checked_tensor(self.file, name, length))

    @abstractmethod
    def _load(self, tensor: StoredTensor) -> Any: ...


def checked_tensor(file: ModelFile, name: str, *shape: int | None) -> StoredTensor:
    tensor = file.tensor(f"{name}.weight", *shape)
    if tensor.type not in (*PACKED_TYPES, *WIDENED_TYPES):
        raise BadInput(
            f"{file.path}: {tensor.name} has the type {tensor.type}, which is not supported. "
            "Use another quantization of the model, such as Q4_K_M or Q8_0."
        )
    return tensor


class Survey(Loader):
    """Reads nothing, and lists what it was asked for."""

    def __init__(self, file: ModelFile, ask: Callable[[Loader], object]) -> None:
        super().__init__(file)
        self.tensors: list[StoredTensor] = []
        ask(self)

    def _load(self, tensor: StoredTensor) -> None:
        self.tensors.append(tensor)


class DeviceLoader(Loader):
    """Puts each tensor on one device once, however many layers ask for it."""

    def __init__(self, file: ModelFile, backend: Backend, on_bytes: Callable[[int], object]) -> None:
        super().__init__(file)
        self._backend, self._on_bytes = backend, on_bytes
        self._loaded: dict[StoredTensor, Weight | Tensor] = {}

    def _load(self, tensor: StoredTensor) -> Weight | Tensor:
        if tensor not in self._loaded:
            is_matrix = len(tensor.shape) == 2
            self._loaded[tensor] = (
                self._backend.load(tensor) if is_matrix else self._backend.constant(tensor.read_floats())
            )
            self._on_bytes(tensor.nbytes)
        return self._loaded[tensor]
