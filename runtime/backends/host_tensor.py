"""A stand-in for `torch.Tensor` on a numpy array. A run on the CPU uses it, since importing torch takes over a second.

It has only the methods that the runtime calls on every back end's tensors, with torch's names and meanings.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


class HostTensor:
    device = "cpu"

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.shape, self.ndim, self.dtype, self.nbytes = array.shape, array.ndim, array.dtype, array.nbytes

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> HostTensor:
        return HostTensor(self._array[index])

    def numel(self) -> int:
        return self._array.size

    def element_size(self) -> int:
        return self._array.itemsize

    def stride(self, axis: int) -> int:
        return self._array.strides[axis] // self._array.itemsize

    def is_contiguous(self) -> bool:
        return self._array.flags.c_contiguous

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def numpy(self) -> NDArray[Any]:
        return self._array

    def tolist(self) -> Any:
        return self._array.tolist()

    def cpu(self) -> HostTensor:
        return self

    def view(self, *shape: int) -> HostTensor:
        return HostTensor(self._array.reshape(shape, copy=False))

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> HostTensor:
        byte_strides = [stride * self._array.itemsize for stride in strides]
        return HostTensor(np.lib.stride_tricks.as_strided(self._array, shape, byte_strides))

    def split(self, sizes: int | Sequence[int], axis: int) -> list[HostTensor]:
        ends = range(sizes, self.shape[axis], sizes) if isinstance(sizes, int) else list(accumulate(sizes))[:-1]
        return list(map(HostTensor, np.split(self._array, ends, axis)))

    def copy_(self, source: HostTensor) -> HostTensor:
        np.copyto(self._array, source._array)
        return self

    def fill_(self, value: float) -> HostTensor:
        self._array.fill(value)
        return self


def host_tensor(array: NDArray[Any]) -> Tensor:
    return HostTensor(array)  # type: ignore[return-value]


def torch_tensor(array: NDArray[Any]) -> Tensor:
    """It shares the array's memory. torch warns of a read-only array, but nothing writes to those."""
    import torch

    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


@cache
def type_name(dtype: object) -> str:
    """Such as "float32", for torch's types and for numpy's."""
    return str(dtype).removeprefix("torch.")


def reinterpreted(tensor: Tensor, dtype: str) -> Tensor:
    """The same bytes, as numbers of another type."""
    if isinstance(tensor, HostTensor):
        return host_tensor(tensor.numpy().view(dtype))
    import torch

    return tensor.view(getattr(torch, dtype))
