"""Attention through a KV cache. A group of queries is those of one KV head and one span. A part is a page."""

from longdraft.runtime.backends.cache_types import FIRST_EXACT, CacheType
from longdraft.runtime.backends.cpu import float_attention, softmax
from longdraft.runtime.backends.cpu.attention_tile import TileSizes
from longdraft.runtime.backends.cpu.batch import Span
from longdraft.runtime.backends.cpu.builder import I64, LANES, Value
from longdraft.runtime.backends.cpu.cache import Cache
from longdraft.runtime.backends.cpu.flash_attention import FlashAttention, Results
from longdraft.runtime.backends.cpu.integer_cache import MULTIPLIER_BYTES, IntegerKeys, IntegerValues
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.sizes import PAGE, round_up

# With exact copies, a tile goes over a segment in three rounds. Without them it has only the second.
_FIRST_TOKENS, _CACHED, _TAIL = range(3)
_BLOCK_BYTES = 64 << 10  # for the largest block that is unpacked


def attention(k: Kernel, head_size: int, key_type: CacheType, value_type: CacheType, has_exact: bool) -> None:
    results = Results(k, head_size, value_type)
    cache = Cache(k, head_size, key_type, value_type, has_exact)
    _CachedAttention(k, results, cache).emit(rounds_queries=isinstance(cache.keys, IntegerKeys))


class _CachedAttention(FlashAttention):
    def __init__(self, k: Kernel, results: Results, cache: Cache) -> None:
        features = round_up(cache.head_size, LANES)
        sizes = TileSizes(features, features, PAGE, MULTIPLIER_BYTES + _BLOCK_BYTES)
        super().__init__(k, results, sizes, cache.head_size, q_scale=1)
        self._cache, self._sharing = cache, results.heads // cache.heads
        self._window, self._first, self._causal = k.words(3)

    def groups(self, span: Span) -> Value:
        return self._cache.heads

    def queries_in_group(self, span: Span) -> Value:
        return span.rows * self._sharing

    def row_and_head(self, query: Value) -> tuple[Value, Value]:
        return self.span.first_row + query // self._sharing, self.group * self._sharing + query % self._sharing

    def keys_of_span(self, span: Span) -> tuple[Value, Value]:
        return (span.position + 1 - self._window).at_least(self._first), span.end

    def attend_to_segment(self, first: Value, end: Value) -> None:
        k, exact = self.k, self._cache.exact
        with k.loop(*((_FIRST_TOKENS, _TAIL + 1) if exact else (_CACHED, _CACHED + 1))) as source:
            for index, row, _ in self.each_query():
                after = self.batch.row(row).position + 1
                start = (after - self._window).at_least(self._first).at_least(first)
                stop = (self._causal > 0).choose(after, self.span.end).at_most(end)
                if exact:
                    tail = (after - exact.tail).at_least(FIRST_EXACT)
                    # The first tokens end where the cached ones start, and those end where the tail starts.
                    bounds = k.vector([k.constant(I64), k.constant(I64, FIRST_EXACT), tail, stop])
                    start, stop = start.at_least(bounds[source]), stop.at_most(bounds[source + 1])
                self.tile.query(index).start.store(start)
                self.tile.query(index).end.store(stop)
            with self.parts() as (part, used):
                self._attend_to_part(part, used, source.equals(_CACHED))

    def _attend_to_part(self, part: Value, used: softmax.Range, is_cached: Value) -> None:
        k, cache, tile = self.k, self._cache, self.tile
        keys, values, slot = cache.keys, cache.values, self.span.slot
        key_page, value_page = (store.page(cache.pages.page(slot, part), self.group) for store in (keys, values))
        next_keys = keys.page(cache.pages.page(slot, part + PAGE), self.group)
        with k.when(is_cached):
            if isinstance(keys, IntegerKeys):
                keys.score(tile, key_page, used, read_next=value_page)
            else:
                float_attention.score(tile, keys, key_page, used, read_next=value_page)
        if cache.exact:
            with k.when(~is_cached):
                float_attention.score_exact(tile, cache.exact.of(self.span, part, self.group), used)
        softmax.weigh(tile, part, used)
        with k.when(is_cached):
            if isinstance(values, IntegerValues):
                values.add_values(tile, value_page, used, read_next=next_keys)
            else:
                float_attention.add_values(tile, values, value_page, used, read_next=next_keys)
        if cache.exact:
            with k.when(~is_cached):
                float_attention.add_exact_values(tile, cache.exact.of(self.span, part, self.group), used)
