"""Granite 3 and 4: Llama with four scale factors. In the hybrids, a layer with no KV heads is Mamba-2.

Granite multiplies each sublayer's result by `residual_scale`. Here the residual is divided by that number instead, so
that the layers can add to it as Llama's do.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import Normed, Rescale, RoutingRule
from longdraft.runtime.models.hybrid import Hybrid
from longdraft.runtime.models.layers.basic import Rescaled
from longdraft.runtime.models.layers.feed_forward import Mixture, gated_mlp
from longdraft.runtime.models.layers.mamba import Mamba
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.shape import number, of_layer

if TYPE_CHECKING:
    from torch import Tensor


class Granite(Llama):
    required_keys: tuple[str, ...] = ("logit_scale",)

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        super().__init__(file, vocabulary)
        self._residual_scale = number(file, "residual_scale", 1)
        self.embedding_rescale = Rescale(factor=self.embedding_rescale.factor / self._residual_scale)
        self.logit_rescale = replace(self.logit_rescale, factor=1 / self.logit_rescale.factor)
        if score_scale := number(file, "attention.scale", 0):
            self.attention = replace(self.attention, score_gain=score_scale * math.sqrt(self.shape.head_size))

    @property
    def uses_rope(self) -> bool:
        """llama.cpp's converter turns Granite's RoPE off with this key."""
        return self.file.value(f"{self.file.architecture}.rope.scaling.finetuned", bool, True)

    def normed(self, loader: Loader, name: str, x: Tensor) -> Normed:
        return replace(super().normed(loader, name, x), eps=self.shape.eps / self._residual_scale**2)

    def hidden_state(self, loader: Loader) -> tuple[list[Layer], Tensor]:
        unscaled = loader.rows("unscaled residual", self.shape.width)
        return [Rescaled(self.residual(loader), Rescale(factor=self._residual_scale), unscaled)], unscaled

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        shared = of_layer(self.file, "expert_shared_feed_forward_length", index, 0)
        if not (self.has_experts and shared):
            return super().feed_forward(loader, index)
        targets, down = gated_mlp(loader, "_shexp", (self.shape.width, shared), self.residual(loader))
        return [*self.mixture(loader, index, Mixture.read(self.file), RoutingRule(), targets), down]


class GraniteHybrid(Hybrid, Granite):
    required_keys = ()

    def recurrent_mixer(self, loader: Loader, source: Normed) -> Layer:
        return Mamba.load(loader, self.shape, source)
