"""The state of all ranks, as rank 0's pool and its state files see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from longdraft.runtime.engine.stage_state import StageState
from longdraft.runtime.engine.state_store import SavedTensor, StateStore, add_named
from longdraft.runtime.ranks.leader import Leader

SAVED_GROUPS = "saved_pages", "saved_snapshots"  # the attributes of a `StateStore` that state files use
_ANSWER_SECONDS = 600  # for a read or a write of state. Heartbeats would not show that a GPU has hung.


@dataclass(frozen=True)
class _RemoteTensor:
    leader: Leader
    address: dict[str, Any]  # the rank, the group and the name
    entry_bytes: int

    def read(self, indices: Sequence[int]) -> bytes:
        number = self.leader.send("read", self.address | {"indices": list(indices)})
        return self.leader.answer(number, _ANSWER_SECONDS).data

    def write(self, indices: Sequence[int], data: bytes | memoryview) -> None:
        number = self.leader.send("write", self.address | {"indices": list(indices)}, bytes(data))
        self.leader.answer(number, _ANSWER_SECONDS)


class RingStore(StateStore):
    """Its tensors have the names that they would have on one host, so a state file serves both."""

    def __init__(
        self, stages: Sequence[StageState], head: StageState | None, leader: Leader, ranks: list[dict[str, Any]]
    ) -> None:
        """`ranks` has what each of the other ranks said of its own store."""
        super().__init__(stages, head)
        self._leader = leader
        self.is_recurrent |= any(rank["is recurrent"] for rank in ranks)
        self.saved_pages, self.saved_snapshots = (self._with_remote(group, ranks) for group in SAVED_GROUPS)

    def copy_page(self, source: int, target: int) -> None:
        self._leader.copy_state("copy_page", source, target)
        super().copy_page(source, target)

    def copy_slot(self, source: int, target: int) -> None:
        self._leader.copy_state("copy_slot", source, target)
        super().copy_slot(source, target)

    def save_snapshot(self, slot: int, snapshot: int, end: int) -> None:
        self._leader.copy_state("save_snapshot", slot, snapshot, end)
        super().save_snapshot(slot, snapshot, end)

    def restore_snapshot(self, slot: int, snapshot: int, end: int) -> None:
        self._leader.copy_state("restore_snapshot", slot, snapshot, end)
        super().restore_snapshot(slot, snapshot, end)

    def _with_remote(self, group: str, ranks: list[dict[str, Any]]) -> dict[str, SavedTensor]:
        tensors: dict[str, SavedTensor] = {}
        for rank, described in enumerate(ranks, 1):
            for name, size in described[group].items():
                remote: SavedTensor = _RemoteTensor(self._leader, {"rank": rank, "group": group, "name": name}, size)
                add_named(tensors, {name: remote})
        add_named(tensors, getattr(self, group))
        return tensors
