"""Gemma 4's assistant: a small model that has only queries, and attends to two of the target's layers.

The head fills a cache of its own for those two layers, from the target's residuals and with the target's weights. So it
can run on any device. As with every head, the row of position t holds what the target computed at t - 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import AttentionMask, Batch, Norm, Ops, Plain, Rescale, RopeAngles
from longdraft.runtime.backends.scratch import AttentionSizes
from longdraft.runtime.models.gemma import Gemma3, Gemma4
from longdraft.runtime.models.heads.draft_head import DraftHead, HeadSteps
from longdraft.runtime.models.layers.attention import AttentionKind, KeysAndValues
from longdraft.runtime.models.layers.basic import Embedding, Linear, Rescaled, TakeRows
from longdraft.runtime.models.loading import BatchKind, Layer, Loader, PlacedLayer
from longdraft.runtime.models.model import Model, Taps
from longdraft.runtime.models.shape import Shape, of_layer

if TYPE_CHECKING:
    from torch import Tensor

_WINDOWED, _GLOBAL, _LAST_RESIDUAL = range(3)  # the parts of the taps


class _Backbone(Gemma3):
    spared = ("masked_embd_",)  # they only speed up the output layer
    ignored_keys = ("rope.", "attention.shared_kv_layers")  # every layer attends to the target's keys, with its RoPE

    def read_shape(self, file: ModelFile) -> Shape:
        return Shape.read(file, kv_heads=1)


@dataclass(frozen=True)
class _CopyPart:
    """Copies between a buffer and one of the equal runs of columns of a wider one."""

    x: Tensor
    out: Tensor
    part: int
    norm: Norm | None = None

    def __call__(self, ops: Ops, batch: Batch) -> None:
        width = min(self.x.shape[1], self.out.shape[1])
        x, out = (each if each.shape[1] == width else each.split(width, 1)[self.part] for each in (self.x, self.out))
        ops.per_head(batch, x, width, out, self.norm)


@dataclass(frozen=True)
class _AnchoredAttention:
    """Every guess of a draft attends from the draft's first position, and adds nothing to the cache."""

    anchors: Batch
    frequencies: Tensor
    magnitude: float
    q: Tensor
    q_norm: Norm | None
    one_step: RopeAngles  # the keys stand one position late, so the queries must too
    last: KeysAndValues  # the anchor's row, which `attend` stores again
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        anchors, last = replace(self.anchors, shape=batch.shape), self.last
        ops.per_head(batch, self.q, last.how.cache.head_size, self.q, self.q_norm, self.one_step)
        ops.rotation(anchors, self.frequencies, self.magnitude, last.how.angles)
        ops.attend(last.paged(anchors), self.q, last.k, last.v, last.how, self.out)


@dataclass(frozen=True, eq=False, kw_only=True)
class GemmaAssistant(DraftHead):
    """Its taps are the target's last windowed and last global layer that make keys, and then its last residual."""

    architecture: _Backbone
    shift = 1

    @classmethod
    def attach(cls, file: ModelFile, target: Model) -> GemmaAssistant:
        head, theirs = cls(file=file, architecture=_Backbone(file), target=target), target.architecture
        if not isinstance(theirs, Gemma4) or len(theirs.last_kv_layers) < 2:
            raise head.misfit("it needs a Gemma 4 with both windowed and global layers")
        head = replace(head, taps=Taps((theirs.last_kv_layers[True], theirs.last_kv_layers[False], target.layers)))
        head.check_fit(of_layer(file, "embedding_length_out", 0))
        head.account_for_file()
        return head

    def steps(self, loader: Loader) -> HeadSteps:
        own, theirs, short = self.architecture, self.target.architecture, loader.short()
        width, taps = theirs.shape.width, self.tapped(loader)
        borrowed, tapped = loader.under("", self.target.file), loader.rows("tapped", width)
        follow: list[Layer] = []
        begin: list[PlacedLayer] = []
        for part, index in zip((_WINDOWED, _GLOBAL), self.taps.units, strict=False):
            place = borrowed.under(f"blk.{index}.")
            fill = KeysAndValues.load(place, self._kind(part), theirs.normed(place, "attn_norm", tapped))
            last = self._last_row(short, part)
            follow += [_CopyPart(taps, tapped, part), fill]
            begin += [TakeRows(fill.k, last.k), TakeRows(fill.v, last.v)]
        follow.append(
            _CopyPart(taps, tapped, _LAST_RESIDUAL, Norm(borrowed.vector("output_norm", width), theirs.shape.eps))
        )

        state, embedded, joined = (
            short.rows("state", width),
            short.rows("embedded", width),
            short.rows("joined", 2 * width),
        )
        x = own.residual(short)
        link: list[PlacedLayer] = [
            Embedding(theirs.table(borrowed.short(), "token_embd"), embedded),
            Rescaled(embedded, Rescale(factor=math.sqrt(width)), embedded),
            _CopyPart(embedded, joined, 0),
            _CopyPart(state, joined, 1),
            Linear(Plain(joined), [(short.matrix("nextn.pre_projection", own.shape.width, 2 * width), x)]),
        ]
        for index in range(own.shape.layers):
            link += self._block(short.under(f"blk.{index}."), index)
        next_state = short.matrix("nextn.post_projection", width, own.shape.width), state
        link += [
            Linear(own.normed(short, "output_norm", x), [next_state]),
            *own.head(short, own.final_norm, own.output(short)),
        ]
        return HeadSteps(follow, [*begin, TakeRows(tapped, state)], link)

    def _kind(self, part: int) -> AttentionKind:
        """The query's own position is not in the target's cache yet, so the window has one key less."""
        theirs, index = self.target.architecture, self.taps.units[part]
        assert isinstance(theirs, Gemma4)
        kind = theirs.attention_of(index)
        return replace(kind, kv_owner=f"blk.{index}.", mask=AttentionMask(kind.mask.window - 1, first=1))

    def _last_row(self, loader: Loader, part: int) -> KeysAndValues:
        source = Plain(self.architecture.residual(loader))
        return KeysAndValues.load(loader.under("", self.target.file), self._kind(part), source)

    def _block(self, loader: Loader, index: int) -> list[PlacedLayer]:
        own, part = self.architecture, _WINDOWED if self.architecture.window(index) else _GLOBAL
        kind = self._kind(part)
        kind = replace(kind, shape=replace(kind.shape, width=own.shape.width, heads=own.shape.heads))
        shape, queries = kind.shape, kind.projection(loader, "q", kind.order, "q")
        if shape.heads % shape.kv_heads:
            raise self.misfit(f"its {shape.heads} query heads cannot share {shape.kv_heads} key heads evenly")
        loader.expect(AttentionSizes(shape.heads, shape.kv_heads, shape.head_size))
        attention = _AnchoredAttention(
            loader.batch(BatchKind.BLOCK),
            loader.constant(np.array(kind.rope.frequencies)),
            kind.rope.magnitude,
            queries[1],
            kind.norm(loader, "attn_q_norm", kind.score_gain),
            loader.rotation(kind.rope.one_step()),
            self._last_row(loader, part),
            loader.rows("attended", shape.heads * shape.head_size),
        )
        output = loader.matrix("attn_output", shape.width, shape.heads * shape.head_size), own.result(loader)
        return [
            Linear(own.normed(loader, "attn_norm", own.residual(loader)), [queries]),
            attention,
            Linear(Plain(attention.out), [output]),
            own.add_result(loader, "post_attention_norm"),
            *own.feed_forward(loader, index),
            own.add_result(loader, "post_ffw_norm", loader.vector("layer_output_scale", 1)),
        ]
