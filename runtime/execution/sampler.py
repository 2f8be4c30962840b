"""The layer that ends a step, and the words that it exchanges with the host."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from runtime.backends.ops import Ops, Span
from runtime.backends.sampling_rule import SETTINGS, SETTINGS_WORDS, mask_words
from runtime.backends.sizes import MAX_SCORED_ROWS
from runtime.execution.stage_loader import StageLoader

Masks = NDArray[np.int32]


class Sampler:
    def __init__(self, loader: StageLoader, span: Span, logits: Tensor) -> None:
        backend = loader.backend
        self.logits, self._span, self._tokens = logits, span, loader.tokens()
        self._settings, self.picks = backend.mailbox(SETTINGS_WORDS), backend.mailbox(MAX_SCORED_ROWS, 2)
        self._masks = backend.mailbox(MAX_SCORED_ROWS, mask_words(logits.shape[1]))

    def __call__(self, ops: Ops, _: Span) -> None:
        ops.sample(self._span, self.logits, self._tokens, self._settings.tensor, self._masks.tensor, self.picks.tensor)

    def set(self, settings: np.void) -> None:
        self._settings.host.view(SETTINGS)[0] = settings
        self._settings.send()

    def allow(self, masks: Masks) -> None:
        self._masks.host[: len(masks)] = masks
        self._masks.send(0, len(masks))
