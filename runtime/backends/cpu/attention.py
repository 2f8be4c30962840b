"""RoPE and attention."""

import math
from typing import NamedTuple

from runtime.backends.cache_types import CacheType
from runtime.backends.cpu.batch import BatchTable, PageTable, Span
from runtime.backends.cpu.builder import F32, F64, LANES, Value, Variable, vec
from runtime.backends.cpu.cache import SLAB, Keys, Values
from runtime.backends.cpu.kernel import Kernel
from runtime.backends.cpu.maths import cos_and_sin, exp, inverse_root, is_finite, lanes_below
from runtime.backends.sizes import ATTENTION_PART as PART
from runtime.backends.sizes import ceil_div, round_up

_QUERIES = 4  # that share one pass over the cache
_SUMS = 4  # vectors of running sums in flight
_NO_SCORE = -1e30


class _Cache(NamedTuple):
    pages: PageTable
    heads: Value
    head_size: int
    keys: Keys
    values: Values


def _cache(k: Kernel, head_size: int, key_type: CacheType, value_type: CacheType) -> _Cache:
    pages = PageTable(k)
    heads, keys, values = k.words(3)
    return _Cache(
        pages,
        heads,
        head_size,
        Keys(k, keys, heads, head_size, key_type),
        Values(k, values, heads, head_size, value_type),
    )


def rotation(k: Kernel) -> None:
    batch = BatchTable(k)
    frequencies, features, block, offset = k.words(4)
    magnitude = k.number()
    outputs = k.matrix(), k.matrix()
    row = k.tile(batch.live)
    position = batch.row(row).position // block * block + offset
    with k.loop(0, features, LANES) as feature:
        rate = (frequencies + feature * 8).load(vec(F64))
        scale = rate.equals(0.0).choose(1.0, magnitude)
        for out, values in zip(outputs, cos_and_sin(k, rate * position.to(F64)), strict=True):
            (out[row] + feature * 4).store(values * scale)


def rope_and_store(k: Kernel, head_size: int, *types: CacheType) -> None:
    """Turn the queries in place and scale them. Turn the keys, and put them in the cache with the values."""
    batch = BatchTable(k)
    cache = _cache(k, head_size, *types)
    (sharing,) = k.words(1)
    q, keys, values, cos, sin = (k.matrix() for _ in range(5))
    q_norm, k_norm = ((k.words(1)[0], k.number()) for _ in range(2))
    # Tiles are heads, because the keys of neighbouring rows share cache lines. A short step is one tile.
    heads_per_tile = (batch.live > 2).choose(1, cache.heads)
    start = k.tile(cache.heads // heads_per_tile)
    one_head, whole = vec(F32, head_size), 1 << (head_size - 1).bit_length()

    def apply_rope(head: Value, norm: tuple[Value, Value], row: Value) -> Value:
        (scales, eps), normed = norm, Variable(head.load(one_head))
        with k.when(scales > 0):
            squares = (normed.value * normed.value).pick([min(i, head_size) for i in range(whole)])
            normed.value = normed.value * inverse_root(k, squares.sum() / head_size + eps) * scales.load(one_head)
        x = normed.value
        return k.fma(x, cos[row].load(one_head), x.pick([i ^ 1 for i in range(head_size)]) * sin[row].load(one_head))

    with k.loop(start, start + heads_per_tile) as head, k.loop(0, batch.live) as row:
        with k.loop(head * sharing, (head + 1) * sharing) as query_head:
            address = q[row] + query_head * (4 * head_size)
            address.store(cache.keys.hadamard(apply_rope(address, q_norm, row)) * (1 / math.sqrt(head_size)))
        key, value = keys[row] + head * (4 * head_size), (values[row] + head * (4 * head_size)).load(one_head)
        position = batch.row(row).position
        page = cache.pages.page(batch.row(row).slot, position)
        # Earlier rows multiply this value by zero, so it must be finite. Its key carries any fault to later rows.
        cache.keys.write(cache.keys.page(page, head), position % PART, apply_rope(key, k_norm, row) + value * 0.0)
        cache.values.write(cache.values.page(page, head), position % PART, is_finite(value).choose(value, 0.0))


class _Query:
    """One head of one row, with the softmax of the parts merged so far."""

    def __init__(self, k: Kernel, slot: int, features: int, address: Value, seen: tuple[Value, Value]) -> None:
        self.address, (self.start, self.end) = address, seen
        self.scores = k.scratch + slot * 4 * (PART + features)
        self.output = self.scores + 4 * PART
        self.peak, self.mass = k.variable(F32, _NO_SCORE), k.variable(F32)
        with k.loop(0, 4 * features, 4 * LANES) as offset:
            (self.output + offset).store(k.constant(vec(F32)))


class _Part(NamedTuple):
    """The addresses of one head's part of the cache."""

    keys: Value
    values: Value
    next_keys: Value  # of the part after it, for prefetching


def _part(cache: _Cache, slot: Value, head: Value, position: Value) -> _Part:
    page, following = cache.pages.page(slot, position), cache.pages.page(slot, position + PART)
    return _Part(cache.keys.page(page, head), cache.values.page(page, head), cache.keys.page(following, head))


def attention(k: Kernel, head_size: int, *types: CacheType) -> None:
    """A tile is up to _QUERIES queries of one KV head and one span."""
    batch = BatchTable(k)
    cache = _cache(k, head_size, *types)
    sharing, window, first, causal, sinks = k.words(5)
    q, out = k.matrix(), k.matrix()

    def tiles_per_head(span: Span) -> Value:
        return (span.rows * sharing).ceil_div(_QUERIES)

    span, tile = batch.tile_in_spans(lambda span: cache.heads * tiles_per_head(span))
    head, start = tile // tiles_per_head(span), tile % tiles_per_head(span) * _QUERIES

    def seen(row: Value) -> tuple[Value, Value]:
        end = batch.row(row).position + 1
        return (end - window).at_least(first), (causal > 0).choose(end, span.end)

    for count in k.cases((span.rows * sharing - start).at_most(_QUERIES), _QUERIES):
        rows = [span.first_row + (start + i) // sharing for i in range(count)]
        offsets = [(head * sharing + (start + i) % sharing) * 4 * head_size for i in range(count)]
        features = round_up(head_size, LANES)
        queries = [_Query(k, i, features, q[rows[i]] + offsets[i], seen(rows[i])) for i in range(count)]
        with k.when(sinks > 0):
            for i, query in enumerate(queries):
                query.peak.value = (sinks + (head * sharing + (start + i) % sharing) * 4).load(F32)
                query.mass.value = k.constant(F32, 1)
        end = queries[-1].end
        with k.loop(queries[0].start // PART * PART, end, PART) as position:
            part, used = _part(cache, span.slot, head, position), (end - position).at_most(PART)
            _score(k, cache, part, used, queries)
            factors = [_soften(k, position, used, query) for query in queries]
            _add_values(k, cache, part, used, queries, factors)
        for query, row, offset in zip(queries, rows, offsets, strict=True):
            (out[row] + offset).store(cache.values.hadamard(query.output.load(vec(F32, head_size)) / query.mass.value))


def _score(k: Kernel, cache: _Cache, part: _Part, used: Value, queries: list[_Query]) -> None:
    vectors = _SUMS // len(queries)
    with k.loop(0, used, vectors * LANES) as start:
        next_keys = cache.keys.slot((start + SLAB < PART).choose(part.keys, part.next_keys), (start + SLAB) % PART)
        upcoming = [(cache.values, cache.values.slot(part.values, start)), (cache.keys, next_keys)]
        sums = [[k.variable(vec(F32)) for _ in range(vectors)] for _ in queries]
        with k.loop(0, cache.head_size) as feature:
            for store, address in upcoming:
                step = ceil_div(vectors * LANES * store.slot_bytes, cache.head_size)
                k.prefetch(address + feature * step, step)
            for i in range(vectors):
                key = cache.keys.read(part.keys, start + i * LANES, feature)
                for query, own in zip(queries, sums, strict=True):
                    own[i].value = k.fma(key, (query.address + feature * 4).load(F32), own[i].value)
        for query, own in zip(queries, sums, strict=True):
            for i, total in enumerate(own):
                (query.scores + (start + i * LANES) * 4).store(total.value)


def _soften(k: Kernel, part: Value, used: Value, query: _Query) -> tuple[Value, Value]:
    """Turn the part's scores into weights. Return the factors that merge the earlier parts' output with this one's.

    A key after the query gets a weight of exactly 0, so a later row of the same pass changes no bit.
    """

    def visible_scores(start: Value) -> Value:
        visible = lanes_below(k, query.end - part - start) & ~lanes_below(k, query.start - part - start)
        return visible.choose((query.scores + start * 4).load(vec(F32)), -math.inf)

    peaks, masses = k.variable(vec(F32), _NO_SCORE), k.variable(vec(F32))
    with k.loop(0, used, LANES) as start:
        peaks.value = peaks.value.at_least(visible_scores(start))
    peak = peaks.value.fold(Value.at_least)
    with k.loop(0, used, LANES) as start:
        weights = exp(k, visible_scores(start) - peak)
        (query.scores + start * 4).store(weights)
        masses.value += weights
    merged = query.peak.value.at_least(peak)
    old, new = exp(k, query.peak.value - merged), exp(k, peak - merged)
    query.peak.value, query.mass.value = merged, query.mass.value * old + masses.value.sum() * new
    return old, new


def _add_values(
    k: Kernel,
    cache: _Cache,
    part: _Part,
    used: Value,
    queries: list[_Query],
    factors: list[tuple[Value, Value]],
) -> None:
    features = round_up(cache.head_size, LANES)
    vectors = math.gcd(_SUMS // len(queries), features // LANES)
    with k.loop(0, features, vectors * LANES) as start:
        sums = [[k.variable(vec(F32)) for _ in range(vectors)] for _ in queries]
        with k.loop(0, used) as position:
            for i in range(vectors):
                value = cache.values.read(cache.values.slot(part.values, position), start + i * LANES)
                for query, own in zip(queries, sums, strict=True):
                    own[i].value = k.fma(value, (query.scores + position * 4).load(F32), own[i].value)
        for query, own, (old, new) in zip(queries, sums, factors, strict=True):
            for i, total in enumerate(own):
                address = query.output + (start + i * LANES) * 4
                address.store(address.load(vec(F32)) * old + total.value * new)
