"""One token history, and the place that it holds in an engine's caches."""

from collections.abc import Iterator

from runtime.execution.engine import Engine, Pick
from runtime.execution.loaded_stage import Rows
from runtime.execution.sampler import RowFilters
from runtime.execution.snapshots import Snapshots


class Sequence:
    """The state is that of `tokens`.

    Caches are indexed by position, so a step writes only past them. A recurrence cannot be undone, so its state is
    saved only up to `state_at`, and the inputs of later rows wait in a ring. Every step, drafted or not, starts by
    running the recurrence over those that were committed.
    """

    def __init__(self, engine: Engine, snapshots: Snapshots | None = None) -> None:
        self.engine, self.snapshots = engine, snapshots or Snapshots([])
        self.tokens: list[int] = []
        self.state_at, self._verified = 0, list[int]()

    @property
    def length(self) -> int:
        return len(self.tokens)

    def verify(self, ids: list[int], filters: RowFilters | None = None) -> list[Pick]:
        """Pick a token after each of `ids`. At least the first must then be committed."""
        rows = Rows(self.length, ids, len(ids), self.state_at, self.length + 1, filters)
        picks, self.state_at, self._verified = self.engine.step(rows), rows.state_until, ids
        return picks

    def commit(self, rows: int) -> None:
        self.tokens += self._verified[:rows]

    def read(
        self, ids: list[int], filters: RowFilters | None = None, keep_from: int | None = None, picks: bool = True
    ) -> Iterator[list[Pick]]:
        """Feed and commit `ids`, a chunk at a time. The last chunk alone yields a pick, if one is wanted.

        With `keep_from`, the sequence can later be rewound as far as that position.
        """
        steps, state_at, end = [], self.state_at, self.length + len(ids)
        for start in range(self.length, end, self.engine.chunk):
            stop = min(start + self.engine.chunk, end)
            state_until, scored = (
                max(state_at, stop if keep_from is None else min(stop, keep_from)),
                picks and stop == end,
            )
            chunk = ids[start - self.length : stop - self.length]
            steps.append(Rows(start, chunk, int(scored), state_at, state_until, filters if scored else None))
            state_at = state_until
        for rows, picked in self.engine.run(steps):
            self.tokens += rows.ids
            self.state_at = rows.state_until
            yield picked

    def snapshot(self) -> None:
        if self.tokens:
            self.snapshots.take(self.state_at, self.length)

    def rewind(self, length: int) -> None:
        """Go back to `length`. If a recurrence is past it, go back to the last snapshot before it, or to the start."""
        self.snapshots.forget_after(length := min(length, self.length))
        if length < self.state_at:
            self._fall_back(length)
        else:
            del self.tokens[length:]

    def clear(self) -> None:
        """Forget the history and its snapshots."""
        self.tokens.clear()
        self.snapshots.marks = []
        self.state_at = 0

    def abandon_step(self) -> None:
        """After a step that stopped halfway, or with the caches loaded from elsewhere, only snapshots count."""
        self._fall_back(self.length)

    def _fall_back(self, length: int) -> None:
        self.state_at, length = self.snapshots.restore() if self.engine.is_recurrent else (length, length)
        del self.tokens[length:]
