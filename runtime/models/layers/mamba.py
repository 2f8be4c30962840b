"""Mamba-2: a recurrent layer. It runs on the kernels of the Gated DeltaNet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.ops import (
    Batch,
    DeltaRule,
    Mamba2,
    Norm,
    Normed,
    Ops,
    Plain,
    Projection,
    Rescale,
    Weight,
)
from longdraft.runtime.backends.scratch import DeltaRuleSizes
from longdraft.runtime.backends.sizes import MAX_HEAD_SIZE, MAX_SPAN_ROWS, ROW_ALIGNMENT, round_up
from longdraft.runtime.models.layers.delta_net import DeltaSizes
from longdraft.runtime.models.loading import Loader, Numbers, StateSpec
from longdraft.runtime.models.shape import Shape, size

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Mamba:
    source: Normed
    projections: list[Weight]  # into `inputs`, side by side
    inputs: Tensor
    gate: Projection
    rule: DeltaRule
    gated_norm: Rescale
    recalled: Tensor
    ssm_out: Weight

    @classmethod
    def load(cls, loader: Loader, shape: Shape, source: Normed) -> Mamba:
        sizes, inner = DeltaSizes.read(loader.file, grouped=True), size(loader.file, "ssm.inner_size")
        groups, heads, keys = sizes.key_heads, sizes.value_heads, sizes.key_heads * sizes.head_size
        if inner % (heads * ROW_ALIGNMENT) or inner // heads > MAX_HEAD_SIZE:
            raise BadInput(
                f"{loader.file.path} has {heads:,} Mamba heads in {inner:,} features. "
                f"A head's size must be a multiple of {ROW_ALIGNMENT}, and at most {MAX_HEAD_SIZE}."
            )
        rows, channels = [inner, inner, keys, keys, heads], inner + 2 * keys
        z, x, b, c, dt = loader.stored("ssm_in", sum(rows), shape.width).split(rows)
        dt = dt.picked(heads, range(round_up(heads, ROW_ALIGNMENT)))
        stored = [c, b, x, dt, dt]  # the op's q, k, v, beta and alpha
        columns = sum(each.rows for each in stored)

        def reordered(values: Numbers) -> Numbers:
            return np.concatenate(np.split(values, [inner, inner + keys])[::-1]).T

        loader.expect(DeltaRuleSizes(columns))
        bias = loader.vector("ssm_conv1d.bias", channels, arrange=reordered)
        rule = DeltaRule(
            loader.prefix.rstrip("."),
            groups,
            heads,
            sizes.head_size,
            shape.eps,
            conv_weights=loader.vector("ssm_conv1d", channels, sizes.steps, arrange=reordered),
            decay=loader.vector("ssm_a", heads, 1),
            decay_bias=loader.vector("ssm_dt.bias", heads),
            ring=loader.memory("inputs", StateSpec(columns, sizes.steps - 1 + MAX_SPAN_ROWS, is_ring=True)),
            state=loader.memory("state", StateSpec(inner * sizes.head_size, 1)),
            key_run=heads // groups,
            mamba=Mamba2(inner // heads, bias, loader.vector("ssm_d", heads, 1)),
        )
        gate = loader.weight(z), loader.rows("gate", inner)
        norm = Norm(loader.vector("ssm_norm", groups, inner // groups), shape.eps)
        return cls(
            source,
            [loader.weight(each) for each in stored],
            loader.rows("delta inputs", columns),
            gate,
            rule,
            Rescale(gate=gate[1], norm=norm, groups=groups),
            loader.rows("attended", inner),
            loader.matrix("ssm_out", shape.width, inner),
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        inputs = self.inputs.split([weight.rows for weight in self.projections], 1)
        ops.linear(batch, self.source, [*zip(self.projections, inputs, strict=True), self.gate])
        ops.delta_rule(batch, self.inputs, self.rule, self.recalled)
        ops.rescale(batch, self.recalled, self.gated_norm, self.recalled)
        ops.linear(batch, Plain(self.recalled), [(self.ssm_out, self.source.x)], add=True)
