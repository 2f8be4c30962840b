"""How a head's features become the bytes of a cache type, and how numbers come back from them.

Codes are a stream of bits, lowest first. An 8-bit code is the signed level. Others count from the lowest level.
"""

import math

from longdraft.runtime.backends.cache_types import FP8_LARGEST, CacheType
from longdraft.runtime.backends.cpu.builder import F32, I8, I16, I32, I64, LANES, Value, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import as_stored, load_floats, nearest, sqrt, sum_of_squares

_LINE = 4 * LANES
_FP8_NAN = 0x7F


def _hadamard(x: Value, kind: CacheType) -> Value:
    size = kind.mixed_features(x.lanes)
    for bit in (1 << n for n in range(size.bit_length() - 1)):
        x = x.pick([i ^ bit for i in range(x.lanes)]) + x * [-1.0 if i & bit else 1.0 for i in range(x.lanes)]
    return x * (1 / math.sqrt(size))


def mixed(head: Value, kind: CacheType) -> Value:
    return _hadamard(head * kind.signs(head.lanes), kind)


def unmixed(head: Value, kind: CacheType) -> Value:
    return _hadamard(head, kind) * kind.signs(head.lanes)


def _rounded_shift(bits: Value, count: int) -> Value:
    """Drop the lowest bits. A tie goes to the even result."""
    is_odd = (bits >> count) & 1
    return (bits + (2 ** (count - 1) - 1) + is_odd) >> count


def as_float_type(k: Kernel, x: Value, kind: CacheType) -> Value:
    """Round to nearest even. A NaN stays one."""
    if kind.name == "f32":
        return x
    bits, is_number = x.view(I32), x.equals(x)
    if kind.name == "bf16":
        return is_number.choose(_rounded_shift(bits, 16), 0x7FC0).to(I16)
    size = is_number.choose((bits & 0x7FFFFFFF).view(F32), 0.0).at_most(FP8_LARGEST)
    normal = _rounded_shift(size.view(I32), 20) - (120 << 3)  # the exponent's bias falls from 127 to 7
    code = (size < 2.0**-6).choose(nearest(size * 2.0**9).to(I32), normal)
    return is_number.choose(code | ((bits >> 24) & 0x80), _FP8_NAN).to(I8)


def load_float_type(k: Kernel, address: Value, kind: CacheType) -> Value:
    if kind.bits > 8:
        return load_floats(k, address, kind.name.upper())
    codes = address.load(vec(I8)).to(I16)
    # In a float16, the same fields stand for 1/256 of the number. All ones are NaN, which float16 has elsewhere.
    halves = codes << 7 & 0xBF80
    return k.isa.from_half((halves & 0x3F80).equals(0x3F80).choose(0x7E00, halves)) * 256.0


def _codes(ratio: Value, kind: CacheType) -> tuple[Value, Value]:
    """The nearest level's code, and that level. A NaN gets the lowest."""
    k, lowest = ratio.k, float(kind.levels[0])
    if not kind.table:
        level = nearest((ratio >= lowest).choose(ratio, lowest).at_most(float(kind.levels[-1])))
        return (level if kind.bits == 8 else level - lowest).to(I32), level
    codes, level = k.constant(vec(I32)), k.constant(vec(F32), lowest)
    for threshold, above in zip(kind.thresholds, kind.levels[1:], strict=True):
        codes += (ratio > threshold).to(I32, unsigned=True)
        level = (ratio > threshold).choose(float(above), level)
    return codes, level


def _store_codes(codes: Value, bits: int, stream: Value) -> None:
    """Sixteen codes. Up to 7 bytes after them are overwritten."""
    if bits == 8:
        stream.store(codes.to(I8))
        return
    for index, half in enumerate(codes.split(2)):
        (stream + index * bits).store((half.to(I64) << [bits * lane for lane in range(half.lanes)]).sum())


def quantize(k: Kernel, head: Value, head_size: int, kind: CacheType, stream: Value, numbers: Value) -> None:
    """`head` is the address of float32 features. `numbers` gets each block's step, and then its minimum."""
    if kind.rule == "norm":
        squares, level_squares = sum_of_squares(k, head, head_size), k.variable(vec(F32))
        gain = k.constant(F32, kind.table_deviation * math.sqrt(head_size)) / sqrt(k, squares)
        with k.loop(0, head_size // LANES) as line:
            codes, levels = _codes((head + line * _LINE).load(vec(F32)) * gain, kind)
            _store_codes(codes, kind.bits, stream + line * (2 * kind.bits))
            level_squares.value += levels * levels
        numbers.store(as_stored(k, sqrt(k, squares / level_squares.value.sum()), "F16"))
        return
    size = kind.block(head_size)
    with k.loop(0, head_size // size) as index:
        block = (head + index * (4 * size)).load(vec(F32, size))
        greatest, least = block.fold(Value.at_least), block.fold(Value.at_most)
        own = numbers + index * (2 * kind.numbers_per_block)
        if kind.rule == "range":
            step = as_stored(k, (greatest - least) / float(kind.levels[-1]), "F16")
            (own + 2).store(minimum := as_stored(k, least, "F16"))
            block = block - k.isa.from_half(minimum)
        else:
            peak = (greatest + least >= 0.0).choose(greatest, least) + (block * 0.0).sum()  # which keeps any NaN
            step = as_stored(k, peak / float(kind.levels[0]), "F16")
        own.store(step)
        for half, ratio in enumerate((block / k.isa.from_half(step)).split(size // LANES)):
            _store_codes(_codes(ratio, kind)[0], kind.bits, stream + (index * size + half * LANES) * kind.bits // 8)


def is_scaled_later(kind: CacheType) -> bool:
    """With one step for a whole head, attention applies it and the lowest level to a sum, and not to each feature."""
    return kind.rule == "norm"


def dequantized(k: Kernel, codes: Value, kind: CacheType, step: Value, minimum: Value | None) -> Value:
    """A narrow code is in the lowest bits of its lane, and any bits may be above it. Only a minimum adds a rounding.

    A type that `is_scaled_later` gives only the level's distance from the lowest.
    """
    lowest, above_lowest = kind.levels[0], codes & 2**kind.bits - 1
    if kind.table:  # The three high bytes of each lane look up the lowest level, and so stay zero.
        table = tuple(level - lowest for level in kind.table) * (16 // len(kind.table))
        above_lowest = k.isa.look_up(table, above_lowest.view(I8)).view(I32)
    if is_scaled_later(kind):
        return above_lowest.to(F32)
    return k.fma(above_lowest.to(F32), step, step * float(lowest) if minimum is None else minimum)
