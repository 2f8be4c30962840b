"""Each op as launches of Triton kernels. Grids cover the span's width, and programs past the live rows return."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from runtime.backends.cuda import attention, compressed, delta_rule, matmul, rows, sample, streams
from runtime.backends.cuda.device import Card
from runtime.backends.cuda.experts import route, weigh_pairs
from runtime.backends.cuda.launcher import Launcher, head_sizes, norm_of, strided, whole_row
from runtime.backends.cuda.packing import Format
from runtime.backends.cuda.products import Products
from runtime.backends.cuda.tiles import QUERIES, RUN, STATE_VALUES, WORKERS, Tiles, scoring_programs
from runtime.backends.ops import (
    Attending,
    Compressor,
    DeltaRule,
    Experts,
    Gated,
    Index,
    Norm,
    Normed,
    Picking,
    Plain,
    Rotation,
    Routing,
    RoutingRule,
    SharedAttending,
    Source,
    Span,
    StreamMix,
    Target,
    Weight,
)
from runtime.backends.sizes import MAX_SCORED_ROWS, ceil_div
from runtime.backends.workspace import Workspace


def _cache_options(how: Attending, sharing: int) -> dict[str, int]:
    types = {"KEY_BITS": how.cache.keys.type.bits, "VALUE_BITS": how.cache.values.type.bits}
    return {"SHARING": sharing, **types, **head_sizes(how.cache.head_size)}


def _mixing_rounds(how: Attending) -> list[int]:
    cache = how.cache
    return [store.type.mixed_features(cache.head_size).bit_length() - 1 for store in (cache.keys, cache.values)]


def _mix(mix: StreamMix | None) -> tuple[object, ...]:
    return (*strided(mix.mixes), mix.base, mix.scale, float(mix.eps)) if mix else (None, 0, None, None, 0.0)


class CudaOps:
    def __init__(self, card: Card, tiles: Tiles, zeros: Callable[..., Tensor]) -> None:
        self.tiles, self._launch, self._workspace = tiles, Launcher(card), Workspace(zeros)
        self._products = Products(self._launch, self.tiles, self._workspace)

    def embed(self, span: Span, tokens: Tensor, table: Weight, out: Tensor) -> None:
        step = self.tiles.step_columns(table.type, table.columns)
        grid = span.width, ceil_div(table.columns, step)
        arguments = tokens, table.data[:-1], table.data[-1], *strided(out), table.columns
        self._launch(matmul.embed, grid, span.state, *arguments, STEP=step, FORMAT=Format.of(table.type))

    def rotation(self, span: Span, turns: Tensor, magnitude: float, out: Rotation, block: int = 1) -> None:
        arguments = span.state, turns, float(magnitude), out.cos, *strided(out.sin)
        self._launch(attention.rotation, (span.width,), *arguments, BLOCK=block, num_warps=1, **head_sizes(len(turns)))

    def linear(self, span: Span, source: Source, targets: Sequence[Target], add: bool = False) -> None:
        self._products.linear(span, source, targets, add)

    def linear_groups(self, span: Span, x: Tensor, stack: Weight, out: Tensor) -> None:
        (staged,) = self._products.stage(span, Plain(x.view(-1, stack.columns)), [stack], stack.count)
        work = self._products.group(span, stack.count, stack.count, None)
        self._products.multiply_stacked(work, stack, staged, 1, out.view(-1, stack.rows))

    def per_head(
        self, span: Span, x: Tensor, size: int, out: Tensor, norm: Norm | None = None, turn: Rotation | None = None
    ) -> None:
        turning = (turn.cos, turn.sin, turn.cos.shape[1]) if turn else (None, None, 0)
        arguments = span.state, *strided(x), *strided(out), *norm_of(norm), *turning
        self._launch(rows.per_head, (span.width, x.shape[1] // size), *arguments, HEAD=size, **whole_row(size))

    def store(self, span: Span, k: Tensor, v: Tensor, how: Attending) -> None:
        self._turn_and_store(span, k, k, v, how, k, 0)

    def attend(self, span: Span, q: Tensor, k: Tensor, v: Tensor, how: Attending, out: Tensor) -> None:
        cache, size = how.cache, how.cache.head_size
        heads, sharing, sizes = q.shape[1] // size, q.shape[1] // k.shape[1], head_sizes(size)
        query_type = torch.float32 if cache.keys.type.bits == 32 else torch.float16
        queries = self._workspace.get("queries", span.width, heads, size, dtype=query_type)
        outputs = self._workspace.get("outputs", span.width, heads, WORKERS, size)
        softmaxes = self._workspace.get("softmaxes", span.width, heads, WORKERS, 2)
        self._turn_and_store(span, q, k, v, how, queries, sharing)
        self._launch(
            attention.attend,
            (ceil_div(span.width * sharing, QUERIES), cache.heads, WORKERS),
            *(span.state, queries, cache.keys.data, cache.values.data, cache.capacity),
            *(1 / math.sqrt(size), outputs, softmaxes),
            KEYS=self.tiles.step_keys(sizes["FEATURES"], max(cache.keys.type.bits, cache.values.type.bits, 16) // 8),
            WINDOW=how.sight.window,
            CAUSAL=how.sight.causal,
            num_stages=self.tiles.stages(self.tiles.tuned.attention_stages),
            **_cache_options(how, sharing),
        )
        options = {"ROUNDS": _mixing_rounds(how)[1], "CAUSAL": how.sight.causal, **sizes}
        self._launch(attention.merge, (span.width, heads), span.state, outputs, softmaxes, *strided(out), **options)

    def route(self, span: Span, logits: Tensor, rule: RoutingRule, out: Routing) -> None:
        self._launch(
            route,
            (span.width,),
            *(span.state, *strided(logits), rule.bias, *(rule.table or (None, None)), float(rule.scale)),
            *(out.experts, out.weights),
            COUNT=logits.shape[1],
            USED=out.experts.shape[1],
            SOFTMAX=rule.softmax,
            NORMALIZED=rule.normalized,
            **whole_row(logits.shape[1]),
        )

    def experts(self, span: Span, source: Normed, routing: Routing, experts: Experts, out: Tensor, add: bool) -> None:
        used, products = routing.experts.shape[1], self._products
        gate, up, down = (
            self._workspace.rows(name, span.width * used, weight.rows)
            for name, weight in (("gate", experts.gate), ("up", experts.up), ("down", experts.down))
        )
        work = products.group(span, experts.up.count, used, routing.experts)
        inputs = products.stage(span, source, [experts.gate, experts.up])
        for weight, staged, result in zip((experts.gate, experts.up), inputs, (gate, up), strict=True):
            products.multiply_stacked(work, weight, staged, used, result)
        (hidden,) = products.stage(span, Gated(up, gate, experts.limit), [experts.down], used)
        products.multiply_stacked(work, experts.down, hidden, 1, down)
        arguments = span.state, routing.weights, *strided(down), *strided(out), out.shape[1]
        self._launch(weigh_pairs, (span.width, ceil_div(out.shape[1], RUN)), *arguments, USED=used, ADD=add, SIZE=RUN)

    def delta_rule(self, span: Span, x: Tensor, rule: DeltaRule, out: Tensor) -> None:
        work = self._workspace.rows("convolved", span.width + MAX_SCORED_ROWS, x.shape[1])
        sizes = {"STRIDE": x.shape[1], "KEY_HEADS": rule.key_heads, "CHANNELS": rule.channels}
        sizes |= head_sizes(rule.head_size)
        self._launch(
            delta_rule.convolve,
            (len(work), rule.channels // rule.head_size),
            *(span.state, x, rule.ring, rule.taps, rule.decay, rule.decay_bias, float(rule.eps), work),
            LENGTH=len(rule.ring),
            STEPS=rule.steps,
            num_warps=1,
            **sizes,
        )
        grid, arguments = (rule.head_size // STATE_VALUES, rule.value_heads), (work, rule.state, *strided(out))
        self._launch(delta_rule.recur, grid, span.state, *arguments, VALUES=STATE_VALUES, num_warps=1, **sizes)

    def merge_streams(self, span: Span, x: Tensor, mix: StreamMix | None, out: Tensor) -> None:
        grid, arguments = (span.width, ceil_div(out.shape[1], RUN)), (*strided(x), *strided(out), *_mix(mix))
        self._launch(streams.merge_streams, grid, span.state, *arguments, WIDTH=out.shape[1], SIZE=RUN)

    def spread_streams(self, span: Span, y: Tensor, mix: StreamMix, x: Tensor) -> None:
        grid, arguments = (span.width, ceil_div(y.shape[1], RUN)), (span.state, *strided(y), *strided(x), *_mix(mix))
        self._launch(streams.spread_streams, grid, *arguments, ROUNDS=mix.rounds, WIDTH=y.shape[1], SIZE=RUN)

    def compress(self, span: Span, x: Tensor, how: Compressor) -> None:
        self._launch(
            compressed.compress,
            (ceil_div(span.width, how.ratio),),
            *(span.state, x, how.ring, how.ape, *norm_of(how.norm), how.turn.cos, how.turn.sin, how.entries),
            LENGTH=len(how.ring),
            RATIO=how.ratio,
            OVERLAP=how.overlap,
            TURNED=how.turn.cos.shape[1],
            **head_sizes(how.entries.shape[1]),
        )

    def choose_entries(self, span: Span, q: Tensor, weights: Tensor, index: Index) -> None:
        scores = self._workspace.rows("entry scores", span.width, len(index.keys)).view(torch.int32)
        sizes, tile = {"RATIO": index.ratio, "TOP": index.chosen.shape[1]}, self.tiles.shared_keys(index.keys.shape[1])
        grid = span.width, scoring_programs(span.width, ceil_div(len(index.keys), tile["KEYS"]))
        arguments = span.state, q, *strided(weights), index.keys, *strided(scores)
        self._launch(compressed.score_entries, grid, *arguments, COUNT=weights.shape[1], **sizes, **tile)
        lists = *strided(scores), *strided(index.chosen)
        self._launch(compressed.select_entries, (span.width,), span.state, *lists, num_warps=8, **sizes)

    def attend_shared(self, span: Span, q: Tensor, how: SharedAttending, out: Tensor) -> None:
        size, values = how.window.shape[1], self.tiles.shared_values(how.window.shape[1])
        self._launch(
            compressed.attend_shared,
            (span.width, ceil_div(len(how.sinks), QUERIES), size // values),
            *(span.state, q, how.sinks, how.window, how.entries, *strided(how.chosen), out, len(how.window)),
            COUNT=len(how.sinks),
            WINDOW=how.sight.window,
            CAUSAL=how.sight.causal,
            RATIO=how.ratio,
            TOP=how.most_entries,
            VALUES=values,
            **self.tiles.shared_keys(size),
        )

    def scatter(self, span: Span, x: Tensor, columns: Tensor, out: Tensor) -> None:
        arguments = span.state, *strided(x), columns, *strided(out), len(columns)
        self._launch(rows.scatter, (span.width, ceil_div(len(columns), RUN)), *arguments, SIZE=RUN)

    def remember(self, span: Span, x: Tensor, ring: Tensor) -> None:
        grid = min(span.width, len(ring)), ceil_div(x.shape[1], RUN)
        self._launch(rows.remember, grid, span.state, *strided(x), ring, COLUMNS=x.shape[1], LENGTH=len(ring), SIZE=RUN)

    def take_rows(self, span: Span, whole: Span, x: Tensor, out: Tensor) -> None:
        arguments = span.state, whole.state, *strided(x), *strided(out), x.shape[1]
        self._launch(rows.take_rows, (span.width, ceil_div(x.shape[1], RUN)), *arguments, SIZE=RUN)

    def sample(self, span: Span, logits: Tensor, tokens: Tensor, how: Picking, picks: Tensor) -> None:
        shape = span.width, logits.stride(0)
        work, weights = self._workspace.get("penalized", *shape), self._workspace.get("weights", *shape)
        keys = self._workspace.get("rank keys", *shape, dtype=torch.int64)
        arguments = *strided(logits), logits.shape[1], tokens, *how, work, keys, weights, picks
        self._launch(sample.sample, (span.width,), span.state, *arguments, num_warps=8)

    def extend(self, span: Span, picks: Tensor, confidence: Tensor | None, tokens: Tensor, draft: Tensor) -> None:
        self._launch(sample.extend, (1,), span.state, picks, confidence, tokens, draft, num_warps=1)

    def _turn_and_store(
        self, span: Span, q: Tensor, k: Tensor, v: Tensor, how: Attending, queries: Tensor, sharing: int
    ) -> None:
        cache, (key_rounds, value_rounds) = how.cache, _mixing_rounds(how)
        self._launch(
            attention.turn_and_store,
            (span.width, cache.heads),
            *(span.state, *strided(q), k, *strided(v), how.turn.cos, *strided(how.turn.sin)),
            *(*norm_of(how.q_norm), *norm_of(how.k_norm), queries, cache.keys.data, cache.values.data, cache.capacity),
            KEY_ROUNDS=key_rounds,
            VALUE_ROUNDS=value_rounds,
            num_warps=1,
            **_cache_options(how, sharing),
        )
