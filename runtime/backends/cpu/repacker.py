"""Turns stored matrices into panels, a piece at a time, on several threads."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.backend import rows_to_pack
from longdraft.runtime.backends.cpu.builder import LANES
from longdraft.runtime.backends.cpu.compiler import Compiled, compiled
from longdraft.runtime.backends.cpu.isa import Isa
from longdraft.runtime.backends.cpu.packing import repack
from longdraft.runtime.backends.cpu.panels import panel_bytes
from longdraft.runtime.backends.sizes import ceil_div

_PIECE_BYTES = 8 << 20  # one thread maps and repacks this much at a time
_MOST_THREADS = 16

Panels = NDArray[np.uint8]  # [panel, byte]


def panels_shape(matrix: StoredTensor) -> tuple[int, int]:
    return ceil_div(rows_to_pack(matrix, LANES).rows, LANES), panel_bytes(matrix.type, matrix.shape[-1])


def repack_kernel(isa: Isa, type_name: str) -> Compiled:
    return compiled(isa, repack, type_name)


def pack_panels(kernel: Compiled, tensor: StoredTensor, first_panel: int, out: Panels) -> Panels:
    first = first_panel * LANES
    rows = tensor.read_rows(first, min(len(out) * LANES, tensor.rows - first))
    arguments = np.array([rows.ctypes.data, tensor.row_bytes, out.ctypes.data, out.shape[1], len(rows)], np.int64)
    kernel.call(arguments.ctypes.data, 0, 0)
    return out


class Repacker:
    def __init__(self, isa: Isa, threads: int) -> None:
        threads = min(threads, _MOST_THREADS)
        self._isa, self._threads = isa, ThreadPoolExecutor(threads)
        self.backlog = 4 * threads  # enough pieces under way to keep the threads busy

    def start(self, matrix: StoredTensor, out: Panels | None = None) -> Iterator[Future[Panels]]:
        """Start each piece as it is asked for. It goes into the zeroed `out`, or else into an array of its own."""
        tensor, (count, size) = rows_to_pack(matrix, LANES), panels_shape(matrix)
        kernel, step = repack_kernel(self._isa, tensor.type), ceil_div(_PIECE_BYTES, size)
        for first in range(0, count, step):
            piece = np.zeros((min(step, count - first), size), np.uint8) if out is None else out[first : first + step]
            yield self._threads.submit(pack_panels, kernel, tensor, first, piece)

    def in_order(self, matrices: Iterable[StoredTensor]) -> Iterator[tuple[StoredTensor, Panels]]:
        """The finished pieces of all the matrices."""
        started: deque[tuple[StoredTensor, Future[Panels]]] = deque()
        for matrix in matrices:
            for piece in self.start(matrix):
                started.append((matrix, piece))
                if len(started) > self.backlog:
                    owner, oldest = started.popleft()
                    yield owner, oldest.result()
        yield from ((owner, piece.result()) for owner, piece in started)
