"""Copies experts from RAM to a card while its kernels run. The CPU's threads gather them in pinned pieces first."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longdraft.runtime.backends.cpu.backend import CpuBackend
from longdraft.runtime.backends.cuda.device import Card, Event
from longdraft.runtime.backends.cuda.layout import PINNED_PIECES
from longdraft.runtime.backends.ops import Weight


class Upload(NamedTuple):
    stack: Weight  # on the CPU
    experts: NDArray[np.intp]
    target: Tensor  # [one for each of those experts, byte]


class Uploader:
    def __init__(self, card: Card, host: CpuBackend, piece_bytes: int) -> None:
        self.piece_bytes = piece_bytes
        self._host = host
        self._stream = card.copy_stream()
        self._pieces = cycle([(self._stream.pinned(piece_bytes), card.event()) for _ in range(PINNED_PIECES)])

    def upload(self, uploads: Sequence[Upload], after: Event) -> Event:
        """The uploads must fit a piece together. Their targets are not written before the card has passed `after`.

        The returned event marks the end of the copies. A later upload moves it on.
        """
        pinned, copied = next(self._pieces)
        copied.synchronize()  # The piece's last copy must have ended.
        runs, parts, start = [], [], 0
        for stack, experts, target in uploads:
            size, part = target.shape[1], pinned[start : start + target.numel()]
            first_matrix, first_target = stack.data[0].data_ptr(), part.data_ptr()
            runs += [(first_matrix + x * size, first_target + i * size, size) for i, x in enumerate(experts.tolist())]
            parts.append(part.view(target.shape))
            start += target.numel()
        self._host.ops.copy_runs(np.array(runs, np.int64))
        self._stream.wait_for(after)
        for part, upload in zip(parts, uploads, strict=True):
            self._stream.copy(part, upload.target)
        self._stream.record(copied)
        return copied
