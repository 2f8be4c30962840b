"""One reply in progress: its tokens, its row filters and its stop rules. It never calls a runner."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from longdraft.runtime.engine.rows import RowFilters
from longdraft.runtime.generation.budget import BudgetKeeper
from longdraft.runtime.generation.events import Finished, Stats, StopReason, Token
from longdraft.runtime.generation.logit_offsets import LogitOffsets
from longdraft.runtime.generation.loop_guard import LoopGuard
from longdraft.runtime.request import Request
from longdraft.runtime.text_stream import TextStream

if TYPE_CHECKING:
    from longdraft.runtime.generation.constraint import Constraint


class Generation:
    """Its state follows from the request and the ids, so it can go on from any `done` tokens of the reply."""

    def __init__(
        self,
        request: Request,
        context: int,
        piece: Callable[[int], bytes],
        constraint: Constraint | None = None,
        done: Iterable[int] = (),
    ) -> None:
        request.check(context)
        self.request = request
        self.tokens = list(request.prompt)  # the prompt, and then the reply
        self.reason: StopReason | None = "length" if request.max_tokens == 0 else None
        self._context = context
        self._piece = piece
        self._constraint = constraint
        self._text = TextStream(request.stops)
        self._logit_offsets = LogitOffsets(request.sampling, piece) if request.sampling.has_offsets else None
        self._budget = BudgetKeeper(request.budget, bool(request.thinking), piece) if request.budget else None
        self._loop_guard = LoopGuard() if request.stop_on_loop else None
        self.replayed = [self._append(token) for token in done if not self.reason]
        self.stats = Stats("", resumed_tokens=len(self.replayed))

    def sampler_settings(self, vocabulary: int) -> np.void:
        return self.request.sampling.packed(vocabulary, bool(self._constraint), bool(self._logit_offsets))

    def filters(self, draft: list[int]) -> RowFilters | None:
        """For the last token and each guess. The masks end at the first guess that the schema forbids."""
        if not self._constraint and not self._logit_offsets:
            return None
        masks = self._constraint.masks(draft) if self._constraint else None
        logit_offsets = self._logit_offsets.rows(self.tokens, draft) if self._logit_offsets else None
        return RowFilters(masks, logit_offsets)

    def forced_tokens(self) -> list[int]:
        return self._constraint.forced_tokens() if self._constraint else []

    @property
    def room(self) -> int:
        """How many more tokens may be generated."""
        end = self._context
        if self.request.max_tokens is not None:
            end = min(end, len(self.request.prompt) + self.request.max_tokens)
        return end - len(self.tokens)

    def take(self, picks: list[int], draft: list[int]) -> list[Token]:
        """Take picks for as long as they equal the guesses, and then one more."""
        taken = []
        for pick, guess in zip(picks, [*draft, None], strict=False):
            token = self._append(pick)
            taken.append(token)
            if token.id == guess:
                self.stats.accepted += 1
            if self.reason or token.id != guess:
                break
        return taken

    def cancel(self, reason: StopReason = "interrupt") -> None:
        self.reason = self.reason or reason

    def finish(self) -> Finished:
        assert self.reason
        return Finished(self.reason, self._text.flush(), self.stats)

    def _append(self, pick: int) -> Token:
        token = self._budget.obeyed(pick) if self._budget else pick
        index = len(self.tokens) - len(self.request.prompt)
        self.tokens.append(token)
        if self._constraint:
            self._constraint.accept(token)
        if token in self.request.ends:
            self.reason = "eos"
            return Token(index, token, "")
        text = self._text.push(self._piece(token))
        if self._text.stopped:
            self.reason = "stop"
        elif self._loop_guard and self._loop_guard.trips(token):
            self.reason = "loop"
        elif index + 1 == self.request.max_tokens:
            self.reason = "length"
        elif len(self.tokens) == self._context:
            self.reason = "context"
        return Token(index, token, text)
