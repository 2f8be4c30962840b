"""Layers that are one op."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from longdraft.runtime.backends.ops import Batch, Norm, Ops, Projection, Rescale, Source, Weight
from longdraft.runtime.models.loading import Layer

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Embedding:
    """Fills each stream of `out`."""

    table: Weight
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        for stream in self.out.split(self.table.columns, 1):
            ops.embed(batch, self.table, stream)


@dataclass(frozen=True)
class Linear:
    source: Source
    targets: list[Projection]
    add: bool = False

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.linear(batch, self.source, self.targets, self.add)


@dataclass(frozen=True)
class Copy:
    x: Tensor
    out: Tensor
    norm: Norm | None = None

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.per_head(batch, self.x, self.x.shape[1], self.out, self.norm)


@dataclass(frozen=True)
class Rescaled:
    x: Tensor
    how: Rescale
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.rescale(batch, self.x, self.how, self.out)


@dataclass(frozen=True)
class HeadNorm:
    """Norms each head of x in place."""

    x: Tensor
    norm: Norm

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.per_head(batch, self.x, len(self.norm.scale), self.x, self.norm)


@dataclass(frozen=True)
class TakeRows:
    """Copies each row's source from a buffer that belongs to another batch."""

    x: Tensor
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.take_rows(batch, self.x, self.out)


@dataclass(frozen=True)
class OnSomeRows:
    """Runs layers on some of the step's rows, which it first copies to their buffer."""

    batch: Batch
    x: Tensor
    taken: Tensor
    layers: list[Layer]

    def __call__(self, ops: Ops, whole: Batch) -> None:
        batch = self.batch.within(whole)
        ops.take_rows(batch, self.x, self.taken)
        for layer in self.layers:
            layer(ops, batch)


@dataclass(frozen=True)
class Scatter:
    x: Tensor
    columns: Tensor
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.scatter(batch, self.x, self.columns, self.out)
