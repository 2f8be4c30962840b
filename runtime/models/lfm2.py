"""LFM2: a layer with no KV heads is a short convolution."""

from dataclasses import replace

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import AttentionMask, Normed
from longdraft.runtime.models.layers.attention import AttentionKind
from longdraft.runtime.models.layers.feed_forward import Mixture
from longdraft.runtime.models.layers.short_convolution import ShortConvolution
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.shape import Shape, of_layer


class Lfm2(Llama):
    options = {"halves": True, "normed": True}
    final_norm = "token_embd_norm"

    def read_shape(self, file: ModelFile) -> Shape:
        return self.shape_with(kv_heads=1)

    def attention_of(self, index: int) -> AttentionKind:
        return replace(super().attention_of(index), shape=self.shape_with(self.kv_heads(index)))

    def mixer(self, loader: Loader, index: int, source: Normed, mask: AttentionMask | None) -> Layer:
        if self.kv_heads(index):
            return super().mixer(loader, index, source, mask)
        return ShortConvolution.load(loader, source)


class Lfm2Moe(Lfm2):
    built_in = {"expert_weights_norm": (True,)}

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        if index < of_layer(self.file, "leading_dense_block_count", 0, 0):
            return self.dense(loader)
        mixture = Mixture.read(self.file)
        return self.mixture(loader, index, mixture, replace(mixture.rule(loader, "sigmoid"), normalized=True), [])
