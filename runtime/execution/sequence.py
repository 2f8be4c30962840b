"""One token history, and the place that it holds in an engine's caches."""

from collections.abc import Iterator

import numpy as np

from runtime.execution.engine import Engine, Pick


class Sequence:
    """The state is the first `length` positions of the caches. A step writes only past them, so it can be undone."""

    def __init__(self, engine: Engine, sampling: np.void) -> None:
        self.engine, self.length = engine, 0
        engine.set_sampling(sampling)

    def verify(self, ids: list[int]) -> list[Pick]:
        """Pick a token after each of `ids`. None of them joins the state before `commit`."""
        return self.engine.step(self.length, ids, len(ids))

    def commit(self, rows: int) -> None:
        self.length += rows

    def read(self, ids: list[int]) -> Iterator[list[Pick]]:
        """Feed and commit `ids`, a chunk at a time. The last chunk alone yields a pick."""
        for end, picks in self.engine.read(self.length, ids):
            self.length = end
            yield picks

    def rewind(self, length: int) -> None:
        """Go back to an earlier state."""
        self.length = min(self.length, length)
