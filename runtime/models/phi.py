"""Phi-3 and Phi-4: Llama, with the gate and up matrices stacked in `ffn_up`."""

from longdraft.runtime.backends.ops import Glu
from longdraft.runtime.models.layers.basic import Linear
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Loader, PlacedLayer
from longdraft.runtime.models.shape import size


class Phi3(Llama):
    options = {"halves": True}

    def dense(self, loader: Loader) -> list[PlacedLayer]:
        width, hidden = self.shape.width, size(self.file, "feed_forward_length")
        matrices = map(loader.weight, loader.stored("ffn_up", 2 * hidden, width).split([hidden, hidden]))
        gate, up = loader.rows("gate", hidden), loader.rows("up", hidden)
        down = loader.matrix("ffn_down", width, hidden), self.residual(loader)
        return [
            Linear(self.second_source(loader), list(zip(matrices, (gate, up), strict=True))),
            Linear(Glu(up, gate), [down], add=True),
        ]
