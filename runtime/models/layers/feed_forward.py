"""Gated feed-forward layers: one for all tokens, or a few out of many experts."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.blocks import BLOCK_TYPES
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.ops import (
    Activation,
    Batch,
    ExpertCall,
    Experts,
    Glu,
    Ops,
    Projection,
    Routing,
    RoutingRule,
    RoutingScore,
    Source,
    Weight,
)
from longdraft.runtime.backends.scratch import ExpertSizes, LinearSizes
from longdraft.runtime.backends.sizes import MAX_EXPERTS, MAX_USED_EXPERTS
from longdraft.runtime.models.layers.basic import Linear
from longdraft.runtime.models.loading import Loader, loaded_type
from longdraft.runtime.models.shape import number, of_layer, size

if TYPE_CHECKING:
    from torch import Tensor

_SCORES: tuple[RoutingScore, ...] = "softmax", "sigmoid"  # `expert_gating_func` counts them from 1


def gated_mlp(
    loader: Loader,
    suffix: str,
    sizes: tuple[int, int],
    out: Tensor,
    limit: float = math.inf,
    share: Tensor | None = None,
    activation: Activation = "silu",
    add: bool = True,
) -> tuple[list[Projection], Linear]:
    """What to multiply the input by, and the layer that then puts the result in `out`."""
    width, hidden = sizes
    gate, up = ((loader.matrix(f"ffn_{x}{suffix}", hidden, width), loader.rows(x, hidden)) for x in ("gate", "up"))
    down = loader.matrix(f"ffn_down{suffix}", width, hidden)
    return [gate, up], Linear(Glu(up[1], gate[1], limit, share, activation=activation), [(down, out)], add)


@dataclass(frozen=True)
class Mixture:
    width: int
    count: int
    used: int
    hidden: int
    activation: Activation = "silu"
    biased: bool = False  # the router, and each matrix of each expert

    @classmethod
    def read(cls, file: ModelFile) -> Mixture:
        hidden_key = "expert_feed_forward_length"
        if f"{file.architecture}.{hidden_key}" not in file.metadata:  # as in Mixtral
            hidden_key = "feed_forward_length"
        keys = "embedding_length", "expert_count", "expert_used_count", hidden_key
        width, count, used, hidden = (size(file, key) for key in keys)
        mixture = cls(width, count, used, hidden)
        if used > count:
            raise BadInput(f"{file.path} uses {used:,} of {count:,} experts, which is more than it has.")
        if count > MAX_EXPERTS or used > MAX_USED_EXPERTS:
            raise BadInput(
                f"{file.path} uses {used:,} of {count:,} experts. The limits are {MAX_USED_EXPERTS} of {MAX_EXPERTS:,}."
            )
        return mixture

    def rule(self, loader: Loader, default_score: RoutingScore, needs_bias: bool = True) -> RoutingRule:
        """For the families whose files describe their routing."""
        file = loader.file
        if (function := of_layer(file, "expert_gating_func", 0, 0)) > len(_SCORES):
            raise BadInput(f"{file.path} has the expert_gating_func {function}. Supported: softmax and sigmoid.")
        groups = of_layer(file, "expert_group_count", 0, 1) or 1
        used_groups = of_layer(file, "expert_group_used_count", 0, None if groups > 1 else 1) or 1
        if used_groups >= groups:
            groups = used_groups = 1
        elif self.count % groups or self.count < 2 * groups or self.count // groups * used_groups < self.used:
            raise BadInput(f"{file.path} cannot choose {self.used} experts from {used_groups} of {groups:,} groups.")
        return RoutingRule(
            _SCORES[function - 1] if function else default_score,
            normalized=file.value(f"{file.architecture}.expert_weights_norm", bool, False),
            scale=number(file, "expert_weights_scale", 1),
            bias=loader.vector("exp_probs_b.bias", self.count)
            if needs_bias or loader.has("exp_probs_b.bias")
            else None,
            groups=groups,
            used_groups=used_groups,
        )

    def routing(self, loader: Loader) -> Routing:
        return Routing(loader.rows("experts", self.used, integers=True), loader.rows("expert weights", self.used))

    def gate_and_up(self, loader: Loader) -> tuple[StoredTensor, StoredTensor]:
        count, hidden, width = self.count, self.hidden, self.width
        if self.activation == "relu":  # a squared ReLU, which has no gate
            gate = up = loader.stored("ffn_up_exps", count, hidden, width)
        elif loader.has("ffn_gate_up_exps"):
            both = loader.stored("ffn_gate_up_exps", count, 2 * hidden, width)
            gate, up = (both.picked(2 * hidden, range(first, first + hidden)).stacked(count) for first in (0, hidden))
        else:
            gate, up = (loader.stored(f"ffn_{x}_exps", count, hidden, width) for x in ("gate", "up"))
        return gate, up

    def experts(self, loader: Loader, follows_router: bool, limit: float = math.inf) -> Experts:
        """`follows_router` is false if the experts are kept on another device than their router."""
        count, hidden, width = self.count, self.hidden, self.width
        gate, up = self.gate_and_up(loader)
        down = loader.stored("ffn_down_exps", count, width, hidden)
        loader.expect(ExpertSizes(count, self.used, width, hidden, *map(loaded_type, (gate, up, down))))

        def stack(name: str, stored: StoredTensor) -> Weight:
            bias = loader.stack_bias(f"ffn_{name}_exps.bias", count, stored.shape[1]) if self.biased else None
            return loader.weight(stored, bias)

        ups = stack("up", up)
        gates = ups if gate is up else stack("gate", gate)
        return Experts(gates, ups, stack("down", down), limit, follows_router, self.activation)


@dataclass(frozen=True)
class Router:
    source: Source
    targets: list[Projection]  # the router's own, and then others that read the same source
    rule: RoutingRule
    routing: Routing

    @classmethod
    def load(
        cls,
        loader: Loader,
        mixture: Mixture,
        source: Source,
        rule: RoutingRule,
        others: list[Projection],
        feeds_experts: bool = True,
    ) -> Router:
        """`feeds_experts` says whether the experts read the same source."""
        matrix = loader.matrix("ffn_gate_inp", mixture.count, mixture.width, mixture.biased)
        types = set(map(loaded_type, mixture.gate_and_up(loader))) & BLOCK_TYPES.keys() if feeds_experts else set()
        for name in types:
            loader.expect(LinearSizes(name, mixture.width))
        if matrix:  # a dry run has no weights
            matrix = replace(matrix, expert_types=tuple(sorted(types)))
        own = matrix, loader.rows("router", mixture.count)
        return cls(source, [own, *others], rule, mixture.routing(loader))

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.linear(batch, self.source, self.targets)
        ops.route(batch, self.targets[0][1], self.rule, self.routing)


class Routed(ExpertCall):
    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.experts(batch, self.source, self.routing, self.experts, self.out, self.add)
