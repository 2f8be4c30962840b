"""Moves weights from the file to a card.

Threads read pieces of the file into pinned buffers, while the card copies and repacks earlier pieces. Within a
`loading` block nothing is read until every plane has been allocated. So the repacker's temporaries come last, and
torch's allocator can hand all of their memory back.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor

from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.cuda.device import Card
from longdraft.runtime.backends.cuda.packing import Format, Repacker, plane_sizes
from longdraft.runtime.backends.cuda.tiles import PANEL
from longdraft.runtime.backends.sizes import ceil_div

_PIECE_VALUES = 1 << 25  # the repacker's temporaries take about a byte for each, a few times over
_PIECE_BYTES = 16 << 20
_READERS = 6
_BUFFERS = _READERS + 2  # the card copies from the other two


class _Piece(NamedTuple):
    tensor: StoredTensor
    kind: Format
    first_row: int
    rows: int
    planes: dict[str, Tensor]  # the panels of these rows
    on_loaded: list[Callable[[], object]]

    @property
    def nbytes(self) -> int:
        return self.rows * self.tensor.row_bytes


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
        most_rows = min(_PIECE_VALUES // tensor.shape[-1], _PIECE_BYTES // tensor.row_bytes)
        piece_panels = max(most_rows // PANEL, 1)
        for first in range(0, panels, piece_panels):
            rows = min(piece_panels * PANEL, tensor.rows - first * PANEL)
            own = {name: plane[first : first + piece_panels] for name, plane in planes.items()}
            self._queued.append(_Piece(tensor, kind, first * PANEL, rows, own, []))
        return planes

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
            self._repacker.repack(raw.view(piece.rows, -1), piece.kind, piece.planes)
            for callback in piece.on_loaded:
                callback()
        self._card.wait()

    def _uploaded(self, pieces: list[_Piece]) -> Iterator[tuple[_Piece, Tensor]]:
        size = max(piece.nbytes for piece in pieces)
        buffers = [self._card.upload_buffer(size) for _ in pieces[:_BUFFERS]]

        def read(index: int) -> None:
            piece, buffer = pieces[index], buffers[index % _BUFFERS]
            buffer.wait()  # for the copy of the piece that it held before
            piece.tensor.read_into(piece.first_row, buffer.host[: piece.nbytes].reshape(piece.rows, -1))

        with ThreadPoolExecutor(_READERS) as readers:
            reads: deque[Future[None]] = deque(readers.submit(read, index) for index in range(len(buffers)))
            for index, piece in enumerate(pieces):
                reads.popleft().result()
                raw = buffers[index % _BUFFERS].upload(piece.nbytes)
                if index + _BUFFERS < len(pieces):
                    reads.append(readers.submit(read, index + _BUFFERS))
                yield piece, raw
