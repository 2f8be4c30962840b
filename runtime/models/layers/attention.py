"""Attention with grouped heads, and its options: biases, norms on q and k, and a gate on the result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from runtime.backends.ops import (
    AttentionArgs,
    AttentionMask,
    Batch,
    Norm,
    Normed,
    Ops,
    Plain,
    Projection,
    SigmoidGated,
    Source,
    Weight,
)
from runtime.backends.scratch import AttentionSizes
from runtime.models.loading import Loader
from runtime.models.rope import Rope
from runtime.models.shape import Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class AttentionKind:
    shape: Shape
    rope: Rope
    halves: bool = False  # whether RoPE pairs feature i with i + n/2. The rows are reordered so that it need not.
    biased: bool = False
    normed: bool = False
    gated: bool = False  # whether each head's query rows are followed by as many gate rows
    mask: AttentionMask = AttentionMask()

    @property
    def order(self) -> tuple[int, ...]:
        half = self.shape.rope_dims // 2 * self.halves
        return *(i // 2 + i % 2 * half for i in range(2 * half)), *range(2 * half, self.shape.head_size)

    def projection(self, loader: Loader, which: str, within: tuple[int, ...], buffer: str) -> Projection:
        """Some rows of each head of q, k or v, whether the file keeps the three apart or stacked."""
        shape, index = self.shape, "qkv".index(which)
        runs = [shape.head_size * (1 + self.gated), shape.head_size, shape.head_size]
        counts = [run * heads for run, heads in zip(runs, (shape.heads, shape.kv_heads, shape.kv_heads), strict=True)]
        name, run = "attn_qkv", runs[index]
        if not loader.has(name):
            name, counts, index = f"attn_{which}", [counts[index]], 0
        stored = loader.stored(name, sum(counts), shape.width).split(counts)[index].picked(run, within)
        own, bias = slice(sum(counts[:index]), sum(counts[: index + 1])), None
        if self.biased:
            bias = loader.vector(f"{name}.bias", sum(counts), arrange=lambda x: x[own].reshape(-1, run)[:, within])
        return loader.weight(stored, bias), loader.rows(buffer, stored.rows)

    def norm(self, loader: Loader, name: str) -> Norm | None:
        if not self.normed:
            return None
        return Norm(loader.vector(name, self.shape.head_size, arrange=lambda x: x[list(self.order)]), self.shape.eps)


@dataclass(frozen=True)
class KeysAndValues:
    """Only fills the cache, which is all that a drafter needs of the rows that it does not guess from."""

    source: Source
    k: Projection
    v: Projection
    how: AttentionArgs

    @classmethod
    def load(cls, loader: Loader, kind: AttentionKind, source: Source) -> KeysAndValues:
        shape = kind.shape
        cache = loader.cache(shape.heads, shape.kv_heads, shape.head_size)
        how = AttentionArgs(loader.rotation(kind.rope), cache, None, kind.norm(loader, "attn_k_norm"), kind.mask)
        values = kind.projection(loader, "v", tuple(range(shape.head_size)), "v")
        return cls(source, kind.projection(loader, "k", kind.order, "k"), values, how)

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.linear(batch, self.source, [self.k, self.v])
        ops.store(batch, self.k[1], self.v[1], self.how)


@dataclass(frozen=True)
class Attention:
    source: Normed
    targets: list[Projection]  # q, k, v and perhaps the gate
    how: AttentionArgs
    attended: Tensor
    attn_output: Weight

    @classmethod
    def load(cls, loader: Loader, kind: AttentionKind, source: Normed) -> Attention:
        size, stored = kind.shape.head_size, KeysAndValues.load(loader, kind, source)
        targets = [kind.projection(loader, "q", kind.order, "q"), stored.k, stored.v]
        if kind.gated:
            targets.append(kind.projection(loader, "q", tuple(range(size, 2 * size)), "gate"))
        how, columns = replace(stored.how, q_norm=kind.norm(loader, "attn_q_norm")), kind.shape.heads * size
        loader.expect(AttentionSizes(kind.shape.heads, kind.shape.kv_heads, size))
        output = loader.matrix("attn_output", kind.shape.width, columns)
        return cls(source, targets, how, loader.rows("attended", columns), output)

    def __call__(self, ops: Ops, batch: Batch) -> None:
        q, k, v, *gate = (buffer for _, buffer in self.targets)
        ops.linear(batch, self.source, self.targets)
        ops.attend(batch, q, k, v, self.how, self.attended)
        result = SigmoidGated(self.attended, gate[0]) if gate else Plain(self.attended)
        ops.linear(batch, result, [(self.attn_output, self.source.x)], add=True)
