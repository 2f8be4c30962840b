"""DeepSeek-V4."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.ops import AttentionMask, Normed, RoutingRule, Source
from longdraft.runtime.backends.sizes import STREAMS
from longdraft.runtime.models.architecture import Architecture
from longdraft.runtime.models.layers.basic import Copy, Linear
from longdraft.runtime.models.layers.compressed_attention import (
    INDEXED_RATIO,
    CompressedAttention,
    CompressedKind,
    WindowKeys,
)
from longdraft.runtime.models.layers.feed_forward import Mixture, Routed, Router, gated_mlp
from longdraft.runtime.models.layers.streams import Connections, Merge, Spread
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.rope import PLAIN_MAGNITUDE, Rope
from longdraft.runtime.models.shape import aligned_size, size

if TYPE_CHECKING:
    from torch import Tensor

_RATIOS = 0, INDEXED_RATIO, 128
_ROOT_OF_SOFTPLUS = 4  # among the values of `expert_gating_func`


class DeepSeek4(Architecture):
    streams = STREAMS
    fixed_keys = PLAIN_MAGNITUDE
    ignored_keys = ("rope.freq_base",)  # only the layers without compression read it, and a file may have none

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        if file.architecture == "deepseek4":  # A DSpark sidecar has these layers too, and needs fewer keys.
            self.required_keys = "expert_weights_scale", "swiglu_clamp_exp", "attention.compress_rope_freq_base"
            self.may_tie_output = False
        super().__init__(file, vocabulary)
        self._file, self._prefix = file, f"{file.architecture}."
        self._connections, self._mixture = Connections(file, self.shape), Mixture.read(file)
        self.mask = AttentionMask(size(file, "attention.sliding_window"))
        self.spared = tuple(name for name in file.tensors if name.endswith("exp_probs_b_vl.bias"))  # for image tokens
        for key in ("embedding_length", "attention.key_length"):
            aligned_size(file, key)
        if (gating := size(file, "expert_gating_func")) != _ROOT_OF_SOFTPLUS:
            raise BadInput(f"{file.path} uses the expert gating function {gating}. Supported: {_ROOT_OF_SOFTPLUS}.")

    def cache_obstacle(self, kind: CacheType) -> str:
        return f"cannot be used with {self._name}, whose cache is compressed already"

    def block(self, loader: Loader, index: int, mask: AttentionMask | None = None) -> list[PlacedLayer]:
        loader = loader.under(f"blk.{index}.")
        x, result = self.residual(loader), self._result(loader)
        reading, mix = self._connections.load(loader, "hc_attn", x, self._merged(loader), spreads=True)
        kind = replace(self._kind(index), mask=mask or self.mask)
        attention = CompressedAttention.load(loader, kind, self._source(loader, "attn_norm"), result)
        second, second_mix = self._connections.load(loader, "hc_ffn", x, self._merged(loader), spreads=True)
        feed_forward = *second, *self._feed_forward(loader, index), Spread(result, second_mix, x)
        return [*reading, attention, Spread(result, mix, x), *feed_forward]

    def context(self, loader: Loader, index: int, source: Source | None = None) -> list[Layer]:
        loader, reading = loader.under(f"blk.{index}."), list[Layer]()
        if (kind := self._kind(index)).ratio:
            raise BadInput(f"{self._file.path}: a drafter's layers cannot be compressed, but layer {index} is.")
        if source is None:
            reading, _ = self._connections.load(loader, "hc_attn", self.residual(loader), self._merged(loader), True)
        keys = WindowKeys.load(loader, kind)
        return [*reading, Linear(source or self._source(loader, "attn_norm"), [keys.kv]), keys]

    def merged(self, loader: Loader) -> tuple[list[Layer], Tensor]:
        out = self._merged(loader)
        return self._connections.load(loader, "output_hc", self.residual(loader), out, spreads=False)[0], out

    def hidden_state(self, loader: Loader) -> tuple[list[Layer], Tensor]:
        return [Merge(self.residual(loader), None, self._merged(loader))], self._merged(loader)

    def mtp_state(self, loader: Loader, norm: str, x: Tensor, out: Tensor) -> Layer:
        return Copy(x, out)

    def _merged(self, loader: Loader) -> Tensor:
        return loader.rows("merged", self.shape.width)

    def _result(self, loader: Loader) -> Tensor:
        return loader.rows("result", self.shape.width)

    def _source(self, loader: Loader, norm: str) -> Normed:
        return self.normed(loader, norm, self._merged(loader))

    def _listed(self, key: str, index: int, default: float) -> float:
        """A key that has a value for each layer, or one for all."""
        listed = self._file.value(self._prefix + key, object, default)
        value = (listed[index : index + 1] or [None])[0] if isinstance(listed, list) else listed
        if not isinstance(value, int | float):
            raise BadInput(f"{self._file.path}: {self._prefix}{key} has no number for layer {index}.")
        return value

    def _kind(self, index: int) -> CompressedKind:
        ratio = self._listed("attention.compress_ratios", index, 0) if index < self.shape.layers else 0
        if ratio not in _RATIOS:
            raise BadInput(f"{self._file.path} compresses layer {index} by {ratio}. Supported: 0, 4 and 128.")
        base = "attention.compress_rope_freq_base" if ratio else "rope.freq_base"
        rope = Rope.read(self._file, self.shape, base, scaled=bool(ratio)).of_last_features(self.shape.rope_dims)
        return CompressedKind(self.shape, rope, self.mask, int(ratio))

    def _feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        file, prefix, mixture = self._file, self._prefix, self._mixture
        limit = self._listed("swiglu_clamp_exp", min(index, self.shape.layers - 1), 0)
        shared_limit = self._listed("swiglu_clamp_shexp", min(index, self.shape.layers - 1), limit)
        sizes = self.shape.width, mixture.hidden * size(file, "expert_shared_count", 1)
        targets, shared = gated_mlp(loader, "_shexp", sizes, self._result(loader), shared_limit or math.inf)
        normalized = file.value(f"{prefix}expert_weights_norm", bool, True)
        rule = RoutingRule("sqrt_softplus", normalized, file.value(f"{prefix}expert_weights_scale", float, 1))
        if index < min(file.value(f"{prefix}hash_layer_count", int, 0), self.shape.layers):
            table = loader.indices("ffn_gate_tid2eid", self.vocabulary, mixture.used, below=mixture.count)
            rule = replace(rule, table=table)
        else:
            rule = replace(rule, bias=loader.vector("exp_probs_b.bias", mixture.count))

        def routed(place: Loader) -> Routed:
            experts = mixture.experts(place, follows_router=place is loader, limit=limit or math.inf)
            return Routed(self._source(place, "ffn_norm"), mixture.routing(place), experts, self._result(place), False)

        return [
            Router.load(loader, mixture, self._source(loader, "ffn_norm"), rule, targets),
            loader.movable(index, routed, lambda at: [*mixture.routing(at), self._merged(at), self._result(at)]),
            shared,
        ]
