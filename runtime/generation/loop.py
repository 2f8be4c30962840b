"""The one generation loop. Plain decoding is the step with no draft."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from runtime.backends.sizes import MAX_SCORED_ROWS
from runtime.drafters.drafter import Drafter
from runtime.execution.engine import Pick
from runtime.execution.sampler import RowFilters
from runtime.execution.sequence import Sequence
from runtime.generation.budget import BudgetKeeper
from runtime.generation.events import Event, Finished, PromptProgress, Stats, StopReason, Token
from runtime.generation.logit_offsets import LogitOffsets
from runtime.generation.loop_guard import LoopGuard
from runtime.generation.text_stream import TextStream
from runtime.request import Request, shared_length

if TYPE_CHECKING:
    from runtime.generation.constraint import Constraint


class Generation:
    """Its state follows from the request and the ids, so it can go on from any `done` tokens of the reply."""

    def __init__(
        self,
        sequence: Sequence,
        request: Request,
        piece: Callable[[int], bytes],
        drafter: Drafter | None = None,
        constraint: Constraint | None = None,
        done: Iterable[int] = (),
    ) -> None:
        self._engine = engine = sequence.engine
        request.check(engine.context)
        self._sequence, self._request, self._piece, self._drafter = sequence, request, piece, drafter
        self._constraint, self._text = constraint, TextStream(request.stops)
        self._logit_offsets = LogitOffsets(request.sampling, piece) if request.sampling.has_offsets else None
        self._budget = BudgetKeeper(request.budget, bool(request.thinking), piece) if request.budget else None
        self._loop_guard = LoopGuard() if request.stop_on_loop else None
        engine.set_sampling(request.sampling.packed(engine.vocabulary, bool(constraint), bool(self._logit_offsets)))
        self.tokens, self._is_reading = list(request.prompt), False
        self._reason: StopReason | None = "length" if request.max_tokens == 0 else None
        self._stats = Stats(engine.backend_names, graph_captures=engine.captures)
        self._replayed = [self._append(token) for token in done if not self._reason]
        self._stats.resumed_tokens = len(self._replayed)

    def interrupt(self) -> None:
        """For a signal handler. It ends the run after the current step, or at once while the prompt is being read."""
        self._reason = self._reason or "interrupt"
        if self._is_reading:
            self._is_reading = False
            raise KeyboardInterrupt

    def events(self, branch: int = 0, always_reads: bool = False) -> Iterator[Event]:
        """A later prompt is expected to share `branch` tokens with this one. Replayed tokens are reported too."""
        first: list[Token] = []
        if not self._reason or (always_reads and not self._replayed):
            try:
                yield from self._read_prompt(branch, first)
            except KeyboardInterrupt:
                self._reason = "interrupt"
                self._sequence.abandon_step()
        yield from self._replayed + first
        while not self._reason:
            yield from self._step()
        yield Finished(self._reason, self._text.flush(), self._stats)

    def let_the_drafter_follow(self) -> None:
        """Between steps, a drafter may be one step behind."""
        if self._drafter:
            self._drafter.follow(self.tokens[: self._sequence.length + 1])

    def _read_prompt(self, branch: int, first: list[Token]) -> Iterator[Event]:
        """Snapshots are taken where it left the last history, at `branch`, and at its end."""
        start, sequence, end = time.perf_counter(), self._sequence, len(self.tokens)
        sequence.rewind(shared := min(shared_length(sequence.tokens, self.tokens), end - 1))
        self._stats.reused_tokens = sequence.length
        turns = {shared, branch} if sequence.snapshots.slots else set()
        yield PromptProgress(sequence.length, end)
        for stop in [*sorted(at for at in turns if sequence.length < at < end - MAX_SCORED_ROWS), end]:
            ids, wanted = self.tokens[sequence.length : stop], stop == end and not self._reason
            chunks = sequence.read(ids, self._filters([]), stop - MAX_SCORED_ROWS, wanted)
            while (picks := self._interruptibly(chunks)) is not None:
                first += [self._append(pick.token) for pick in picks]
                self.let_the_drafter_follow()
                self._stats.prompt_seconds = time.perf_counter() - start
                yield PromptProgress(sequence.length, end)
            sequence.snapshot()

    def _interruptibly(self, chunks: Iterator[list[Pick]]) -> list[Pick] | None:
        self._is_reading = True
        try:
            if self._reason == "interrupt":
                raise KeyboardInterrupt
            return next(chunks, None)
        finally:
            self._is_reading = False

    def _filters(self, draft: list[int]) -> RowFilters:
        masks = self._constraint.masks(draft) if self._constraint else None
        return RowFilters(masks, self._logit_offsets.rows(self.tokens, draft) if self._logit_offsets else None)

    def _step(self) -> Iterator[Event]:
        start, replays, stats = time.perf_counter(), self._engine.replays, self._stats
        limit = min(MAX_SCORED_ROWS, self._room()) - 1
        draft = self._drafter.propose(self.tokens, limit) if self._drafter else []
        filters, events = self._filters(draft), []
        fed = [self.tokens[-1], *draft][: None if filters.masks is None else len(filters.masks)]
        for pick, guess in zip(self._sequence.verify(fed, filters), [*draft, None], strict=False):
            events.append(self._append(pick.token))
            stats.accepted += events[-1].id == guess
            if self._reason or events[-1].id != guess:
                break
        self._sequence.commit(len(events))
        stats.steps += 1
        stats.drafted += len(draft)
        stats.graph_replays += self._engine.replays - replays
        stats.generate_seconds += time.perf_counter() - start
        yield from events

    def _room(self) -> int:
        """How many more tokens may be generated."""
        request, end = self._request, self._engine.context
        if request.max_tokens is not None:
            end = min(end, len(request.prompt) + request.max_tokens)
        return end - len(self.tokens)

    def _append(self, pick: int) -> Token:
        token = self._budget.obeyed(pick) if self._budget else pick
        self.tokens.append(token)
        if self._constraint:
            self._constraint.accept(token)
        if token in self._request.ends:
            self._reason = "eos"
            return Token(token, "")
        text = self._text.push(self._piece(token))
        if self._text.stopped:
            self._reason = "stop"
        elif self._loop_guard and self._loop_guard.trips(token):
            self._reason = "loop"
        elif len(self.tokens) - len(self._request.prompt) == self._request.max_tokens:
            self._reason = "length"
        elif len(self.tokens) == self._engine.context:
            self._reason = "context"
        return Token(token, text)
