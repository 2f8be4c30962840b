"""Hyper-connections: the residual is four streams, which each sub-block reads as one and then mixes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import Batch, Normed, Ops, StreamMix
from longdraft.runtime.backends.sizes import STREAMS
from longdraft.runtime.models.layers.basic import Linear
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.shape import Shape, size

if TYPE_CHECKING:
    from torch import Tensor

_MAX_ROUNDS = 1000


@dataclass(frozen=True)
class Merge:
    x: Tensor
    mix: StreamMix | None
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.merge_streams(batch, self.x, self.mix, self.out)


@dataclass(frozen=True)
class Spread:
    y: Tensor
    mix: StreamMix
    x: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.spread_streams(batch, self.y, self.mix, self.x)


class Connections:
    def __init__(self, file: ModelFile, shape: Shape) -> None:
        count, self._rounds = size(file, "hyper_connection.count"), size(file, "hyper_connection.sinkhorn_iterations")
        self._shape, self._eps = shape, file.value(f"{file.architecture}.hyper_connection.epsilon", float)
        if count != STREAMS or self._rounds > _MAX_ROUNDS:
            raise BadInput(
                f"{file.path} has {count:,} streams and {self._rounds:,} Sinkhorn rounds. "
                f"Supported: {STREAMS} streams, and up to {_MAX_ROUNDS:,} rounds."
            )

    def load(self, loader: Loader, name: str, x: Tensor, out: Tensor, spreads: bool) -> tuple[list[Layer], StreamMix]:
        """The layers that merge x into `out`, and the mix that they work out."""
        columns, count = STREAMS * self._shape.width, STREAMS * (2 + STREAMS if spreads else 1)
        numbers = loader.vector(f"{name}_base", count), loader.vector(f"{name}_scale", 3 if spreads else 1)
        mix = StreamMix(loader.rows("mixes", count), *numbers, self._eps, self._rounds)
        source = Normed(x, loader.filled(columns, 1), self._shape.eps)
        return [Linear(source, [(loader.matrix(f"{name}_fn", count, columns), mix.mixes)]), Merge(x, mix, out)], mix
