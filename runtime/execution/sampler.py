"""The layer that ends a step, and the words that it exchanges with the host."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from runtime.backends.ops import Batch, Ops, SamplerBuffers
from runtime.backends.sampling_rule import OFFSET_WORDS, SETTINGS, SETTINGS_WORDS, mask_words
from runtime.backends.sizes import MAX_SCORED_ROWS
from runtime.execution.stage_loader import StageLoader


class RowFilters(NamedTuple):
    """For each scored row, as `sampling_rule` lays them out."""

    masks: NDArray[np.int32] | None = None
    logit_offsets: NDArray[np.int32] | None = None


class Sampler:
    def __init__(self, loader: StageLoader, batch: Batch, logits: Tensor) -> None:
        backend = loader.backend
        self.logits, self._span, self._tokens = logits, batch, loader.tokens()
        self._settings, self.picks = backend.mailbox(SETTINGS_WORDS), backend.mailbox(MAX_SCORED_ROWS, 2)
        self._filters = [backend.mailbox(MAX_SCORED_ROWS, n) for n in (mask_words(logits.shape[1]), OFFSET_WORDS)]

    def __call__(self, ops: Ops, _: Batch) -> None:
        how = SamplerBuffers(*(mailbox.tensor for mailbox in (self._settings, *self._filters)))
        ops.sample(self._span, self.logits, self._tokens, how, self.picks.tensor)

    def set(self, settings: np.void) -> None:
        self._settings.host.view(SETTINGS)[0] = settings
        self._settings.send()

    def steer(self, filters: RowFilters) -> None:
        for mailbox, rows in zip(self._filters, filters, strict=True):
            if rows is not None:
                mailbox.host[: len(rows)] = rows
                mailbox.send(0, len(rows))
