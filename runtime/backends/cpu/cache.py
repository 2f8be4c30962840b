"""Where cached keys and values lie, and how kernels write them and unpack them to float32.

A store is [page, head, ...], so a page is one stretch of memory. Values then go position by position: the codes, and
then each block's numbers. Keys go in slabs of 64 positions, with the positions side by side, which gives each vector
lane its own key. What lies side by side is a number, a byte code, or a 32-bit word of narrower codes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from longdraft.runtime.backends.cache_types import CACHE_BLOCK, FIRST_EXACT, CacheType
from longdraft.runtime.backends.cpu.batch import PageTable, Rings, Span
from longdraft.runtime.backends.cpu.builder import I8, I16, I32, LANES, Value, join, vec
from longdraft.runtime.backends.cpu.cache_codes import as_float_type, dequantized, load_float_type, quantize
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.layout import slot_bytes
from longdraft.runtime.backends.cpu.maths import as_stored, load_floats
from longdraft.runtime.backends.sizes import MAX_HEAD_SIZE, PAGE

SLAB = 64
# Where `write` works in the scratch memory.
_HEAD_AT, _CODES_AT, _NUMBERS_AT = (part * 4 * MAX_HEAD_SIZE for part in range(3))


@dataclass(frozen=True)
class _Store:
    k: Kernel
    start: Value
    heads: Value
    head_size: int
    type: CacheType

    @property
    def code_bytes(self) -> int:
        return self.head_size * self.type.bits // 8

    @property
    def slot_bytes(self) -> int:
        return slot_bytes(self.type, self.head_size)

    def page(self, number: Value, head: Value) -> Value:
        """The address of one head's part of a page."""
        return self.start + (number * self.heads + head) * (PAGE * self.slot_bytes)

    def slot(self, page: Value, position: Value) -> Value:
        """The address of a position within the page. For keys it must start a slab."""
        return page + position * self.slot_bytes

    def _number_index(self, feature: Value) -> Value:
        """Of the step of the feature's block."""
        return feature // self.type.block(self.head_size) * self.type.numbers_per_block

    def _encoded(self, head: Value) -> tuple[Value, Value]:
        """Return where the codes are in the scratch memory, and where the blocks' numbers are."""
        k = self.k
        codes, numbers = k.scratch + _CODES_AT, k.scratch + _NUMBERS_AT
        if self.type.quantized:
            (k.scratch + _HEAD_AT).store(head)
            quantize(k, k.scratch + _HEAD_AT, self.head_size, self.type, codes, numbers)
        else:
            codes.store(as_float_type(k, head, self.type))
        return codes, numbers

    @property
    def _number_count(self) -> int:
        return self.head_size // self.type.block(self.head_size) * self.type.numbers_per_block


class Keys(_Store):
    def write(self, page: Value, position: Value, key: Value) -> None:
        k, lane = self.k, position % SLAB
        slab, (codes, numbers) = self.slot(page, position - lane), self._encoded(key)
        unit = {8: I8, 16: I16}.get(self.type.bits, I32)
        size = unit.width // 8
        with k.loop(0, self.code_bytes, size) as offset:
            (slab + offset * SLAB + lane * size).store((codes + offset).load(unit))
        with k.loop(0, 2 * self._number_count, 2) as offset:
            (slab + (offset + self.code_bytes) * SLAB + lane * 2).store((numbers + offset).load(I16))

    def head_steps(self, slab: Value, lane: Value) -> Value:
        """Of 16 positions, for a type that has one step for a head."""
        return load_floats(self.k, slab + self.code_bytes * SLAB + lane * 2, "F16")

    @property
    def run(self) -> int:
        """The features that `read` gives at a time."""
        return CACHE_BLOCK if self.type.quantized else 1

    def read(self, slab: Value, lane: Value, feature: Value) -> Iterator[Value]:
        """A run of features from `feature` on, each for 16 positions from `lane` on."""
        k, kind, bits = self.k, self.type, self.type.bits
        if not kind.quantized:
            yield load_float_type(k, slab + (feature * SLAB + lane) * (bits // 8), kind)
            return
        numbers = slab + self.code_bytes * SLAB + (self._number_index(feature) * SLAB + lane) * 2
        step = load_floats(k, numbers, "F16")
        minimum = load_floats(k, numbers + 2 * SLAB, "F16") if kind.rule == "range" else None
        codes = slab + feature * bits // 8 * SLAB
        for index in range(CACHE_BLOCK):
            if bits == 8:
                own = (codes + index * SLAB + lane).load(vec(I8)).to(I32)
            else:
                word, shift = divmod(index * bits, 32)
                own = (codes + (lane + word * SLAB) * 4).load(vec(I32)) >> shift
                if shift + bits > 32:
                    own |= (codes + (lane + (word + 1) * SLAB) * 4).load(vec(I32)) << 32 - shift
            yield dequantized(k, own, kind, step, minimum)


class Values(_Store):
    def write(self, page: Value, position: Value, value: Value) -> None:
        slot, (codes, numbers) = self.slot(page, position), self._encoded(value)
        slot.store(codes.load(vec(I8, self.code_bytes)))
        if self.type.quantized:
            (slot + self.code_bytes).store(numbers.load(vec(I16, self._number_count)))

    def head_steps(self, slot: Value) -> Value:
        """Of 16 positions from this one on, for a type that has one step for a head."""
        steps = [(slot + index * self.slot_bytes + self.code_bytes).load(I16) for index in range(LANES)]
        return self.k.isa.from_half(self.k.vector(steps))

    def read(self, slot: Value, feature: Value, vectors: int) -> Iterator[Value]:
        """So many vectors of one position's features. `feature` is a multiple of their size together."""
        k, kind, bits = self.k, self.type, self.type.bits
        for index in range(vectors):
            codes = slot + feature // 8 * bits + index * 2 * bits
            if not kind.quantized:
                yield load_float_type(k, codes, kind)
                continue
            if index * LANES % kind.block(self.head_size) == 0:
                numbers = slot + self.code_bytes + self._number_index(feature + index * LANES) * 2
                step = load_floats(k, numbers, "F16", 1)[0].spread()
                minimum = load_floats(k, numbers + 2, "F16", 1)[0].spread() if kind.rule == "range" else None
            yield dequantized(k, self._codes(codes), kind, step, minimum)

    def _codes(self, stream: Value) -> Value:
        """Each lane gets the word that holds its code, shifted. The steps follow, so no load leaves the slot."""
        bits = self.type.bits
        if bits == 8:
            return stream.load(vec(I8)).to(I32)
        per_word = 8 if bits <= 4 else 4
        starts = [first * bits // 8 for first in range(0, LANES, per_word)]
        words = join([(stream + start).load(I32).spread(per_word) for start in starts])
        return words >> [lane * bits - 8 * starts[lane // per_word] for lane in range(LANES)]


class ExactRows:
    """The kernel's next arguments: the fields of `ExactTokens`."""

    def __init__(self, k: Kernel, heads: Value, head_size: int) -> None:
        self._k, self._heads, self._head_bytes = k, heads, 2 * head_size
        (self.tail,) = k.words(1)
        self._first, self._ring, self._fresh = Rings(k), Rings(k), k.matrix()

    def write(self, row: Value, slot: Value, position: Value, head: Value, key: Value, value: Value) -> None:
        for offset, x in zip(self.offsets(head), (key, value), strict=True):
            halves = as_stored(self._k, x, "F16")
            (self._fresh[row] + offset).store(halves)
            with self._k.when(position < FIRST_EXACT):
                (self._first.row(slot, position) + offset).store(halves)

    def offsets(self, head: Value) -> tuple[Value, Value]:
        """Of a head's key and of its value, within a row."""
        return head * self._head_bytes, (self._heads + head) * self._head_bytes

    def row(self, span: Span, position: Value) -> Value:
        """The address of a position's copy. For a position that has none, it is another's."""
        position = position.at_most(span.end - 1)
        later = self._ring.recalled(position, span, self._fresh)
        return (position < FIRST_EXACT).choose(self._first.row(span.slot, position), later)


class Cache:
    """The kernel's next arguments: the page table, and one layer's cache."""

    def __init__(self, k: Kernel, head_size: int, key_type: CacheType, value_type: CacheType, has_exact: bool) -> None:
        self.head_size, self.pages = head_size, PageTable(k)
        self.heads, keys, values = k.words(3)
        self.keys = Keys(k, keys, self.heads, head_size, key_type)
        self.values = Values(k, values, self.heads, head_size, value_type)
        self.exact = ExactRows(k, self.heads, head_size) if has_exact else None
