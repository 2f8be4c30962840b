"""One token history, and the slot and the pages that hold its state."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from longdraft.runtime.engine.rows import RowFilters, Rows
from longdraft.runtime.kv_cache.prefix_tree import Page


@dataclass(eq=False)
class Sequence:
    """It describes steps, and takes note of those that have run. A `StatePool` opens and closes it.

    The KV cache is indexed by position, so a rejected row is just written over. A recurrence cannot be undone, so its
    state is saved only up to `state_at`, and the inputs of later rows wait in a ring. Every step starts by running the
    recurrence over those of them that were committed.
    """

    slot: int
    tokens: list[int] = field(default_factory=list)  # the committed ones
    state_at: int = 0
    pages: list[Page] = field(default_factory=list)
    page_numbers: list[int] = field(default_factory=list)
    published: int = 0  # how many of its tokens other sequences can find in the pool
    is_torn: bool = False  # a step is under way or has failed, so the slot's state must not be copied
    salt: str = ""  # it shares state only with sequences that have the same cache salt
    prompt_length: int = 0  # the tokens that it was opened for

    @property
    def length(self) -> int:
        return len(self.tokens)

    def verify_rows(self, ids: list[int], filters: RowFilters | None = None) -> Rows:
        """Each of `ids` gets a pick. At least the first must then be committed."""
        length = len(self.tokens)
        return Rows(
            self.slot, self.page_numbers, length, ids, len(ids), self.state_at, length + 1, filters, self.tokens
        )

    def prefill_rows(
        self, tokens: list[int], stop: int, chunk: int, keep_from: int, scores_last: bool
    ) -> Iterator[Rows]:
        """The chunks that read `tokens` from here to `stop`. The sequence can later be rewound to `keep_from`."""
        state_at = self.state_at
        for start in range(self.length, stop, chunk):
            end = min(start + chunk, stop)
            state_until = max(state_at, min(end, keep_from))
            scored = 1 if scores_last and end == stop else 0
            ids = tokens[start:end]
            yield Rows(self.slot, self.page_numbers, start, ids, scored, state_at, state_until, None, tokens)
            state_at = state_until

    def commit(self, rows: Rows, count: int) -> None:
        """Keep the first `count` rows of a step that has run."""
        self.tokens += rows.ids[:count]
        self.state_at = rows.state_until

    def rewind(self, length: int) -> None:
        """Take back committed tokens that are neither published nor part of the recurrent state."""
        assert length >= max(self.state_at, self.published)
        del self.tokens[length:]
