"""The one generation loop. Plain decoding is the step with no draft."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from runtime.backends.sizes import MAX_SCORED_ROWS
from runtime.drafters.drafter import Drafter
from runtime.execution.engine import Engine
from runtime.execution.sequence import Sequence
from runtime.generation.events import Event, Finished, PromptProgress, Stats, StopReason, Token
from runtime.generation.request import Request
from runtime.generation.text_stream import TextStream

if TYPE_CHECKING:
    from runtime.generation.constraint import Constraint


class Generation:
    def __init__(
        self,
        engine: Engine,
        request: Request,
        piece: Callable[[int], bytes],
        drafter: Drafter | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        request.check(engine.context)
        self._engine, self._request, self._piece, self._drafter = engine, request, piece, drafter
        self._sequence = Sequence(engine, request.sampling.packed(engine.vocabulary, masked=bool(constraint)))
        self._constraint = constraint
        self._tokens = list(request.prompt)
        self._text = TextStream(request.stops)
        self._stats = Stats(engine.backend_names, graph_captures=engine.captures)
        self._reason: StopReason | None = "length" if request.max_tokens == 0 else None

    def interrupt(self) -> None:
        """End the run after the current token. A signal handler may call this."""
        self._reason = self._reason or "interrupt"

    def events(self) -> Iterator[Event]:
        try:
            if not self._reason:
                yield from self._read_prompt()
            while not self._reason:
                yield from self._step()
        except KeyboardInterrupt:
            self.interrupt()
        assert self._reason
        yield Finished(self._reason, self._text.flush(), self._stats)

    def _read_prompt(self) -> Iterator[Event]:
        start = time.perf_counter()
        for picks in self._sequence.read(
            self._request.prompt, self._constraint.masks([]) if self._constraint else None
        ):
            events = [self._append(pick.token) for pick in picks]
            if self._drafter:
                self._drafter.follow(self._tokens[: self._sequence.length + 1])
            self._stats.prompt_seconds = time.perf_counter() - start
            yield PromptProgress(self._sequence.length)
            yield from events

    def _step(self) -> Iterator[Event]:
        start, replays, stats = time.perf_counter(), self._engine.replays, self._stats
        limit = min(MAX_SCORED_ROWS, self._room()) - 1
        draft = self._drafter.propose(self._tokens, limit) if self._drafter else []
        masks = self._constraint.masks(draft) if self._constraint else None
        picks = self._sequence.verify([self._tokens[-1], *draft][: None if masks is None else len(masks)], masks)
        events = []
        for pick, guess in zip(picks, [*draft, None], strict=False):
            events.append(self._append(pick.token))
            stats.accepted += pick.token == guess
            if self._reason or pick.token != guess:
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
        return end - len(self._tokens)

    def _append(self, token: int) -> Token:
        self._tokens.append(token)
        if self._constraint:
            self._constraint.accept(token)
        if token in self._request.ends:
            self._reason = "eos"
            return Token(token, "")
        text = self._text.push(self._piece(token))
        if self._text.stopped:
            self._reason = "stop"
        elif len(self._tokens) - len(self._request.prompt) == self._request.max_tokens:
            self._reason = "length"
        elif len(self._tokens) == self._engine.context:
            self._reason = "context"
        return Token(token, text)
