"""`qwen4exp`: Qwen3.6's layers on four residual streams, with sparse attention and a table of n-gram embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.ops import AttentionMask, Norm, Plain, RoutingRule, Source
from longdraft.runtime.backends.sizes import STREAMS
from longdraft.runtime.models.layers.attention import Attention, KeysAndValues
from longdraft.runtime.models.layers.basic import Copy
from longdraft.runtime.models.layers.delta_net import DeltaNet
from longdraft.runtime.models.layers.feed_forward import Mixture, Routed, Router
from longdraft.runtime.models.layers.gated_streams import GatedMean, Inject, injection_weights
from longdraft.runtime.models.layers.ngram_embedding import NgramEmbedding
from longdraft.runtime.models.layers.sparse_attention import SparseAttention, SparseKeys, SparseKind
from longdraft.runtime.models.layers.streams import Merge
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.ngram_table import TABLE, NgramTable
from longdraft.runtime.models.qwen import Qwen35Moe
from longdraft.runtime.models.shape import aligned_size, number, of_layer, size

if TYPE_CHECKING:
    from torch import Tensor


class Qwen4Exp(Qwen35Moe):
    streams = STREAMS
    final_norm = "output_hc_norm"
    mtp_final_norm = "hc_head_norm"

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        super().__init__(file, vocabulary)
        aligned_size(file, "embedding_length")
        if (count := size(file, "hyper_connection.count")) != STREAMS:
            raise BadInput(f"{file.path} has {count:,} streams. Supported: {STREAMS}.")
        self._ngram_layers = file.array(f"{file.architecture}.ple.layers", int, [])
        if len(self._ngram_layers) > 1 or not all(0 <= x < self.shape.layers for x in self._ngram_layers):
            raise BadInput(f"{file.path} has n-gram embeddings in layers {self._ngram_layers!s:.60}. Supported: one.")
        self.spared = (TABLE,) if self._ngram_layers else ()
        self.spared += (f"blk.{self.shape.layers}.indexer.",)  # an MTP block may not use its indexer

    def cache_obstacle(self, kind: CacheType) -> str:
        return f"cannot be used with {self._name}, whose attention is sparse"

    def block(self, loader: Loader, index: int, mask: AttentionMask | None = None) -> list[PlacedLayer]:
        loader = loader.under(f"blk.{index}.")
        residual, source, result = self.residual(loader), Plain(self._merged(loader)), self._result(loader)
        layers: list[PlacedLayer] = []
        if index in self._ngram_layers:
            layers.append(NgramEmbedding.load(loader, self.shape, NgramTable.read(self.file), residual))
        mixer: Layer
        if self.is_recurrent(index):
            mixer = DeltaNet.load(loader, self.shape, self.delta_sizes, source, result, add=False, sigmoid_gate=True)
        elif self._is_dense(index):
            mixer = Attention.load(loader, self.attention, source, result, add=False)
        else:
            mixer = SparseAttention.load(loader, SparseKind.read(self.file, self.attention, index), source, result)
        inject = Inject(result, injection_weights(loader), residual)
        layers += [self._gated_mean(loader, "hc_attn"), mixer, inject]
        return [*layers, self._gated_mean(loader, "hc_ffn"), *self.feed_forward(loader, index), inject]

    def context(self, loader: Loader, index: int, source: Source | None = None) -> list[Layer]:
        loader, source = loader.under(f"blk.{index}."), Plain(self._merged(loader))
        if self._is_dense(index):
            return [self._gated_mean(loader, "hc_attn"), KeysAndValues.load(loader, self.attention, source)]
        kind = SparseKind.read(self.file, self.attention, index)
        return [self._gated_mean(loader, "hc_attn"), SparseKeys.load(loader, kind, source)]

    def _is_dense(self, index: int) -> bool:
        """An MTP block with a compress ratio of 0 attends to every position."""
        return index >= self.shape.layers and not of_layer(self.file, "attention.compress_ratios", index)

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        mixture, rule = Mixture.read(self.file), RoutingRule(scale=number(self.file, "expert_weights_scale", 1))
        targets, shared = self.shared_expert(loader, self._result(loader))

        def routed(place: Loader) -> Routed:
            experts = mixture.experts(place, follows_router=place is loader)
            return Routed(Plain(self._merged(place)), mixture.routing(place), experts, self._result(place), add=False)

        return [
            Router.load(loader, mixture, Plain(self._merged(loader)), rule, targets),
            loader.movable(index, routed, lambda at: [*mixture.routing(at), self._merged(at), self._result(at)]),
            shared,
        ]

    def output_source(self, loader: Loader, norm: str) -> tuple[list[Layer], Source]:
        return [self._gated_mean(loader, norm.removesuffix("_norm"), injects=False)], Plain(self._merged(loader))

    def hidden_state(self, loader: Loader) -> tuple[list[Layer], Tensor]:
        return [Merge(self.residual(loader), None, self._merged(loader))], self._merged(loader)

    def mtp_state(self, loader: Loader, norm: str, x: Tensor, out: Tensor) -> Layer:
        return Copy(x, out)

    def mtp_state_norm(self, loader: Loader, stream: int) -> Norm:
        scale = loader.vector("hnorm", STREAMS * self.shape.width, arrange=lambda x: x.reshape(STREAMS, -1)[stream])
        return Norm(scale, self.shape.eps)

    def _gated_mean(self, loader: Loader, name: str, injects: bool = True) -> Layer:
        return GatedMean.load(loader, self.shape, name, self.residual(loader), self._merged(loader), injects)

    def _merged(self, loader: Loader) -> Tensor:
        return loader.rows("merged", self.shape.width)

    def _result(self, loader: Loader) -> Tensor:
        return loader.rows("result", self.shape.width)
