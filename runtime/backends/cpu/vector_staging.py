"""Stages cached vectors for attention's products. Float32 stays as it is, and the other types become int16."""

from collections.abc import Callable

from longdraft.runtime.backends.cache_types import CACHE_BLOCK
from longdraft.runtime.backends.cpu import fixed_point
from longdraft.runtime.backends.cpu.attention_tile import (
    LINE,
    SLAB,
    SLAB_VECTORS,
    Block,
    TileSizes,
    value_vectors,
)
from longdraft.runtime.backends.cpu.builder import F32, I8, I16, I32, I64, LANES, Value, transposed, vec
from longdraft.runtime.backends.cpu.kernel import Kernel, Matrix
from longdraft.runtime.backends.cpu.maths import is_finite, load_floats, sum_of_squares
from longdraft.runtime.backends.sizes import round_up

PART = 128  # Its staged keys and values stay in the L2 cache.


class VectorStaging:
    """Turns cached vectors into blocks, 16 vectors at a time. A vector's key is its end, and its value is its start."""

    def __init__(self, k: Kernel, size: int, key_size: int, value_size: int, type_name: str) -> None:
        self._k, self._size, self._key_size, self._value_size, self._type = k, size, key_size, value_size, type_name
        self.is_integer = type_name != "F32"
        self._number_bytes = 2 if self.is_integer else 4
        self.reads_for_each_cached_byte = 3 if type_name == "Q8_0" else 1  # at least, in one pass of both products
        self._row_bytes = round_up(size * self._number_bytes, LINE) + 3 * LINE  # q8_0's multipliers come last
        self._slab_bytes = round_up(key_size * self._number_bytes, LINE) * SLAB
        self._keys_at = LANES * self._row_bytes
        self._values_at = self._keys_at + PART // SLAB * self._slab_bytes
        self.sizes = TileSizes(key_size, value_size, PART, self._values_at + PART * value_size * self._number_bytes)

    def keys(self, staging: Value, position: Value) -> Block:
        address = staging + self._keys_at + position // SLAB * self._slab_bytes
        return Block(address, self._key_size * self._number_bytes // 4, SLAB_VECTORS, self.is_integer)

    def values(self, staging: Value, feature: Value, count: Value) -> Block:
        address = staging + self._values_at + feature * (PART * self._number_bytes)
        lines = count.ceil_div(4 // self._number_bytes)
        return Block(address, lines, value_vectors(self._value_size), self.is_integer)

    def stage(self, staging: Value, steps: Value, position: Value, address_of: Callable[[Value], Value]) -> None:
        """The 16 vectors from `position` on. `steps` gets a step for each."""
        k, rows = self._k, Matrix(staging, self._k.constant(I64, self._row_bytes))
        with k.loop(0, LANES) as index:
            (steps + (position + index) * 4).store(self._step(address_of(position + index), rows[index]))
        with k.loop(0, LANES) as index:
            self._convert(address_of(position + index), (steps + (position + index) * 4).load(F32), rows[index])
        keys, skipped = self.keys(staging, position), (self._size - self._key_size) * self._number_bytes
        with k.loop(0, keys.lines, LANES) as line:
            square = [
                (staging + (index * self._row_bytes + skipped) + line * 4).load(vec(I32)) for index in range(LANES)
            ]
            for offset, words in enumerate(transposed(square)):
                (keys.line(line + offset) + position % SLAB * 4).store(words)
        if self._value_size:
            self._stage_values(staging, rows, position)

    def _stage_values(self, staging: Value, rows: Matrix, position: Value) -> None:
        k, in_word, vectors = self._k, 4 // self._number_bytes, value_vectors(self._value_size)
        with k.loop(0, self._value_size, vectors * LANES) as feature, k.loop(0, LANES, in_word) as index:
            line = self.values(staging, feature, position).line((position + index) // in_word)
            source = rows[index] + feature * self._number_bytes
            if self.is_integer:
                count = vectors * LANES
                first, second = (each.load(vec(I16, count)) for each in (source, source + self._row_bytes))
                line.store(first.pick([lane // 2 + lane % 2 * count for lane in range(2 * count)], second))
            else:  # Earlier rows multiply this value by zero, so it must be finite. Its step carries any fault.
                numbers = source.load(vec(F32, vectors * LANES))
                line.store(is_finite(numbers).choose(numbers, 0.0))

    def _halves(self, vector: Value) -> fixed_point.Reader:
        return lambda feature: load_floats(self._k, vector + feature * 2, "F16")

    def _step(self, vector: Value, row: Value) -> Value:
        k = self._k
        if self._type == "F32":
            return sum_of_squares(k, vector, self._size) * 0.0 + 1.0
        if self._type == "F16":
            return fixed_point.step_of(k, self._halves(vector), self._size, fixed_point.VALUE)
        blocks = self._size // CACHE_BLOCK
        stored = (vector + self._size).load(vec(I16, blocks))
        steps = k.isa.from_half(stored.pick([min(lane, blocks) for lane in range(2 * LANES)]))
        peak = (steps.view(I32) & 0x7FFFFFFF).fold(Value.at_least).view(F32)
        step = fixed_point.step_of_blocks(k, (steps * steps).sum(), peak, fixed_point.VALUE)
        (row + (self._row_bytes - LINE)).store(fixed_point.rounded(k, steps, fixed_point.block_gain(step)))
        return step

    def _convert(self, vector: Value, step: Value, row: Value) -> None:
        k = self._k
        if self._type == "F32":
            with k.loop(0, 4 * self._size, LINE) as offset:
                (row + offset).store((vector + offset).load(vec(F32)))
        elif self._type == "F16":
            fixed_point.store_rounded(k, self._halves(vector), self._size, step, row)
        else:
            for block in range(self._size // CACHE_BLOCK):
                codes = (vector + block * CACHE_BLOCK).load(vec(I8, CACHE_BLOCK)).to(I16) << 8
                multiplier = (row + (self._row_bytes - LINE + 2 * block)).load(I16).spread(CACHE_BLOCK)
                (row + block * 2 * CACHE_BLOCK).store(fixed_point.widened(k, codes, multiplier))
