"""LFM2's mixer: a gated convolution over the last few tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.ops import Batch, Normed, Ops, Plain, Projection, Weight
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.models.loading import Loader, StateSpec
from longdraft.runtime.models.shape import aligned_size, size

if TYPE_CHECKING:
    from torch import Tensor

_MAX_STEPS = 16


@dataclass(frozen=True)
class ShortConvolution:
    source: Normed
    inputs: Projection
    weights: Tensor
    ring: Tensor
    convolved: Tensor
    out_proj: Weight

    @classmethod
    def load(cls, loader: Loader, source: Normed) -> ShortConvolution:
        width, steps = aligned_size(loader.file, "embedding_length"), size(loader.file, "shortconv.l_cache")
        if steps > _MAX_STEPS:
            raise BadInput(f"{loader.file.path} has a convolution of {steps:,}. The limit is {_MAX_STEPS}.")
        return cls(
            source,
            (loader.matrix("shortconv.in_proj", 3 * width, width), loader.rows("convolution inputs", 3 * width)),
            loader.vector("shortconv.conv", width, steps, arrange=np.transpose),
            loader.memory("inputs", StateSpec(3 * width, steps - 1 + MAX_SPAN_ROWS, is_ring=True)),
            loader.rows("attended", width),
            loader.matrix("shortconv.out_proj", width, width),
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.linear(batch, self.source, [self.inputs])
        ops.short_convolution(batch, self.inputs[1], self.weights, self.ring, self.convolved)
        ops.linear(batch, Plain(self.convolved), [(self.out_proj, self.source.x)], add=True)
