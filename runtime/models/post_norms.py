"""A block whose attention and feed-forward layer each have a norm after them too."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from longdraft.runtime.backends.ops import Activation, AttentionMask, Norm, Rescale
from longdraft.runtime.models.layers.attention import Attention
from longdraft.runtime.models.layers.basic import Linear, Rescaled
from longdraft.runtime.models.layers.feed_forward import gated_mlp
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Loader, PlacedLayer
from longdraft.runtime.models.shape import of_layer

if TYPE_CHECKING:
    from torch import Tensor


class PostNormed(Llama):
    activation: Activation = "silu"
    post_eps: float | None = None  # if the norms after have their own

    def block(self, loader: Loader, index: int, mask: AttentionMask | None = None) -> list[PlacedLayer]:
        loader, kind = loader.under(f"blk.{index}."), self.attention_of(index)
        source = self.normed(loader, "attn_norm", self.residual(loader))
        return [
            Attention.load(loader, replace(kind, mask=mask or kind.mask), source, self.result(loader), add=False),
            self.add_result(loader, "post_attention_norm"),
            *self.feed_forward(loader, index),
            *self.block_end(loader, index),
        ]

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        sizes = self.shape.width, of_layer(self.file, "feed_forward_length", index)
        targets, down = gated_mlp(loader, "", sizes, self.result(loader), activation=self.activation, add=False)
        return [Linear(self.second_source(loader), targets), down]

    def block_end(self, loader: Loader, index: int) -> list[PlacedLayer]:
        return [self.add_result(loader, "post_ffw_norm")]

    def result(self, loader: Loader) -> Tensor:
        """What a sublayer gives, before its norm."""
        return loader.rows("result", self.shape.width)

    def post_norm(self, loader: Loader, name: str) -> Norm:
        return Norm(loader.vector(name, self.shape.width), self.post_eps or self.shape.eps)

    def add_result(self, loader: Loader, norm: str, gain: Tensor | None = None) -> Rescaled:
        how = Rescale(norm=self.post_norm(loader, norm), add=True, gain=gain)
        return Rescaled(self.result(loader), how, self.residual(loader))
