"""LFM2: a layer with no KV heads is a short convolution."""

from dataclasses import replace

from longdraft.runtime.backends.ops import Normed
from longdraft.runtime.models.hybrid import Hybrid
from longdraft.runtime.models.layers.feed_forward import Mixture
from longdraft.runtime.models.layers.short_convolution import ShortConvolution
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.shape import of_layer


class Lfm2(Hybrid):
    options = {"halves": True, "normed": True}
    final_norm = "token_embd_norm"

    def recurrent_mixer(self, loader: Loader, source: Normed) -> Layer:
        return ShortConvolution.load(loader, source)


class Lfm2Moe(Lfm2):
    fixed_keys = {"expert_weights_norm": (True,)}

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        if index < of_layer(self.file, "leading_dense_block_count", 0, 0):
            return self.dense(loader)
        mixture = Mixture.read(self.file)
        return self.mixture(loader, index, mixture, replace(mixture.rule(loader, "sigmoid"), normalized=True), [])
