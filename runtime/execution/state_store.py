"""Copies state between the pages, the slots and the snapshots of a model and its draft head."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from runtime.backends.sizes import ceil_div
from runtime.execution.stage_state import SlotMemory, StageState

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


def _add(named: dict[str, T], owner: str, added: dict[str, T]) -> None:
    """Stages that read one layer's keys and values each have a cache of that name. Later ones are marked."""
    for name, item in added.items():
        name = owner + name
        while name in named:
            name += " again"
        named[name] = item


class StateStore:
    """One page number, or one slot, serves all layers and stages. State files store these tensors by name."""

    def __init__(self, stages: Sequence[StageState], head: StageState | None = None) -> None:
        owners = [("", stage) for stage in stages]
        if head:
            owners.append(("drafter/", head))
        self.by_page: dict[str, Tensor] = {}
        self.by_slot: dict[str, SlotMemory] = {}
        self.by_snapshot: dict[str, Tensor] = {}
        for owner, state in owners:
            _add(self.by_page, owner, state.by_page())
            _add(self.by_slot, owner, state.by_slot())
            _add(self.by_snapshot, owner, state.snapshots)

    def copy_page(self, source: int, target: int) -> None:
        for pages in self.by_page.values():
            pages[target].copy_(pages[source])

    def copy_slot(self, source: int, target: int) -> None:
        for slots, _ in self.by_slot.values():
            slots[target].copy_(slots[source])

    def save_snapshot(self, slot: int, snapshot: int, end: int) -> None:
        for live, copy in self._pairs(slot, snapshot, end):
            copy.copy_(live)

    def restore_snapshot(self, slot: int, snapshot: int, end: int) -> None:
        for live, copy in self._pairs(slot, snapshot, end):
            live.copy_(copy)

    def _pairs(self, slot: int, snapshot: int, end: int) -> Iterator[tuple[Tensor, Tensor]]:
        """A snapshot has a ring's rows up to `end`, ordered by position. So it suits a ring of any length."""
        for name, (slots, ring_step) in self.by_slot.items():
            live, copy = slots[slot], self.by_snapshot[name][snapshot]
            start = (ceil_div(end, ring_step) - len(copy)) % len(live) if ring_step else 0
            before_wrap = min(len(copy), len(live) - start)
            yield live[start : start + before_wrap], copy[:before_wrap]
            yield live[: len(copy) - before_wrap], copy[before_wrap:]
