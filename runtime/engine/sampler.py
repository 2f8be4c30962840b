"""The layer that ends a step, and the words that it exchanges with the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.ops import Batch, Ops, SamplerBuffers
from longdraft.runtime.backends.sampling_rule import OFFSET_WORDS, SETTINGS, SETTINGS_WORDS, mask_words
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.planning.settings import EngineSettings

if TYPE_CHECKING:
    from torch import Tensor


class Sampler:
    def __init__(self, backend: Backend, settings: EngineSettings, batch: Batch, logits: Tensor) -> None:
        self.logits = logits
        self.picks = backend.mailbox(settings.scored_rows, 2)
        self._batch = batch
        self._context = settings.context
        self._settings = backend.mailbox(settings.slots, SETTINGS_WORDS)
        self._history = backend.mailbox(settings.slots * settings.context)
        self.history = self._history.tensor.view(settings.slots, settings.context)
        self._masks = backend.mailbox(settings.scored_rows, mask_words(logits.shape[1]))
        self._logit_offsets = backend.mailbox(settings.scored_rows, OFFSET_WORDS)
        self._penalized = set[int]()  # only these slots need their history on the device

    def __call__(self, ops: Ops, whole: Batch) -> None:
        how = SamplerBuffers(self._settings.tensor, self.history, self._masks.tensor, self._logit_offsets.tensor)
        ops.sample(self._batch.within(whole), self.logits, how, self.picks.tensor)

    def set(self, slot: int, settings: np.void, tokens: Sequence[int] = ()) -> None:
        """Give the slot to a sequence that starts with `tokens`."""
        self._settings.host[slot].view(SETTINGS)[0] = settings
        self._settings.send(slot, slot + 1)
        self._penalized.discard(slot)
        if settings["last_n"]:
            self._penalized.add(slot)
            self._send_history(slot, 0, tokens)

    def prepare(self, step: Sequence[Rows]) -> None:
        """Send what the step adds to the histories, and the filters of its scored rows."""
        first = 0
        for rows in step:
            if rows.slot in self._penalized:
                self._send_history(rows.slot, rows.position, rows.ids)
            if rows.filters:
                for mailbox, values in zip((self._masks, self._logit_offsets), rows.filters, strict=True):
                    if values is not None:
                        mailbox.host[first : first + rows.scored] = values[: rows.scored]
                        mailbox.send(first, first + rows.scored)
            first += rows.scored

    def _send_history(self, slot: int, position: int, ids: Sequence[int]) -> None:
        start = slot * self._context + position
        self._history.host[start : start + len(ids)] = ids
        self._history.send(start, start + len(ids))
