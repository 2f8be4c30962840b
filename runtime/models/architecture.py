"""What every architecture provides. Each part loads on its own, so that it can go to any device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from gguf_loader.model_file import ModelFile
from runtime.backends.cache_types import CACHE_BLOCK
from runtime.backends.ops import AttentionMask, Norm, Normed, Source, Weight
from runtime.backends.scratch import SamplerSizes
from runtime.models.layers.basic import Copy, Embedding, Linear
from runtime.models.loading import Layer, Loader, PlacedLayer
from runtime.models.shape import Shape

if TYPE_CHECKING:
    from torch import Tensor


class Architecture(ABC):
    streams = 1  # side by side in the residual
    mask = AttentionMask()

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        """A sidecar that borrows its embedding is told the size of the vocabulary."""
        self.shape, self._name = Shape.read(file), file.path.name
        self.vocabulary = vocabulary or file.tensor("token_embd.weight", None, self.shape.width).rows

    def cache_obstacle(self) -> str | None:
        """Why the cache cannot be quantized."""
        if self.shape.head_size % CACHE_BLOCK:
            return f"needs a head size that is a multiple of {CACHE_BLOCK}, and {self._name} has {self.shape.head_size}"
        return None

    def residual(self, loader: Loader) -> Tensor:
        return loader.rows("residual", self.streams * self.shape.width)

    def normed(self, loader: Loader, name: str, x: Tensor) -> Normed:
        return Normed(x, loader.vector(name, self.shape.width), self.shape.eps)

    def table(self, loader: Loader, name: str) -> Weight:
        return loader.matrix(name, self.vocabulary, self.shape.width)

    def embedding(self, loader: Loader) -> Layer:
        return Embedding(self.table(loader, "token_embd"), self.residual(loader))

    @abstractmethod
    def block(self, loader: Loader, index: int, mask: AttentionMask | None = None) -> list[PlacedLayer]:
        """`mask` replaces the layer's own."""

    @abstractmethod
    def context(self, loader: Loader, index: int, source: Source | None = None) -> list[Layer]:
        """Only what fills the block's cache: from the residual, or straight from `source`."""

    def merged(self, loader: Loader) -> tuple[list[Layer], Tensor]:
        """The residual as one stream, for the output head."""
        return [], self.residual(loader)

    def mean(self, loader: Loader) -> tuple[list[Layer], Tensor]:
        """The residual as one stream, for a block drafter."""
        return [], self.residual(loader)

    def mtp_state(self, loader: Loader, norm: str, x: Tensor, out: Tensor) -> Layer:
        """What an MTP head is given of a last residual."""
        return Copy(x, out, Norm(loader.vector(norm, self.shape.width), self.shape.eps))

    def output(self, loader: Loader) -> Weight:
        return self.table(loader, "output" if loader.has("output") else "token_embd")

    def logits(self, loader: Loader, fill: float = 0) -> Tensor:
        """The buffer that the sampler reads."""
        loader.expect(SamplerSizes(self.vocabulary))
        return loader.rows("logits", self.vocabulary, fill=fill)

    def head(self, loader: Loader, norm: str = "output_norm", output: str | None = None) -> list[Layer]:
        layers, x = self.merged(loader)
        matrix = self.table(loader, output) if output else self.output(loader)
        return [*layers, Linear(self.normed(loader, norm, x), [(matrix, self.logits(loader))])]
