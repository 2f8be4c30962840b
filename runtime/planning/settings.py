"""The settings that a runner is loaded with. They fix the sizes of its caches and buffers."""

from dataclasses import dataclass
from functools import cached_property

from longdraft.runtime.backends.cache_types import CACHE_TYPES, CacheTypes
from longdraft.runtime.backends.sizes import MAX_DECODE_ROWS, MAX_SPAN_ROWS, PAGE, BatchShape, ceil_div, round_up

USUAL_CHUNK = 512


@dataclass(frozen=True)
class EngineSettings:
    context: int  # the most tokens in one sequence
    chunk: int = USUAL_CHUNK  # prompt rows in one step
    graphs: bool = True
    cache_types: CacheTypes = (CACHE_TYPES["f16"], CACHE_TYPES["f16"])
    snapshots: int = 0  # of recurrent state
    slots: int = 1  # sequences that can run at once
    spare_pages: int = 0  # of the KV cache, beyond those of one full context
    least_streamed_rows: int | None = None  # of a step that streams experts to a card. None measures it at start-up.
    map_limit: int = 0  # the bytes that repacked weights may take on disk. With 0, each start repacks them into memory.
    experts_on_disk: bool = (
        False  # whether the CPU's experts exceed its memory, and are read from disk as they are used
    )

    @property
    def prompt_rows(self) -> int:
        return min(self.chunk, self.context)

    @property
    def context_pages(self) -> int:
        return ceil_div(self.context, PAGE)

    @property
    def pages(self) -> int:
        return self.context_pages + self.spare_pages

    @cached_property
    def scored_rows(self) -> int:
        """The most rows that get logits in a step. Each slot has one, and drafts share the rest."""
        if self.slots <= 2:
            return self.slots * MAX_SPAN_ROWS
        return round_up(self.slots, MAX_DECODE_ROWS)

    @cached_property
    def shapes(self) -> list[BatchShape]:
        """Of the captured steps, narrowest first."""
        return self._shapes_up_to(max(self.prompt_rows, self.scored_rows))

    @cached_property
    def scored_shapes(self) -> list[BatchShape]:
        """The same for the layers that see only the scored rows."""
        return self._shapes_up_to(self.scored_rows)

    @property
    def width(self) -> int:
        """The most rows in a step."""
        return self.shapes[-1].width

    def _shapes_up_to(self, widest: int) -> list[BatchShape]:
        widest_decode = min(self.scored_rows, MAX_DECODE_ROWS)
        widths = sorted({MAX_SPAN_ROWS, widest_decode, widest})
        return [BatchShape(width, min(self.slots, width), width <= widest_decode) for width in widths]
