"""The base of families in which some layers have no attention."""

from abc import abstractmethod
from dataclasses import replace

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import AttentionMask, Normed
from longdraft.runtime.models.layers.attention import AttentionKind
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.shape import Shape


class Hybrid(Llama):
    """The file gives each layer's number of KV heads. A layer with none has a recurrent mixer."""

    def read_shape(self, file: ModelFile) -> Shape:
        return self.shape_with(kv_heads=1)

    def attention_of(self, index: int) -> AttentionKind:
        return replace(super().attention_of(index), shape=self.shape_with(self.kv_heads(index)))

    def mixer(self, loader: Loader, index: int, source: Normed, mask: AttentionMask | None) -> Layer:
        if self.kv_heads(index):
            return super().mixer(loader, index, source, mask)
        return self.recurrent_mixer(loader, source)

    @abstractmethod
    def recurrent_mixer(self, loader: Loader, source: Normed) -> Layer: ...
