"""DeepSeek-V4's attention: a sliding window, and in most layers pooled entries for all that came before."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.ops import (
    AttentionMask,
    Batch,
    Compressor,
    Index,
    Norm,
    Normed,
    Ops,
    Plain,
    Projection,
    RopeAngles,
    SharedAttentionArgs,
    Source,
    Weight,
)
from longdraft.runtime.backends.scratch import IndexerSizes, LinearSizes, SharedAttentionSizes
from longdraft.runtime.backends.sizes import MAX_HEAD_SIZE, MAX_INDEX_FEATURES, MAX_SPAN_ROWS, ROW_ALIGNMENT
from longdraft.runtime.models.loading import Layer, Loader, StateSpec, loaded_type
from longdraft.runtime.models.rope import Rope
from longdraft.runtime.models.shape import Shape, aligned_size, size

if TYPE_CHECKING:
    from torch import Tensor

INDEXED_RATIO = 4  # these layers pool two blocks for each entry, and attend only to the entries that score best


@dataclass(frozen=True)
class CompressedKind:
    shape: Shape
    rope: Rope
    mask: AttentionMask
    ratio: int


@dataclass(frozen=True)
class WindowKeys:
    """Puts each row's one vector in the window."""

    kv: Projection
    norm: Norm
    angles: RopeAngles
    window: Tensor

    @classmethod
    def load(cls, loader: Loader, kind: CompressedKind) -> WindowKeys:
        shape, head = kind.shape, kind.shape.head_size
        ring = StateSpec(head, kind.mask.window + MAX_SPAN_ROWS, holds_a_step=True, is_ring=True, cached=True)
        kv = loader.matrix("attn_kv", head, shape.width), loader.rows("kv", head)
        norm = Norm(loader.vector("attn_kv_a_norm", head), shape.eps)
        return cls(kv, norm, loader.rotation(kind.rope), loader.memory("window", ring))

    def __call__(self, ops: Ops, batch: Batch) -> None:
        kv = self.kv[1]
        ops.per_head(batch, kv, kv.shape[1], kv, self.norm, self.angles)
        ops.remember(batch, kv, self.window)


@dataclass(frozen=True)
class _Pooling:
    projections: list[Weight]  # values and scores, into `inputs` side by side
    inputs: Tensor
    how: Compressor

    @classmethod
    def load(cls, loader: Loader, name: str, kind: CompressedKind, head: int) -> _Pooling:
        ratio, overlap = kind.ratio, 1 + (kind.ratio == INDEXED_RATIO)
        wide, ring = head * overlap, StateSpec(2 * head * overlap, ratio * overlap + MAX_SPAN_ROWS, is_ring=True)
        how = Compressor(
            ratio,
            overlap,
            loader.vector(f"{name}_ape", ratio, wide),
            Norm(loader.vector(f"{name}_norm", head), kind.shape.eps),
            loader.rotation(replace(kind.rope, block=ratio)),
            loader.memory(f"{name} rows", ring),
            loader.memory(f"{name} entries", StateSpec(head, positions_per_row=ratio, cached=True)),
        )
        projections = [loader.matrix(f"{name}_{part}", wide, kind.shape.width) for part in ("kv", "gate")]
        return cls(projections, loader.rows(name, 2 * wide), how)

    @property
    def targets(self) -> list[Projection]:
        return list(zip(self.projections, self.inputs.split(self.projections[0].rows, 1), strict=True))

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.compress(batch, self.inputs, self.how)
        ops.remember(batch, self.inputs, self.how.ring)


@dataclass(frozen=True)
class _Indexer:
    pooling: _Pooling
    q: Projection
    weights: Projection
    angles: RopeAngles
    index: Index

    @classmethod
    def load(cls, loader: Loader, kind: CompressedKind, rank: int) -> _Indexer:
        file = loader.file
        heads, head = size(file, "attention.indexer.head_count"), aligned_size(file, "attention.indexer.key_length")
        if heads * head > MAX_INDEX_FEATURES or not len(kind.rope.frequencies) <= head <= MAX_HEAD_SIZE:
            raise BadInput(
                f"{file.path} has {heads:,} indexer heads of {head:,}. A head must have "
                f"{len(kind.rope.frequencies)} to {MAX_HEAD_SIZE} features, "
                f"and all together at most {MAX_INDEX_FEATURES:,}."
            )
        pooling = _Pooling.load(loader, "indexer_compressor", kind, head)
        chosen = loader.rows("chosen entries", size(file, "attention.indexer.top_k"), integers=True)
        loader.expect(IndexerSizes(kind.ratio))
        return cls(
            pooling,
            (loader.matrix("indexer.attn_q_b", heads * head, rank), loader.rows("index q", heads * head)),
            (loader.matrix("indexer.proj", heads, kind.shape.width), loader.rows("index weights", heads)),
            loader.rotation(kind.rope),
            Index(pooling.how.entries, kind.ratio, chosen),
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        q = self.q[1]
        ops.per_head(batch, q, self.index.keys.shape[1], q, angles=self.angles)
        ops.choose_entries(batch, q, self.weights[1], self.index)


@dataclass(frozen=True)
class _Output:
    inverse_angles: RopeAngles
    head_size: int
    attended: Tensor
    groups: Projection
    attn_output_b: Projection

    @classmethod
    def load(cls, loader: Loader, kind: CompressedKind, out: Tensor) -> _Output:
        file, shape, columns = loader.file, kind.shape, kind.shape.heads * kind.shape.head_size
        groups, rank = size(file, "attention.output_group_count"), aligned_size(file, "attention.output_lora_rank")
        if columns % (groups * ROW_ALIGNMENT):
            raise BadInput(f"{file.path}: {columns:,} attention features cannot form {groups:,} groups evenly.")
        stack = loader.stored("attn_output_a", groups * rank, columns // groups).stacked(groups)
        loader.expect(LinearSizes(loaded_type(stack), columns // groups, groups))
        return cls(
            loader.rotation(kind.rope.backwards()),
            shape.head_size,
            loader.rows("attended", columns),
            (loader.weight(stack), loader.rows("grouped", groups * rank)),
            (loader.matrix("attn_output_b", shape.width, groups * rank), out),
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.per_head(batch, self.attended, self.head_size, self.attended, angles=self.inverse_angles)
        ops.linear_groups(batch, self.attended, *self.groups)
        ops.linear(batch, Plain(self.groups[1]), [self.attn_output_b])


@dataclass(frozen=True)
class CompressedAttention:
    source: Source
    q_a: Projection
    latent: Normed
    q: Projection
    q_norm: Norm
    keys: WindowKeys
    poolings: list[_Pooling]
    indexers: list[_Indexer]  # one or none
    how: SharedAttentionArgs
    output: _Output

    @classmethod
    def load(cls, loader: Loader, kind: CompressedKind, source: Source, out: Tensor) -> Layer:
        shape, rank = kind.shape, size(loader.file, "attention.q_lora_rank")
        keys, columns = WindowKeys.load(loader, kind), shape.heads * shape.head_size
        q_a = loader.matrix("attn_q_a", rank, shape.width), loader.rows("q latent", rank)
        poolings = [_Pooling.load(loader, "attn_compressor", kind, shape.head_size)] if kind.ratio else []
        indexers = [_Indexer.load(loader, kind, rank)] if kind.ratio == INDEXED_RATIO else []
        loader.expect(SharedAttentionSizes(shape.heads, shape.head_size))
        how = SharedAttentionArgs(
            loader.prefix.rstrip("."),
            loader.vector("attn_sinks", shape.heads),
            keys.window,
            kind.mask,
            poolings[0].how.entries if poolings else None,
            kind.ratio or 1,
            indexers[0].index.chosen if indexers else None,
        )
        return cls(
            source,
            q_a,
            Normed(q_a[1], loader.vector("attn_q_a_norm", rank), shape.eps),
            (loader.matrix("attn_q_b", columns, rank), loader.rows("q", columns)),
            Norm(loader.filled(shape.head_size, 1), shape.eps),
            keys,
            poolings + [indexer.pooling for indexer in indexers],
            indexers,
            how,
            _Output.load(loader, kind, out),
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        q, pooled = self.q[1], [target for pooling in self.poolings for target in pooling.targets]
        ops.linear(batch, self.source, [self.q_a, self.keys.kv, *pooled, *(each.weights for each in self.indexers)])
        ops.linear(batch, self.latent, [self.q, *(each.q for each in self.indexers)])
        ops.per_head(batch, q, self.output.head_size, q, self.q_norm, self.keys.angles)
        layers: list[Layer] = [self.keys, *self.poolings, *self.indexers]
        for layer in layers:
            layer(ops, batch)
        ops.attend_shared(batch, q, self.how, self.output.attended)
        self.output(ops, batch)
