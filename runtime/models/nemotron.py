"""Nemotron-H and Nemotron 3. Each layer is just one of Mamba-2, attention without RoPE, and a feed-forward layer."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import AttentionMask, Glu, Normed, Plain, Projection, Rescale
from longdraft.runtime.models.layers.attention import AttentionKind
from longdraft.runtime.models.layers.basic import Linear, Rescaled
from longdraft.runtime.models.layers.feed_forward import Mixture, Routed, Router
from longdraft.runtime.models.layers.mamba import Mamba
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Loader, PlacedLayer
from longdraft.runtime.models.shape import Shape, of_layer, size

if TYPE_CHECKING:
    from torch import Tensor


class NemotronH(Llama):
    ignored_keys = ("leading_dense_block_count",)  # its tensors show which layers have experts
    fixed_keys = {"hidden_activation": ("relu2",)}

    @property
    def uses_rope(self) -> bool:
        return False

    def read_shape(self, file: ModelFile) -> Shape:
        return self.shape_with(kv_heads=1)

    def attention_of(self, index: int) -> AttentionKind:
        return replace(self.attention, shape=self.shape_with(self.kv_heads(index)))

    def block(self, loader: Loader, index: int, mask: AttentionMask | None = None) -> list[PlacedLayer]:
        """An MTP block has both attention and experts."""
        loader = loader.under(f"blk.{index}.")
        source = self.normed(loader, "attn_norm", self.residual(loader))
        if index >= self.shape.layers:
            layers = [self.mixer(loader, index, source, mask), *self._mixture(loader, index, "post_attention_norm")]
            return [*layers, Rescaled(source.x, Rescale(centers=True), source.x)]  # its last norm is a LayerNorm
        if hidden := of_layer(self.file, "feed_forward_length", index):
            if loader.has("ffn_gate_inp"):
                return self._mixture(loader, index, "attn_norm")
            up, down = self._squared_relu(loader, "", hidden)
            return [Linear(source, [up]), down]
        if self.kv_heads(index):
            return [self.mixer(loader, index, source, mask)]
        return [Mamba.load(loader, self.shape, source)]

    def _squared_relu(self, loader: Loader, suffix: str, hidden: int) -> tuple[Projection, Linear]:
        width, x = self.shape.width, loader.rows("up", hidden)
        down = loader.matrix(f"ffn_down{suffix}", width, hidden), self.residual(loader)
        return (loader.matrix(f"ffn_up{suffix}", hidden, width), x), Linear(Glu(x, x, activation="relu"), [down], True)

    def _mixture(self, loader: Loader, index: int, norm: str) -> list[PlacedLayer]:
        """The experts may work in a narrower space, with a projection before and after them."""
        mixture, width = replace(Mixture.read(self.file), activation="relu"), self.shape.width
        up, down = self._squared_relu(loader, "_shexp", size(self.file, "expert_shared_feed_forward_length"))
        latent = of_layer(self.file, "moe_latent_size", 0, 0)

        def source(place: Loader) -> Normed:
            return self.normed(place, norm, self.residual(place))

        def buffers(place: Loader) -> list[Tensor]:
            """The experts' input, and then their output."""
            return [place.rows(f"latent {x}", latent) for x in ("in", "out")] if latent else [self.residual(place)]

        def routed(place: Loader) -> Routed:
            experts = replace(mixture, width=latent or width).experts(place, place is loader and not latent)
            x = Plain(buffers(place)[0]) if latent else source(place)
            return Routed(x, mixture.routing(place), experts, buffers(place)[-1], add=not latent)

        others, after = [up], [down]
        if latent:
            before, result = buffers(loader)
            others.append((loader.matrix("ffn_latent_down", latent, width), before))
            widened = loader.matrix("ffn_latent_up", width, latent), self.residual(loader)
            after.append(Linear(Plain(result), [widened], add=True))
        return [
            Router.load(
                loader, mixture, source(loader), mixture.rule(loader, "sigmoid"), others, feeds_experts=not latent
            ),
            loader.movable(index, routed, lambda place: [*mixture.routing(place), *buffers(place)]),
            *after,
        ]
