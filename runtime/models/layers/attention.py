"""Attention with grouped heads, and its options: biases, norms, sinks, a window, and a gate on the result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.ops import (
    AttentionArgs,
    AttentionMask,
    Batch,
    Norm,
    Ops,
    Plain,
    Projection,
    Rescale,
    SigmoidGated,
    Source,
    Temperature,
)
from longdraft.runtime.backends.scratch import AttentionSizes
from longdraft.runtime.models.layers.basic import HeadNorm, Linear, Rescaled
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.rope import Rope
from longdraft.runtime.models.shape import Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class AttentionKind:
    shape: Shape
    rope: Rope
    input_width: int = 0  # if it is not the residual's
    halves: bool = False  # whether RoPE pairs feature i with i + n/2. The rows are reordered so that it need not.
    biased: bool = False
    normed: bool = False  # whether each head of q and of k is normed
    norms_all_heads: bool = False  # whether q and k are each normed as a whole
    gated: bool = False  # whether each head's query rows are followed by as many gate rows
    gate_apart: bool = False  # whether the gate is a matrix of its own, `attn_gate`
    output_biased: bool = False
    has_sinks: bool = False
    norms_values: bool = False  # with no weight. A layer that has no `attn_v` then projects its values by `attn_k`.
    score_gain: float = 1  # on top of 1 / sqrt(head_size). It is folded into the queries' head norm, if any.
    temperature: Temperature | None = None  # of the queries
    mask: AttentionMask = AttentionMask()
    kept: int = 0  # the positions that its cache keeps, if not all
    kv_owner: str | None = None  # the prefix of the layer whose keys and values several layers read

    @property
    def order(self) -> tuple[int, ...]:
        """Of a head's rows, such that RoPE turns neighbours together."""
        rope_dims, head_size = self.shape.rope_dims, self.shape.head_size
        if not self.halves:
            return tuple(range(head_size))
        half = rope_dims // 2
        pairs = [row for first in range(half) for row in (first, first + half)]
        return *pairs, *range(rope_dims, head_size)

    def _place(self, loader: Loader, which: str) -> tuple[str, list[int], int]:
        """The matrix that holds q, k or v, the row counts of its parts, and the number of the part."""
        shape, index = self.shape, "qkv".index(which)
        counts = [shape.heads * shape.head_size * (1 + self.gated), *[shape.kv_heads * shape.head_size] * 2]
        if loader.has("attn_qkv"):
            return "attn_qkv", counts, index
        if which == "v" and self.norms_values and not loader.has("attn_v"):
            which = "k"
        return f"attn_{which}", [counts[index]], 0

    def stored(self, loader: Loader, which: str) -> StoredTensor:
        """The rows of q, k or v, whether the file keeps the three apart or stacked."""
        name, counts, index = self._place(loader, which)
        return loader.stored(name, sum(counts), self.input_width or self.shape.width).split(counts)[index]

    def projection(self, loader: Loader, which: str, within: tuple[int, ...], buffer: str) -> Projection:
        """Some rows of each head of q, k or v."""
        run = self.shape.head_size * (2 if self.gated and which == "q" else 1)
        stored, bias = self.stored(loader, which).picked(run, within), None
        if self.biased:
            name, counts, index = self._place(loader, which)
            own = slice(sum(counts[:index]), sum(counts[: index + 1]))
            bias = loader.vector(f"{name}.bias", sum(counts), arrange=lambda x: x[own].reshape(-1, run)[:, within])
        return loader.weight(stored, bias), loader.rows(buffer, stored.rows)

    def norm(self, loader: Loader, name: str, gain: float = 1) -> Norm | None:
        if not self.normed:
            return None
        scale = loader.vector(name, self.shape.head_size, arrange=lambda x: x[list(self.order)] * gain)
        return Norm(scale, self.shape.eps)

    def whole_norm(self, loader: Loader, which: str, x: Tensor) -> list[Layer]:
        """The layer that norms all heads of q or k together, if this kind has one."""
        if not self.norms_all_heads:
            return []
        size = self.shape.head_size
        columns = size * (self.shape.heads if which == "q" else self.shape.kv_heads)
        scale = loader.vector(f"attn_{which}_norm", columns, arrange=lambda w: w.reshape(-1, size)[:, list(self.order)])
        return [Rescaled(x, Rescale(norm=Norm(scale, self.shape.eps)), x)]

    def windowed(self, window: int) -> AttentionKind:
        return replace(self, mask=AttentionMask(window), kept=window if window < self.shape.context else 0)

    def kv_buffer(self, which: str) -> str:
        """The name of the buffer for k or v. Those that later layers read have their own."""
        return f"{self.kv_owner or ''}{which}"


@dataclass(frozen=True)
class KeysAndValues:
    """Only fills the cache, which is all that a drafter needs of the rows that it does not guess from."""

    source: Source
    targets: list[Projection]
    adjustments: list[Layer]  # between the projections and the cache
    k: Tensor
    v: Tensor
    how: AttentionArgs

    @classmethod
    def load(cls, loader: Loader, kind: AttentionKind, source: Source) -> KeysAndValues:
        """A layer that reads another's keys and values stores them again, since it may be on another device."""
        shape, owner = kind.shape, loader.under(kind.kv_owner or loader.prefix)
        is_owner, sizes = owner.prefix == loader.prefix, (shape.heads, shape.kv_heads, shape.head_size, kind.kept)
        cache = loader.cache(*sizes) if is_owner else loader.shared_cache(owner.prefix, *sizes)
        how = AttentionArgs(loader.rotation(kind.rope), cache, None, kind.norm(owner, "attn_k_norm"), kind.mask)
        k, v = (loader.rows(kind.kv_buffer(which), shape.kv_heads * shape.head_size) for which in "kv")
        if not is_owner:
            return cls(source, [], [], k, v, how)
        values = kind.projection(loader, "v", tuple(range(shape.head_size)), kind.kv_buffer("v"))
        keys = kind.projection(loader, "k", kind.order, kind.kv_buffer("k"))
        adjustments = kind.whole_norm(loader, "k", k)
        if kind.norms_values:
            adjustments.append(HeadNorm(v, Norm(loader.filled(shape.head_size, 1), shape.eps)))
        return cls(source, [keys, values], adjustments, k, v, how)

    def paged(self, batch: Batch) -> Batch:
        table = self.how.cache.ring_table
        return batch if table is None else replace(batch, pages=table)

    def project(self, ops: Ops, batch: Batch) -> None:
        ops.linear(batch, self.source, self.targets)
        for layer in self.adjustments:
            layer(ops, batch)

    def __call__(self, ops: Ops, batch: Batch) -> None:
        self.project(ops, batch)
        ops.store(self.paged(batch), self.k, self.v, self.how)


@dataclass(frozen=True)
class Attention:
    inputs: KeysAndValues  # with the projections of q and the gate
    q: Tensor
    attended: Tensor
    output: Linear

    @classmethod
    def load(cls, loader: Loader, kind: AttentionKind, source: Source, out: Tensor, add: bool) -> Attention:
        shape, stored = kind.shape, KeysAndValues.load(loader, kind, source)
        size, columns = shape.head_size, shape.heads * shape.head_size
        queries, attended = kind.projection(loader, "q", kind.order, "q"), loader.rows("attended", columns)
        targets, adjustments, q = [queries, *stored.targets], list(stored.adjustments), queries[1]
        if kind.gated:
            targets.append(kind.projection(loader, "q", tuple(range(size, 2 * size)), "gate"))
        elif kind.gate_apart:
            targets.append((loader.matrix("attn_gate", columns, shape.width), loader.rows("gate", columns)))
        adjustments += kind.whole_norm(loader, "q", q)
        if kind.score_gain != 1 and not kind.normed:
            adjustments.append(Rescaled(q, Rescale(factor=kind.score_gain), q))
        if kind.temperature:
            adjustments.append(Rescaled(q, Rescale(temperature=kind.temperature), q))
        sinks = loader.vector("attn_sinks", shape.heads) if kind.has_sinks else None
        how = replace(stored.how, q_norm=kind.norm(loader, "attn_q_norm", kind.score_gain), sinks=sinks)
        loader.expect(AttentionSizes(shape.heads, shape.kv_heads, size))
        result = SigmoidGated(attended, targets[-1][1]) if kind.gated or kind.gate_apart else Plain(attended)
        matrix = loader.matrix("attn_output", shape.width, columns, kind.output_biased)
        output = Linear(result, [(matrix, out)], add)
        return cls(replace(stored, targets=targets, adjustments=adjustments, how=how), q, attended, output)

    def __call__(self, ops: Ops, batch: Batch) -> None:
        inputs = self.inputs
        inputs.project(ops, batch)
        ops.attend(inputs.paged(batch), self.q, inputs.k, inputs.v, inputs.how, self.attended)
        self.output(ops, batch)
