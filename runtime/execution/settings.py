"""The settings that an engine is loaded with. They fix the sizes of its caches and buffers."""

from dataclasses import dataclass

from runtime.backends.cache_types import CACHE_TYPES, CacheType
from runtime.backends.sizes import step_widths


@dataclass(frozen=True)
class EngineSettings:
    context: int
    chunk: int = 512  # rows of a prompt in one step
    graphs: bool = True
    cache_types: tuple[CacheType, CacheType] = (CACHE_TYPES["f16"], CACHE_TYPES["f16"])
    snapshots: int = 0  # of the state that a step overwrites

    @property
    def prompt_rows(self) -> int:
        return min(self.chunk, self.context)

    @property
    def widths(self) -> list[int]:
        return step_widths(self.prompt_rows)
