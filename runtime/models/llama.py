"""The `llama` architecture: Llama 1 to 3, Mistral, SmolLM2 and their kin."""

from dataclasses import replace
from typing import ClassVar

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from runtime.backends.ops import AttentionMask, Normed, Source
from runtime.models.architecture import Architecture
from runtime.models.layers.attention import Attention, AttentionKind, KeysAndValues
from runtime.models.layers.basic import Linear
from runtime.models.layers.feed_forward import swiglu
from runtime.models.loading import Layer, Loader, PlacedLayer
from runtime.models.rope import Rope
from runtime.models.shape import size


class Llama(Architecture):
    """Other architectures change its attention's options, its mixer or its feed-forward layer."""

    options: ClassVar[dict[str, bool]] = {}
    second_norm = "ffn_norm"

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        if file.value("llama.expert_count", int, 0):
            raise BadInput(f"{file.path} is a Llama mixture of experts, which is not supported. Use a dense Llama.")
        super().__init__(file, vocabulary)
        self.attention = AttentionKind(self.shape, Rope.read(file, self.shape), mask=AttentionMask(), **self.options)

    def block(self, loader: Loader, index: int, mask: AttentionMask | None = None) -> list[PlacedLayer]:
        loader = loader.under(f"blk.{index}.")
        mixer = self.mixer(
            loader, index, self.normed(loader, "attn_norm", self.residual(loader)), mask or AttentionMask()
        )
        return [mixer, *self.feed_forward(loader, index)]

    def context(self, loader: Loader, index: int, source: Source | None = None) -> list[Layer]:
        loader = loader.under(f"blk.{index}.")
        source = source or self.normed(loader, "attn_norm", self.residual(loader))
        return [KeysAndValues.load(loader, self.attention, source)]

    def mixer(self, loader: Loader, index: int, source: Normed, mask: AttentionMask) -> Layer:
        return Attention.load(loader, replace(self.attention, mask=mask), source)

    def second_source(self, loader: Loader) -> Normed:
        return self.normed(loader, self.second_norm, self.residual(loader))

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        sizes = self.shape.width, size(loader.file, "feed_forward_length")
        targets, down = swiglu(loader, "", sizes, self.residual(loader))
        return [Linear(self.second_source(loader), targets), down]
