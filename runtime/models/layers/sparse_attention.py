"""Qwen4's sparse attention. An indexer scores blocks of tokens by their mean key, and a row attends to the best blocks.

Each KV head has a paged matrix with one vector for each token: its value, and then its key.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import (
    AttentionMask,
    Batch,
    Compressor,
    Index,
    Norm,
    Ops,
    Projection,
    RopeAngles,
    SharedAttentionArgs,
    SigmoidGated,
    Source,
    Weight,
)
from longdraft.runtime.backends.scratch import IndexerSizes, SharedAttentionSizes
from longdraft.runtime.backends.sizes import MAX_HEAD_SIZE, MAX_INDEX_FEATURES, MAX_SHARED_SIZE, MAX_SPAN_ROWS, PAGE
from longdraft.runtime.models.layers.attention import AttentionKind
from longdraft.runtime.models.layers.basic import Linear
from longdraft.runtime.models.layers.latent_attention import NO_SINK
from longdraft.runtime.models.loading import Loader, StateSpec
from longdraft.runtime.models.rope import Rope
from longdraft.runtime.models.shape import aligned_size, of_layer, size

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SparseKind:
    attention: AttentionKind
    indexer: AttentionKind
    block: int  # tokens
    kept_blocks: int

    @classmethod
    def read(cls, file: ModelFile, attention: AttentionKind, layer: int) -> SparseKind:
        heads, head_size = (
            size(file, "attention.indexer.head_count"),
            aligned_size(file, "attention.indexer.key_length"),
        )
        if heads * head_size > MAX_INDEX_FEATURES or not attention.shape.rope_dims <= head_size <= MAX_HEAD_SIZE:
            raise BadInput(
                f"{file.path} has {heads:,} indexer heads of {head_size:,}. A head must have "
                f"{attention.shape.rope_dims} to {MAX_HEAD_SIZE} features, "
                f"and all together at most {MAX_INDEX_FEATURES:,}."
            )
        if 2 * aligned_size(file, "attention.key_length") > MAX_SHARED_SIZE:
            raise BadInput(f"{file.path}: a head of sparse attention can have {MAX_SHARED_SIZE // 2} features at most.")
        block, budget = of_layer(file, "attention.compress_ratios", layer), size(file, "attention.indexer.top_k")
        if block < 2 or PAGE % block or budget % block:
            raise BadInput(
                f"{file.path} gives layer {layer} the compress ratio {block:,}. "
                f"It must be above 1, and divide both {PAGE} and the indexer's {budget:,} tokens."
            )
        shape = replace(attention.shape, heads=heads, kv_heads=1, head_size=head_size)
        return cls(attention, replace(attention, shape=shape, rope=Rope.read(file, shape)), block, budget // block)


def _norm(loader: Loader, kind: AttentionKind, name: str) -> Norm:
    norm = kind.norm(loader, name)
    assert norm
    return norm


@dataclass(frozen=True)
class _KvHead:
    value: Weight
    key: Weight
    vectors: Tensor
    entries: Tensor


@dataclass(frozen=True)
class SparseKeys:
    """Fills the cache, and the indexer's keys."""

    source: Source
    heads: list[_KvHead]
    norm: Norm
    angles: RopeAngles
    index_key: Weight
    pooled: Tensor  # the indexer's key, and then scores of zero, which make the pooling a mean
    pooling: Compressor
    others: list[Projection]  # that read the same source

    @classmethod
    def load(cls, loader: Loader, kind: SparseKind, source: Source) -> SparseKeys:
        shape, index_size = kind.attention.shape, kind.indexer.shape.head_size
        head_size = shape.head_size
        keys, values = (kind.attention.stored(loader, which).split([head_size] * shape.kv_heads) for which in "kv")
        heads = [
            _KvHead(
                loader.weight(value),
                loader.weight(key.picked(head_size, kind.attention.order)),
                loader.rows(f"value and key {head}", 2 * head_size),
                loader.memory(f"head {head}", StateSpec(2 * head_size, positions_per_row=1, cached=True)),
            )
            for head, (key, value) in enumerate(zip(keys, values, strict=True))
        ]
        pooling = Compressor(
            kind.block,
            1,
            loader.filled(kind.block * index_size, 0),
            _norm(loader, kind.indexer, "indexer.k_norm"),
            loader.rotation(replace(kind.indexer.rope, block=kind.block)),
            loader.memory("indexer rows", StateSpec(2 * index_size, kind.block + MAX_SPAN_ROWS, is_ring=True)),
            loader.memory("indexer entries", StateSpec(index_size, positions_per_row=kind.block, cached=True)),
        )
        index_key = loader.stored("indexer.k_proj", index_size, shape.width).picked(index_size, kind.indexer.order)
        return cls(
            source,
            heads,
            _norm(loader, kind.attention, "attn_k_norm"),
            loader.rotation(kind.attention.rope),
            loader.weight(index_key),
            loader.rows("index key and zeros", 2 * index_size),
            pooling,
            [],
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        head_size = len(self.norm.scale)
        targets = [*self.others, (self.index_key, self.pooled[:, : self.index_key.rows])]
        for head in self.heads:
            targets += [(head.value, head.vectors[:, :head_size]), (head.key, head.vectors[:, head_size:])]
        ops.linear(batch, self.source, targets)
        for head in self.heads:
            key = head.vectors[:, head_size:]
            ops.per_head(batch, key, head_size, key, self.norm, self.angles)
            ops.store_entries(batch, head.vectors, head.entries)
        ops.compress(batch, self.pooled, self.pooling)
        ops.remember(batch, self.pooled, self.pooling.ring)


@dataclass(frozen=True)
class _Indexer:
    q: Projection
    norm: Norm
    angles: RopeAngles
    head_weights: Tensor
    index: Index

    @classmethod
    def load(cls, loader: Loader, kind: SparseKind, keys: Tensor) -> _Indexer:
        shape = kind.indexer.shape
        q = loader.stored("indexer.q_proj", shape.heads * shape.head_size, shape.width)
        loader.expect(IndexerSizes(kind.block))
        return cls(
            (loader.weight(q.picked(shape.head_size, kind.indexer.order)), loader.rows("index q", q.rows)),
            _norm(loader, kind.indexer, "indexer.q_norm"),
            loader.rotation(kind.indexer.rope),
            loader.rows("ones", shape.heads, fill=1),
            Index(keys, kind.block, loader.rows("chosen entries", kind.kept_blocks, integers=True)),
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        q = self.q[1]
        ops.per_head(batch, q, len(self.norm.scale), q, self.norm, self.angles)
        ops.choose_entries(batch, q, self.head_weights, self.index)


@dataclass(frozen=True)
class SparseAttention:
    keys: SparseKeys
    indexer: _Indexer
    q_norm: Norm
    groups: list[tuple[Tensor, SharedAttentionArgs]]  # the queries of each KV head, and how they attend
    output: Linear

    @classmethod
    def load(cls, loader: Loader, kind: SparseKind, source: Source, out: Tensor) -> SparseAttention:
        attention, shape, keys = kind.attention, kind.attention.shape, SparseKeys.load(loader, kind, source)
        head_size, sharing, columns = shape.head_size, shape.heads // shape.kv_heads, shape.heads * shape.head_size
        indexer = _Indexer.load(loader, kind, keys.pooling.entries)
        gate = attention.projection(loader, "q", tuple(range(head_size, 2 * head_size)), "gate")
        queries = [
            (loader.weight(rows.picked(2 * head_size, attention.order)), loader.rows(f"q {head}", sharing * head_size))
            for head, rows in enumerate(attention.stored(loader, "q").split([2 * sharing * head_size] * shape.kv_heads))
        ]
        how = SharedAttentionArgs(
            loader.prefix.rstrip("."),
            loader.filled(sharing, NO_SINK),
            None,
            AttentionMask(0),
            chosen=indexer.index.chosen,
            key_only=head_size,
            value_only=head_size,
            block=kind.block,
        )
        loader.expect(SharedAttentionSizes(sharing, head_size))
        result = SigmoidGated(loader.rows("attended", columns), gate[1])
        return cls(
            replace(keys, others=[*queries, gate, indexer.q]),
            indexer,
            _norm(loader, attention, "attn_q_norm"),
            [(q, replace(how, entries=head.entries)) for (_, q), head in zip(queries, keys.heads, strict=True)],
            Linear(result, [(loader.matrix("attn_output", shape.width, columns), out)]),
        )

    def __call__(self, ops: Ops, batch: Batch) -> None:
        self.keys(ops, batch)
        self.indexer(ops, batch)
        for head, (q, how) in enumerate(self.groups):
            columns = q.shape[1]
            ops.per_head(batch, q, how.key_size, q, self.q_norm, self.keys.angles)
            ops.attend_shared(batch, q, how, self.output.source.x[:, head * columns : (head + 1) * columns])
        self.output(ops, batch)
