"""Guesses with a head that reads the target's own states."""

from collections.abc import Callable

from runtime.execution.engine import Engine, Pick
from runtime.execution.head_engine import HeadEngine
from runtime.execution.loaded_stage import Rows
from runtime.sampling import Sampling


class HeadDrafter:
    """It takes in accepted rows only, over whatever a draft left there, so it has nothing to undo."""

    can_stop = False

    def __init__(
        self, engine: HeadEngine, target: Engine, sampling: Sampling, longest: int, min_probability: float = 0
    ) -> None:
        self._engine, self._target, self._min_probability = engine, target, min_probability
        self._longest = min(longest, engine.head.longest)
        self._followed: Rows | None = target.last
        engine.sampler.set(sampling.packed(target.vocabulary))

    def follow(self, tokens: list[int]) -> None:
        rows, shift = self._target.last, self._engine.head.shift
        if rows is None or rows is self._followed:
            return
        self._followed = rows
        if shift and rows.position == 0:
            self._engine.follow(0, tokens[:shift], None)
        first = rows.position + shift
        self._engine.follow(first, tokens[first : min(rows.end, len(tokens) - 1) + shift], self._target.taps)

    pause = follow

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        return [pick.token for pick in self._draft(tokens, limit, self._longest)]

    def guess(self, tokens: list[int], limit: int, wants_more: Callable[[list[Pick]], bool]) -> list[Pick]:
        return self._draft(tokens, limit, limit)

    def _draft(self, tokens: list[int], limit: int, room: int) -> list[Pick]:
        """A block drafter's block has `room` for that many guesses."""
        self.follow(tokens)
        if not limit:
            return []
        block = self._engine.head.block(tokens[-1], room)
        return self._engine.draft(len(tokens) - 1, block, min(limit, self._longest), self._min_probability)
