"""One request in the scheduler: its generation, and its hold on the runner while it runs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.drafters.drafter import DraftState, Lookup
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.engine.rows import Pick, Rows
from longdraft.runtime.errors import LastingFailure
from longdraft.runtime.generation.events import Event, PromptLogprobs, PromptProgress, StopReason, Token
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.logprobs import logprobs_of
from longdraft.runtime.kv_cache.sequence import Sequence
from longdraft.runtime.kv_cache.snapshots import Snapshot


class RequestState:
    """A request waits, prefills and decodes. If it is pre-empted or restarted, it waits and prefills again."""

    def __init__(
        self, generation: Generation, drafting: DraftSettings | None = None, lookup: Lookup | None = None
    ) -> None:
        """`lookup` replaces the n-gram drafter."""
        self.generation = generation
        # The prompt tokens, from the second on, whose log probabilities are still wanted.
        self._unscored = range(1, len(generation.request.prompt) if generation.request.scores_prompt else 1)
        self.needs_prefill = not generation.reason or bool(self._unscored)
        self.snapshot_stops = set[int]()  # lengths at which a later prompt is expected to part from this one
        self.progress_snapshot: Snapshot | None = None  # of a prefill under way, in case that is cancelled
        self.unsaved_seconds = 0.0  # of prefill, since its last snapshot
        self.cache_salt = ""  # only requests with the same salt share cached prefixes
        self._drafting = drafting or DraftSettings()
        self.was_restarted = False
        self._lookup = self._given_lookup = lookup
        self._drafted: DraftState | None = None
        self._has_read_prompt = False
        self._unreported: list[Token] = list(generation.replayed)  # these follow the prefill's progress

    @property
    def is_running(self) -> bool:
        return self._drafted is not None

    @property
    def drafted(self) -> DraftState:
        assert self._drafted
        return self._drafted

    @property
    def sequence(self) -> Sequence:
        return self.drafted.sequence

    @property
    def has_ended(self) -> bool:
        return self.generation.reason is not None and not self.needs_prefill

    @property
    def reusable_tokens(self) -> list[int]:
        """The pool may supply the state of all but the last of these. The rest must be read for their logits."""
        tokens = self.generation.tokens
        return tokens[: self._unscored.start] if self._unscored else tokens

    @property
    def scores_prompt(self) -> bool:
        return bool(self._unscored)

    @property
    def unread(self) -> int:
        return len(self.generation.tokens) - self.sequence.length

    # A subclass can read and write files at these four points.

    def before_admission(self) -> list[Event]:
        """Called once, when the request's turn has come and there is room for it."""
        return []

    def after_chunk(self, rows: int, seconds: float, snapshot: Snapshot | None) -> None:
        """Called after each prompt chunk, with the rows and the time of its step. A chunk at a stop has a snapshot."""

    def before_decoding(self) -> list[Event]:
        """Called before each decoding step. The tokens of the step before have been reported by then."""
        return []

    def before_closing(self) -> list[Event]:
        """Called when a running request has ended without an error."""
        return []

    def start(self, sequence: Sequence) -> list[Event]:
        generation, request = self.generation, self.generation.request
        generation.needs_restart = False
        most_tokens = None if request.max_tokens is None else generation.room
        self._drafted = DraftState(
            generation.tokens,
            sequence,
            generation.segment.sampling,
            self._drafting,
            most_tokens,
            self._lookup,
            salt=self.cache_salt,
            forced_tokens=generation.forced_tokens,
            noise_offset=generation.dropped,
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

    def restart(self) -> None:
        """After a context shift, or at a segment with other sampling. The pool supplies the prefix that still holds."""
        self._lookup = self._given_lookup
        self._drafted = None
        self.needs_prefill = self.was_restarted = True

    def cancel(self, reason: StopReason = "interrupt") -> None:
        self.generation.cancel(reason)
        self.needs_prefill = False

    def next_stop(self) -> int:
        """Prefill pauses here for a snapshot. Stops near the end are skipped: the last snapshot can be rewound."""
        if self._unscored:
            return self._unscored.stop - 1
        end = len(self.generation.tokens)
        return min((at for at in self.snapshot_stops if self.sequence.length < at < end - MAX_SPAN_ROWS), default=end)

    def prefill_rows(self, chunk: int) -> Iterator[Rows]:
        """The chunks up to the next stop."""
        generation, stop = self.generation, self.next_stop()
        if self._unscored:
            keep_from = len(generation.tokens) - MAX_SPAN_ROWS
            for rows in self.sequence.prefill_rows(
                generation.tokens, stop, min(chunk, MAX_SPAN_ROWS), keep_from, False
            ):
                yield rows._replace(scored=len(rows.ids))
            return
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
        if self._unscored:
            events.append(self._score(rows, picks, logits))
        elif rows.end == total:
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

    def _score(self, rows: Rows, picks: list[Pick], logits: NDArray[np.float32] | None) -> PromptLogprobs:
        if logits is None or len(picks) < rows.scored:
            raise LastingFailure(f"The logits at position {rows.position + len(picks)} are not finite.")
        request, positions = self.generation.request, range(self._unscored.start, rows.end + 1)
        self._unscored = range(rows.end + 1, self._unscored.stop)
        count = request.logprobs or 0
        scores = [logprobs_of(logits[at - 1 - rows.position], request.prompt[at], count) for at in positions]
        return PromptLogprobs(positions.start, scores)

    def _take(self, picks: list[Pick], draft: list[int], logits: NDArray[np.float32] | None) -> list[Token]:
        taken = self.generation.take([pick.token for pick in picks], draft)
        count = self.generation.request.logprobs
        if count is None or logits is None:
            return taken
        return [replace(token, logprobs=logprobs_of(logits[row], token.id, count)) for row, token in enumerate(taken)]

    def _take_unreported(self) -> list[Token]:
        tokens, self._unreported = self._unreported, []
        return tokens
