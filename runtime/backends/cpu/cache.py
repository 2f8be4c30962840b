"""How kernels write and read cached keys and values.

A store is [page, head, ...], so a page is one stretch of memory. Values then go position by position. Keys go
in slabs of [feature, position], which gives each vector lane its own key. Quantized codes come before their steps.
"""

import math
from dataclasses import dataclass

from runtime.backends.cache_types import CACHE_BLOCK, CacheType
from runtime.backends.cpu.builder import F32, I8, I32, LANES, Value, vec
from runtime.backends.cpu.kernel import Kernel
from runtime.backends.cpu.layout import slot_bytes
from runtime.backends.cpu.maths import as_stored, load_floats, nearest
from runtime.backends.sizes import PAGE

SLAB = 64


def _widen(codes: Value, bits: int, slot: Value) -> Value:
    """The signed number in each byte, or in its nibble `slot`."""
    wide = codes.to(I32)
    return (wide if bits == 8 else (wide << (28 - slot * 4).to(I32)).shift_signed(28)).to(F32)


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
        """The address of one head's part of a page. The other methods take it, and a position within the page."""
        return self.start + (number * self.heads + head) * (PAGE * self.slot_bytes)

    def slot(self, page: Value, position: Value) -> Value:
        return page + position * self.slot_bytes

    def hadamard(self, x: Value) -> Value:
        size = self.type.mixed_features(self.head_size)
        for bit in (1 << n for n in range(size.bit_length() - 1)):
            x = x.pick([i ^ bit for i in range(x.lanes)]) + x * [-1.0 if i & bit else 1.0 for i in range(x.lanes)]
        return x * (1 / math.sqrt(size))

    def _floats(self, x: Value) -> Value:
        return as_stored(self.k, x, self.type.name.upper())

    def _blocks(self, x: Value) -> list[tuple[Value, Value]]:
        """The codes and the step of each block. Two 4-bit codes that are 16 features apart share a byte."""
        lowest, blocks = -(2.0 ** (self.type.bits - 1)), []
        for block in self.hadamard(x).split(self.head_size // CACHE_BLOCK):
            high, low = block.fold(Value.at_least), block.fold(Value.at_most)
            step = as_stored(self.k, (high + low >= 0.0).choose(high, low) / lowest, "F16")
            ratio = block / self.k.isa.from_half(step)
            codes = nearest((ratio >= lowest).choose(ratio, lowest).at_most(-lowest - 1)).to(I32).to(I8)
            if self.type.bits == 4:
                first, second = codes.split(2)
                codes = first & 15 | second << 4
            blocks.append((codes, step))
        return blocks


class Keys(_Store):
    def _slab(self, page: Value, position: Value) -> tuple[Value, Value]:
        return self.slot(page, position - position % SLAB), position % SLAB

    def write(self, page: Value, position: Value, key: Value) -> None:
        slab, lane = self._slab(page, position)
        if not self.type.quantized:
            numbers = self._floats(key)
            for feature in range(self.head_size):
                (slab + (lane + feature * SLAB) * (self.type.bits // 8)).store(numbers[feature])
            return
        for index, (codes, step) in enumerate(self._blocks(key)):
            for byte in range(codes.lanes):
                (slab + lane + (index * codes.lanes + byte) * SLAB).store(codes[byte])
            (slab + self.code_bytes * SLAB + (lane + index * SLAB) * 2).store(step)

    def read(self, page: Value, position: Value, feature: Value) -> Value:
        """One feature of 16 positions."""
        slab, lane = self._slab(page, position)
        if not self.type.quantized:
            return load_floats(self.k, slab + (feature * SLAB + lane) * (self.type.bits // 8), self.type.name.upper())
        line = feature if self.type.bits == 8 else feature // CACHE_BLOCK * LANES + feature % LANES
        codes = _widen((slab + line * SLAB + lane).load(vec(I8)), self.type.bits, feature // LANES % 2)
        return codes * load_floats(
            self.k, slab + self.code_bytes * SLAB + (feature // CACHE_BLOCK * SLAB + lane) * 2, "F16"
        )


class Values(_Store):
    def write(self, page: Value, position: Value, value: Value) -> None:
        slot = self.slot(page, position)
        if not self.type.quantized:
            slot.store(self._floats(value))
            return
        for index, (codes, step) in enumerate(self._blocks(value)):
            (slot + index * codes.lanes).store(codes)
            (slot + self.code_bytes + index * 2).store(step)

    def read(self, slot: Value, feature: Value) -> Value:
        """Sixteen features of one position."""
        if not self.type.quantized:
            return load_floats(self.k, slot + feature * (self.type.bits // 8), self.type.name.upper())
        offset = feature if self.type.bits == 8 else feature // CACHE_BLOCK * LANES
        codes = _widen((slot + offset).load(vec(I8)), self.type.bits, feature // LANES % 2)
        return codes * load_floats(self.k, slot + self.code_bytes + feature // CACHE_BLOCK * 2, "F16", 1)[0]
