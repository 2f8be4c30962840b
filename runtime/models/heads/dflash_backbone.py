"""The layers of a DFlash or DSpark sidecar: Qwen3's, with the parts of other families that the file holds."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import Activation, AttentionMask, Rescale
from longdraft.runtime.models.layers.attention import Attention, AttentionKind
from longdraft.runtime.models.layers.basic import Linear, Rescaled
from longdraft.runtime.models.layers.feed_forward import gated_mlp
from longdraft.runtime.models.loading import Loader, PlacedLayer
from longdraft.runtime.models.post_norms import PostNormed
from longdraft.runtime.models.shape import number, size

if TYPE_CHECKING:
    from torch import Tensor

# By the value of `hidden_activation`. As in llama.cpp, "gelu" is the tanh form too.
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "swigluoai": "swiglu_oai",
}
_SWIGLU_OAI_LIMIT = 7  # No key holds it.


class DFlashBackbone(PostNormed):
    """In each layer, these tensors are optional: `attn_v`, `attn_sinks`, either post-norm and `layer_output_scale`."""

    options = {"halves": True, "normed": True}

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        super().__init__(file, vocabulary)
        name = file.value("dflash.hidden_activation", str, "silu")
        if name not in _ACTIVATIONS:
            raise BadInput(f"{file.path} uses the activation {name!r:.40}. Supported: {', '.join(_ACTIVATIONS)}.")
        self.activation = _ACTIVATIONS[name]
        self._value_scale = number(file, "attention.value_scale", 1)
        if score_scale := number(file, "attention.scale", 0):
            self.attention = replace(self.attention, score_gain=score_scale * math.sqrt(self.shape.head_size))

    def attention_of(self, index: int) -> AttentionKind:
        tensors = self.file.tensors
        return replace(
            super().attention_of(index),
            kept=0,  # A window only masks: the cache is paged like the target's.
            has_sinks=f"blk.{index}.attn_sinks.weight" in tensors,
            norms_values=f"blk.{index}.attn_v.weight" not in tensors,
        )

    def block(self, loader: Loader, index: int, mask: AttentionMask | None = None) -> list[PlacedLayer]:
        loader, kind = loader.under(f"blk.{index}."), self.attention_of(index)
        return [*self._attention(loader, replace(kind, mask=mask or kind.mask)), *self.feed_forward(loader, index)]

    def _attention(self, loader: Loader, kind: AttentionKind) -> list[PlacedLayer]:
        source = self.normed(loader, "attn_norm", self.residual(loader))
        if self._value_scale == 1 and not loader.has("post_attention_norm"):
            return [Attention.load(loader, kind, source, source.x, add=True)]
        result = self.result(loader)
        layers: list[PlacedLayer] = [Attention.load(loader, kind, source, result, add=False)]
        if self._value_scale != 1:
            layers.append(Rescaled(result, Rescale(factor=self._value_scale), result))
        return [*layers, self.add_result(loader, "post_attention_norm")]

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        sizes = self.shape.width, size(self.file, "feed_forward_length")
        limit = _SWIGLU_OAI_LIMIT if self.activation == "swiglu_oai" else math.inf
        adds_directly = not loader.has("post_ffw_norm") and not loader.has("layer_output_scale")
        out = self.residual(loader) if adds_directly else self.result(loader)
        targets, down = gated_mlp(loader, "", sizes, out, limit, activation=self.activation, add=adds_directly)
        layers: list[PlacedLayer] = [Linear(self.second_source(loader), targets), down]
        if adds_directly:
            return layers
        gain = loader.vector("layer_output_scale", 1) if loader.has("layer_output_scale") else None
        return [*layers, self.add_result(loader, "post_ffw_norm", gain)]

    def add_result(self, loader: Loader, norm: str, gain: Tensor | None = None) -> Rescaled:
        if loader.has(norm):
            return super().add_result(loader, norm, gain)
        return Rescaled(self.result(loader), Rescale(add=True, gain=gain), self.residual(loader))
