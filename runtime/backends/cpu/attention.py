"""Attention through a KV cache.

A tile is some queries of one KV head and one span. It goes through the cache part by part. A block of a part's keys or
values is unpacked to float32 once, and all the tile's queries then multiply it. Each sum has one order: over features
for a score, and over positions for an output. A key that a query cannot see has a weight of exactly 0.
"""

import math
from collections.abc import Callable, Iterator

from runtime.backends.cache_types import FIRST_EXACT, CacheType
from runtime.backends.cpu.batch import BatchTable, Span
from runtime.backends.cpu.builder import F32, I64, LANES, Value, Variable, transposed, vec
from runtime.backends.cpu.cache import SLAB, Cache
from runtime.backends.cpu.cache_codes import unmixed
from runtime.backends.cpu.kernel import Kernel, Matrix
from runtime.backends.cpu.maths import exp, lanes_below, load_floats
from runtime.backends.sizes import ATTENTION_PART as PART
from runtime.backends.sizes import ceil_div, round_up

_LINE = 4 * LANES
_GROUP = 6  # queries that share one pass over a block
_MOST_QUERIES = 8 * _GROUP  # in a tile
_BLOCK_LINES, _BLOCK_VECTORS = 64, SLAB // LANES  # an unpacked block has so many lines of so many vectors
_NO_SCORE = -1e30
# With exact copies, a tile goes over its keys in three rounds. Without them it has only the second.
_FIRST_TOKENS, _CACHED, _TAIL = range(3)


class _Query:
    """One query's place in the scratch memory."""

    def __init__(self, address: Value, features: int) -> None:
        self._address = address
        self.peak, self.mass = address, address + 4  # of the parts that are merged so far
        self.old_factor, self.new_factor = address + 8, address + 12  # that merge those parts with the current one
        self.start, self.end = address + 16, address + 24  # of the positions that it sees in this round
        self.scores = address + _LINE
        self.q, self.sums, self.output = (self.scores + 4 * (PART + part * features) for part in range(3))

    @staticmethod
    def nbytes(features: int) -> int:
        return _LINE + 4 * (PART + 3 * features)


class _Tile:
    def __init__(self, k: Kernel, cache: Cache, span: Span, head: Value, count: Value) -> None:
        self.k, self.cache, self.span, self.head, self.count = k, cache, span, head, count
        self.features = round_up(cache.head_size, LANES)
        self.block = Matrix(k.scratch, k.constant(I64, 4 * SLAB))
        self._queries = k.scratch + 4 * SLAB * _BLOCK_LINES

    def query(self, index: Value) -> _Query:
        return _Query(self._queries + index * _Query.nbytes(self.features), self.features)

    def each_query(self) -> Iterator[_Query]:
        with self.k.loop(0, self.count) as index:
            yield self.query(index)

    def clear(self, address: Value) -> None:
        with self.k.loop(0, 4 * self.features, _LINE) as offset:
            (address + offset).store(self.k.constant(vec(F32)))


def attention(k: Kernel, head_size: int, key_type: CacheType, value_type: CacheType, has_exact: bool) -> None:
    batch = BatchTable(k)
    cache = Cache(k, head_size, key_type, value_type, has_exact)
    wanted_tiles, sharing, window, first, causal, sinks = k.words(6)
    q, out = k.matrix(), k.matrix()
    # Larger tiles unpack the cache less often, but every thread needs some.
    tile_size = ((batch.live * sharing * cache.heads // wanted_tiles).at_most(_MOST_QUERIES) // _GROUP).at_least(1)
    tile_size *= _GROUP

    def tiles_per_head(span: Span) -> Value:
        return (span.rows * sharing).ceil_div(tile_size)

    span, number = batch.tile_in_spans(lambda span: cache.heads * tiles_per_head(span))
    head, start = number // tiles_per_head(span), number % tiles_per_head(span) * tile_size
    tile = _Tile(k, cache, span, head, (span.rows * sharing - start).at_most(tile_size))

    def place(index: Value) -> tuple[Value, Value]:
        """A query's row, and its head."""
        return span.first_row + (start + index) // sharing, head * sharing + (start + index) % sharing

    with k.loop(0, tile.count) as index:
        query, (row, own_head) = tile.query(index), place(index)
        query.q.store((q[row] + own_head * (4 * head_size)).load(vec(F32, head_size)))
        tile.clear(query.output)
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
                bounds = k.vector([k.constant(I64), k.constant(I64, FIRST_EXACT), tail, end])  # between the rounds
                begin, end = begin.at_least(bounds[source]), end.at_most(bounds[source + 1])
            tile.query(index).start.store(begin)
            tile.query(index).end.store(end)
        _attend_to_range(tile, source.equals(_CACHED))
    with k.loop(0, tile.count) as index:
        query, (row, own_head) = tile.query(index), place(index)
        result = query.output.load(vec(F32, head_size)) / query.mass.load(F32)
        (out[row] + own_head * (4 * head_size)).store(unmixed(result, value_type))


def _attend_to_range(tile: _Tile, is_cached: Value) -> None:
    k = tile.k
    begin, end = tile.query(k.constant(I64)).start.load(I64), tile.query(tile.count - 1).end.load(I64)
    with k.loop(begin // PART * PART, (begin < end).choose(end, 0), PART) as part:
        used = (begin - part).at_least(0) // SLAB * SLAB, (end - part).at_most(PART)
        _score(tile, part, used, is_cached)
        for query in tile.each_query():
            _soften(k, part, used, query)
            tile.clear(query.sums)
        _add_values(tile, part, used, is_cached)
        for query in tile.each_query():
            old, new = query.old_factor.load(F32), query.new_factor.load(F32)
            with k.loop(0, 4 * tile.features, _LINE) as offset:
                output, sums = ((address + offset).load(vec(F32)) for address in (query.output, query.sums))
                (query.output + offset).store(output * old + sums * new)


def _multiply(
    tile: _Tile,
    lines: Value,
    vectors: int,
    factors: Callable[[_Query], Value],
    totals: Callable[[_Query], Value],
    is_first: Value | None = None,
) -> None:
    """Add each of the block's lines, times a query's factor for it, to that query's totals.

    If `is_first`, the totals start at 0.
    """
    k = tile.k
    with k.loop(0, tile.count, _GROUP) as first:
        for count in k.cases((tile.count - first).at_most(_GROUP), _GROUP):
            queries = [tile.query(first + index) for index in range(count)]
            at_once = max(n for n in (1, 2, 4) if vectors % n == 0 and (n == 1 or n * count <= k.isa.float_sums))
            with k.loop(0, vectors * _LINE, at_once * _LINE) as start:
                places = [[totals(query) + start + i * _LINE for i in range(at_once)] for query in queries]
                sums = [[Variable(place.load(vec(F32))) for place in own] for own in places]
                if is_first is not None:
                    for total in (total for own in sums for total in own):
                        total.value = is_first.choose(0.0, total.value)
                with k.loop(0, lines) as line:
                    numbers = [(tile.block[line] + start + i * _LINE).load(vec(F32)) for i in range(at_once)]
                    for query, own in zip(queries, sums, strict=True):
                        factor = (factors(query) + line * 4).load(F32)
                        for number, total in zip(numbers, own, strict=True):
                            total.value = k.fma(number, factor, total.value)
                for own_places, own in zip(places, sums, strict=True):
                    for place, total in zip(own_places, own, strict=True):
                        place.store(total.value)


def _score(tile: _Tile, part: Value, used: tuple[Value, Value], is_cached: Value) -> None:
    """A block's lines are features, and its lanes a slab's positions."""
    k, cache, keys = tile.k, tile.cache, tile.cache.keys
    page = keys.page(cache.pages.page(tile.span.slot, part), tile.head)
    values = cache.values.page(cache.pages.page(tile.span.slot, part), tile.head)
    next_page = keys.page(cache.pages.page(tile.span.slot, part + PART), tile.head)
    with k.loop(*used, SLAB) as position, k.loop(0, cache.head_size, _BLOCK_LINES) as first:
        lines = (k.constant(I64, cache.head_size) - first).at_most(_BLOCK_LINES)
        next_keys = (position + SLAB < PART).choose(keys.slot(page, position + SLAB), next_page)
        upcoming = [(keys, next_keys), (cache.values, cache.values.slot(values, position))]
        with k.when(is_cached), k.loop(0, lines, keys.run) as line:
            for store, address in upcoming:
                step = ceil_div(SLAB * store.slot_bytes, cache.head_size)
                k.prefetch(address + (first + line) * step, step * keys.run)
            for lane in k.steps(0, SLAB, LANES, unrolled=keys.run == 1):
                for index, numbers in enumerate(keys.read(keys.slot(page, position), lane, first + line)):
                    (tile.block[line + index] + lane * 4).store(numbers)
        if exact := cache.exact:
            with k.when(~is_cached), k.loop(0, (used[1] - position).at_most(SLAB), LANES) as lane:
                rows = [exact.row(tile.span, part + position + lane + i) for i in range(LANES)]
                with k.loop(0, lines, LANES) as line:
                    offset = exact.offsets(tile.head)[0] + (first + line) * 2
                    for index, numbers in enumerate(transposed([load_floats(k, row + offset, "F16") for row in rows])):
                        (tile.block[line + index] + lane * 4).store(numbers)
        _multiply(
            tile, lines, _BLOCK_VECTORS, lambda x: x.q + first * 4, lambda x: x.scores + position * 4, first.equals(0)
        )


def _soften(k: Kernel, part: Value, used: tuple[Value, Value], query: _Query) -> None:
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


def _add_values(tile: _Tile, part: Value, used: tuple[Value, Value], is_cached: Value) -> None:
    """A block's lines are positions, and its lanes features."""
    k, cache, values = tile.k, tile.cache, tile.cache.values
    page = values.page(cache.pages.page(tile.span.slot, part), tile.head)
    vectors = math.gcd(_BLOCK_VECTORS, tile.features // LANES)
    with k.loop(*used, _BLOCK_LINES) as position, k.loop(0, tile.features, vectors * LANES) as feature:
        lines = (used[1] - position).at_most(_BLOCK_LINES)
        with k.when(is_cached), k.loop(0, lines) as line:
            for index, numbers in enumerate(values.read(values.slot(page, position + line), feature, vectors)):
                (tile.block[line] + index * _LINE).store(numbers)
        if exact := cache.exact:
            with k.when(~is_cached), k.loop(0, lines) as line:
                row = exact.row(tile.span, part + position + line) + exact.offsets(tile.head)[1] + feature * 2
                for index in range(vectors):
                    (tile.block[line] + index * _LINE).store(load_floats(k, row + index * 2 * LANES, "F16"))
        _multiply(tile, lines, vectors, lambda x: x.scores + position * 4, lambda x: x.sums + feature * 4)
