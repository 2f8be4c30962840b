"""SwiGLU layers: one for all tokens, or a few out of many experts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from runtime.backends.ops import Batch, Experts, Glu, Normed, Ops, Projection, Routing, RoutingRule
from runtime.backends.scratch import ExpertSizes
from runtime.backends.sizes import MAX_EXPERTS, MAX_USED_EXPERTS
from runtime.models.layers.basic import Linear
from runtime.models.loading import Loader, loaded_type
from runtime.models.shape import size

if TYPE_CHECKING:
    from torch import Tensor


def swiglu(
    loader: Loader,
    suffix: str,
    sizes: tuple[int, int],
    out: Tensor,
    limit: float = math.inf,
    share: Tensor | None = None,
) -> tuple[list[Projection], Linear]:
    """What to multiply the input by, and the layer that then adds the result to `out`."""
    width, hidden = sizes
    gate, up = ((loader.matrix(f"ffn_{x}{suffix}", hidden, width), loader.rows(x, hidden)) for x in ("gate", "up"))
    down = loader.matrix(f"ffn_down{suffix}", width, hidden)
    return [gate, up], Linear(Glu(up[1], gate[1], limit, share), [(down, out)], add=True)


@dataclass(frozen=True)
class Mixture:
    width: int
    count: int
    used: int
    hidden: int

    @classmethod
    def read(cls, file: ModelFile) -> Mixture:
        keys = "embedding_length", "expert_count", "expert_used_count", "expert_feed_forward_length"
        mixture = cls(*(size(file, key) for key in keys))
        if mixture.count > MAX_EXPERTS or mixture.used > min(mixture.count, MAX_USED_EXPERTS):
            raise BadInput(
                f"{file.path} uses {mixture.used:,} of {mixture.count:,} experts. "
                f"The limits are {MAX_USED_EXPERTS} of {MAX_EXPERTS:,}."
            )
        return mixture

    def routing(self, loader: Loader) -> Routing:
        return Routing(loader.rows("experts", self.used, integers=True), loader.rows("expert weights", self.used))

    def experts(self, loader: Loader, follows_router: bool, limit: float = math.inf) -> Experts:
        """`follows_router` is false if the experts are kept on another device than their router."""
        count, hidden, width = self.count, self.hidden, self.width
        if loader.has("ffn_gate_up_exps"):
            both = loader.stored("ffn_gate_up_exps", count, 2 * hidden, width)
            gate, up = (both.picked(2 * hidden, range(first, first + hidden)).stacked(count) for first in (0, hidden))
        else:
            gate, up = (loader.stored(f"ffn_{x}_exps", count, hidden, width) for x in ("gate", "up"))
        down = loader.stored("ffn_down_exps", count, width, hidden)
        loader.expect(ExpertSizes(count, self.used, width, hidden, *map(loaded_type, (gate, up, down))))
        return Experts(loader.weight(gate), loader.weight(up), loader.weight(down), limit, follows_router)


@dataclass(frozen=True)
class Router:
    source: Normed
    targets: list[Projection]  # the router's own, and then others that read the same source
    rule: RoutingRule
    routing: Routing

    @classmethod
    def load(
        cls, loader: Loader, mixture: Mixture, source: Normed, rule: RoutingRule, others: list[Projection]
    ) -> Router:
        own = loader.matrix("ffn_gate_inp", mixture.count, mixture.width), loader.rows("router", mixture.count)
        return cls(source, [own, *others], rule, mixture.routing(loader))

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.linear(batch, self.source, self.targets)
        ops.route(batch, self.targets[0][1], self.rule, self.routing)


@dataclass(frozen=True)
class Routed:
    source: Normed
    routing: Routing
    experts: Experts
    out: Tensor
    add: bool

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.experts(batch, self.source, self.routing, self.experts, self.out, self.add)
