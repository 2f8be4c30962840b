"""Qwen4's hyper-connections. A sub-block reads the gated mean of four normed streams, and adds its result to each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from longdraft.runtime.backends.ops import Batch, Glu, Norm, Ops, Plain, Projection, Rescale
from longdraft.runtime.backends.sizes import STREAMS
from longdraft.runtime.models.loading import Loader
from longdraft.runtime.models.shape import Shape, size

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GatedMean:
    residual: Tensor
    norm: Rescale
    normed: Tensor
    targets: list[Projection]  # the low-rank gate's first half, and then the weights for `Inject`
    activated: Glu
    up: Projection
    out: Tensor

    @classmethod
    def load(cls, loader: Loader, shape: Shape, name: str, residual: Tensor, out: Tensor, injects: bool) -> GatedMean:
        columns, rank = STREAMS * shape.width, size(loader.file, "hyper_connection.low_rank")
        # The mean and both projections divide by the number of streams, so the norm does that for all three.
        norm = Norm(loader.vector(f"{name}_norm", columns, arrange=lambda x: x / STREAMS), shape.eps)
        low_rank = loader.rows("low rank", rank)
        if injects:
            names = f"{name}_down", f"{name}_inject"
            down, inject = loader.pair(f"{name}_down_inject", names, [rank, STREAMS], columns)
            targets = [(loader.weight(down), low_rank), (loader.weight(inject), injection_weights(loader))]
        else:
            targets = [(loader.matrix(f"{name}_down", rank, columns), low_rank)]
        return cls(
            residual,
            Rescale(norm=norm, groups=STREAMS),
            loader.rows("normed streams", columns),
            targets,
            Glu(loader.rows("ones", rank, fill=1), low_rank),
            (loader.matrix(f"{name}_up", columns, rank), loader.rows("stream gates", columns)),
            out,
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.rescale(batch, self.residual, self.norm, self.normed)
        ops.linear(batch, Plain(self.normed), self.targets)
        ops.linear(batch, self.activated, [self.up])
        ops.sum_gated_streams(batch, self.normed, self.up[1], self.out)


def injection_weights(loader: Loader) -> Tensor:
    return loader.rows("injection weights", STREAMS)


@dataclass(frozen=True)
class Inject:
    result: Tensor
    weights: Tensor
    residual: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.add_to_streams(batch, self.result, self.weights, self.residual)
