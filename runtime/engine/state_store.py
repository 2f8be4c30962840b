"""Copies state between the pages, the slots and the snapshots of a model and its draft head."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from longdraft.runtime.backends.host_tensor import HostTensor, host_tensor, torch_tensor, type_name
from longdraft.runtime.backends.sizes import ceil_div
from longdraft.runtime.engine.stage_state import SlotMemory, StageState

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


def add_named(named: dict[str, T], added: dict[str, T], owner: str = "") -> None:
    """Stages that read one layer's keys and values each have a cache of that name. Later ones are marked."""
    for name, item in added.items():
        name = owner + name
        while name in named:
            name += " again"
        named[name] = item


class SavedTensor(Protocol):
    """The bytes of a tensor, for a state file. Its entries are its pages, or its snapshots."""

    @property
    def entry_bytes(self) -> int: ...

    def read(self, indices: Sequence[int]) -> bytes: ...

    def write(self, indices: Sequence[int], data: bytes | memoryview) -> None:
        """`data` may end before the last entry does."""


class _LocalTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.entry_bytes = tensor[0].nbytes

    def read(self, indices: Sequence[int]) -> bytes:
        return b"".join(self._tensor[index].cpu().numpy().tobytes() for index in indices)

    def write(self, indices: Sequence[int], data: bytes | memoryview) -> None:
        as_tensor = host_tensor if isinstance(self._tensor, HostTensor) else torch_tensor
        for number, index in enumerate(indices):
            stored = memoryview(data)[number * self.entry_bytes :][: self.entry_bytes]
            rows = np.frombuffer(stored, type_name(self._tensor.dtype)).reshape(-1, *self._tensor.shape[2:])
            self._tensor[index][: len(rows)].copy_(as_tensor(rows))


def _saved(tensors: dict[str, Tensor]) -> dict[str, SavedTensor]:
    return {name: _LocalTensor(tensor) for name, tensor in tensors.items()}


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
            add_named(self.by_page, state.by_page(), owner)
            add_named(self.by_slot, state.by_slot(), owner)
            add_named(self.by_snapshot, state.snapshots, owner)
        self.is_recurrent = bool(self.by_slot)
        self.saved_pages = _saved(self.by_page)
        self.saved_snapshots = _saved(self.by_snapshot)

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
