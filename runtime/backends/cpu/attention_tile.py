"""The scratch memory of one tile of attention, and the small matrix product that both its halves use."""

from collections.abc import Callable, Iterator

from longdraft.runtime.backends.cpu.batch import Span
from longdraft.runtime.backends.cpu.builder import F32, I64, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.cache import SLAB, Cache
from longdraft.runtime.backends.cpu.kernel import Kernel, Matrix
from longdraft.runtime.backends.sizes import ATTENTION_PART as PART
from longdraft.runtime.backends.sizes import round_up

LINE = 4 * LANES  # the bytes of a vector
GROUP = 6  # queries that share one pass over a block
BLOCK_LINES, BLOCK_VECTORS = 64, SLAB // LANES  # an unpacked block has so many lines of so many vectors


class Query:
    """One query's place in the scratch memory."""

    def __init__(self, address: Value, features: int) -> None:
        self._address = address
        self.peak, self.mass = address, address + 4  # of the parts that are merged so far
        self.old_factor, self.new_factor = address + 8, address + 12  # that merge those parts with the current one
        self.start, self.end = address + 16, address + 24  # of the positions that it sees in this round
        self.scores = address + LINE
        self.q, self.sums, self.output = (self.scores + 4 * (PART + part * features) for part in range(3))

    @staticmethod
    def nbytes(features: int) -> int:
        return LINE + 4 * (PART + 3 * features)


class Tile:
    def __init__(self, k: Kernel, cache: Cache, span: Span, head: Value, count: Value) -> None:
        self.k, self.cache, self.span, self.head, self.count = k, cache, span, head, count
        self.features = round_up(cache.head_size, LANES)
        self.block = Matrix(k.scratch, k.constant(I64, 4 * SLAB))
        self._queries = k.scratch + 4 * SLAB * BLOCK_LINES

    def query(self, index: Value) -> Query:
        return Query(self._queries + index * Query.nbytes(self.features), self.features)

    def each_query(self) -> Iterator[Query]:
        with self.k.loop(0, self.count) as index:
            yield self.query(index)

    def fill(self, address: Value, number: Value | float) -> None:
        with self.k.loop(0, 4 * self.features, LINE) as offset:
            (address + offset).store(self.k.constant(vec(F32)) + number)


def multiply(
    tile: Tile,
    lines: Value,
    vectors: int,
    factors: Callable[[Query], Value],
    totals: Callable[[Query], Value],
    is_first: Value | None = None,
) -> None:
    """Add each of the block's lines, times a query's factor for it, to that query's totals.

    If `is_first`, the totals start at 0.
    """
    k = tile.k
    with k.loop(0, tile.count, GROUP) as first:
        for count in k.cases((tile.count - first).at_most(GROUP), GROUP):
            queries = [tile.query(first + index) for index in range(count)]
            at_once = max(n for n in (1, 2, 4) if vectors % n == 0 and (n == 1 or n * count <= k.isa.float_sums))
            with k.loop(0, vectors * LINE, at_once * LINE) as start:
                places = [[totals(query) + start + i * LINE for i in range(at_once)] for query in queries]
                sums = [[Variable(place.load(vec(F32))) for place in own] for own in places]
                if is_first is not None:
                    for total in (total for own in sums for total in own):
                        total.value = is_first.choose(0.0, total.value)
                with k.loop(0, lines) as line:
                    numbers = [(tile.block[line] + start + i * LINE).load(vec(F32)) for i in range(at_once)]
                    for query, own in zip(queries, sums, strict=True):
                        factor = (factors(query) + line * 4).load(F32)
                        for number, total in zip(numbers, own, strict=True):
                            total.value = k.fma(number, factor, total.value)
                for own_places, own in zip(places, sums, strict=True):
                    for place, total in zip(own_places, own, strict=True):
                        place.store(total.value)
