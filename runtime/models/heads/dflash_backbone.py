"""The layers of a DFlash or DSpark sidecar: Qwen3's, with the parts of other families that the file holds."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import Activation, AttentionMask, Batch, Norm, Normed, Ops, Plain, Rescale, Source
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, ROW_ALIGNMENT
from longdraft.runtime.models.layers.attention import Attention, AttentionKind
from longdraft.runtime.models.layers.basic import Copy, Linear, Rescaled
from longdraft.runtime.models.layers.feed_forward import gated_mlp
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.post_norms import PostNormed
from longdraft.runtime.models.shape import number, of_layer, size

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


@dataclass(frozen=True)
class _Convolution:
    x: Tensor
    coefficients: Tensor
    base: Tensor
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.span_convolution(batch, self.x, self.coefficients, self.base, self.out)


class DFlashBackbone(PostNormed):
    """In each layer, these tensors are optional: `attn_v`, `attn_sinks`, either post-norm and `layer_output_scale`."""

    options = {"halves": True, "normed": True}

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        super().__init__(file, vocabulary)
        name = file.value("dflash.hidden_activation", str, "silu")
        if name not in _ACTIVATIONS:
            raise BadInput(f"{file.path} uses the activation {name!r:.40}. Supported: {', '.join(_ACTIVATIONS)}.")
        self.activation = _ACTIVATIONS[name]
        self._taps = of_layer(file, "conv_kernel_size", 0, 0)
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
        normed, result = self.normed(loader, "attn_norm", self.residual(loader)), self.result(loader)
        if self._value_scale == 1 and not loader.has("post_attention_norm") and not self._taps:
            return [Attention.load(loader, kind, normed, normed.x, add=True)]
        before, source, after = self._convolutions(loader, "attn", normed)
        layers: list[PlacedLayer] = [*before, Attention.load(loader, kind, source, result, add=False)]
        if self._value_scale != 1:
            layers.append(Rescaled(result, Rescale(factor=self._value_scale), result))
        return [*layers, *after, self.add_result(loader, "post_attention_norm")]

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        sizes = self.shape.width, size(self.file, "feed_forward_length")
        limit = _SWIGLU_OAI_LIMIT if self.activation == "swiglu_oai" else math.inf
        adds_directly = not (loader.has("post_ffw_norm") or loader.has("layer_output_scale") or self._taps)
        out = self.residual(loader) if adds_directly else self.result(loader)
        targets, down = gated_mlp(loader, "", sizes, out, limit, activation=self.activation, add=adds_directly)
        before, source, after = self._convolutions(loader, "ffn", self.second_source(loader))
        layers: list[PlacedLayer] = [*before, Linear(source, targets), down, *after]
        if adds_directly:
            return layers
        gain = loader.vector("layer_output_scale", 1) if loader.has("layer_output_scale") else None
        return [*layers, self.add_result(loader, "post_ffw_norm", gain)]

    def _convolutions(self, loader: Loader, name: str, normed: Normed) -> tuple[list[Layer], Source, list[Layer]]:
        """The layers before a sublayer, what it then reads, and the layers that change its result.

        DFlash2 convolves both the input and the result along the block, with weights that follow from the input.
        """
        if not self._taps:
            return [], normed, []
        width, group = self.shape.width, size(self.file, "conv_group_size")
        if width % group or (group % ROW_ALIGNMENT and ROW_ALIGNMENT % group) or self._taps > MAX_SPAN_ROWS:
            raise BadInput(
                f"{self.file.path} convolves {self._taps:,} rows in groups of {group:,} features. The limit is "
                f"{MAX_SPAN_ROWS} rows. A group must divide the width, and divide {ROW_ALIGNMENT} "
                "or be a multiple of it."
            )
        columns = self._taps * width // group
        matrices = loader.stored(f"{name}_conv_proj", 2 * columns, width).split([columns, columns])
        weights_in, weights_out = (loader.rows(f"convolution {side}", columns) for side in ("in", "out"))
        base_in, base_out = (
            loader.vector(f"{name}_conv_base", 2, self._taps, width, arrange=itemgetter(side)) for side in (0, 1)
        )
        plain, convolved, result = loader.rows("normed", width), loader.rows("convolved", width), self.result(loader)
        before: list[Layer] = [
            Copy(normed.x, plain, Norm(normed.scale, normed.eps)),
            Linear(Plain(plain), list(zip(map(loader.weight, matrices), (weights_in, weights_out), strict=True))),
            _Convolution(plain, weights_in, base_in, convolved),
        ]
        return before, Plain(convolved), [Copy(result, plain), _Convolution(plain, weights_out, base_out, result)]

    def add_result(self, loader: Loader, norm: str, gain: Tensor | None = None) -> Rescaled:
        if loader.has(norm):
            return super().add_result(loader, norm, gain)
        return Rescaled(self.result(loader), Rescale(add=True, gain=gain), self.residual(loader))
