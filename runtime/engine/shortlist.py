"""A reduced output vocabulary for a draft head or a draft model. The output matrix is most of what a guess reads.

BPE numbers its tokens by frequency, and the special tokens come last. So the shortlist is the start and the end of the
vocabulary. It is a view of the whole matrix, and takes no memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.sampling_rule import LARGEST_LOGIT
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT
from longdraft.runtime.models.layers.basic import Linear
from longdraft.runtime.models.loading import PlacedLayer

if TYPE_CHECKING:
    from torch import Tensor

_SMALLEST_VOCABULARY = 100_000
_COMMON_SHARE, _SPECIAL_TOKENS = 0.23, 2048
_ALIGNMENT = 64  # a multiple of every back end's panel
_RECENT_TOKENS = 128
_MOST_MISSED = 0.1  # of the recent tokens. With more, the lost acceptance would cost about what the shortlist saves.


@dataclass
class Shortlist:
    left_out: range  # of token ids
    layer: Linear  # It replaces the head's last layer, and leaves the other tokens' logits as they are.
    logits: Tensor
    is_in_use: bool = False

    @classmethod
    def of(cls, last_layer: PlacedLayer, logits: Tensor, backend: Backend) -> Shortlist | None:
        """There is none for a small vocabulary, or unless the head ends in a plain product with the output matrix."""
        vocabulary = logits.shape[1]
        if vocabulary < _SMALLEST_VOCABULARY or not isinstance(last_layer, Linear) or last_layer.add:
            return None
        (matrix, out), *others = last_layer.targets
        if others or out.data_ptr() != logits.data_ptr() or matrix.bias is not None or matrix.lora:
            return None
        first, end = (
            int(x) // _ALIGNMENT * _ALIGNMENT for x in (vocabulary * _COMMON_SHARE, vocabulary - _SPECIAL_TOKENS)
        )
        kept = range(first), range(end, vocabulary - vocabulary % ROW_ALIGNMENT)  # kernels write whole vectors
        targets = [(backend.some_rows(matrix, rows), logits[:, rows.start : rows.stop]) for rows in kept]
        return cls(range(first, end), Linear(last_layer.source, targets), logits)

    def choose_for(self, texts: Sequence[list[int]]) -> None:
        """Decide whether the next guesses for these texts use the shortlist."""
        was_in_use, self.is_in_use = self.is_in_use, self.covers(texts)
        if self.is_in_use and not was_in_use:
            self.logits.fill_(-LARGEST_LOGIT)

    def covers(self, texts: Sequence[list[int]]) -> bool:
        """Whether it holds nearly all the latest tokens of each. It does not for most scripts other than Latin."""
        latest = (tokens[-_RECENT_TOKENS:] for tokens in texts)
        return all(sum(token in self.left_out for token in own) <= _MOST_MISSED * len(own) for own in latest)
