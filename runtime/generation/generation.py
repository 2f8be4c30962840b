"""One reply in progress: its tokens, its row filters and its stop rules. It never calls a runner."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.engine.rows import RowFilters
from longdraft.runtime.generation.budget import BudgetKeeper
from longdraft.runtime.generation.events import Finished, Stats, StopReason, Token
from longdraft.runtime.generation.logit_offsets import LogitOffsets
from longdraft.runtime.generation.loop_guard import LoopGuard
from longdraft.runtime.request import Request, Segment, ThinkingBudget
from longdraft.runtime.text_stream import TextStream

if TYPE_CHECKING:
    from longdraft.runtime.generation.constraint import Constraint


class Generation:
    """Its state follows from the request and the tokens, so it can go on from any `done` tokens of the reply."""

    def __init__(
        self,
        request: Request,
        context: int,
        piece: Callable[[int], bytes],
        constraint: Constraint | None = None,
        done: Iterable[Token] = (),
    ) -> None:
        request.check(context)
        self.request = request
        self.tokens = list(request.prompt)  # the prompt and then the reply, without what context shifts have dropped
        self.dropped = 0  # by context shifts
        self.reply: list[int] = []
        self.reason: StopReason | None = "length" if request.max_tokens == 0 else None
        self.needs_restart = False  # whether the sampler's settings, or the tokens in the cache, no longer hold
        self.stats = Stats("")
        self._context = context
        self._piece = piece
        self._constraint = constraint
        self._text = TextStream(request.stops)
        self._forced_indices = set[int]()
        self._budget: BudgetKeeper | None = None
        self._later_segments = deque(request.segments)
        self.segment = self._later_segments[0]
        self._enter_due_segments()
        self.replayed = [self._replay(token) for token in done if not self.reason]
        self.stats.resumed_tokens = len(self.replayed)

    def sampler_settings(self, vocabulary: int) -> np.void:
        return self.segment.sampling.packed(vocabulary, bool(self._constraint), bool(self._logit_offsets), self.dropped)

    def filters(self, draft: list[int]) -> RowFilters | None:
        """For the last token and each guess. The masks end at the first guess that the schema forbids."""
        if not self._constraint and not self._logit_offsets:
            return None
        masks = self._constraint.masks(draft) if self._constraint else None
        early_rows = self.request.min_tokens - len(self.reply)
        logit_offsets = self._logit_offsets.rows(self.tokens, draft, early_rows) if self._logit_offsets else None
        return RowFilters(masks, logit_offsets)

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as they are known without the model."""
        if pending := self._inserted or (self._budget and self._budget.forced):
            return list(islice(pending, MAX_SPAN_ROWS))
        return self._constraint.forced_tokens() if self._constraint else []

    @property
    def room(self) -> int:
        """How many more tokens may be generated before the reply ends or its context shifts."""
        room = (self.segment.shift.context if self.segment.shift else self._context) - len(self.tokens)
        return room if self.request.max_tokens is None else min(room, self.request.max_tokens - len(self.reply))

    def take(self, picks: list[int], draft: list[int]) -> list[Token]:
        """Take picks for as long as they equal the guesses, and then one more."""
        taken = []
        for pick, guess in zip(picks, [*draft, None], strict=False):
            forced = self._forced_token(self._is_an_end(pick))
            token = self._append(pick if forced is None else forced, forced is not None)
            taken.append(token)
            if token.id == guess:
                self.stats.accepted += 1
            if self.reason or self.needs_restart or token.id != guess:
                break
        return taken

    def answer_now(self, closing: ThinkingBudget) -> Segment:
        """Start a segment that closes the thought. `closing` is a budget of 0."""
        segment = replace(self.segment.continued_at(len(self.reply)), answer_now=closing)
        self._later_segments.clear()
        self._enter(segment)
        return segment

    def cancel(self, reason: StopReason = "interrupt") -> None:
        self.reason = self.reason or reason

    def finish(self) -> Finished:
        assert self.reason
        return Finished(self.reason, self._text.flush(), self.stats)

    def _is_an_end(self, pick: int) -> bool:
        """Of the thought, or of the reply."""
        return self._budget is not None and (pick == self._budget.budget.closing or pick in self.request.ends)

    def _forced_token(self, is_pick_an_end: bool) -> int | None:
        if self._inserted:
            return self._inserted.popleft()
        return self._budget.forced_token(is_pick_an_end) if self._budget else None

    def _replay(self, token: Token) -> Token:
        """A forced token that nothing else explains has replaced an early end of the thought."""
        is_forced = self._forced_token(is_pick_an_end=token.is_forced) is not None
        return replace(self._append(token.id, is_forced), logprobs=token.logprobs)

    def _append(self, token: int, is_forced: bool) -> Token:
        index = len(self.reply)
        self.reply.append(token)
        self.tokens.append(token)
        if is_forced:
            self._forced_indices.add(index)
        if self._budget:
            self._budget.observe(token, is_forced)
        if self._constraint:
            self._constraint.accept(token)
        if token in self.request.ends:
            self.reason = "eos"
            return Token(index, token, "", is_forced=is_forced)
        text = self._text.push(self._piece(token))
        self._enter_due_segments()
        self._shift_if_full()
        self.reason = self._stop_reason(token)
        return Token(index, token, text, is_forced=is_forced)

    def _stop_reason(self, token: int) -> StopReason | None:
        if self._text.stopped:
            return "stop"
        if self._loop_guard and self._loop_guard.trips(token):
            return "loop"
        if len(self.reply) == self.request.max_tokens:
            return "length"
        return "context" if len(self.tokens) == self._context else None

    def _enter_due_segments(self) -> None:
        while self._later_segments and self._later_segments[0].start <= len(self.reply):
            self._enter(self._later_segments.popleft())

    def _enter(self, segment: Segment) -> None:
        self.needs_restart |= segment.sampling != self.segment.sampling
        self.segment = segment
        self._inserted = deque(segment.inserted)
        has_offsets = segment.sampling.has_offsets or self.request.min_tokens
        self._logit_offsets = LogitOffsets(segment.sampling, self._piece, self.request.ends) if has_offsets else None
        self._loop_guard = LoopGuard() if segment.stop_on_loop else None
        budget = segment.answer_now or segment.budget
        if budget != (self._budget and self._budget.budget):
            self._budget = self._keeper_of(budget) if budget else None

    def _keeper_of(self, budget: ThinkingBudget) -> BudgetKeeper:
        """A new budget also counts the thought so far."""
        keeper = BudgetKeeper(budget, self.request.thinking, self._piece)
        for index, token in enumerate(self.reply):
            keeper.observe(token, index in self._forced_indices)
        return keeper

    def _shift_if_full(self) -> None:
        shift = self.segment.shift
        if shift and (count := shift.shifts_of(len(self.tokens))):
            dropped = count * shift.dropped
            self.tokens = self.tokens[: shift.keep] + self.tokens[shift.keep + dropped :]  # Drafters hold the old list.
            self.dropped += dropped
            self.stats.context_shifts += count
            self.needs_restart = True
