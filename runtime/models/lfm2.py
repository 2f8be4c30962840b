"""LFM2: a layer with no KV heads is a short convolution."""

from dataclasses import replace

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import AttentionMask, Normed
from longdraft.runtime.models.layers.attention import AttentionKind
from longdraft.runtime.models.layers.short_convolution import ShortConvolution
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.shape import Shape, of_layer


class Lfm2(Llama):
    options = {"halves": True, "normed": True}
    final_norm = "token_embd_norm"

    def read_shape(self, file: ModelFile) -> Shape:
        return Shape.read(file, kv_heads=1)

    def attention_of(self, index: int) -> AttentionKind:
        return replace(super().attention_of(index), shape=Shape.read(self.file, self._kv_heads(index)))

    def mixer(self, loader: Loader, index: int, source: Normed, mask: AttentionMask | None) -> Layer:
        if self._kv_heads(index):
            return super().mixer(loader, index, source, mask)
        return ShortConvolution.load(loader, source)

    def _kv_heads(self, index: int) -> int:
        return of_layer(self.file, "attention.head_count_kv", index)
