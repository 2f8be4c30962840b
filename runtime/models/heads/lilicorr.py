"""LiLiCorr's scorer: a small transformer over all candidates of a block, which gives each of them two unit vectors.

A row of the block holds its candidates side by side. So a matrix is applied to one candidate of all rows at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tensors import ZeroPadded
from longdraft.runtime.backends.ops import (
    FEATURES,
    Batch,
    CandidateFeatures,
    Candidates,
    Glu,
    Lattice,
    Norm,
    Normed,
    Ops,
    Plain,
    Rescale,
    Weight,
)
from longdraft.runtime.backends.sizes import MAX_HEAD_SIZE, ROW_ALIGNMENT
from longdraft.runtime.models.heads.candidates import EmbedEach, FindCandidates, candidate_buffers, candidate_count
from longdraft.runtime.models.layers.basic import Copy, HeadNorm, Linear
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.shape import Shape, size

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _EachCandidate:
    """Multiplies each candidate's columns of x by a matrix, after a norm or a SiLU."""

    x: Tensor
    weights: list[Weight]  # for each candidate
    out: Tensor
    add: bool = False
    norm: Norm | None = None
    ones: Tensor | None = None  # for a SiLU. No op has a plain one, so it is SwiGLU with up = 1.

    def __call__(self, ops: Ops, batch: Batch) -> None:
        parts = self.x.split(self.weights[0].columns, 1), self.out.split(self.weights[0].rows, 1)
        for weight, x, out in zip(self.weights, *parts, strict=True):
            source = Plain(x) if self.ones is None else Glu(self.ones, x)
            ops.linear(
                batch, Normed(x, self.norm.scale, self.norm.eps) if self.norm else source, [(weight, out)], self.add
            )


@dataclass(frozen=True)
class _Repeat:
    """Gives each candidate a copy of its row's vector."""

    x: Tensor
    out: Tensor
    add: bool = False

    def __call__(self, ops: Ops, batch: Batch) -> None:
        for out in self.out.split(self.x.shape[1], 1):
            ops.rescale(batch, self.x, Rescale(add=self.add), out)


@dataclass(frozen=True)
class _Attend:
    qkv: Tensor
    bias: Tensor
    count: int
    heads: int
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.attend_candidates(batch, self.qkv, self.bias, self.count, self.heads, self.out)


@dataclass(frozen=True)
class _WithAnchor:
    """Gives each candidate its normed state, the anchor's state, and their product, side by side."""

    x: Tensor
    norm: Norm
    anchor: Tensor
    zeros: Tensor
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        width = self.anchor.shape[1]
        for x, joined in zip(self.x.split(width, 1), self.out.split(3 * width, 1), strict=True):
            own, anchor, product = joined.split(width, 1)
            ops.per_head(batch, x, width, own, self.norm)
            ops.per_head(batch, self.anchor, width, anchor)
            ops.span_convolution(batch, own, self.anchor, self.zeros, product)  # with one tap, this is a product


class Scorer:
    """Its transformer's layers are numbered after the backbone's. One more such block holds the features' MLP."""

    def __init__(self, loader: Loader, backbone: Shape, vocabulary: int) -> None:
        file = loader.file
        self._loader, self._own, self._backbone = loader, loader.under("lilicorr."), backbone
        self._count = candidate_count(file, "lilicorr.candidate_topk", vocabulary)
        keys = "hidden_size", "num_heads", "num_layers", "factor_dim", "mlp_hidden_size"
        sizes = [file.value(f"lilicorr.{key}", int) for key in keys]
        self._width, self._heads, self._layers, self._rank, self._hidden = sizes
        self._slots = size(file, "block_size") - 1
        if min(sizes) < 1 or self._width % (self._heads * ROW_ALIGNMENT) or (self._rank | self._hidden) % ROW_ALIGNMENT:
            raise BadInput(
                f"{file.path} has a scorer with the sizes {dict(zip(keys, sizes, strict=True))}. A head's size, "
                f"factor_dim and mlp_hidden_size must be multiples of {ROW_ALIGNMENT}."
            )
        if self._width > self._heads * MAX_HEAD_SIZE:
            raise BadInput(f"{file.path} has a scorer whose heads are larger than the limit of {MAX_HEAD_SIZE}.")

    def load(self, embedding: Weight, states: Normed, context: Normed, logits: Tensor) -> tuple[list[Layer], Lattice]:
        """The layers that fill the lattice. In each row, `context` is the target's state before the anchor."""
        x = self._side_by_side("candidates' states", self._width)
        layers, candidates = self._inputs(embedding, states, logits, x)
        for index in range(self._layers):
            layers += self._block(index, x)
        last_layers, lattice = self._vectors(context, candidates, x)
        return layers + last_layers, lattice

    def _inputs(self, embedding: Weight, states: Normed, logits: Tensor, x: Tensor) -> tuple[list[Layer], Candidates]:
        """A candidate starts as the sum of its token, its row's state and slot, its rank, and its features."""
        own, width, model_width = self._own, self._width, self._backbone.width
        mlp = self._loader.under(f"blk.{self._backbone.layers + self._layers}.")
        norm = mlp.vector("ffn_norm", FEATURES), mlp.vector("ffn_norm.bias", FEATURES)
        features = CandidateFeatures(*norm, self._side_by_side("features", ROW_ALIGNMENT))
        candidates, of_row = candidate_buffers(own, self._count, features), own.rows("slot state", width)
        layers: list[Layer] = [FindCandidates(logits, candidates)]
        if width == model_width:
            layers.append(EmbedEach(embedding, candidates.ids, x))
        else:
            tokens = self._side_by_side("candidates' embeddings", model_width)
            projection = self._matrix(own, "token_proj", width, model_width)
            layers += [EmbedEach(embedding, candidates.ids, tokens), _EachCandidate(tokens, projection, x)]
        padded = ZeroPadded.of(mlp.stored("ffn_up", width, FEATURES), ROW_ALIGNMENT)
        up, hidden = mlp.weight(padded, mlp.vector("ffn_up.bias", width)), self._side_by_side("scorer hidden", width)
        return [
            *layers,
            EmbedEach(own.matrix("slot_embedding", self._slots, width), candidates.slots, of_row),
            Linear(states, [(own.matrix("pass_hidden_proj", width, model_width, biased=True), of_row)], add=True),
            _Repeat(of_row, x, add=True),
            _EachCandidate(features.out, [up] * self._count, hidden),
            _EachCandidate(hidden, self._with_rank_embeddings(mlp), x, add=True, ones=self._ones(width)),
        ], candidates

    def _with_rank_embeddings(self, mlp: Loader) -> list[Weight]:
        """The features' second matrix, with each candidate's rank embedding added to its bias."""
        width, ranks = self._width, self._own.stored("rank_embedding", self._count, self._width)
        self._own.vector("rank_embedding", self._count, width)  # so that the tensor counts as used

        def bias(rank: int) -> Tensor:
            return mlp.vector("ffn_down.bias", width, arrange=lambda x: x + ranks.read_floats()[rank])

        return [mlp.weight(mlp.stored("ffn_down", width, width), bias(rank)) for rank in range(self._count)]

    def _block(self, index: int, x: Tensor) -> list[Layer]:
        block, width = self._loader.under(f"blk.{self._backbone.layers + index}."), self._width
        qkv, attended = self._side_by_side("scorer qkv", 3 * width), self._side_by_side("scorer attended", width)
        hidden, nodes = self._side_by_side("scorer hidden", self._hidden), self._slots * self._count
        projection = self._matrix(self._own, f"layers.{index}.attn.in_proj", 3 * width, width)
        bias = self._own.vector("attention_bias.bias", self._heads, nodes, nodes)
        up, down = (
            self._matrix(block, "ffn_up", self._hidden, width),
            self._matrix(block, "ffn_down", width, self._hidden),
        )
        return [
            _EachCandidate(x, projection, qkv, norm=self._norm(block, "attn_norm")),
            _Attend(qkv, bias, self._count, self._heads, attended),
            _EachCandidate(attended, self._matrix(block, "attn_output", width, width), x, add=True),
            _EachCandidate(x, up, hidden, norm=self._norm(block, "ffn_norm")),
            _EachCandidate(hidden, down, x, add=True, ones=self._ones(self._hidden)),
        ]

    def _vectors(self, context: Normed, candidates: Candidates, x: Tensor) -> tuple[list[Layer], Lattice]:
        own, width, rank, ones = self._own, self._width, self._rank, self._ones(self._width)
        anchor, first = own.rows("anchor state", width), own.rows("anchor", rank)
        joined, hidden = self._side_by_side("scorer qkv", 3 * width), self._side_by_side("scorer hidden", width)
        outgoing, incoming = self._side_by_side("outgoing", rank), self._side_by_side("incoming", rank)
        eps, scale = (own.file.value(f"lilicorr.{key}", float) for key in ("vector_eps", "logit_scale"))
        # An RMS norm over the root of the length gives a unit vector.
        unit, scaled = (Norm(own.filled(rank, each / math.sqrt(rank)), eps**2 / rank) for each in (1, scale))
        return [
            Linear(context, [(own.matrix("context_proj", width, self._backbone.width, biased=True), anchor)]),
            Copy(anchor, anchor, self._norm(own, "anchor_norm")),
            Linear(Plain(anchor), [(own.matrix("anchor_out_head", rank, width, biased=True), first)]),
            _WithAnchor(x, self._norm(own, "output_norm"), anchor, own.filled(width, 0), joined),
            _EachCandidate(joined, self._matrix(own, "factor_input_proj", width, 3 * width), hidden),
            _EachCandidate(hidden, self._matrix(own, "out_head", rank, width), outgoing, ones=ones),
            _EachCandidate(hidden, self._matrix(own, "in_head", rank, width), incoming, ones=ones),
            HeadNorm(first, unit),
            HeadNorm(outgoing, unit),
            HeadNorm(incoming, scaled),
        ], Lattice(candidates, first, outgoing, incoming)

    def _matrix(self, loader: Loader, name: str, rows: int, columns: int) -> list[Weight]:
        return [loader.matrix(name, rows, columns, biased=True)] * self._count

    def _norm(self, loader: Loader, name: str) -> Norm:
        return Norm(loader.vector(name, self._width), self._backbone.eps)

    def _side_by_side(self, name: str, columns: int) -> Tensor:
        return self._own.rows(name, self._count * columns)

    def _ones(self, columns: int) -> Tensor:
        return self._own.rows("ones", columns, fill=1)
