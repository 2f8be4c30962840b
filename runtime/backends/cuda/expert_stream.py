"""Streams a layer's experts through a ring of buffers on a card, for a step of many rows.

The host never waits for the step's routing, so it copies every expert that is not cached. The ring lets it run ahead
into the next layer while the card is still busy with attention.
"""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longdraft.runtime.backends.cuda.device import Card
from longdraft.runtime.backends.cuda.expert_products import Window
from longdraft.runtime.backends.cuda.uploader import Upload, Uploader
from longdraft.runtime.backends.ops import Weight


class ExpertStream:
    def __init__(self, card: Card, uploader: Uploader, ring: Tensor) -> None:
        """`ring` is [piece, byte]."""
        self._card, self._uploader = card, uploader
        self._pieces = cycle([(piece, card.event()) for piece in ring])

    def windows(self, stack: Weight, slots: Tensor, missing: NDArray[np.intp]) -> Iterator[Window]:
        """The cached matrices, and then the missing ones. The caller launches each window's product before the next."""
        cached, matrix_bytes = slots.shape
        if cached:
            yield Window(slots, 0)
        at_once = self._uploader.piece_bytes // matrix_bytes
        for first in range(0, len(missing), at_once):
            experts = missing[first : first + at_once]
            piece, was_read = next(self._pieces)
            target = piece[: len(experts) * matrix_bytes].view(-1, matrix_bytes)
            self._card.wait_for(self._uploader.upload([Upload(stack, experts, target)], after=was_read))
            yield Window(target, cached + first)
            self._card.record(was_read)
