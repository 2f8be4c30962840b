"""Moves weights from the file to a card.

Threads read pieces of the file into pinned buffers, while the card copies and repacks earlier pieces. Within a
`loading` block nothing is read until every plane has been allocated. So the repacker's temporaries come last, and
torch's allocator can hand all of their memory back.

A weight that gets the CPU's layout is repacked by the threads instead, with the CPU's own kernel.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.cpu.isa import best_isa
from longdraft.runtime.backends.cpu.panels import panel_bytes
from longdraft.runtime.backends.cpu.repacker import pack_panels, repack_kernel
from longdraft.runtime.backends.cuda.device import Card
from longdraft.runtime.backends.cuda.packing import Format, Repacker, plane_sizes
from longdraft.runtime.backends.cuda.tiles import PANEL
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT, ceil_div

_PIECE_VALUES = 1 << 25  # the repacker's temporaries take about a byte for each, a few times over
_PIECE_BYTES = 16 << 20
_READERS = 6
_BUFFERS = _READERS + 2  # the card copies from the other two


class _Piece(NamedTuple):
    nbytes: int
    read: Callable[[NDArray[np.uint8]], object]  # into a pinned buffer
    finish: Callable[[Tensor], object]  # from those bytes on the card
    on_loaded: list[Callable[[], object]]


def _piece_panels(tensor: StoredTensor) -> int:
    return max(min(_PIECE_VALUES // tensor.shape[-1], _PIECE_BYTES // tensor.row_bytes) // PANEL, 1)


class WeightLoader:
    def __init__(self, card: Card) -> None:
        self._card, self._repacker = card, Repacker(card.device)
        self._queued: list[_Piece] = []

    def allocate(self, tensor: StoredTensor, kind: Format, take: Callable[[int], Tensor]) -> dict[str, Tensor]:
        """Return the tensor's planes, as [panel, byte]. `take` gives their memory. `fill` must follow."""
        sizes, panels = plane_sizes(kind, tensor.shape[-1]), ceil_div(tensor.rows, PANEL)
        memory = take(panels * sum(sizes.values()))
        parts = memory.split([panels * size for size in sizes.values()])
        planes = {name: part.view(panels, -1) for name, part in zip(sizes, parts, strict=True)}
        at_once = _piece_panels(tensor)

        def read(first_row: int, buffer: NDArray[np.uint8]) -> None:
            tensor.read_into(first_row, buffer.reshape(-1, tensor.row_bytes))

        def repack(first: int, raw: Tensor) -> None:
            own = {name: plane[first : first + at_once] for name, plane in planes.items()}
            self._repacker.repack(raw.view(-1, tensor.row_bytes), kind, own)

        for first in range(0, panels, at_once):
            nbytes = min(at_once * PANEL, tensor.rows - first * PANEL) * tensor.row_bytes
            self._queued.append(_Piece(nbytes, partial(read, first * PANEL), partial(repack, first), []))
        return planes

    def allocate_panels(self, tensor: StoredTensor, take: Callable[[int], Tensor]) -> Tensor:
        """As `allocate`, for the CPU's layout. Each row of the result has the panels of PANEL rows of the tensor."""
        kernel, size = repack_kernel(best_isa(), tensor.type), panel_bytes(tensor.type, tensor.shape[-1])
        per_row, at_once = PANEL // ROW_ALIGNMENT, _piece_panels(tensor)
        memory = take(ceil_div(tensor.rows, PANEL) * per_row * size).view(-1, per_row * size)

        def read(first: int, buffer: NDArray[np.uint8]) -> None:
            panels = buffer.reshape(-1, size)
            panels[-per_row:] = 0  # The tensor may end within these.
            pack_panels(kernel, tensor, first * per_row, panels)

        for first in range(0, len(memory), at_once):
            own = memory[first : first + at_once].view(-1)
            self._queued.append(_Piece(len(own), partial(read, first), own.copy_, []))
        return memory

    def after_queued(self, callback: Callable[[], object]) -> None:
        if self._queued:
            self._queued[-1].on_loaded.append(callback)
        else:
            callback()

    def discard(self) -> None:
        self._queued = []

    def fill(self) -> None:
        """Read and repack everything that has been allocated."""
        pieces, self._queued = self._queued, []
        if not pieces:
            return
        for piece, raw in self._uploaded(pieces):
            piece.finish(raw)
            for callback in piece.on_loaded:
                callback()
        self._card.wait()

    def _uploaded(self, pieces: list[_Piece]) -> Iterator[tuple[_Piece, Tensor]]:
        size = max(piece.nbytes for piece in pieces)
        buffers = [self._card.upload_buffer(size) for _ in pieces[:_BUFFERS]]

        def read(index: int) -> None:
            piece, buffer = pieces[index], buffers[index % _BUFFERS]
            buffer.wait()  # for the copy of the piece that it held before
            piece.read(buffer.host[: piece.nbytes])

        with ThreadPoolExecutor(_READERS) as readers:
            reads: deque[Future[None]] = deque(readers.submit(read, index) for index in range(len(buffers)))
            for index, piece in enumerate(pieces):
                reads.popleft().result()
                raw = buffers[index % _BUFFERS].upload(piece.nbytes)
                if index + _BUFFERS < len(pieces):
                    reads.append(readers.submit(read, index + _BUFFERS))
                yield piece, raw
