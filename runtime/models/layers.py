"""Layers that architectures share. Fields carry the names of their GGUF tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from runtime.backends.ops import Gated, KvCache, Normed, Ops, Plain, Rotation, Span, Weight
from runtime.models.loading import Loader
from runtime.models.shape import Shape

if TYPE_CHECKING:
    from torch import Tensor

    from runtime.backends.backend import Backend


class Buffers:
    """The activations of a step. Every layer uses the same ones."""

    def __init__(self, backend: Backend, shape: Shape, rows: int) -> None:
        self.residual = backend.rows(rows, shape.width)
        self.rotation = Rotation(backend.rows(rows, shape.head_size), backend.rows(rows, shape.head_size))
        self.q, self.attended = (backend.rows(rows, shape.heads * shape.head_size) for _ in range(2))
        self.k, self.v = (backend.rows(rows, shape.kv_heads * shape.head_size) for _ in range(2))
        self.gate, self.up = (backend.rows(rows, shape.hidden) for _ in range(2))

    @staticmethod
    def columns(shape: Shape) -> list[int]:
        """Of each buffer, for the memory plan."""
        pairs = [shape.head_size, shape.heads * shape.head_size, shape.kv_heads * shape.head_size, shape.hidden]
        return [shape.width, *pairs, *pairs]


@dataclass(frozen=True)
class Attention:
    attn_norm: Tensor
    attn_q: Weight
    attn_k: Weight
    attn_v: Weight
    attn_output: Weight
    eps: float

    @classmethod
    def load(cls, loader: Loader, block: str, shape: Shape) -> Attention:
        rows = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        if loader.has(f"{block}.attn_qkv"):
            q, k, v = loader.stacked(f"{block}.attn_qkv", rows, shape.width)
        else:
            q, k, v = (loader.matrix(f"{block}.attn_{x}", n, shape.width) for x, n in zip("qkv", rows, strict=True))
        output = loader.matrix(f"{block}.attn_output", shape.width, rows[0])
        return cls(loader.vector(f"{block}.attn_norm", shape.width), q, k, v, output, shape.eps)

    def __call__(self, ops: Ops, span: Span, b: Buffers, cache: KvCache) -> None:
        normed = Normed(b.residual, self.attn_norm, self.eps)
        ops.linear(span, normed, [(self.attn_q, b.q), (self.attn_k, b.k), (self.attn_v, b.v)])
        ops.attend(span, b.q, b.k, b.v, b.rotation, cache, b.attended)
        ops.linear(span, Plain(b.attended), [(self.attn_output, b.residual)], add=True)


@dataclass(frozen=True)
class FeedForward:
    ffn_norm: Tensor
    ffn_gate: Weight
    ffn_up: Weight
    ffn_down: Weight
    eps: float

    @classmethod
    def load(cls, loader: Loader, block: str, shape: Shape) -> FeedForward:
        gate, up = (loader.matrix(f"{block}.ffn_{x}", shape.hidden, shape.width) for x in ("gate", "up"))
        down = loader.matrix(f"{block}.ffn_down", shape.width, shape.hidden)
        return cls(loader.vector(f"{block}.ffn_norm", shape.width), gate, up, down, shape.eps)

    def __call__(self, ops: Ops, span: Span, b: Buffers) -> None:
        ops.linear(span, Normed(b.residual, self.ffn_norm, self.eps), [(self.ffn_gate, b.gate), (self.ffn_up, b.up)])
        ops.linear(span, Gated(b.up, b.gate), [(self.ffn_down, b.residual)], add=True)


@dataclass(frozen=True)
class Block:
    attention: Attention
    feed_forward: FeedForward

    def __call__(self, ops: Ops, span: Span, buffers: Buffers, cache: KvCache) -> None:
        self.attention(ops, span, buffers, cache)
        self.feed_forward(ops, span, buffers)


@dataclass(frozen=True)
class Head:
    output_norm: Tensor
    output: Weight
    eps: float

    def __call__(self, ops: Ops, span: Span, residual: Tensor, logits: Tensor) -> None:
        ops.linear(span, Normed(residual, self.output_norm, self.eps), [(self.output, logits)])
