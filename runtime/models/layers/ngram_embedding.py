"""Adds a token's n-gram embedding to each stream of the residual, as far as it matches that stream."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.ops import Batch, Norm, Ops, Plain, Projection, Rescale
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, STREAMS
from longdraft.runtime.models.loading import Loader, StateSpec
from longdraft.runtime.models.ngram_table import NgramTable
from longdraft.runtime.models.shape import Shape, size

if TYPE_CHECKING:
    from torch import Tensor

_MAX_STEPS = 16


@dataclass(frozen=True)
class NgramEmbedding:
    embedded: Tensor
    key: Projection
    value: Projection
    key_norm: Rescale
    query_norm: Rescale
    conv_norm: Rescale
    conv_weights: Tensor
    dilation: int
    ring: Tensor
    normed: Tensor
    gated: Tensor
    residual: Tensor

    @classmethod
    def load(cls, loader: Loader, shape: Shape, table: NgramTable, residual: Tensor) -> NgramEmbedding:
        columns, steps = STREAMS * shape.width, size(loader.file, "ple.conv_kernel")
        if steps > _MAX_STEPS:
            raise BadInput(f"{loader.file.path} has a convolution of {steps:,}. The limit is {_MAX_STEPS}.")

        def norm(name: str) -> Rescale:
            return Rescale(norm=Norm(loader.vector(f"ple_norm_{name}", columns), shape.eps), groups=STREAMS)

        ring = StateSpec(columns, (steps - 1) * table.order + MAX_SPAN_ROWS, is_ring=True)
        return cls(
            loader.looked_up(table),
            (loader.matrix("ple_key", columns, table.columns), loader.rows("n-gram keys", columns)),
            (loader.matrix("ple_value", shape.width, table.columns), loader.rows("result", shape.width)),
            norm("key"),
            norm("query"),
            norm("conv"),
            loader.vector("ple_conv1d", columns, steps, arrange=np.transpose),
            table.order,
            loader.memory("n-gram inputs", ring),
            loader.rows("normed streams", columns),
            loader.rows("stream gates", columns),
            residual,
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        keys, values = self.key[1], self.value[1]
        ops.linear(batch, Plain(self.embedded), [self.key, self.value])
        ops.rescale(batch, keys, self.key_norm, keys)
        ops.rescale(batch, self.residual, self.query_norm, self.normed)
        ops.gate_by_match(batch, keys, self.normed, values, self.gated)
        ops.rescale(batch, self.gated, self.conv_norm, self.normed)
        ops.dilated_convolution(batch, self.normed, self.conv_weights, self.dilation, self.ring, self.gated)
        ops.rescale(batch, self.gated, Rescale(add=True), self.residual)
