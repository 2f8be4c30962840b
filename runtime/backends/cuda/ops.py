"""Each op as launches of Triton kernels. Grids cover the batch's width, and programs past the live rows return."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton import next_power_of_2

from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.backends.cuda import (
    attention,
    compressed,
    delta_rule,
    extend_drafts,
    integer_matmul,
    lattice,
    layout,
    matmul,
    rows,
    sample,
    softmax,
    streams,
)
from longdraft.runtime.backends.cuda.cache import CacheFormat
from longdraft.runtime.backends.cuda.expert_products import ExpertProducts
from longdraft.runtime.backends.cuda.launcher import Launcher, head_sizes, norm_of, strided, whole_row
from longdraft.runtime.backends.cuda.packing import Format
from longdraft.runtime.backends.cuda.panels import PanelFormat
from longdraft.runtime.backends.cuda.products import Products, has_panels
from longdraft.runtime.backends.cuda.routing import route
from longdraft.runtime.backends.cuda.tiles import (
    COPY_BLOCK,
    LOGIT_CHUNK,
    MAX_REGISTERS,
    QUERIES,
    SHARED_SPLITS,
    STATE_VALUES,
    Tiles,
    attention_programs,
    attention_splits,
    scoring_programs,
)
from longdraft.runtime.backends.ops import (
    AttentionArgs,
    Batch,
    Candidates,
    Compressor,
    DeltaRule,
    ExpertCall,
    Experts,
    Glu,
    Index,
    KvCache,
    Lattice,
    Norm,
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
)
from longdraft.runtime.backends.scratch import convolved, entry_scores
from longdraft.runtime.backends.sizes import STREAMS, ceil_div
from longdraft.runtime.backends.workspace import Workspace


def _formats(cache: KvCache) -> tuple[CacheFormat, CacheFormat]:
    return CacheFormat.of(cache.keys.type, cache.head_size), CacheFormat.of(cache.values.type, cache.head_size)


def _exact_copies(cache: KvCache) -> attention.ExactCopies | None:
    return attention.ExactCopies(cache.exact.first, cache.exact.ring, cache.exact.fresh) if cache.exact else None


def _mix(mix: StreamMix | None) -> tuple[object, ...]:
    return (*strided(mix.mixes), mix.base, mix.scale, float(mix.eps)) if mix else (None, 0, None, None, 0.0)


def _candidate_sizes(count: int) -> dict[str, int]:
    return {"COUNT": count, "RANKS": max(next_power_of_2(count), 2)}


class CudaOps:
    def __init__(self, launch: Launcher, tiles: Tiles, workspace: Workspace) -> None:
        self.tiles, self._launch, self._workspace = tiles, launch, workspace
        self._products = Products(launch, tiles, self._workspace)
        self.expert_products = ExpertProducts(launch, tiles, self._workspace, self._products)

    def embed(self, batch: Batch, table: Weight, out: Tensor, ids: Tensor | None = None) -> None:
        if has_panels(table):
            self._launch(
                integer_matmul.embed_panels,
                (batch.width, ceil_div(table.columns, COPY_BLOCK)),
                *(batch.table, *table.data, *strided(out), *strided(ids)),
                SIZE=COPY_BLOCK,
                FORMAT=PanelFormat.of(table.type, table.columns),
            )
            return
        kind = Format.of(table.type, table.columns, self.tiles)
        grid = batch.width, ceil_div(table.columns, kind.step)
        arguments = table.data[:-1], table.data[-1], *strided(out), *strided(ids), table.columns
        self._launch(matmul.embed, grid, batch.table, *arguments, FORMAT=kind, num_warps=8)

    def rotation(
        self, batch: Batch, frequencies: Tensor, magnitude: float, out: RopeAngles, block: int = 1, offset: int = 0
    ) -> None:
        arguments = batch.table, frequencies, float(magnitude), out.cos, *strided(out.sin)
        self._launch(
            attention.rotation,
            (batch.width,),
            *arguments,
            BLOCK=block,
            OFFSET=offset,
            num_warps=2 if len(frequencies) > 256 else 1,  # one warp would spill
            **head_sizes(len(frequencies)),
        )

    def linear(self, batch: Batch, source: Source, targets: Sequence[Projection], add: bool = False) -> None:
        if isinstance(source, Glu) and source.head_norm and any(has_panels(weight) for weight, _ in targets):
            # A block of int8 activations can span several heads, so the heads are normed first.
            self.per_head(batch, source.x, len(source.head_norm.scale), source.x, source.head_norm)
            source = replace(source, head_norm=None)
        self._products.linear(batch, source, targets, add)

    def linear_groups(self, batch: Batch, x: Tensor, stack: Weight, out: Tensor) -> None:
        self._products.linear_groups(batch, x, stack, out)

    def per_head(
        self,
        batch: Batch,
        x: Tensor,
        size: int,
        out: Tensor,
        norm: Norm | None = None,
        angles: RopeAngles | None = None,
    ) -> None:
        rope_arguments = (angles.cos, angles.sin, angles.cos.shape[1]) if angles else (None, None, 0)
        arguments = batch.table, *strided(x), *strided(out), *norm_of(norm), *rope_arguments
        self._launch(rows.per_head, (batch.width, x.shape[1] // size), *arguments, HEAD=size, **whole_row(size))

    def rescale(self, batch: Batch, x: Tensor, how: Rescale, out: Tensor) -> None:
        columns, (slope, period) = x.shape[1], how.temperature or (0, 0)
        block = columns // how.groups if how.norm or how.centers else COPY_BLOCK
        self._launch(
            rows.rescale,
            (batch.width, ceil_div(columns, block)),
            *(batch.table, *strided(x), *strided(out), *norm_of(how.norm), float(how.factor), float(slope), how.gain),
            *strided(how.gate),
            COLUMNS=columns,
            BLOCK=block,
            CENTERS=how.centers,
            PERIOD=period,
            ADD=how.add,
            CAP=float(how.cap),
            **whole_row(block),
        )

    def store(self, batch: Batch, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
        self._rope_and_store(batch, k, k, v, how, k, 0)
        self._keep_tail(batch, how.cache)

    def attend(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, how: AttentionArgs, out: Tensor) -> None:
        cache, size = how.cache, how.cache.head_size
        heads, sharing, is_prefill = q.shape[1] // size, q.shape[1] // k.shape[1], not batch.shape.is_decode
        features, (key_format, value_format) = head_sizes(size)["FEATURES"], _formats(cache)
        tile = self.tiles.attention(features, (cache.keys.type.bits, cache.values.type.bits), is_prefill)
        constants = attention.AttentionConstants(
            kv_heads=cache.heads,
            sharing=sharing,
            head_size=size,
            scale=1 / math.sqrt(size),
            keys=key_format,
            values=value_format,
            tail=cache.exact.tail if cache.exact else 0,
            window=how.mask.window,
            first=how.mask.first,
            causal=how.mask.causal,
            splits=attention_splits(cache.heads),
            block_keys=tile.keys,
        )
        # A tile never crosses a span, so each span after the first may add one.
        work = (ceil_div(batch.width * sharing, tile.queries) + batch.shape.spans - 1) * cache.heads
        queries = self._workspace.get(layout.queries(batch.width, heads, size, cache.keys.type.bits))
        partials = self._partials(batch, heads, size, constants.splits)
        self._rope_and_store(batch, q, k, v, how, queries, sharing)
        self._launch(
            attention.attend,
            (work if is_prefill else attention_programs(work * constants.splits),),
            *(batch.table, queries, cache.keys.data, cache.values.data, _exact_copies(cache)),
            *(*strided(batch.pages), partials),
            SPANS=next_power_of_2(batch.shape.spans),
            QUERIES=tile.queries,
            FEATURES=features,
            PREFILL=is_prefill,
            HOW=constants,
            num_stages=tile.stages,
            num_warps=tile.warps,
        )
        self._merge(batch, partials, out, value_format, how.sinks)
        self._keep_tail(batch, cache)

    def _keep_tail(self, batch: Batch, cache: KvCache) -> None:
        if cache.exact:
            self.remember(batch, cache.exact.fresh, cache.exact.ring)

    def _partials(self, batch: Batch, heads: int, head_size: int, splits: int) -> softmax.Partials:
        return softmax.Partials(*self._workspace.each(layout.attention_partials(batch.shape, heads, head_size, splits)))

    def _merge(
        self,
        batch: Batch,
        partials: softmax.Partials,
        out: Tensor,
        values: CacheFormat | None,
        sinks: Tensor | None = None,
    ) -> None:
        queries, splits, head_size = partials.outputs.shape
        grid, arguments = (batch.width, queries // batch.width), (batch.table, partials, sinks, *strided(out))
        self._launch(softmax.merge, grid, *arguments, SPLITS=splits, VALUES=values, **head_sizes(head_size))

    def route(self, batch: Batch, logits: Tensor, rule: RoutingRule, out: Routing) -> None:
        self._launch(
            route,
            (batch.width,),
            *(batch.table, *strided(logits), rule.bias, rule.table, rule.expert_scales, float(rule.scale)),
            *(out.experts, out.weights),
            COUNT=logits.shape[1],
            USED=out.experts.shape[1],
            SCORE=rule.score,
            NORMALIZED=rule.normalized,
            GROUPS=rule.groups,
            USED_GROUPS=rule.used_groups,
            **whole_row(logits.shape[1]),
        )

    def experts(self, batch: Batch, source: Source, routing: Routing, experts: Experts, out: Tensor, add: bool) -> None:
        self.expert_products(batch, ExpertCall(source, routing, experts, out, add))

    def delta_rule(self, batch: Batch, x: Tensor, rule: DeltaRule, out: Tensor) -> None:
        work = self._workspace.get(convolved(batch.shape, x.shape[1]))
        sizes = {"STRIDE": x.shape[1], "KEY_HEADS": rule.key_heads, "CHANNELS": rule.channels}
        sizes |= head_sizes(max(rule.head_size, rule.value_size)) | {
            "HEAD": rule.head_size,
            "VALUE_SIZE": rule.value_size,
        }
        bias, skip = (rule.mamba.conv_bias, rule.mamba.skip) if rule.mamba else (None, None)
        self._launch(
            delta_rule.convolve,
            (len(work), 2 * rule.key_heads + rule.value_heads),
            *(batch.table, x, rule.ring, rule.conv_weights, bias, rule.decay, rule.decay_bias, float(rule.eps), work),
            SPANS=next_power_of_2(batch.shape.spans),
            LENGTH=rule.ring.shape[1],
            STEPS=rule.steps,
            num_warps=1,
            **sizes,
        )
        grid = rule.value_size // STATE_VALUES, rule.value_heads
        self._launch(
            delta_rule.recur,
            (*grid, batch.shape.spans),
            *(batch.table, x, rule.ring, work, rule.state, skip, *strided(out)),
            VALUES=STATE_VALUES,
            KEY_RUN=rule.key_run,
            LENGTH=rule.ring.shape[1],
            RING_COLUMNS=next_power_of_2(ceil_div(x.shape[1], math.prod(grid))),
            num_warps=1,
            **sizes,
        )

    def short_convolution(self, batch: Batch, x: Tensor, weights: Tensor, ring: Tensor, out: Tensor) -> None:
        channels = out.shape[1]
        sizes = {"CHANNELS": channels, "STEPS": len(weights) // channels, "LENGTH": ring.shape[1], "SIZE": COPY_BLOCK}
        grid = batch.width, ceil_div(channels, COPY_BLOCK)
        self._launch(rows.short_convolution, grid, batch.table, x, weights, ring, out, **sizes)
        self.remember(batch, x, ring)

    def dilated_convolution(
        self, batch: Batch, x: Tensor, weights: Tensor, dilation: int, ring: Tensor, out: Tensor
    ) -> None:
        channels = x.shape[1]
        sizes = {"CHANNELS": channels, "STEPS": len(weights) // channels, "LENGTH": ring.shape[1], "SIZE": COPY_BLOCK}
        grid = batch.width, ceil_div(channels, COPY_BLOCK)
        self._launch(rows.dilated_convolution, grid, batch.table, x, weights, ring, out, DILATION=dilation, **sizes)
        self.remember(batch, x, ring)

    def sum_gated_streams(self, batch: Batch, x: Tensor, gates: Tensor, out: Tensor) -> None:
        grid, sizes = (batch.width, ceil_div(out.shape[1], COPY_BLOCK)), {"WIDTH": out.shape[1], "SIZE": COPY_BLOCK}
        self._launch(streams.sum_gated_streams, grid, batch.table, x, gates, out, **sizes)

    def add_to_streams(self, batch: Batch, y: Tensor, weights: Tensor, x: Tensor) -> None:
        grid, sizes = (batch.width, ceil_div(y.shape[1], COPY_BLOCK)), {"WIDTH": y.shape[1], "SIZE": COPY_BLOCK}
        self._launch(streams.add_to_streams, grid, batch.table, y, *strided(weights), x, **sizes)

    def gate_by_match(self, batch: Batch, keys: Tensor, queries: Tensor, y: Tensor, out: Tensor) -> None:
        grid, width = (batch.width, STREAMS), y.shape[1]
        self._launch(streams.gate_by_match, grid, batch.table, keys, queries, y, out, WIDTH=width, **whole_row(width))

    def merge_streams(self, batch: Batch, x: Tensor, mix: StreamMix | None, out: Tensor) -> None:
        grid, arguments = (batch.width, ceil_div(out.shape[1], COPY_BLOCK)), (*strided(x), *strided(out), *_mix(mix))
        self._launch(streams.merge_streams, grid, batch.table, *arguments, WIDTH=out.shape[1], SIZE=COPY_BLOCK)

    def spread_streams(self, batch: Batch, y: Tensor, mix: StreamMix, x: Tensor) -> None:
        grid, arguments = (
            (batch.width, ceil_div(y.shape[1], COPY_BLOCK)),
            (batch.table, *strided(y), *strided(x), *_mix(mix)),
        )
        self._launch(streams.spread_streams, grid, *arguments, ROUNDS=mix.rounds, WIDTH=y.shape[1], SIZE=COPY_BLOCK)

    def compress(self, batch: Batch, x: Tensor, how: Compressor) -> None:
        self._launch(
            compressed.compress,
            (batch.width,),
            *(batch.table, x, how.ring, how.ape, *norm_of(how.norm), how.angles.cos, how.angles.sin, how.entries),
            *strided(batch.pages),
            LENGTH=how.ring.shape[1],
            RATIO=how.ratio,
            OVERLAP=how.overlap,
            ROPE_DIMS=how.angles.cos.shape[1],
            **head_sizes(how.entries.shape[1]),
        )

    def choose_entries(self, batch: Batch, q: Tensor, weights: Tensor, index: Index) -> None:
        scores = self._workspace.get(entry_scores(batch.width, batch.capacity, index.ratio)).view(torch.int32)
        sizes = {"RATIO": index.ratio, "TOP": index.chosen.shape[1]}
        size, keys = index.keys.shape[1], self.tiles.scored_keys
        self._launch(
            compressed.score_entries,
            (batch.width, scoring_programs(batch.width, ceil_div(batch.capacity // index.ratio, keys))),
            *(batch.table, q, *strided(weights), index.keys, *strided(scores), *strided(batch.pages)),
            COUNT=weights.shape[1],
            HEAD=size,
            STEP=self.tiles.dot_features(size),
            KEYS=keys,
            num_stages=self.tiles.stages(2),
            **sizes,
        )
        lists = *strided(scores), *strided(index.chosen), *strided(batch.pages)
        self._launch(compressed.select_entries, (batch.width,), batch.table, *lists, num_warps=8, **sizes)

    def attend_shared(self, batch: Batch, q: Tensor, how: SharedAttentionArgs, out: Tensor) -> None:
        heads, size, is_prefill = len(how.sinks), how.size, not batch.shape.is_decode
        constants = compressed.SharedConstants(
            heads=heads,
            head_size=size,
            row_length=how.ring.shape[-1],
            key_size=how.key_size,
            value_size=how.value_size,
            window=how.mask.window,
            causal=how.mask.causal,
            ratio=how.ratio,
            block=how.block,
            most_entries=how.most_entries,
            block_keys=self.tiles.shared_keys(how.block),
            dot_features=self.tiles.dot_features(how.key_size),
        )
        values = self.tiles.shared_values(how.value_size, is_prefill)
        partials = self._partials(batch, heads, how.value_size, SHARED_SPLITS)
        work = batch.width * ceil_div(heads, QUERIES) * (how.value_size // values)
        self._launch(
            compressed.attend_shared,
            (work if is_prefill else attention_programs(work * SHARED_SPLITS),),
            *(batch.table, q, how.sinks, how.ring, how.ring.shape[1], how.entries, *strided(how.chosen)),
            *(*strided(batch.pages), partials),
            VALUES=values,
            PREFILL=is_prefill,
            HOW=constants,
            num_stages=self.tiles.stages(self.tiles.tuned.attention_stages),
            num_warps=self.tiles.shared_warps(values),
            maxnreg=MAX_REGISTERS,
        )
        self._merge(batch, partials, out, None)

    def scatter(self, batch: Batch, x: Tensor, columns: Tensor, out: Tensor) -> None:
        arguments = batch.table, *strided(x), columns, *strided(out), len(columns)
        self._launch(rows.scatter, (batch.width, ceil_div(len(columns), COPY_BLOCK)), *arguments, SIZE=COPY_BLOCK)

    def remember(self, batch: Batch, x: Tensor, ring: Tensor) -> None:
        grid = batch.width, ceil_div(x.shape[1], COPY_BLOCK)
        sizes = {"COLUMNS": x.shape[1], "LENGTH": ring.shape[1], "SIZE": COPY_BLOCK}
        self._launch(rows.remember, grid, batch.table, *strided(x), ring, **sizes)

    def store_entries(self, batch: Batch, x: Tensor, entries: Tensor) -> None:
        arguments = batch.table, *strided(x), entries, *strided(batch.pages)
        q8 = CacheFormat.of(CACHE_TYPES["q8_0"], x.shape[1])
        sizes = {"COLUMNS": x.shape[1], "ROW_LENGTH": entries.shape[1]} | whole_row(x.shape[1])
        self._launch(rows.store_entries, (batch.width,), *arguments, Q8=q8, **sizes)

    def take_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        arguments = batch.table, *strided(x), *strided(out), x.shape[1]
        self._launch(rows.take_rows, (batch.width, ceil_div(x.shape[1], COPY_BLOCK)), *arguments, SIZE=COPY_BLOCK)

    def span_convolution(self, batch: Batch, x: Tensor, coefficients: Tensor, base: Tensor, out: Tensor) -> None:
        columns = x.shape[1]
        arguments = batch.table, *strided(x), *strided(coefficients), base, *strided(out), columns
        sizes = {"TAPS": len(base) // columns, "GROUP": len(base) // coefficients.shape[1], "SIZE": COPY_BLOCK}
        self._launch(lattice.span_convolution, (batch.width, ceil_div(columns, COPY_BLOCK)), *arguments, **sizes)

    def top_candidates(self, batch: Batch, logits: Tensor, out: Candidates) -> None:
        scale, bias, features = out.features or (None, None, None)
        lists = out.ids, *strided(out.logits), *strided(out.slots)
        arguments = batch.table, *strided(logits), logits.shape[1], *lists, features, scale, bias
        chunks = max(next_power_of_2(ceil_div(logits.shape[1], LOGIT_CHUNK)), 2)
        sizes = _candidate_sizes(out.ids.shape[1]) | {"CHUNKS": chunks, "SIZE": LOGIT_CHUNK}
        self._launch(lattice.top_candidates, (batch.width,), *arguments, **sizes, num_warps=8)

    def attend_candidates(self, batch: Batch, qkv: Tensor, bias: Tensor, count: int, heads: int, out: Tensor) -> None:
        sizes = _candidate_sizes(count) | head_sizes(out.shape[1] // count // heads) | {"HEADS": heads}
        arguments = batch.table, qkv, bias, math.isqrt(len(bias) // heads), out
        self._launch(lattice.attend_candidates, (batch.width, heads * count), *arguments, **sizes)

    def score_candidates(self, batch: Batch, how: Lattice, logits: Tensor) -> None:
        found, vocabulary = how.candidates, logits.shape[1]
        grid, count = (batch.width, ceil_div(vocabulary, LOGIT_CHUNK)), found.ids.shape[1]
        self._launch(lattice.clear_logits, grid, batch.table, *strided(logits), vocabulary, SIZE=LOGIT_CHUNK)
        lists = found.ids, found.logits if how.adds_logits else None, found.ids.stride(0), *strided(found.slots)
        arguments = batch.table, *strided(logits), *lists, how.first, how.outgoing, how.incoming, how.gate
        sizes = _candidate_sizes(count) | head_sizes(how.first.shape[1])
        self._launch(lattice.score_candidates, (batch.width, count), *arguments, **sizes, num_warps=1)

    def sample(self, batch: Batch, logits: Tensor, how: SamplerBuffers, picks: Tensor) -> None:
        vocabulary, chunks = logits.shape[1], ceil_div(logits.shape[1], LOGIT_CHUNK)
        scratch = sample.SamplerScratch(*self._workspace.each(layout.sampler(batch.width, vocabulary)))
        inputs = how.settings, *strided(how.history), how.masks, how.logit_offsets
        arguments = batch.table, *strided(logits), vocabulary, *inputs, scratch
        self._launch(sample.adjust_logits, (batch.width, chunks), *arguments, num_warps=8)
        self._launch(sample.sample, (batch.width,), batch.table, vocabulary, how.settings, scratch, picks, num_warps=8)

    def extend(self, batch: Batch, picks: Tensor, confidence: Tensor | None, history: Tensor, drafts: Tensor) -> None:
        arguments = batch.table, picks, *strided(confidence), *strided(history), drafts
        self._launch(extend_drafts.extend, (1,), *arguments, ROWS=next_power_of_2(batch.shape.spans), num_warps=1)

    def _rope_and_store(
        self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, how: AttentionArgs, queries: Tensor, sharing: int
    ) -> None:
        cache, (key_format, value_format) = how.cache, _formats(how.cache)
        self._launch(
            attention.rope_and_store,
            (batch.width, cache.heads),
            *(batch.table, *strided(q), k, *strided(v), how.angles.cos, *strided(how.angles.sin)),
            *(*norm_of(how.q_norm), *norm_of(how.k_norm), queries, cache.keys.data, cache.values.data),
            *strided(batch.pages),
            _exact_copies(cache),
            KEYS=key_format,
            VALUES=value_format,
            SHARING=sharing,
            num_warps=1,
            **head_sizes(cache.head_size),
        )
