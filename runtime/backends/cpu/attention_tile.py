"""The scratch memory of one tile of attention, and the small matrix product that both its halves use."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from longdraft.runtime.backends.cpu import fixed_point
from longdraft.runtime.backends.cpu.builder import F32, I32, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.kernel import SCRATCH_BYTES, Kernel
from longdraft.runtime.backends.cpu.layout import softmax_state_bytes

LINE = 4 * LANES  # the bytes of a vector
GROUP = 6  # queries that share one pass over a block
SLAB = 64  # positions whose keys lie side by side
SLAB_VECTORS = SLAB // LANES
_MOST_QUERIES = 16 * GROUP  # in a tile


@dataclass(frozen=True)
class TileSizes:
    key_features: int  # a multiple of 16, as is the next
    value_features: int
    part: int  # keys that are scored together, before their values are added
    staging_bytes: int  # for keys and values that the product cannot read where they are cached

    @property
    def query_bytes(self) -> int:
        states = 2 * softmax_state_bytes(self.value_features)
        return LINE + 6 * self.part + 8 * self.key_features + 4 * self.value_features + states

    @property
    def queries_at(self) -> int:
        return 4 * self.part + self.staging_bytes

    @property
    def most_queries(self) -> int:
        return min(_MOST_QUERIES, (SCRATCH_BYTES - self.queries_at) // self.query_bytes // GROUP * GROUP)


def value_vectors(features: int) -> int:
    """The width of a block of values."""
    return next(n for n in (4, 2, 1) if features % (n * LANES) == 0)


class SoftmaxState:
    """The online softmax over some keys: the highest score, the sum of the weights, and the weighted sum of values."""

    def __init__(self, address: Value) -> None:
        self.peak, self.mass, self.output = address, address + 4, address + LINE


class Query:
    """One query's place in the scratch memory."""

    def __init__(self, address: Value, sizes: TileSizes) -> None:
        self.start, self.end = address, address + 8  # of the keys that it sees now
        self.old_factor, self.new_factor = address + 16, address + 20  # that merge the earlier parts with this one
        self.q_step, self.weight_gain = address + 24, address + 28  # of its int16 forms
        self.part_peak = address + 32  # the highest score of this part
        self.head_weight = address + 36  # in an indexer
        self.scores = address + LINE  # They are replaced by the softmax weights.
        self.rounded_weights = self.scores + 4 * sizes.part
        self.rounded_q = self.rounded_weights + 2 * sizes.part
        self.q = self.rounded_q + 4 * sizes.key_features
        self.sums = self.q + 4 * sizes.key_features  # of a product that takes several blocks
        self.segment = SoftmaxState(self.sums + 4 * sizes.value_features)
        self.total = SoftmaxState(self.segment.peak + softmax_state_bytes(sizes.value_features))


class Tile:
    """Some queries that read the same keys."""

    def __init__(self, k: Kernel, sizes: TileSizes, count: Value) -> None:
        self.k, self.sizes, self.count = k, sizes, count
        self.steps = k.scratch  # of the part's int16 keys, and then of its values
        self.staging = k.scratch + 4 * sizes.part

    def query(self, index: Value | int) -> Query:
        return Query(self.k.scratch + (index * self.sizes.query_bytes + self.sizes.queries_at), self.sizes)

    def each_query(self) -> Iterator[Query]:
        with self.k.loop(0, self.count) as index:
            yield self.query(index)

    def load_query(self, index: Value, source: Value, size: int, scale: float, rounds: bool) -> None:
        """Copy `size` floats, padded with zeros. If it `rounds`, they are also stored as int16."""
        k, query, features, whole = self.k, self.query(index), self.sizes.key_features, size // LANES * LANES
        with k.loop(0, 4 * whole, LINE) as offset:
            (query.q + offset).store((source + offset).load(vec(F32)) * scale)
        if rest := size - whole:
            last = (source + 4 * whole).load(vec(F32, rest)) * scale
            (query.q + 4 * whole).store(last.pick([min(lane, rest) for lane in range(LANES)]))
        if rounds:
            read = fixed_point.floats_at(query.q)
            query.q_step.store(step := fixed_point.step_of(k, read, features, fixed_point.QUERY))
            fixed_point.store_rounded(k, read, features, step, query.rounded_q)

    def fill(self, address: Value, number: Value | float) -> None:
        """As many floats as a value has."""
        with self.k.loop(0, 4 * self.sizes.value_features, LINE) as offset:
            (address + offset).store(self.k.constant(vec(F32)) + number)

    @property
    def passes(self) -> Value:
        """How many passes `multiply` makes over a block."""
        return self.count.ceil_div(GROUP)


@dataclass(frozen=True)
class Block:
    """Lines of vectors. Each line meets one float32 of a query, or, if `is_integer`, one pair of int16."""

    address: Value
    lines: Value | int
    vectors: int  # in a line
    is_integer: bool

    def line(self, index: Value | int) -> Value:
        return self.address + index * (self.vectors * LINE)


def multiply(
    tile: Tile,
    block: Block,
    factors: Callable[[Query], Value],
    finish: Callable[[Query, Value, Value], None],
    start: Callable[[Query, Value], Value] | None = None,
    prefetch: Callable[[int], None] | None = None,
) -> None:
    """For each query, add up the block's lines times the query's factors.

    `finish` gets a query, a byte offset within a line, and the sums there. `start` gives the sums to begin with.
    `prefetch` is told of the bytes that are read.
    """
    k, kind = tile.k, I32 if block.is_integer else F32
    with k.loop(0, tile.count, GROUP) as first:
        for count in k.cases((tile.count - first).at_most(GROUP), GROUP):
            queries = [tile.query(first + index) for index in range(count)]
            at_once = max(n for n in (1, 2, 4) if block.vectors % n == 0 and (n == 1 or n * count <= k.isa.float_sums))
            with k.loop(0, block.vectors * LINE, at_once * LINE) as first_offset:
                offsets = [first_offset + index * LINE for index in range(at_once)]
                sums = [
                    [Variable(start(query, offset) if start else k.constant(vec(kind))) for offset in offsets]
                    for query in queries
                ]
                with k.loop(0, block.lines) as line:
                    if prefetch:
                        prefetch(at_once * LINE)
                    numbers = [(block.line(line) + offset).load(vec(kind)) for offset in offsets]
                    for query, own in zip(queries, sums, strict=True):
                        factor = (factors(query) + line * 4).load(kind).spread()
                        for number, total in zip(numbers, own, strict=True):
                            if block.is_integer:
                                total.value = k.isa.add_pairs(total.value, number, factor)
                            else:
                                total.value = k.fma(number, factor, total.value)
                for query, own in zip(queries, sums, strict=True):
                    for offset, total in zip(offsets, own, strict=True):
                        finish(query, offset, total.value)
