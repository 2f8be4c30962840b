"""One request in the scheduler: its generation, and its hold on the engine while it runs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runtime.backends.sizes import MAX_SPAN_ROWS
from runtime.drafters.drafter import DraftingRequest, Lookup
from runtime.drafters.settings import DraftSettings
from runtime.execution.rows import Pick, Rows
from runtime.execution.sequence import Sequence
from runtime.generation.events import Event, PromptProgress, Token
from runtime.generation.generation import Generation
from runtime.generation.logprobs import logprobs_of


class RequestState:
    """A request waits, prefills and decodes. If it is pre-empted, it waits again, and then prefills its reply too."""

    def __init__(
        self, generation: Generation, drafting: DraftSettings | None = None, lookup: Lookup | None = None
    ) -> None:
        """`lookup` replaces the n-gram drafter."""
        self.generation = generation
        self.needs_prefill = not generation.reason
        self.snapshot_stops = set[int]()  # lengths at which a later prompt is expected to part from this one
        self._drafting = drafting or DraftSettings()
        self._lookup = lookup
        self._drafted: DraftingRequest | None = None
        self._has_read_prompt = False
        self._unreported: list[Token] = list(generation.replayed)  # these follow the prefill's progress

    @property
    def is_running(self) -> bool:
        return self._drafted is not None

    @property
    def drafted(self) -> DraftingRequest:
        assert self._drafted
        return self._drafted

    @property
    def sequence(self) -> Sequence:
        return self.drafted.sequence

    @property
    def has_ended(self) -> bool:
        return self.generation.reason is not None and not self.needs_prefill

    # A subclass can read and write files at these three points.

    def before_admission(self) -> list[Event]:
        """Called once, when the request's turn has come and there is room for it."""
        return []

    def before_decoding(self) -> list[Event]:
        """Called before each decoding step. The tokens of the step before have been reported by then."""
        return []

    def before_closing(self) -> list[Event]:
        """Called when a running request has ended without an error."""
        return []

    def start(self, sequence: Sequence) -> list[Event]:
        generation, request = self.generation, self.generation.request
        most_tokens = None if request.max_tokens is None else generation.room
        self._drafted = DraftingRequest(
            generation.tokens, sequence, request.sampling, self._drafting, most_tokens, self._lookup
        )
        if self._has_read_prompt:
            return []
        if not generation.stats.preemptions:
            generation.stats.reused_tokens = sequence.length
        return [PromptProgress(sequence.length, len(generation.tokens))]

    def preempt(self) -> None:
        self._lookup = self.drafted.lookup
        self._drafted = None
        self.needs_prefill = True
        self.generation.stats.preemptions += 1

    def cancel(self) -> None:
        self.generation.cancel()
        self.needs_prefill = False

    def next_stop(self) -> int:
        """Prefill pauses here for a snapshot. Stops near the end are skipped: the last snapshot can be rewound."""
        end = len(self.generation.tokens)
        return min((at for at in self.snapshot_stops if self.sequence.length < at < end - MAX_SPAN_ROWS), default=end)

    def prefill_rows(self, chunk: int) -> Iterator[Rows]:
        """The chunks up to the next stop."""
        generation, stop = self.generation, self.next_stop()
        wants_pick = stop == len(generation.tokens) and not generation.reason
        for rows in self.sequence.prefill_rows(generation.tokens, stop, chunk, stop - MAX_SPAN_ROWS, wants_pick):
            yield rows._replace(filters=generation.filters([])) if rows.scored else rows

    def verify_rows(self, draft: list[int]) -> Rows:
        """Plain decoding is the step with no draft."""
        filters = self.generation.filters(draft)
        fed = [self.generation.tokens[-1], *draft]
        if filters and filters.masks is not None:
            del fed[len(filters.masks) :]
        return self.sequence.verify_rows(fed, filters)

    def take_chunk(self, rows: Rows, picks: list[Pick], logits: NDArray[np.float32] | None) -> list[Event]:
        total = len(self.generation.tokens)
        self.sequence.commit(rows, len(rows.ids))
        events: list[Event] = [] if self._has_read_prompt else [PromptProgress(rows.end, total)]
        if rows.end == total:
            self.needs_prefill = False
            self._has_read_prompt = True
            events += [*self._take_unreported(), *self._take(picks, [], logits)]
        return events

    def take_verified(
        self, rows: Rows, picks: list[Pick], draft: list[int], logits: NDArray[np.float32] | None
    ) -> list[Token]:
        taken = self._take(picks, draft, logits)
        self.sequence.commit(rows, len(taken))
        return taken

    def last_events(self) -> list[Event]:
        return [*self._take_unreported(), self.generation.finish()]

    def _take(self, picks: list[Pick], draft: list[int], logits: NDArray[np.float32] | None) -> list[Token]:
        taken = self.generation.take([pick.token for pick in picks], draft)
        count = self.generation.request.logprobs
        if count is None or logits is None:
            return taken
        return [replace(token, logprobs=logprobs_of(logits[row], token.id, count)) for row, token in enumerate(taken)]

    def _take_unreported(self) -> list[Token]:
        tokens, self._unreported = self._unreported, []
        return tokens
