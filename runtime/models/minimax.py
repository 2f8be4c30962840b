"""MiniMax-M2: experts with sigmoid routing. Its norms on q and k span all heads."""

from dataclasses import replace

from longdraft.runtime.models.layers.feed_forward import Mixture
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Loader, PlacedLayer


class MiniMaxM2(Llama):
    options = {"halves": True, "norms_all_heads": True}
    may_tie_output = False
    fixed_keys = {"expert_weights_norm": (True,)}

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        mixture = Mixture.read(self.file)
        return self.mixture(loader, index, mixture, replace(mixture.rule(loader, "sigmoid"), normalized=True), [])
