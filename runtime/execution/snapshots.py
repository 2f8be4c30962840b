"""Copies of the state that a step overwrites: recurrences and rings. Caches that grow with the text need none."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from runtime.execution.stage_loader import StageLoader


class Mark(NamedTuple):
    """A snapshot serves any length from `state_at` to `length`, since its rings hold the rows between."""

    slot: int
    state_at: int
    length: int
    end: int  # the position after the last row of each ring's copy


class Snapshots:
    """A fixed number, allocated with the engine. A new one replaces the one that has gone unused for longest."""

    def __init__(self, loaders: Sequence[StageLoader]) -> None:
        self._memories = {
            each.owner + name: (*each.memories[name], copies)
            for each in loaders
            for name, copies in each.copies.items()
        }
        self.slots = min((len(copies) for *_, copies in self._memories.values()), default=0)
        self.marks: list[Mark] = []

    def take(self, state_at: int, length: int) -> None:
        if not self.slots:
            return
        earlier = [mark for mark in self.marks if mark.state_at < state_at]  # the new one serves for the others
        self.marks = earlier[len(earlier) == self.slots :]
        mark = Mark(min(set(range(self.slots)) - {mark.slot for mark in self.marks}), state_at, length, length)
        for live, copy in self._pairs(mark):
            copy.copy_(live)
        self.marks.append(mark)

    def restore(self) -> tuple[int, int]:
        """Go back to the longest. Return its `state_at` and `length`, or zeros if there is none."""
        if not self.marks:
            return 0, 0
        mark = max(self.marks, key=lambda each: each.length)
        self.marks.sort(key=mark.__eq__)
        for live, copy in self._pairs(mark):
            live.copy_(copy)
        return mark.state_at, mark.length

    def forget_after(self, length: int) -> None:
        self.marks = [mark._replace(length=min(mark.length, length)) for mark in self.marks if mark.state_at <= length]

    def tensors(self, slot: int) -> dict[str, Tensor]:
        return {name: copies[slot] for name, (*_, copies) in self._memories.items()}

    def _pairs(self, mark: Mark) -> Iterator[tuple[Tensor, Tensor]]:
        """A ring's rows are copied in the order of their positions, so a copy suits a ring of any length."""
        for kind, live, copies in self._memories.values():
            copy = copies[mark.slot]
            start = (mark.end - len(copy)) % len(live) if kind.is_ring else 0
            before_wrap = min(len(copy), len(live) - start)
            yield live[start : start + before_wrap], copy[:before_wrap]
            yield live[: len(copy) - before_wrap], copy[before_wrap:]
