"""What every architecture provides. Each part loads on its own, so that it can go to any device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.cache_types import CACHE_BLOCK, CacheType
from longdraft.runtime.backends.ops import AttentionMask, Norm, Normed, Rescale, Source, Weight
from longdraft.runtime.backends.scratch import SamplerSizes
from longdraft.runtime.models.key_check import AllowedValues
from longdraft.runtime.models.layers.basic import Copy, Embedding, Linear, Rescaled
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.shape import Shape, number

if TYPE_CHECKING:
    from torch import Tensor


class Architecture(ABC):
    streams = 1  # side by side in the residual
    mask = AttentionMask()
    final_norm = "output_norm"
    mtp_final_norm = "shared_head_norm"
    spared: tuple[str, ...] = ()  # tensors that a file may hold though no layer reads them
    may_tie_output = True  # whether the embedding serves as the output matrix if there is none
    required_keys: tuple[str, ...] = ()  # keys that it requires, though other architectures have a default
    fixed_keys: AllowedValues = {}  # keys whose behaviour is hard-coded. A file with another value is refused.
    ignored_keys: tuple[str, ...] = ()  # the starts of keys that it has no use for

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        """A sidecar that borrows its embedding is told the size of the vocabulary."""
        for key in self.required_keys:
            file.value(f"{file.architecture}.{key}", object)
        self.shape, self._name = self.read_shape(file), file.path.name
        self.vocabulary = vocabulary or file.tensor("token_embd.weight", None, self.shape.width).rows
        self.embedding_rescale = Rescale(factor=number(file, "embedding_scale", 1))
        cap = number(file, "final_logit_softcapping", 0)
        self.logit_rescale = Rescale(factor=number(file, "logit_scale", 1), cap=cap)

    def read_shape(self, file: ModelFile) -> Shape:
        return Shape.read(file)

    def cache_obstacle(self, kind: CacheType) -> str | None:
        """Why the cache cannot have this type, which is neither f32 nor f16."""
        if kind.quantized and self.shape.head_size % CACHE_BLOCK:
            return f"needs a head size that is a multiple of {CACHE_BLOCK}, and {self._name} has {self.shape.head_size}"
        return None

    def residual(self, loader: Loader) -> Tensor:
        return loader.rows("residual", self.streams * self.shape.width)

    def carried(self, loader: Loader) -> list[Tensor]:
        """What later layers read besides the residual. It crosses from device to device too."""
        return []

    def normed(self, loader: Loader, name: str, x: Tensor) -> Normed:
        return Normed(x, loader.vector(name, self.shape.width), self.shape.eps)

    def table(self, loader: Loader, name: str) -> Weight:
        return loader.matrix(name, self.vocabulary, self.shape.width)

    def embedding(self, loader: Loader) -> list[Layer]:
        residual = self.residual(loader)
        return [Embedding(self.table(loader, "token_embd"), residual), *_rescaled(residual, self.embedding_rescale)]

    @abstractmethod
    def block(self, loader: Loader, index: int, mask: AttentionMask | None = None) -> list[PlacedLayer]:
        """`mask` replaces the layer's own."""

    def last_block(self, loader: Loader) -> tuple[list[PlacedLayer], list[Layer]]:
        """Split the last block into the layers that run on every row, and those that run only on the scored rows.

        The second list must take its buffers from `loader.short()`.
        """
        return self.block(loader, self.shape.layers - 1), []

    @abstractmethod
    def context(self, loader: Loader, index: int, source: Source | None = None) -> list[Layer]:
        """Only what fills the block's cache: from the residual, or straight from `source`."""

    def merged(self, loader: Loader) -> tuple[list[Layer], Tensor]:
        """The residual as one stream, for the output head."""
        return [], self.residual(loader)

    def output_source(self, loader: Loader, norm: str) -> tuple[list[Layer], Source]:
        """What the output matrix reads, and the layers that must run first."""
        layers, x = self.merged(loader)
        return layers, self.normed(loader, norm, x)

    def hidden_state(self, loader: Loader) -> tuple[list[Layer], Tensor]:
        """The residual as one stream, for a block drafter."""
        return [], self.residual(loader)

    def mtp_state(self, loader: Loader, norm: str, x: Tensor, out: Tensor) -> Layer:
        """What an MTP head is given of a last residual."""
        return Copy(x, out, Norm(loader.vector(norm, self.shape.width), self.shape.eps))

    def mtp_state_norm(self, loader: Loader, stream: int) -> Norm:
        """With which an MTP head reads one stream of that state."""
        return Norm(loader.vector("hnorm", self.shape.width), self.shape.eps)

    def output(self, loader: Loader) -> Weight:
        return self.table(loader, "output" if loader.has("output") or not self.may_tie_output else "token_embd")

    def logits(self, loader: Loader, fill: float = 0) -> Tensor:
        """The buffer that the sampler reads."""
        loader.expect(SamplerSizes(self.vocabulary))
        return loader.rows("logits", self.vocabulary, fill=fill)

    def head(self, loader: Loader, norm: str, matrix: Weight) -> list[Layer]:
        layers, source = self.output_source(loader, norm)
        logits = self.logits(loader)
        layers.append(Linear(source, [(matrix, logits)]))
        return layers + _rescaled(logits, self.logit_rescale)


def _rescaled(x: Tensor, how: Rescale) -> list[Layer]:
    return [] if how == Rescale() else [Rescaled(x, how, x)]
