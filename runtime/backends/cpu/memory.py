"""Zeroed memory that costs nothing until it is touched, in huge pages where the system has them."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.backends.sizes import round_up

_SLAB_BYTES = 256 << 20
_ALIGNMENT = 128


class Arena:
    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        size = round_up(nbytes, _ALIGNMENT)
        if size > len(self._free):
            self._free = _map(max(size, _SLAB_BYTES))
        taken, self._free = self._free[:nbytes], self._free[size:]
        return taken.view(dtype).reshape(shape)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def _map(nbytes: int) -> NDArray[np.uint8]:
    try:
        memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the system refused {nbytes:,} bytes") from error
    prefer_huge_pages(memory)
    return np.frombuffer(memory, np.uint8)
