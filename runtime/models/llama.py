"""The `llama` architecture (Llama 1 to 3, Mistral, Mixtral, SmolLM2), and the two that differ least from it."""

import math
from dataclasses import replace
from typing import Any, ClassVar, cast

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import AttentionMask, Normed, Projection, RoutingRule, Source, Temperature
from longdraft.runtime.models.architecture import Architecture
from longdraft.runtime.models.layers.attention import Attention, AttentionKind, KeysAndValues
from longdraft.runtime.models.layers.basic import Linear
from longdraft.runtime.models.layers.feed_forward import Mixture, Routed, Router, gated_mlp
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.rope import Rope
from longdraft.runtime.models.shape import Shape, number, of_layer, size


class Llama(Architecture):
    """Other architectures change its attention's options, its mixer or its feed-forward layer."""

    options: ClassVar[dict[str, Any]] = {}
    second_norm = "ffn_norm"
    window_period = 0  # Without a pattern in the file, every so many layers one is global. With 0, none is.

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        self.file = file
        super().__init__(file, vocabulary)
        if self.uses_rope:
            rope = Rope.read(file, self.shape)
        else:
            rope, self.ignored_keys = Rope.none(self.shape.head_size), (*self.ignored_keys, "rope.")
        self.attention = AttentionKind(self.shape, rope, **self.options)

    @property
    def uses_rope(self) -> bool:
        """In any layer."""
        return True

    def shape_with(self, kv_heads: int) -> Shape:
        """For a hybrid, whose file lists the KV heads of each layer."""
        return Shape.read(self.file, kv_heads, has_rope=self.uses_rope)

    @property
    def has_experts(self) -> bool:
        return bool(self.file.value(f"{self.file.architecture}.expert_count", int, 0))

    def window(self, index: int) -> int:
        """0 for a global layer."""
        file, key = self.file, "attention.sliding_window_pattern"
        if not (window := of_layer(file, "attention.sliding_window", index, 0)):
            return 0
        if isinstance(file.metadata.get(f"{file.architecture}.{key}"), list):
            is_global = not of_layer(file, key, index)
        else:
            period = of_layer(file, key, index, self.window_period)
            is_global = period > 0 and (index + 1) % period == 0
        return 0 if is_global else window

    def kv_heads(self, index: int) -> int:
        """0 for a hybrid's layer that has no attention."""
        return of_layer(self.file, "attention.head_count_kv", index)

    def has_rope(self, index: int) -> bool:
        return bool(of_layer(self.file, "attention.rope_pattern", index, 1))

    def attention_of(self, index: int) -> AttentionKind:
        kind = self.attention
        if window := self.window(index):
            kind = kind.windowed(window)
            if f"{self.file.architecture}.rope.freq_base_swa" in self.file.metadata:
                kind = replace(kind, rope=Rope.read(self.file, self.shape, "rope.freq_base_swa"))
        return kind if self.has_rope(index) else replace(kind, rope=Rope.none(kind.shape.head_size))

    def block(self, loader: Loader, index: int, mask: AttentionMask | None = None) -> list[PlacedLayer]:
        loader = loader.under(f"blk.{index}.")
        mixer = self.mixer(loader, index, self.normed(loader, "attn_norm", self.residual(loader)), mask)
        return [mixer, *self.feed_forward(loader, index)]

    def last_block(self, loader: Loader) -> tuple[list[PlacedLayer], list[Layer]]:
        """The mixer runs on every row, to fill its cache. A dense feed-forward layer runs only on the scored rows.

        Experts run on every row, since they may be on another device. So does a block that a subclass wires itself.
        """
        if self.has_experts or type(self).block is not Llama.block:
            return super().last_block(loader)
        index = self.shape.layers - 1
        loader = loader.under(f"blk.{index}.")
        mixer = self.mixer(loader, index, self.normed(loader, "attn_norm", self.residual(loader)), None)
        return [mixer], cast(list[Layer], self.feed_forward(loader.short(), index))  # only experts are offloaded

    def context(self, loader: Loader, index: int, source: Source | None = None) -> list[Layer]:
        loader = loader.under(f"blk.{index}.")
        source = source or self.normed(loader, "attn_norm", self.residual(loader))
        return [KeysAndValues.load(loader, self.attention_of(index), source)]

    def mixer(self, loader: Loader, index: int, source: Normed, mask: AttentionMask | None) -> Layer:
        kind = self.attention_of(index)
        return Attention.load(loader, replace(kind, mask=mask or kind.mask), source, source.x, add=True)

    def second_source(self, loader: Loader) -> Normed:
        return self.normed(loader, self.second_norm, self.residual(loader))

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        if self.has_experts:
            return self.mixture(loader, index, Mixture.read(self.file), RoutingRule(), [])
        return self.dense(loader)

    def dense(self, loader: Loader) -> list[PlacedLayer]:
        sizes = self.shape.width, size(self.file, "feed_forward_length")
        targets, down = gated_mlp(loader, "", sizes, self.residual(loader))
        return [Linear(self.second_source(loader), targets), down]

    def mixture(
        self,
        loader: Loader,
        index: int,
        mixture: Mixture,
        rule: RoutingRule,
        others: list[Projection],
        limit: float = math.inf,
    ) -> list[PlacedLayer]:
        """`others` are a shared expert's projections, which read the same input as the router."""

        def routed(place: Loader) -> Routed:
            source = self.second_source(place)
            experts = mixture.experts(place, follows_router=place is loader, limit=limit)
            return Routed(source, mixture.routing(place), experts, source.x, add=True)

        return [
            Router.load(loader, mixture, self.second_source(loader), rule, others),
            loader.movable(index, routed, lambda place: [*mixture.routing(place), self.residual(place)]),
        ]


class SmolLm3(Llama):
    def has_rope(self, index: int) -> bool:
        return bool(of_layer(self.file, "attention.rope_pattern", index, (index + 1) % 4))


class Mistral3(Llama):
    """Queries grow with the position, once it passes the context that the model was first trained on."""

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        super().__init__(file, vocabulary)
        if slope := number(file, "attention.temperature_scale", 0):
            period = size(file, "rope.scaling.original_context_length", size(file, "context_length"))
            self.attention = replace(self.attention, temperature=Temperature(slope, period))
