"""Keeps the experts that are in use in a card's spare memory.

Kernels find an expert through a table on the card, so the captured graphs never change. A swap takes two steps. After
the first, the victim leaves the table and the copy is queued behind that step. The newcomer enters the table once its
copy has ended.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longdraft.runtime.backends.backend import Mailbox
from longdraft.runtime.backends.cuda.device import Card, Event
from longdraft.runtime.backends.cuda.expert_choice import ExpertChoice, Swap
from longdraft.runtime.backends.cuda.uploader import Upload, Uploader
from longdraft.runtime.backends.ops import ExpertCall, Weight


class HostedLayer(NamedTuple):
    """A layer whose experts are in RAM."""

    on_host: ExpertCall
    on_card: ExpertCall  # Its stacks have only the cache's slots, but the biases of all experts.

    @property
    def stacks(self) -> list[tuple[Weight, Weight]]:
        return list(zip(self.on_host.experts.stacks, self.on_card.experts.stacks, strict=True))

    @property
    def expert_bytes(self) -> int:
        return sum(stack.data[0].shape[1] for stack in self.on_card.experts.stacks)


class ExpertCache:
    def __init__(self, card: Card, uploader: Uploader, layers: Sequence[HostedLayer], table: Mailbox) -> None:
        """`table` is [layer, expert]."""
        first = layers[0].on_card.experts.up
        self.choice = ExpertChoice(len(layers), first.count, slots=len(first.data[0]))
        self.table = table
        self._card, self._uploader, self._layers = card, uploader, layers
        self._most_swaps = uploader.piece_bytes // max(layer.expert_bytes for layer in layers)
        self._step_ended = card.event()
        self._pending: tuple[list[Swap], Event] | None = None

    def fill(self) -> None:
        for uploads in self._first_uploads():
            self._card.record(self._step_ended)
            self._card.wait_for(self._uploader.upload(uploads, self._step_ended))
        self._send_table()
        self._card.wait()

    def after_step(self) -> None:
        """Call it once a step's kernels are queued, if that step has waited for the card since the last call."""
        self.choice.age()
        admitted: list[Swap] = []
        if self._pending:
            admitted, copied = self._pending
            if not copied.query():
                return
            self.choice.admit(admitted)
            self._pending = None
        swaps = self.choice.evict(self._most_swaps)
        if admitted or swaps:
            self._send_table()
        if swaps:
            uploads = [
                Upload(stack, np.array([expert]), slots.data[0][slot : slot + 1])
                for layer, expert, slot in swaps
                for stack, slots in self._layers[layer].stacks
            ]
            self._card.record(self._step_ended)
            self._pending = swaps, self._uploader.upload(uploads, self._step_ended)

    def _send_table(self) -> None:
        self.table.host[:] = self.choice.places()
        self.table.send()

    def _first_uploads(self) -> Iterator[list[Upload]]:
        for layer in self._layers:
            for stack, slots in layer.stacks:
                at_once = self._uploader.piece_bytes // slots.data[0].shape[1]
                for first in range(0, self.choice.slots, at_once):
                    target = slots.data[0][first : first + at_once]
                    yield [Upload(stack, np.arange(first, first + len(target)), target)]
