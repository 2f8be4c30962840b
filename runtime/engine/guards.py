"""Checks every op's arguments before a back end sees them. Kernels take raw addresses and check nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from longdraft.runtime.backends.cache_types import FIRST_EXACT
from longdraft.runtime.backends.host_tensor import type_name
from longdraft.runtime.backends.ops import (
    AttentionArgs,
    AttentionMask,
    Batch,
    Candidates,
    Compressor,
    DeltaRule,
    Experts,
    Index,
    Lattice,
    Norm,
    Ops,
    Projection,
    Rescale,
    RopeAngles,
    Routing,
    RoutingRule,
    SamplerBuffers,
    SharedAttentionArgs,
    Source,
    StreamMix,
    Weight,
    vector_size,
)
from longdraft.runtime.backends.sampling_rule import DRAFT_WORDS, ID_BITS, OFFSET_WORDS, SETTINGS_WORDS, mask_words
from longdraft.runtime.backends.sizes import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_INDEX_FEATURES,
    MAX_SHARED_SIZE,
    MAX_SPAN_ROWS,
    MAX_USED_EXPERTS,
    PAGE,
    ROW_ALIGNMENT,
    STREAMS,
)
from longdraft.runtime.engine.checks import Check

if TYPE_CHECKING:
    from torch import Tensor


class GuardedOps:
    def __init__(self, ops: Ops, device: object) -> None:
        self._ops, self._device = ops, device
        self._layer = "input"  # named by the last op that had a weight
        self._router_source: Source | None = None  # the last `linear`'s, until any op but `route` follows it

    def _check(self, op: str, batch: Batch, layer: str | None = None) -> Check:
        self._layer = layer or self._layer
        if op != "route":
            self._router_source = None
        return Check(op, layer or f"after {self._layer}", self._device, batch)

    def embed(self, batch: Batch, table: Weight, out: Tensor, ids: Tensor | None = None) -> None:
        check = self._check("embed", batch, table.name)
        check.placed("table", *table.data)
        check.columns(table.columns, out=out)
        if ids is not None:
            check.matrix("ids", ids, 1, "int32")
        self._ops.embed(batch, table, out, ids)

    def rotation(
        self, batch: Batch, frequencies: Tensor, magnitude: float, out: RopeAngles, block: int = 1, offset: int = 0
    ) -> None:
        check = self._check("rotation", batch, "all layers")
        check.vector("frequencies", frequencies, None, "float64")
        check.rows(len(frequencies), cos=out.cos, sin=out.sin)
        self._ops.rotation(batch, frequencies, magnitude, out, block, offset)

    def linear(self, batch: Batch, source: Source, targets: Sequence[Projection], add: bool = False) -> None:
        for weight, out in targets:
            check = self._check("linear", batch, weight.name)
            check.weight(weight)
            check.source(source, weight.columns)
            check.columns(weight.rows, out=out)
        self._router_source = source
        self._ops.linear(batch, source, targets, add)

    def linear_groups(self, batch: Batch, x: Tensor, stack: Weight, out: Tensor) -> None:
        check = self._check("linear_groups", batch, stack.name)
        check.stack(stack, stack.count)
        check.holds(stack.count <= MAX_EXPERTS, "groups up to", MAX_EXPERTS, stack.count)
        for name, rows, run in (("x", x, stack.columns), ("out", out, stack.rows)):
            check.multiple(f"a group of {name}", run)
            check.rows(stack.count * run, "float32", **{name: rows})
        self._ops.linear_groups(batch, x, stack, out)

    def per_head(
        self,
        batch: Batch,
        x: Tensor,
        size: int,
        out: Tensor,
        norm: Norm | None = None,
        angles: RopeAngles | None = None,
    ) -> None:
        check = self._check("per_head", batch)
        check.multiple("a head size", size)
        check.multiple("x with a width", x.shape[-1], size)
        check.columns(x.shape[-1], x=x, out=out)
        check.head(size, angles, norm)
        self._ops.per_head(batch, x, size, out, norm, angles)

    def rescale(self, batch: Batch, x: Tensor, how: Rescale, out: Tensor) -> None:
        check = self._check("rescale", batch)
        check.columns(x.shape[-1], x=x, out=out)
        check.head(x.shape[-1], None, how.norm)
        if how.groups > 1 or how.centers:
            check.multiple("x with a width", x.shape[-1], how.groups * ROW_ALIGNMENT)
        if how.gate is not None:
            check.columns(x.shape[-1], gate=how.gate)
            check.holds(not how.add, "a gate or a sum", "but not both", "both")
        if how.gain is not None:
            check.vector("gain", how.gain, 1)
        if how.temperature:
            check.holds(how.temperature.period > 0, "a period of", "1 or more", how.temperature.period)
        self._ops.rescale(batch, x, how, out)

    def _cached(self, op: str, batch: Batch, k: Tensor, v: Tensor, how: AttentionArgs) -> Check:
        cache, check = how.cache, self._check(op, batch, how.cache.name)
        check.placed("cache", *cache.keys.data, *cache.values.data)
        check.rows(cache.heads * cache.head_size, k=k, v=v)
        check.rows(cache.head_size, cos=how.angles.cos)
        check.head(cache.head_size, how.angles, how.q_norm, how.k_norm)
        if exact := cache.exact:
            columns = 2 * cache.heads * cache.head_size
            check.multiple("a head size", cache.head_size)
            check.holds(how.mask.causal, "a mask that is", "causal", how.mask)
            check.rows(columns, "float16", fresh=exact.fresh)
            for name, memory, rows in (
                ("first", exact.first, FIRST_EXACT),
                ("ring", exact.ring, exact.tail + MAX_SPAN_ROWS),
            ):
                check.slot_memory(name, memory, rows, columns, "float16")
                check.holds(type_name(memory.dtype) == "float16", f"{name} of type", "float16", type_name(memory.dtype))
        return check

    def store(self, batch: Batch, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
        self._cached("store", batch, k, v, how)
        self._ops.store(batch, k, v, how)

    def attend(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, how: AttentionArgs, out: Tensor) -> None:
        check = self._cached("attend", batch, k, v, how)
        check.multiple("q with a width", q.shape[-1], k.shape[-1])
        check.rows(q.shape[-1], q=q, out=out)
        if how.sinks is not None:
            check.vector("sinks", how.sinks, q.shape[-1] // how.cache.head_size)
        self._ops.attend(batch, q, k, v, how, out)

    def _routing(self, check: Check, routing: Routing, count: int) -> None:
        used = routing.experts.shape[-1]
        check.holds(count <= MAX_EXPERTS, "experts up to", MAX_EXPERTS, count)
        check.holds(used <= min(count, MAX_USED_EXPERTS), "used experts up to", min(count, MAX_USED_EXPERTS), used)
        check.rows(used, "int32", experts=routing.experts)
        check.rows(used, weights=routing.weights)

    def route(self, batch: Batch, logits: Tensor, rule: RoutingRule, out: Routing) -> None:
        check, count = self._check("route", batch), logits.shape[-1]
        check.rows(count, logits=logits)
        self._routing(check, out, count)
        if rule.bias is not None:
            check.vector("bias", rule.bias, count)
        if rule.table is not None:
            check.vector("table", rule.table, None, "int32")
        check.multiple("a count of experts", count, rule.groups)
        eligible = count // rule.groups * min(rule.used_groups, rule.groups)
        check.holds(out.experts.shape[-1] <= eligible, "used experts up to", eligible, out.experts.shape[-1])
        if rule.expert_scales is not None:
            check.vector("expert scales", rule.expert_scales, count)
        self._ops.route(batch, logits, rule, out)

    def experts(self, batch: Batch, source: Source, routing: Routing, experts: Experts, out: Tensor, add: bool) -> None:
        gate, up, down = experts.gate, experts.up, experts.down
        follows_router = self._router_source is not None and self._router_source.x is source.x
        check = self._check("experts", batch, up.name)
        for weight in (gate, up, down):
            check.stack(weight, up.count)
        sizes = gate.rows, gate.columns, down.columns
        check.holds(sizes == (up.rows, up.columns, up.rows), "gate and down that fit", (up.rows, up.columns), sizes)
        check.source(source, up.columns)
        self._routing(check, routing, up.count)
        check.rows(down.rows, out=out)
        if experts.follows_router:
            check.holds(follows_router, "a source", "that the router has just read", "another")
        self._ops.experts(batch, source, routing, experts, out, add)

    def delta_rule(self, batch: Batch, x: Tensor, rule: DeltaRule, out: Tensor) -> None:
        check, values = self._check("delta_rule", batch, rule.name), rule.value_heads * rule.value_size
        check.multiple("a head size", rule.head_size)
        check.rows(rule.channels + 2 * rule.gates, x=x)
        check.rows(values, out=out)
        check.vector("conv_weights", rule.conv_weights, rule.steps * rule.channels)
        if rule.mamba:
            check.multiple("a value size", rule.value_size)
            check.vector("conv_bias", rule.mamba.conv_bias, rule.channels)
            check.vector("skip", rule.mamba.skip, rule.value_heads)
        check.vector("decay", rule.decay, rule.value_heads)
        check.vector("decay bias", rule.decay_bias, rule.value_heads)
        check.slot_memory("ring", rule.ring, rule.steps - 1 + MAX_SPAN_ROWS, x.shape[1])
        check.slot_memory("state", rule.state, 1, values * rule.head_size)
        self._ops.delta_rule(batch, x, rule, out)

    def short_convolution(self, batch: Batch, x: Tensor, weights: Tensor, ring: Tensor, out: Tensor) -> None:
        check, channels = self._check("short_convolution", batch), out.shape[-1]
        check.multiple("out with a width", channels)
        check.rows(channels, out=out)
        check.rows(3 * channels, x=x)
        check.vector("weights", weights, None)
        check.multiple("weights with a length", len(weights), channels)
        check.slot_memory("ring", ring, len(weights) // channels - 1 + MAX_SPAN_ROWS, 3 * channels)
        self._ops.short_convolution(batch, x, weights, ring, out)

    def dilated_convolution(
        self, batch: Batch, x: Tensor, weights: Tensor, dilation: int, ring: Tensor, out: Tensor
    ) -> None:
        check, channels = self._check("dilated_convolution", batch), x.shape[-1]
        check.multiple("x with a width", channels)
        check.rows(channels, x=x, out=out)
        check.vector("weights", weights, None)
        check.multiple("weights with a length", len(weights), channels)
        check.holds(dilation > 0, "a dilation of", "1 or more", dilation)
        check.slot_memory("ring", ring, (len(weights) // channels - 1) * dilation + MAX_SPAN_ROWS, channels)
        self._ops.dilated_convolution(batch, x, weights, dilation, ring, out)

    def _streams(self, op: str, batch: Batch, streams: Tensor, one: Tensor, mix: StreamMix | None = None) -> Check:
        check = self._check(op, batch)
        check.multiple("a stream with a width", one.shape[-1])
        check.rows(one.shape[-1], one=one)
        check.rows(STREAMS * one.shape[-1], streams=streams)
        if mix:
            whole = op == "spread_streams" or len(mix.scale) > 1
            count = STREAMS * (2 + STREAMS if whole else 1)
            check.rows(count, mixes=mix.mixes)
            check.vector("base", mix.base, count)
            check.vector("scale", mix.scale, 3 if whole else 1)
        return check

    def sum_gated_streams(self, batch: Batch, x: Tensor, gates: Tensor, out: Tensor) -> None:
        self._streams("sum_gated_streams", batch, x, out).rows(x.shape[-1], gates=gates)
        self._ops.sum_gated_streams(batch, x, gates, out)

    def add_to_streams(self, batch: Batch, y: Tensor, weights: Tensor, x: Tensor) -> None:
        self._streams("add_to_streams", batch, x, y).rows(STREAMS, weights=weights)
        self._ops.add_to_streams(batch, y, weights, x)

    def gate_by_match(self, batch: Batch, keys: Tensor, queries: Tensor, y: Tensor, out: Tensor) -> None:
        self._streams("gate_by_match", batch, out, y).rows(out.shape[-1], keys=keys, queries=queries)
        self._ops.gate_by_match(batch, keys, queries, y, out)

    def merge_streams(self, batch: Batch, x: Tensor, mix: StreamMix | None, out: Tensor) -> None:
        self._streams("merge_streams", batch, x, out, mix)
        self._ops.merge_streams(batch, x, mix, out)

    def spread_streams(self, batch: Batch, y: Tensor, mix: StreamMix, x: Tensor) -> None:
        self._streams("spread_streams", batch, x, y, mix)
        self._ops.spread_streams(batch, y, mix, x)

    def _shared_size(self, check: Check, name: str, vectors: Tensor, most: int = MAX_HEAD_SIZE) -> int:
        """Check the size of vectors that all heads read, and return it."""
        size = vector_size(vectors)
        check.multiple(f"{name} of a size", size)
        check.holds(size <= most, f"{name} of a size up to", most, size)
        return size

    def compress(self, batch: Batch, x: Tensor, how: Compressor) -> None:
        check = self._check("compress", batch)
        size = self._shared_size(check, "entries", how.entries)
        check.paged_memory("entries", how.entries, how.ratio, size)
        check.rows(2 * how.overlap * size, x=x)
        check.vector("ape", how.ape, how.reach * size)
        check.head(size, how.angles, how.norm)
        check.slot_memory("ring", how.ring, how.reach + MAX_SPAN_ROWS, x.shape[1])
        self._ops.compress(batch, x, how)

    def choose_entries(self, batch: Batch, q: Tensor, weights: Tensor, index: Index) -> None:
        check, heads = self._check("choose_entries", batch), weights.shape[-1]
        size = self._shared_size(check, "keys", index.keys)
        check.paged_memory("keys", index.keys, index.ratio, size)
        features = heads * size
        check.holds(features <= MAX_INDEX_FEATURES, "features up to", MAX_INDEX_FEATURES, features)
        check.rows(features, q=q)
        check.rows(heads, weights=weights)
        check.rows(index.chosen.shape[-1], "int32", chosen=index.chosen)
        self._ops.choose_entries(batch, q, weights, index)

    def attend_shared(self, batch: Batch, q: Tensor, how: SharedAttentionArgs, out: Tensor) -> None:
        check = self._check("attend_shared", batch, how.name)
        size = self._shared_size(check, "window", how.ring, MAX_SHARED_SIZE)
        if how.window is None:
            check.holds(how.mask == AttentionMask(0), "a mask with", "no window", how.mask)
        else:
            check.slot_memory("window", how.window, how.mask.window + batch.width, size, "float16")
        check.multiple("a value size", how.value_size)
        check.vector("sinks", how.sinks, None)
        check.multiple("a key size", how.key_size)
        check.rows(len(how.sinks) * how.key_size, q=q)
        check.columns(len(how.sinks) * how.value_size, out=out)
        check.multiple("a page with a length", PAGE // how.ratio, how.block)
        if how.entries is not None:
            check.paged_memory("entries", how.entries, how.ratio, size, may_be_q8=how.window is None)
            check.holds(how.entries.dtype == how.ring.dtype, "entries of type", how.ring.dtype, how.entries.dtype)
        if how.chosen is not None:
            check.rows(how.chosen.shape[-1], "int32", chosen=how.chosen)
        self._ops.attend_shared(batch, q, how, out)

    def scatter(self, batch: Batch, x: Tensor, columns: Tensor, out: Tensor) -> None:
        check = self._check("scatter", batch)
        check.vector("columns", columns, None, "int32")
        check.rows(len(columns), x=x)
        check.rows(out.shape[-1], out=out)
        self._ops.scatter(batch, x, columns, out)

    def remember(self, batch: Batch, x: Tensor, ring: Tensor) -> None:
        check = self._check("remember", batch)
        check.multiple("x with a width", x.shape[-1])
        check.columns(x.shape[-1], x=x)
        check.slot_memory("ring", ring, MAX_SPAN_ROWS, x.shape[1], "float16")
        self._ops.remember(batch, x, ring)

    def store_entries(self, batch: Batch, x: Tensor, entries: Tensor) -> None:
        check = self._check("store_entries", batch)
        size = self._shared_size(check, "entries", entries, MAX_SHARED_SIZE)
        check.paged_memory("entries", entries, 1, size, may_be_q8=True)
        check.rows(size, x=x)
        self._ops.store_entries(batch, x, entries)

    def take_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        self._check("take_rows", batch).columns(out.shape[-1], x=x, out=out)
        self._ops.take_rows(batch, x, out)

    def span_convolution(self, batch: Batch, x: Tensor, coefficients: Tensor, base: Tensor, out: Tensor) -> None:
        check, columns = self._check("span_convolution", batch), x.shape[-1]
        check.multiple("a row", columns)
        check.columns(columns, x=x, out=out)
        check.vector("base", base, None)
        check.multiple("a base with a length", len(base), columns)
        check.rows(coefficients.shape[-1], coefficients=coefficients)
        group, rest = divmod(len(base), coefficients.shape[1])
        is_even = group and not rest and not columns % group and not (group % ROW_ALIGNMENT and ROW_ALIGNMENT % group)
        check.holds(bool(is_even), "groups of columns that are a divisor or a multiple of", ROW_ALIGNMENT, group)
        self._ops.span_convolution(batch, x, coefficients, base, out)

    def top_candidates(self, batch: Batch, logits: Tensor, out: Candidates) -> None:
        check = self._check("top_candidates", batch)
        check.rows(logits.shape[-1], logits=logits)
        check.holds(logits.shape[1] <= 1 << ID_BITS, "a vocabulary of at most", 1 << ID_BITS, logits.shape[1])
        check.candidates(out, logits.shape[1])
        self._ops.top_candidates(batch, logits, out)

    def attend_candidates(self, batch: Batch, qkv: Tensor, bias: Tensor, count: int, heads: int, out: Tensor) -> None:
        check = self._check("attend_candidates", batch)
        check.multiple("a row", out.shape[-1], count * heads * ROW_ALIGNMENT)
        check.rows(out.shape[-1], out=out)
        check.rows(3 * out.shape[1], qkv=qkv)
        check.vector("bias", bias, heads * (math.isqrt(len(bias) // heads) // count * count) ** 2)
        self._ops.attend_candidates(batch, qkv, bias, count, heads, out)

    def score_candidates(self, batch: Batch, how: Lattice, logits: Tensor) -> None:
        check, rank = self._check("score_candidates", batch), how.first.shape[-1]
        check.rows(logits.shape[-1], logits=logits)
        check.candidates(how.candidates, logits.shape[1])
        check.multiple("a vector", rank)
        check.rows(rank, first=how.first, gate=how.first if how.gate is None else how.gate)
        check.rows(rank * how.candidates.ids.shape[1], outgoing=how.outgoing, incoming=how.incoming)
        self._ops.score_candidates(batch, how, logits)

    def sample(self, batch: Batch, logits: Tensor, how: SamplerBuffers, picks: Tensor) -> None:
        check = self._check("sample", batch, "output")
        check.rows(logits.shape[-1], logits=logits)
        check.holds(logits.shape[1] <= 1 << ID_BITS, "a vocabulary of at most", 1 << ID_BITS, logits.shape[1])
        check.slot_words("history", how.history, how.history.shape[-1])
        check.slot_words("settings", how.settings, SETTINGS_WORDS)
        check.matrix("picks", picks, 2, "int32")
        check.matrix("masks", how.masks, mask_words(logits.shape[1]), "int32")
        check.matrix("logit_offsets", how.logit_offsets, OFFSET_WORDS, "int32")
        self._ops.sample(batch, logits, how, picks)

    def extend(self, batch: Batch, picks: Tensor, confidence: Tensor | None, history: Tensor, drafts: Tensor) -> None:
        check = self._check("extend", batch, "output")
        check.matrix("picks", picks, 2, "int32")
        if confidence is not None:
            check.rows(1, confidence=confidence)
        check.slot_words("history", history, history.shape[-1])
        check.matrix("drafts", drafts, DRAFT_WORDS, "int32", batch.shape.spans)
        self._ops.extend(batch, picks, confidence, history, drafts)
