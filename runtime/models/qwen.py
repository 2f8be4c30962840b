"""Qwen2 to Qwen3.6."""

from __future__ import annotations

from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import AttentionMask, Normed, Projection, RoutingRule
from longdraft.runtime.models.layers.delta_net import DeltaNet, DeltaSizes
from longdraft.runtime.models.layers.feed_forward import Mixture, gated_mlp
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.shape import size

if TYPE_CHECKING:
    from torch import Tensor


class Qwen2(Llama):
    options = {"halves": True, "biased": True}


class Qwen3(Llama):
    options = {"halves": True, "normed": True}


class Qwen3Moe(Qwen3):
    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        return self.mixture(loader, index, Mixture.read(self.file), RoutingRule(), [])


class Qwen35(Llama):
    """Most layers are Gated DeltaNets. An MTP block never is."""

    options = {"halves": True, "normed": True, "gated": True}
    second_norm = "post_attention_norm"
    grouped = False  # see `DeltaSizes`

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        super().__init__(file, vocabulary)
        self.delta_sizes, self._interval = DeltaSizes.read(file, self.grouped), size(file, "full_attention_interval", 4)
        self._listed = file.array(key := f"{file.architecture}.attention.recurrent_layers", int, [])
        if 0 < len(self._listed) < self.shape.layers:
            raise BadInput(f"{file.path}: {key} has {len(self._listed)} entries for {self.shape.layers} layers.")

    def is_recurrent(self, index: int) -> bool:
        if index >= self.shape.layers:
            return False
        return bool(self._listed[index] if self._listed else (index + 1) % self._interval)

    def mixer(self, loader: Loader, index: int, source: Normed, mask: AttentionMask | None) -> Layer:
        if self.is_recurrent(index):
            return DeltaNet.load(loader, self.shape, self.delta_sizes, source, source.x, add=True)
        return super().mixer(loader, index, source, mask)


class Qwen35Moe(Qwen35):
    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        targets, down = self.shared_expert(loader, self.residual(loader))
        return [*self.mixture(loader, index, Mixture.read(self.file), RoutingRule(), targets), down]

    def shared_expert(self, loader: Loader, out: Tensor) -> tuple[list[Projection], Layer]:
        """As `gated_mlp`. The result is multiplied by a gate of its own, and added to `out`."""
        width, hidden = self.shape.width, size(loader.file, "expert_shared_feed_forward_length")
        share = loader.weight(loader.one_row("ffn_gate_inp_shexp", width)), loader.rows("share", 1)
        targets, down = gated_mlp(loader, "_shexp", (width, hidden), out, share=share[1])
        return [*targets, share], down


class Qwen3Next(Qwen35Moe):
    grouped = True
