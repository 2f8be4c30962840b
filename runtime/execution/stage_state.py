"""The memory of one stage that outlasts a step."""

from dataclasses import dataclass, field

from torch import Tensor

from runtime.backends.backend import Backend
from runtime.backends.ops import KvCache
from runtime.backends.sizes import PAGE
from runtime.models.loading import StateSpec


@dataclass
class StageState:
    backend: Backend
    caches: dict[str, KvCache] = field(default_factory=dict)
    memories: dict[str, tuple[StateSpec, Tensor]] = field(default_factory=dict)
    snapshots: dict[str, Tensor] = field(default_factory=dict)  # of each memory that has slots

    def by_page(self) -> dict[str, Tensor]:
        """Views of all that grows with the text. The first axis is the page."""
        views = {}
        for name, cache in self.caches.items():
            for index, view in enumerate(self.backend.by_page(cache)):
                views[f"{name} {index}"] = view
        for name, (spec, memory) in self.memories.items():
            if spec.positions_per_row:
                views[name] = memory.view(-1, PAGE // spec.positions_per_row, spec.columns)
        return views

    def by_slot(self) -> dict[str, tuple[StateSpec, Tensor]]:
        """Recurrent state and rings. The first axis is the slot."""
        return {name: pair for name, pair in self.memories.items() if not pair[0].positions_per_row}
