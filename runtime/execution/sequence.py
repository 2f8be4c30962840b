"""One token history, and the place that it holds in an engine's caches."""

from collections.abc import Iterator

import numpy as np

from runtime.execution.engine import Engine, Pick
from runtime.execution.sampler import Masks
from runtime.execution.segment import Rows


class Sequence:
    """The state is that of the first `length` tokens.

    Caches are indexed by position, so a step writes only past them. A recurrence cannot be undone, so its state is
    saved only up to `settled`, and the inputs of later rows wait in a ring. Every step, drafted or not, starts by
    running the recurrence over those that were committed.
    """

    def __init__(self, engine: Engine, sampling: np.void) -> None:
        self.engine, self.length, self.settled = engine, 0, 0
        engine.set_sampling(sampling)

    def verify(self, ids: list[int], masks: Masks | None = None) -> list[Pick]:
        """Pick a token after each of `ids`. At least the first must then be committed."""
        rows = Rows(self.length, ids, len(ids), self.settled, self.length + 1, masks)
        picks, self.settled = self.engine.step(rows), rows.settled
        return picks

    def commit(self, rows: int) -> None:
        self.length += rows

    def read(self, ids: list[int], masks: Masks | None = None, sure: int | None = None) -> Iterator[list[Pick]]:
        """Feed and commit `ids`, a chunk at a time. The last chunk alone yields a pick.

        With `sure`, the sequence can later be rewound as far as that position.
        """
        steps, held, end = [], self.settled, self.length + len(ids)
        for start in range(self.length, end, self.engine.chunk):
            stop = min(start + self.engine.chunk, end)
            settled = max(held, stop if sure is None else min(stop, sure))
            chunk = ids[start - self.length : stop - self.length]
            steps.append(Rows(start, chunk, int(stop == end), held, settled, masks if stop == end else None))
            held = settled
        for rows, picks in self.engine.run(steps):
            self.length, self.settled = rows.end, rows.settled
            yield picks

    def rewind(self, length: int) -> None:
        """Go back to `length`. If a recurrence is past it, go back to the start."""
        if length < self.settled:
            length = self.settled = 0 if self.engine.is_recurrent else length
        self.length = min(self.length, length)
