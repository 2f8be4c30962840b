"""The cache types that attention multiplies in float32: how kernels write them, and unpack them.

Values go position by position: the codes, and then each block's numbers. Keys go in slabs of 64 positions, with the
positions side by side, which gives each vector lane its own key. What lies side by side is a number, or a 32-bit word
of codes.
"""

from collections.abc import Iterator

from longdraft.runtime.backends.cache_types import CACHE_BLOCK
from longdraft.runtime.backends.cpu.attention_tile import SLAB
from longdraft.runtime.backends.cpu.builder import I8, I16, I32, LANES, Value, join, vec
from longdraft.runtime.backends.cpu.cache_codes import dequantized, load_float_type
from longdraft.runtime.backends.cpu.cache_store import Store
from longdraft.runtime.backends.cpu.maths import load_floats


class FloatKeys(Store):
    def write(self, page: Value, position: Value, key: Value) -> None:
        k, lane = self.k, position % SLAB
        slab, (codes, numbers) = self.slot(page, position - lane), self.encoded(key)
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
            word, shift = divmod(index * bits, 32)
            own = (codes + (lane + word * SLAB) * 4).load(vec(I32)) >> shift
            if shift + bits > 32:
                own |= (codes + (lane + (word + 1) * SLAB) * 4).load(vec(I32)) << 32 - shift
            yield dequantized(k, own, kind, step, minimum)


class FloatValues(Store):
    def write(self, page: Value, position: Value, value: Value) -> None:
        slot, (codes, numbers) = self.slot(page, position), self.encoded(value)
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
        per_word = 8 if bits <= 4 else 4
        starts = [first * bits // 8 for first in range(0, LANES, per_word)]
        words = join([(stream + start).load(I32).spread(per_word) for start in starts])
        return words >> [lane * bits - 8 * starts[lane // per_word] for lane in range(LANES)]
