"""Copies state between the pages, the slots and the snapshots of a model and its draft head."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from runtime.execution.stage_state import StageState
from runtime.models.loading import StateSpec


class StateStore:
    """One page number, or one slot, serves all layers and stages. State files store these tensors by name."""

    def __init__(self, stages: Sequence[StageState], head: StageState | None = None) -> None:
        owners = [("", stage) for stage in stages]
        if head:
            owners.append(("drafter/", head))
        self.by_page: dict[str, Tensor] = {}
        self.by_slot: dict[str, tuple[StateSpec, Tensor]] = {}
        self.by_snapshot: dict[str, Tensor] = {}
        for owner, state in owners:
            self.by_page |= {owner + name: view for name, view in state.by_page().items()}
            self.by_slot |= {owner + name: pair for name, pair in state.by_slot().items()}
            self.by_snapshot |= {owner + name: copies for name, copies in state.snapshots.items()}

    def copy_page(self, source: int, target: int) -> None:
        for pages in self.by_page.values():
            pages[target].copy_(pages[source])

    def copy_slot(self, source: int, target: int) -> None:
        for _, slots in self.by_slot.values():
            slots[target].copy_(slots[source])

    def save_snapshot(self, slot: int, snapshot: int, end: int) -> None:
        for live, copy in self._pairs(slot, snapshot, end):
            copy.copy_(live)

    def restore_snapshot(self, slot: int, snapshot: int, end: int) -> None:
        for live, copy in self._pairs(slot, snapshot, end):
            live.copy_(copy)

    def _pairs(self, slot: int, snapshot: int, end: int) -> Iterator[tuple[Tensor, Tensor]]:
        """A snapshot has a ring's rows up to `end`, ordered by position. So it suits a ring of any length."""
        for name, (spec, slots) in self.by_slot.items():
            live, copy = slots[slot], self.by_snapshot[name][snapshot]
            start = (end - len(copy)) % len(live) if spec.is_ring else 0
            before_wrap = min(len(copy), len(live) - start)
            yield live[start : start + before_wrap], copy[:before_wrap]
            yield live[: len(copy) - before_wrap], copy[before_wrap:]
