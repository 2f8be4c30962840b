"""Gemma 3 and Gemma 4."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import Batch, Glu, Norm, Normed, Ops, Plain, Projection, Rescale, RoutingRule
from longdraft.runtime.models.layers.attention import AttentionKind
from longdraft.runtime.models.layers.basic import Embedding, HeadNorm, Linear, Rescaled
from longdraft.runtime.models.layers.feed_forward import Mixture, Routed, Router
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.post_norms import PostNormed
from longdraft.runtime.models.rope import Rope
from longdraft.runtime.models.shape import Shape, aligned_size, number, of_layer

if TYPE_CHECKING:
    from torch import Tensor

_LAYERS_OF_27B = 62  # that model scales its scores by width / heads, and no key says so


class Gemma3(PostNormed):
    options = {"halves": True, "normed": True}
    activation = "gelu"
    window_period = 6
    fixed_keys = {"hidden_activation": ("gelu", "gelu_pytorch_tanh")}

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        super().__init__(file, vocabulary)
        self.embedding_rescale = Rescale(factor=number(file, "embedding_scale", math.sqrt(self.shape.width)))

    def attention_of(self, index: int) -> AttentionKind:
        shape, kind = self.shape, self.attention
        if shape.layers == _LAYERS_OF_27B:
            kind = replace(kind, score_gain=math.sqrt(shape.head_size * shape.heads / shape.width))
        return self.with_window(kind, index)

    def with_window(self, kind: AttentionKind, index: int) -> AttentionKind:
        """Context scaling is only for the global layers."""
        if not (window := self.window(index)):
            return kind
        rope = Rope.read(self.file, kind.shape, "rope.freq_base_swa", scaled=False, divided=False)
        return replace(kind, rope=rope).windowed(window)


@dataclass(frozen=True)
class _PerLayerInput:
    """Gates one layer's columns of the per-layer embeddings by the residual."""

    residual: Tensor
    gate: Projection
    inputs: Tensor
    index: int
    projection: Projection

    def __call__(self, ops: Ops, batch: Batch) -> None:
        weight, gate = self.gate
        ops.linear(batch, Plain(self.residual), [self.gate])
        ops.linear(
            batch, Glu(self.inputs.split(weight.rows, 1)[self.index], gate, activation="gelu"), [self.projection]
        )


class Gemma4(Gemma3):
    """Its windowed and global layers differ in head size. Its last layers may read an earlier layer's cache."""

    options = {"halves": True, "normed": True, "norms_values": True}

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        super().__init__(file, vocabulary)
        if not all(map(self.window, range(min(self.shape.layers, len(file.tensors))))):
            file.tensor("rope_freqs.weight", None)  # it keeps RoPE from most features of the global layers
        layers, key = self.shape.layers, "embedding_length_per_layer_input"
        self._input_size = aligned_size(file, key) if of_layer(file, key, 0, 0) else 0
        if layers > len(file.tensors):
            raise BadInput(f"{file.path} claims {layers:,} layers, but has only {len(file.tensors):,} tensors.")
        if (sharing := of_layer(file, "attention.shared_kv_layers", 0, 0)) > layers:
            raise BadInput(f"{file.path} claims that {sharing:,} of its {layers:,} layers share a KV cache.")
        first = layers - sharing  # of the layers that share
        self.last_kv_layers = {bool(self.window(index)): index for index in range(first)}  # by whether it is windowed
        self._kv_owners: dict[int, int] = {}  # of the layers that share, and of the owners themselves
        for index in range(first, layers):
            if (owner := self.last_kv_layers.get(bool(self.window(index)))) is None:
                raise BadInput(f"{file.path}: layer {index} shares a KV cache, but no earlier layer is of its kind.")
            self._kv_owners |= {owner: owner, index: owner}
        self.spared = tuple(f"blk.{index}.attn_{x}" for index in range(first, layers) for x in "kv")

    def read_shape(self, file: ModelFile) -> Shape:
        return Shape.read(file, kv_heads=1)

    def attention_of(self, index: int) -> AttentionKind:
        owner = self._kv_owners.get(index)
        kv_heads = of_layer(self.file, "attention.head_count_kv", index if owner is None else owner)
        shape = Shape.read(self.file, kv_heads, "_swa" if self.window(index) else "")
        prefix = None if owner is None else f"blk.{owner}."
        kind = replace(self.attention, shape=shape, score_gain=math.sqrt(shape.head_size), kv_owner=prefix)
        return self.with_window(kind, index)

    def carried(self, loader: Loader) -> list[Tensor]:
        buffers = [self._per_layer_inputs(loader)] if self._input_size else []
        for kind in map(self.attention_of, sorted(set(self._kv_owners.values()))):
            buffers += [loader.rows(kind.kv_buffer(x), kind.shape.kv_heads * kind.shape.head_size) for x in "kv"]
        return buffers

    def embedding(self, loader: Loader) -> list[Layer]:
        """A per-layer input is the sum of a looked-up row and a normed projection of the embedding, over √2."""
        layers, size, width = super().embedding(loader), self._input_size, self.shape.width
        if not size:
            return layers
        columns, inputs = size * self.shape.layers, self._per_layer_inputs(loader)
        looked_up = loader.rows("per-layer embeddings", columns)
        scale = loader.vector("per_layer_proj_norm", size, arrange=lambda x: x / math.sqrt(2))
        return [
            *layers,
            Linear(Plain(self.residual(loader)), [(loader.matrix("per_layer_model_proj", columns, width), inputs)]),
            HeadNorm(inputs, Norm(scale, self.shape.eps * width)),  # as if its input were divided by √width
            Embedding(loader.matrix("per_layer_token_embd", self.vocabulary, columns), looked_up),
            Rescaled(looked_up, Rescale(factor=math.sqrt(size / 2), add=True), inputs),
        ]

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        """Experts run beside the dense layer, and each side has its own norms."""
        layers, width = super().feed_forward(loader, index), self.shape.width
        if not loader.has("ffn_gate_inp"):
            return layers
        mixture, result = replace(Mixture.read(self.file), activation="gelu"), self.result(loader)
        scale = loader.vector("ffn_gate_inp.scale", width, arrange=lambda x: x / math.sqrt(width))
        rule = RoutingRule(expert_scales=loader.vector("ffn_down_exps.scale", mixture.count))

        def mixed(place: Loader) -> Tensor:
            return place.rows("experts' result", width)

        def routed(place: Loader) -> Routed:
            source = self.normed(place, "pre_ffw_norm_2", self.residual(place))
            return Routed(source, mixture.routing(place), mixture.experts(place, False), mixed(place), add=False)

        return [
            *layers,
            Rescaled(result, Rescale(norm=self.post_norm(loader, "post_ffw_norm_1")), result),
            Router.load(
                loader, mixture, Normed(self.residual(loader), scale, self.shape.eps), rule, [], feeds_experts=False
            ),
            loader.movable(index, routed, lambda place: [*mixture.routing(place), self.residual(place), mixed(place)]),
            Rescaled(mixed(loader), Rescale(norm=self.post_norm(loader, "post_ffw_norm_2"), add=True), result),
        ]

    def block_end(self, loader: Loader, index: int) -> list[PlacedLayer]:
        size, width = self._input_size, self.shape.width
        gain = loader.vector("layer_output_scale", 1) if loader.has("layer_output_scale") else None
        if not size:
            return [self.add_result(loader, "post_ffw_norm", gain)]
        gate = loader.matrix("inp_gate", size, width), loader.rows("gate", size)
        projection = loader.matrix("proj", width, size), self.result(loader)
        return [
            self.add_result(loader, "post_ffw_norm"),
            _PerLayerInput(self.residual(loader), gate, self._per_layer_inputs(loader), index, projection),
            self.add_result(loader, "post_norm", gain),
        ]

    def _per_layer_inputs(self, loader: Loader) -> Tensor:
        return loader.rows("per-layer inputs", self._input_size * self.shape.layers)
