"""Gated DeltaNet: a recurrent layer whose state does not grow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.ops import Batch, DeltaRule, Glu, Norm, Ops, Projection, SigmoidGated, Source, Weight
from longdraft.runtime.backends.scratch import DeltaRuleSizes
from longdraft.runtime.backends.sizes import MAX_HEAD_SIZE, MAX_SPAN_ROWS, ROW_ALIGNMENT, round_up
from longdraft.runtime.models.loading import Loader, StateSpec
from longdraft.runtime.models.shape import Shape, aligned_size, size

if TYPE_CHECKING:
    from torch import Tensor

_MAX_STEPS = 16


@dataclass(frozen=True)
class DeltaSizes:
    key_heads: int
    value_heads: int
    head_size: int
    steps: int
    grouped: bool  # whether the value heads of one key head are neighbours, as in Qwen3-Next

    @classmethod
    def read(cls, file: ModelFile, grouped: bool = False) -> DeltaSizes:
        heads = size(file, "ssm.group_count"), size(file, "ssm.time_step_rank")
        sizes = cls(*heads, aligned_size(file, "ssm.state_size"), size(file, "ssm.conv_kernel"), grouped)
        if grouped and sizes.value_heads % sizes.key_heads:
            raise BadInput(f"{file.path}: {heads[1]} value heads cannot share {heads[0]} key heads evenly.")
        if sizes.head_size > MAX_HEAD_SIZE or sizes.steps > _MAX_STEPS:
            raise BadInput(
                f"{file.path} has recurrent heads of {sizes.head_size:,} and a convolution of {sizes.steps:,}. "
                f"The limits are {MAX_HEAD_SIZE} and {_MAX_STEPS}."
            )
        return sizes


@dataclass(frozen=True)
class DeltaNet:
    source: Source
    projections: list[Weight]  # into `inputs`, side by side
    inputs: Tensor
    gate: Projection
    rule: DeltaRule
    ssm_norm: Norm
    recalled: Tensor
    ssm_out: Projection
    add: bool
    sigmoid_gate: bool  # in place of SiLU

    @classmethod
    def load(
        cls,
        loader: Loader,
        shape: Shape,
        sizes: DeltaSizes,
        source: Source,
        out: Tensor,
        add: bool,
        sigmoid_gate: bool = False,
    ) -> DeltaNet:
        heads, head_size = sizes.value_heads, sizes.head_size
        values, channels = heads * head_size, (2 * sizes.key_heads + heads) * head_size
        if sizes.grouped and loader.has("ssm_in"):
            qkv, gate = _ungrouped(loader.stored("ssm_in", channels + values, shape.width), sizes)
        else:
            qkv, gate = loader.pair("attn_qkv_gate", ("attn_qkv", "attn_gate"), [channels, values], shape.width)
        run = heads // sizes.key_heads if sizes.grouped else 1
        if sizes.grouped:  # each key head has its values' betas, and then their alphas
            both = loader.stored("ssm_ba", 2 * run * sizes.key_heads, shape.width)
            gates = [both.picked(2 * run, range(first, first + run)) for first in (0, run)]
        else:
            gates = loader.pair("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), [heads, heads], shape.width)
        stored = [qkv, *(x.picked(heads, range(round_up(heads, ROW_ALIGNMENT))) for x in gates)]
        columns = sum(x.rows for x in stored)
        loader.expect(DeltaRuleSizes(columns))
        rule = DeltaRule(
            loader.prefix.rstrip("."),
            sizes.key_heads,
            heads,
            head_size,
            shape.eps,
            conv_weights=loader.vector("ssm_conv1d", channels, sizes.steps, arrange=np.transpose),
            decay=loader.vector("ssm_a", heads),
            decay_bias=loader.vector("ssm_dt.bias", heads),
            ring=loader.memory("inputs", StateSpec(columns, sizes.steps - 1 + MAX_SPAN_ROWS, is_ring=True)),
            state=loader.memory("state", StateSpec(values * head_size, 1)),
            key_run=run,
        )
        return cls(
            source,
            [loader.weight(x) for x in stored],
            loader.rows("delta inputs", columns),
            (loader.weight(gate), loader.rows("gate", values)),
            rule,
            Norm(loader.vector("ssm_norm", head_size), shape.eps),
            loader.rows("attended", values),
            (loader.matrix("ssm_out", shape.width, values), out),
            add,
            sigmoid_gate,
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        inputs = self.inputs.split([weight.rows for weight in self.projections], 1)
        ops.linear(batch, self.source, [*zip(self.projections, inputs, strict=True), self.gate])
        ops.delta_rule(batch, self.inputs, self.rule, self.recalled)
        gated: Source = Glu(self.recalled, self.gate[1], head_norm=self.ssm_norm)
        if self.sigmoid_gate:
            ops.per_head(batch, self.recalled, self.rule.head_size, self.recalled, self.ssm_norm)
            gated = SigmoidGated(self.recalled, self.gate[1])
        ops.linear(batch, gated, [self.ssm_out], self.add)


def _ungrouped(grouped: StoredTensor, sizes: DeltaSizes) -> tuple[StoredTensor, StoredTensor]:
    """Qwen3-Next files of 2025 have one matrix. Each key head has its query, key, values and gates in a run of rows."""
    size, run = sizes.head_size, grouped.rows // sizes.key_heads
    gates_start = size + run // 2
    starts = range(0, grouped.rows, run)
    parts = (0, size), (size, 2 * size), (2 * size, gates_start)
    rows = tuple(start + row for first, end in parts for start in starts for row in range(first, end))
    return grouped.picked(grouped.rows, rows), grouped.picked(run, range(gates_start, run))
