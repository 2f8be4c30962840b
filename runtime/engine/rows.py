"""What one sequence puts into a step, and what it gets back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.backends.batch_table import SpanFields
from longdraft.runtime.backends.sizes import PAGE, ceil_div


class RowFilters(NamedTuple):
    """For each scored row, as `sampling_rule` lays them out."""

    masks: NDArray[np.int32] | None = None
    logit_offsets: NDArray[np.int32] | None = None


class Rows(NamedTuple):
    """A span: consecutive tokens of one sequence."""

    slot: int
    pages: list[int]  # the sequence's page table
    position: int
    ids: Sequence[int]
    scored: int  # how many of the last rows get a pick
    state_at: int  # where recurrent state stands before the step
    state_until: int  # and after it. Later rows can still be taken back.
    filters: RowFilters | None = None
    history: Sequence[int] = ()  # the sequence's tokens, at least up to `position`. Only n-gram embeddings need them.

    @classmethod
    def committed(cls, position: int, ids: Sequence[int], scored: int, history: Sequence[int] = ()) -> "Rows":
        """Rows that will not be taken back, for a caller that has the runner to itself and needs no pool."""
        end = position + len(ids)
        return cls(0, list(range(ceil_div(end, PAGE))), position, ids, scored, position, end, None, history)

    @property
    def end(self) -> int:
        return self.position + len(self.ids)

    def fields(self, source: int = 0) -> SpanFields:
        return self.slot, self.position, self.ids, self.state_at, self.state_until, source


class Pick(NamedTuple):
    token: int
    probability: float


class Outcome(NamedTuple):
    """The picks stop short of a row whose logits are not finite."""

    picks: list[Pick]
    first_row: int  # of the span, among the step's rows
    first_scored: int  # and among its scored rows
