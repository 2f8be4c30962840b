"""The memory of one stage that outlasts a step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.ops import KvCache
from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.models.loading import StateSpec
from longdraft.runtime.planning.settings import EngineSettings

if TYPE_CHECKING:
    from torch import Tensor


class SlotMemory(NamedTuple):
    slots: Tensor  # [slot, row, ...]
    ring_step: int  # the positions in a row of a ring, or 0 if it is not one


def _grouped(pages: Tensor, count: int) -> Tensor:
    return pages.view(count, -1, *pages.shape[1:])


@dataclass
class StageState:
    backend: Backend
    caches: dict[str, KvCache] = field(default_factory=dict)
    memories: dict[str, tuple[StateSpec, Tensor]] = field(default_factory=dict)
    snapshots: dict[str, Tensor] = field(default_factory=dict)  # of each memory that has slots
    _page_rings: dict[str, SlotMemory] = field(default_factory=dict)

    def add_page_rings(self, cache: KvCache, copies: KvCache | None, settings: EngineSettings) -> None:
        """A windowed layer's cache is kept like recurrent state: by slot, with snapshots."""
        for name, view in self._views(cache).items():
            self._page_rings[name] = SlotMemory(_grouped(view, settings.slots), PAGE)
        for name, view in self._views(copies).items() if copies else ():
            self.snapshots[name] = _grouped(view, settings.snapshots)

    def by_page(self) -> dict[str, Tensor]:
        """Views of all that grows with the text. The first axis is the page."""
        views: dict[str, Tensor] = {}
        for cache in self.caches.values():
            if cache.ring_table is None:
                views |= self._views(cache)
        for name, (spec, memory) in self.memories.items():
            if spec.positions_per_row:
                views[name] = memory.view(-1, PAGE // spec.positions_per_row, memory.shape[1])
        return views

    def by_slot(self) -> dict[str, SlotMemory]:
        """Recurrent state and rings."""
        memories = self.memories.items()
        own = {name: SlotMemory(x, int(spec.is_ring)) for name, (spec, x) in memories if not spec.positions_per_row}
        return own | self._page_rings

    def _views(self, cache: KvCache) -> dict[str, Tensor]:
        return {f"{cache.name} {index}": view for index, view in enumerate(self.backend.by_page(cache))}
