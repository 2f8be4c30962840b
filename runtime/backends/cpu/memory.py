"""Zeroed memory that costs nothing until it is touched, in huge pages where the system has them."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

from runtime.backends.sizes import round_up

_SLAB_BYTES = 256 << 20
_ALIGNMENT = 128


class Arena:
    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        size = round_up(nbytes, _ALIGNMENT)
        if size > len(self._free):
            self._free = _map(max(size, _SLAB_BYTES))
        taken, self._free = self._free[:nbytes], self._free[size:]
        return taken.view(dtype).view(shape)


def _map(nbytes: int) -> Tensor:
    try:
        memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the system refused {nbytes:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
