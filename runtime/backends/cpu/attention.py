"""Attention through a KV cache.

A tile is some queries of one KV head and one span. It goes through the cache part by part. A block of a part's keys or
values is unpacked to float32 once, and all the tile's queries then multiply it. Each sum has one order: over features
for a score, and over positions for an output. A key that a query cannot see has a weight of exactly 0.
"""

import math
from collections.abc import Callable
from functools import partial

from longdraft.runtime.backends.cache_types import FIRST_EXACT, CacheType
from longdraft.runtime.backends.cpu.attention_tile import BLOCK_LINES, BLOCK_VECTORS, GROUP, LINE, Query, Tile, multiply
from longdraft.runtime.backends.cpu.batch import BatchTable, Span
from longdraft.runtime.backends.cpu.builder import F32, I64, LANES, Value, Variable, transposed, vec
from longdraft.runtime.backends.cpu.cache import SLAB, Cache
from longdraft.runtime.backends.cpu.cache_codes import is_scaled_later, unmixed
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import exp, lanes_below, load_floats
from longdraft.runtime.backends.sizes import ATTENTION_PART as PART
from longdraft.runtime.backends.sizes import ceil_div

_MOST_QUERIES = 8 * GROUP  # in a tile
_NO_SCORE = -1e30
# With exact copies, a tile goes over its keys in three rounds. Without them it has only the second.
_FIRST_TOKENS, _CACHED, _TAIL = range(3)


def attention(k: Kernel, head_size: int, key_type: CacheType, value_type: CacheType, has_exact: bool) -> None:
    batch = BatchTable(k)
    cache = Cache(k, head_size, key_type, value_type, has_exact)
    wanted_tiles, sharing, window, first, causal, sinks = k.words(6)
    q, out = k.matrix(), k.matrix()
    # Larger tiles unpack the cache less often, but every thread needs some.
    tile_size = ((batch.live * sharing * cache.heads // wanted_tiles).at_most(_MOST_QUERIES) // GROUP).at_least(1)
    tile_size *= GROUP

    def tiles_per_head(span: Span) -> Value:
        return (span.rows * sharing).ceil_div(tile_size)

    span, number = batch.tile_in_spans(lambda span: cache.heads * tiles_per_head(span))
    head, start = number // tiles_per_head(span), number % tiles_per_head(span) * tile_size
    tile = Tile(k, cache, span, head, (span.rows * sharing - start).at_most(tile_size))

    def place(index: Value) -> tuple[Value, Value]:
        """A query's row, and its head."""
        return span.first_row + (start + index) // sharing, head * sharing + (start + index) % sharing

    with k.loop(0, tile.count) as index:
        query, (row, own_head) = tile.query(index), place(index)
        query.q.store((q[row] + own_head * (4 * head_size)).load(vec(F32, head_size)))
        tile.fill(query.output, 0.0)
        query.peak.store(k.constant(F32, _NO_SCORE))
        query.mass.store(k.constant(F32))
        with k.when(sinks > 0):
            query.peak.store((sinks + own_head * 4).load(F32))
            query.mass.store(k.constant(F32, 1))
    with k.loop(*((_FIRST_TOKENS, _TAIL + 1) if has_exact else (_CACHED, _CACHED + 1))) as source:
        with k.loop(0, tile.count) as index:
            after = batch.row(place(index)[0]).position + 1
            begin, end = (after - window).at_least(first), (causal > 0).choose(after, span.end)
            if cache.exact:
                tail = (after - cache.exact.tail).at_least(FIRST_EXACT)
                # The first tokens end where the cached ones start, and those end where the tail starts.
                bounds = k.vector([k.constant(I64), k.constant(I64, FIRST_EXACT), tail, end])
                begin, end = begin.at_least(bounds[source]), end.at_most(bounds[source + 1])
            tile.query(index).start.store(begin)
            tile.query(index).end.store(end)
        _attend_to_range(tile, source.equals(_CACHED))
    with k.loop(0, tile.count) as index:
        query, (row, own_head) = tile.query(index), place(index)
        result = query.output.load(vec(F32, head_size)) / query.mass.load(F32)
        (out[row] + own_head * (4 * head_size)).store(unmixed(result, value_type))


def _attend_to_range(tile: Tile, is_cached: Value) -> None:
    k = tile.k
    begin, end = tile.query(k.constant(I64)).start.load(I64), tile.query(tile.count - 1).end.load(I64)
    with k.loop(begin // PART * PART, (begin < end).choose(end, 0), PART) as part:
        used = (begin - part).at_least(0) // SLAB * SLAB, (end - part).at_most(PART)
        _score(tile, part, used, is_cached)
        for query in tile.each_query():
            _soften(k, part, used, query)
            tile.fill(query.sums, 0.0)
        _add_values(tile, part, used, is_cached)
        for query in tile.each_query():
            old, new = query.old_factor.load(F32), query.new_factor.load(F32)
            with k.loop(0, 4 * tile.features, LINE) as offset:
                output, sums = ((address + offset).load(vec(F32)) for address in (query.output, query.sums))
                (query.output + offset).store(output * old + sums * new)


def _score(tile: Tile, part: Value, used: tuple[Value, Value], is_cached: Value) -> None:
    """A block's lines are features, and its lanes a slab's positions."""
    k, cache, keys = tile.k, tile.cache, tile.cache.keys
    page = keys.page(cache.pages.page(tile.span.slot, part), tile.head)
    values = cache.values.page(cache.pages.page(tile.span.slot, part), tile.head)
    next_page = keys.page(cache.pages.page(tile.span.slot, part + PART), tile.head)

    def prefetch(position: Value, feature: Value, features: int) -> None:
        """For some features of a slab, their share of the next slab's keys and of this one's values."""
        next_keys = (position + SLAB < PART).choose(keys.slot(page, position + SLAB), next_page)
        for store, address in ((keys, next_keys), (cache.values, cache.values.slot(values, position))):
            step = ceil_div(SLAB * store.slot_bytes, cache.head_size)
            k.prefetch(address + feature * step, step * features)

    is_direct = is_cached & tile.count.equals(1)
    with k.when(is_direct), k.loop(*used, SLAB) as position:
        _score_one_query(tile, keys.slot(page, position), position, partial(prefetch, position))
    with k.when(~is_direct), k.loop(*used, SLAB) as position, k.loop(0, cache.head_size, BLOCK_LINES) as first:
        lines = (k.constant(I64, cache.head_size) - first).at_most(BLOCK_LINES)
        with k.when(is_cached), k.loop(0, lines, keys.run) as line:
            prefetch(position, first + line, keys.run)
            for lane in k.steps(0, SLAB, LANES, unrolled=keys.run == 1):
                for index, numbers in enumerate(keys.read(keys.slot(page, position), lane, first + line)):
                    (tile.block[line + index] + lane * 4).store(numbers)
        if cache.exact:
            with k.when(~is_cached):
                _unpack_exact_keys(tile, part + position, (used[1] - position).at_most(SLAB), first, lines)
        multiply(
            tile, lines, BLOCK_VECTORS, lambda x: x.q + first * 4, lambda x: x.scores + position * 4, first.equals(0)
        )
    if is_scaled_later(keys.type):
        with k.when(is_cached):
            _scale_scores(tile, page, used)


def _unpack_exact_keys(tile: Tile, position: Value, count: Value, first: Value, lines: Value) -> None:
    """The copies are stored by position, so squares of them are transposed into the block."""
    k, exact = tile.k, tile.cache.exact
    assert exact
    with k.loop(0, count, LANES) as lane:
        rows = [exact.row(tile.span, position + lane + i) for i in range(LANES)]
        with k.loop(0, lines, LANES) as line:
            offset = exact.offsets(tile.head)[0] + (first + line) * 2
            for index, numbers in enumerate(transposed([load_floats(k, row + offset, "F16") for row in rows])):
                (tile.block[line + index] + lane * 4).store(numbers)


def _scale_scores(tile: Tile, page: Value, used: tuple[Value, Value]) -> None:
    k, keys = tile.k, tile.cache.keys
    for query in tile.each_query():
        features = k.variable(vec(F32))
        with k.loop(0, 4 * keys.head_size, LINE) as offset:
            features.value += (query.q + offset).load(vec(F32))
        of_lowest_level = features.value.sum() * float(keys.type.levels[0])
        with k.loop(*used, LANES) as position:
            scores, lane = query.scores + position * 4, position % SLAB
            scores.store(
                (scores.load(vec(F32)) + of_lowest_level) * keys.head_steps(keys.slot(page, position - lane), lane)
            )


def _scale_weights(tile: Tile, page: Value, used: tuple[Value, Value]) -> None:
    """Multiply each weight by its value's step, and start the sums at what the lowest level adds to them."""
    k, values, steps = tile.k, tile.cache.values, tile.block.address
    with k.loop(*used, LANES) as position:
        (steps + position * 4).store(values.head_steps(values.slot(page, position)))
    for query in tile.each_query():
        total = k.variable(vec(F32))
        with k.loop(*used, LANES) as position:
            weights = query.scores + position * 4
            weights.store(weights.load(vec(F32)) * (steps + position * 4).load(vec(F32)))
            total.value += weights.load(vec(F32))
        tile.fill(query.sums, total.value.sum() * float(values.type.levels[0]))


def _score_one_query(tile: Tile, slab: Value, position: Value, prefetch: Callable[[Value, int], None]) -> None:
    """Each key is used once, so it goes straight from the cache into the sum."""
    k, keys, query = tile.k, tile.cache.keys, tile.query(tile.k.constant(I64))
    vectors = 2 if keys.type.quantized else BLOCK_VECTORS  # codes and steps need registers too
    with k.loop(0, SLAB, vectors * LANES) as lane:
        sums = [k.variable(vec(F32)) for _ in range(vectors)]
        with k.loop(0, keys.head_size, keys.run) as feature:
            vectors_read = lane // LANES * keys.head_size + feature * vectors
            prefetch(vectors_read // BLOCK_VECTORS, keys.run * vectors // BLOCK_VECTORS)
            runs = [keys.read(slab, lane + i * LANES, feature) for i in range(vectors)]
            for index, features in enumerate(zip(*runs, strict=True)):
                factor = (query.q + (feature + index) * 4).load(F32)
                for numbers, total in zip(features, sums, strict=True):
                    total.value = k.fma(numbers, factor, total.value)
        for i, total in enumerate(sums):
            (query.scores + (position + lane) * 4 + i * LINE).store(total.value)


def _soften(k: Kernel, part: Value, used: tuple[Value, Value], query: Query) -> None:
    """Turn the part's scores into weights, and work out the factors that merge it with the earlier parts."""
    start, end = query.start.load(I64) - part, query.end.load(I64) - part
    peaks, masses = k.variable(vec(F32), _NO_SCORE), k.variable(vec(F32))
    with k.loop(*used, LANES) as position:
        scores = query.scores + position * 4
        with k.when((position < start) | (position + LANES > end)):
            visible = lanes_below(k, end - position) & ~lanes_below(k, start - position)
            scores.store(visible.choose(scores.load(vec(F32)), -math.inf))
        peaks.value = peaks.value.at_least(scores.load(vec(F32)))
    peak = peaks.value.fold(Value.at_least)
    with k.loop(*used, LANES) as position:
        weights = exp(k, (query.scores + position * 4).load(vec(F32)) - peak)
        (query.scores + position * 4).store(weights)
        masses.value += weights
    merged = query.peak.load(F32).at_least(peak)
    old, new = exp(k, query.peak.load(F32) - merged), exp(k, peak - merged)
    query.peak.store(merged)
    query.mass.store(query.mass.load(F32) * old + masses.value.sum() * new)
    query.old_factor.store(old)
    query.new_factor.store(new)


def _add_values(tile: Tile, part: Value, used: tuple[Value, Value], is_cached: Value) -> None:
    """A block's lines are positions, and its lanes features."""
    k, cache, values = tile.k, tile.cache, tile.cache.values
    page = values.page(cache.pages.page(tile.span.slot, part), tile.head)
    vectors = math.gcd(BLOCK_VECTORS, tile.features // LANES)
    if is_scaled_later(values.type):
        with k.when(is_cached):
            _scale_weights(tile, page, used)
    is_direct, query = is_cached & tile.count.equals(1), tile.query(k.constant(I64))
    with k.when(is_direct), k.loop(0, tile.features, vectors * LANES) as feature:
        sums = [Variable((query.sums + feature * 4 + i * LINE).load(vec(F32))) for i in range(vectors)]
        with k.loop(*used) as position:
            weight = (query.scores + position * 4).load(F32)
            for numbers, total in zip(values.read(values.slot(page, position), feature, vectors), sums, strict=True):
                total.value = k.fma(numbers, weight, total.value)
        for i, total in enumerate(sums):
            (query.sums + feature * 4 + i * LINE).store(total.value)
    with (
        k.when(~is_direct),
        k.loop(*used, BLOCK_LINES) as position,
        k.loop(0, tile.features, vectors * LANES) as feature,
    ):
        lines = (used[1] - position).at_most(BLOCK_LINES)
        with k.when(is_cached), k.loop(0, lines) as line:
            for index, numbers in enumerate(values.read(values.slot(page, position + line), feature, vectors)):
                (tile.block[line] + index * LINE).store(numbers)
        if exact := cache.exact:
            with k.when(~is_cached), k.loop(0, lines) as line:
                row = exact.row(tile.span, part + position + line) + exact.offsets(tile.head)[1] + feature * 2
                for index in range(vectors):
                    (tile.block[line] + index * LINE).store(load_floats(k, row + index * 2 * LANES, "F16"))
        multiply(tile, lines, vectors, lambda x: x.scores + position * 4, lambda x: x.sums + feature * 4)
