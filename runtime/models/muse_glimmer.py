"""Muse Glimmer: gated attention, with RoPE only in its windowed layers."""

from longdraft.runtime.backends.ops import Norm
from longdraft.runtime.models.layers.basic import Copy
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.post_norms import PostNormed


class MuseGlimmer(PostNormed):
    required_keys = "attention.sliding_window", "logit_scale"
    options = {"normed": True, "gate_apart": True}
    may_tie_output = False
    window_period = 4
    post_eps = 1e-8

    def has_rope(self, index: int) -> bool:
        return self.window(index) > 0

    def embedding(self, loader: Loader) -> list[Layer]:
        residual, norm = self.residual(loader), Norm(loader.filled(self.shape.width, 1), self.shape.eps)
        return [*super().embedding(loader), Copy(residual, residual, norm)]
