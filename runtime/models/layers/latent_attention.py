"""Multi-head latent attention (MLA). The cache has one vector for each token: a latent, and then its RoPE features.

Each head's query is projected into the latent's space, and its result out of it. So keys and values are never expanded.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor, TransposedStack
from longdraft.runtime.backends.ops import (
    AttentionMask,
    Batch,
    Norm,
    Normed,
    Ops,
    Plain,
    Projection,
    Rescale,
    RopeAngles,
    SharedAttentionArgs,
    Source,
    Weight,
)
from longdraft.runtime.backends.scratch import LinearSizes, SharedAttentionSizes
from longdraft.runtime.backends.sizes import MAX_SHARED_SIZE, ROW_ALIGNMENT
from longdraft.runtime.models.layers.basic import Linear
from longdraft.runtime.models.loading import Loader, StateSpec, loaded_type
from longdraft.runtime.models.rope import Rope
from longdraft.runtime.models.shape import Shape, aligned_size, number

if TYPE_CHECKING:
    from torch import Tensor

NO_SINK = -1e30


def head_key_suffix(file: ModelFile) -> str:
    """Files from before April 2025 give a head's sizes as `key_length` and `value_length`. Later ones add `_mla`."""
    return "_mla" if f"{file.architecture}.attention.key_length_mla" in file.metadata else ""


@dataclass(frozen=True)
class LatentKind:
    shape: Shape  # its head size is a query's, before the projection
    rope: Rope
    latent_size: int
    value_size: int
    q_rank: int  # 0 if the queries have one matrix
    score_scale: float

    @classmethod
    def read(cls, file: ModelFile, shape: Shape) -> LatentKind:
        latent = aligned_size(file, "attention.kv_lora_rank")
        value_size = aligned_size(file, f"attention.value_length{head_key_suffix(file)}")
        plain = shape.head_size - shape.rope_dims
        if plain <= 0 or plain % ROW_ALIGNMENT or latent + shape.rope_dims > MAX_SHARED_SIZE:
            raise BadInput(
                f"{file.path} has a latent of {latent:,}, and heads of {plain} and {shape.rope_dims} RoPE features. "
                f"Each must be a multiple of {ROW_ALIGNMENT}, and a cached vector at most {MAX_SHARED_SIZE}."
            )
        magnitude = 1.0  # YaRN's, which here applies to all features
        if file.value(f"{file.architecture}.rope.scaling.type", str, "") == "yarn":
            slope = number(file, "rope.scaling.yarn_log_multiplier", 0.1)
            magnitude += slope * math.log(number(file, "rope.scaling.factor", 1))
        rope = Rope.read(file, shape).of_last_features(shape.rope_dims)
        q_rank = file.value(f"{file.architecture}.attention.q_lora_rank", int, 0)
        return cls(shape, rope, latent, value_size, q_rank, magnitude**2 / math.sqrt(shape.head_size))

    @property
    def cached_size(self) -> int:
        return self.latent_size + self.shape.rope_dims


@dataclass(frozen=True)
class Latents:
    """Fills the cache."""

    source: Source
    targets: list[Projection]  # the latent's, and then others that read the same source
    norm: Norm
    angles: RopeAngles
    entries: Tensor

    @classmethod
    def load(cls, loader: Loader, kind: LatentKind, source: Source) -> Latents:
        size, shape = kind.cached_size, kind.shape
        return cls(
            source,
            [(loader.matrix("attn_kv_a_mqa", size, shape.width), loader.rows("latent", size))],
            Norm(loader.vector("attn_kv_a_norm", kind.latent_size), shape.eps),
            loader.rotation(kind.rope),
            loader.memory("latents", StateSpec(size, positions_per_row=1, cached=True)),
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        vectors, size = self.targets[0][1], len(self.norm.scale)
        latent, turned = vectors[:, :size], vectors[:, size:]
        ops.linear(batch, self.source, self.targets)
        ops.per_head(batch, latent, size, latent, self.norm)
        ops.per_head(batch, turned, turned.shape[1], turned, angles=self.angles)
        ops.store_entries(batch, vectors, self.entries)


def _up_projections(loader: Loader, kind: LatentKind) -> tuple[StoredTensor, StoredTensor]:
    """For each head, the matrix that takes a query into the latent's space, and the one that takes a result out."""
    heads, plain = kind.shape.heads, kind.shape.head_size - kind.shape.rope_dims
    if head_key_suffix(loader.file):
        k_b = loader.stored("attn_k_b", heads, kind.latent_size, plain)
        return k_b, loader.stored("attn_v_b", heads, kind.value_size, kind.latent_size)
    rows = plain + kind.value_size  # older files keep both in one matrix, with each head's key rows first
    both = loader.stored("attn_kv_b", heads * rows, kind.latent_size)
    keys, values = (both.picked(rows, within).stacked(heads) for within in (range(plain), range(plain, rows)))
    return TransposedStack.of(keys), values


@dataclass(frozen=True)
class LatentAttention:
    latents: Latents
    queries: Linear  # each head's plain features, and its RoPE features
    k_b: Weight  # with rows of zeros where the RoPE features go
    rope_columns: Tensor
    q: Tensor
    scale: Rescale
    how: SharedAttentionArgs
    attended: Tensor
    v_b: Weight
    output: Linear

    @classmethod
    def load(cls, loader: Loader, kind: LatentKind, source: Normed) -> LatentAttention:
        shape, latents, size = kind.shape, Latents.load(loader, kind, source), kind.cached_size
        heads, plain = shape.heads, shape.head_size - shape.rope_dims
        q_source = source
        if kind.q_rank:
            q_a = loader.matrix("attn_q_a", kind.q_rank, shape.width), loader.rows("q latent", kind.q_rank)
            latents = replace(latents, targets=[*latents.targets, q_a])
            q_source = Normed(q_a[1], loader.vector("attn_q_a_norm", kind.q_rank), shape.eps)
        whole = loader.stored(
            "attn_q_b" if kind.q_rank else "attn_q", heads * shape.head_size, kind.q_rank or shape.width
        )
        parts = {"q plain": range(plain), "q turned": range(plain, shape.head_size)}
        targets = [
            (loader.weight(whole.picked(shape.head_size, within)), loader.rows(name, heads * len(within)))
            for name, within in parts.items()
        ]
        k_b, v_b = _up_projections(loader, kind)
        k_b = k_b.picked(kind.latent_size, range(size))
        for stack in (k_b, v_b):
            loader.expect(LinearSizes(loaded_type(stack), stack.shape[-1], heads))
        loader.expect(SharedAttentionSizes(heads, kind.latent_size))
        columns = np.arange(heads * size, dtype=np.int32).reshape(heads, size)[:, kind.latent_size :]
        name, sinks = loader.prefix.rstrip("."), loader.filled(heads, NO_SINK)
        values = loader.rows("values", heads * kind.value_size)
        output = loader.matrix("attn_output", shape.width, heads * kind.value_size)
        return cls(
            latents,
            Linear(q_source, targets),
            loader.weight(k_b.stacked(heads)),
            loader.constant(columns.flatten()),
            loader.rows("q", heads * size),
            Rescale(factor=kind.score_scale * math.sqrt(size)),  # the op divides by that root
            SharedAttentionArgs(name, sinks, None, AttentionMask(0), latents.entries, key_only=shape.rope_dims),
            loader.rows("attended", heads * kind.latent_size),
            loader.weight(v_b),
            Linear(Plain(values), [(output, source.x)], add=True),
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        (_, plain), (_, turned) = self.queries.targets
        self.latents(ops, batch)
        self.queries(ops, batch)
        ops.per_head(batch, turned, self.how.key_only, turned, angles=self.latents.angles)
        ops.linear_groups(batch, plain, self.k_b, self.q)
        ops.scatter(batch, turned, self.rope_columns, self.q)
        ops.rescale(batch, self.q, self.scale, self.q)
        ops.attend_shared(batch, self.q, self.how, self.attended)
        ops.linear_groups(batch, self.attended, self.v_b, self.output.source.x)
        self.output(ops, batch)
