"""Adds the products of LoRA adapters to `linear`. They are plain `linear`s too, so a back end needs nothing more."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from longdraft.runtime.backends.ops import Batch, Experts, Glu, Plain, Projection, Routing, Source
from longdraft.runtime.engine.guards import GuardedOps

if TYPE_CHECKING:
    from torch import Tensor


class AdaptedOps(GuardedOps):
    """A call with no adapted weight passes through unchanged."""

    _last_was_adapted = False  # of the last `linear`

    def linear(self, batch: Batch, source: Source, targets: Sequence[Projection], add: bool = False) -> None:
        adapted = [(weight.lora, out) for weight, out in targets if weight.lora]
        self._last_was_adapted = bool(adapted)
        if not adapted:
            super().linear(batch, source, targets, add)
            return
        if isinstance(source, Glu) and source.head_norm:
            # A `linear` may norm x in place. Two of them read it here, so it is normed once, before both.
            self.per_head(batch, source.x, len(source.head_norm.scale), source.x, source.head_norm)
            source = replace(source, head_norm=None)
        # Views of one stored matrix share their A and its result.
        reductions = {lora.a.name: (lora.a, lora.reduced) for lora, _ in adapted}
        super().linear(batch, source, list(reductions.values()))
        super().linear(batch, source, targets, add)
        for lora, out in adapted:
            super().linear(batch, Plain(lora.reduced), [(lora.b, out)], add=True)

    def experts(self, batch: Batch, source: Source, routing: Routing, experts: Experts, out: Tensor, add: bool) -> None:
        if self._last_was_adapted:
            # The product with B came after the router's, so the back end no longer holds the router's input.
            experts = replace(experts, follows_router=False)
        super().experts(batch, source, routing, experts, out, add)
