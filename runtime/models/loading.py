"""Hands a model its tensors, checked against the shapes that it expects."""

from collections.abc import Callable

import torch
from torch import Tensor

from gguf_loader.blocks import PACKED_TYPES
from gguf_loader.errors import BadInput
from gguf_loader.header import StoredTensor
from gguf_loader.model_file import ModelFile
from runtime.backends.backend import Backend
from runtime.backends.ops import Weight


class Loader:
    def __init__(self, file: ModelFile, backend: Backend, on_bytes: Callable[[int], object]) -> None:
        self.file, self.backend, self._on_bytes = file, backend, on_bytes
        self._unread = set(file.tensors)
        for tensor in file.tensors.values():
            if tensor.type not in PACKED_TYPES:
                raise BadInput(
                    f"{file.path}: {tensor.name} has the type {tensor.type}. Supported: {', '.join(PACKED_TYPES)}. "
                    "Use another quantization of the model, such as Q4_K_M or Q8_0."
                )

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.file.tensors

    def matrix(self, name: str, rows: int | None, columns: int) -> Weight:
        return self.backend.load(self._take(name, rows, columns))

    def stacked(self, name: str, row_counts: list[int], columns: int) -> list[Weight]:
        """Several matrices that the file stores as one."""
        return [self.backend.load(part) for part in self._take(name, sum(row_counts), columns).split(row_counts)]

    def floats(self, name: str, length: int) -> Tensor:
        """A vector on the host."""
        return torch.from_numpy(self._take(name, length).read_floats())

    def vector(self, name: str, length: int) -> Tensor:
        return self.backend.constant(self.floats(name, length))

    def finish(self) -> None:
        """A tensor that no layer asked for means that the file is a variant whose text would come out wrong."""
        if self._unread:
            raise BadInput(
                f"{self.file.path} is an unsupported variant of {self.file.architecture}: "
                f"it has the tensor {min(self._unread)}."
            )

    def _take(self, name: str, *shape: int | None) -> StoredTensor:
        tensor = self.file.tensor(f"{name}.weight", *shape)
        self._unread.discard(tensor.name)
        self._on_bytes(tensor.nbytes)
        return tensor
