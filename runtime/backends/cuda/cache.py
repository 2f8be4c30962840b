"""How kernels write and read cached keys and values.

A store is three tensors as [page, head, position, ...]. Here a slot is one head's place at one position.
- The first has the numbers of a float type, or byte codes, or else the low 2 or 4 bits of each code.
- The second has each code's top bit, if codes have 3 or 5 bits.
- The third has each block's step, and then its minimum.

Narrow codes count from the lowest level. They fill int32 words as pairs: the low half of a word has the even features,
and the high half the odd ones. One instruction then unpacks two features, as in `unpack.py`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from longdraft.runtime.backends import cache_types
from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.cuda.unpack import (
    BOTH_HALVES,
    HALF_1024,
    as_halves,
    as_pair,
    from_biased,
    multiply_add,
    permute_bytes,
)

SIGN_FACTOR, SIGN_BIT = tl.constexpr(cache_types.SIGN_FACTOR), tl.constexpr(cache_types.SIGN_BIT)
FP8_LARGEST, CACHE_BLOCK = tl.constexpr(cache_types.FP8_LARGEST), tl.constexpr(cache_types.CACHE_BLOCK)


@dataclass(frozen=True)
class CacheFormat:
    """A cache type for one head size, as constants for the kernels."""

    name: str
    rule: str
    bits: int
    head_size: int
    rounds: int  # of the Hadamard transform
    has_signs: bool
    low_bits: int  # in the first tensor
    block: int  # features for each step, padded like the head
    numbers: int  # in the third tensor, for each slot
    lowest: int
    highest: int
    thresholds: tuple[float, ...]  # only of a table
    table: tuple[int, ...]
    table_words: tuple[int, ...]  # the levels above the lowest, four to a word
    table_deviation: float

    @classmethod
    def of(cls, kind: CacheType, head_size: int) -> "CacheFormat":
        levels = kind.levels if kind.quantized else (0,)
        table = bytes(level - levels[0] for level in kind.table)
        return cls(
            kind.name,
            kind.rule,
            kind.bits,
            head_size,
            kind.mixed_features(head_size).bit_length() - 1,
            kind.has_signs,
            kind.bits & ~1,
            triton.next_power_of_2(kind.block(head_size)),
            head_size // kind.block(head_size) * kind.numbers_per_block,
            levels[0],
            levels[-1],
            kind.thresholds if kind.table else (),
            kind.table,
            tuple(int.from_bytes(table[at : at + 4], "little", signed=True) for at in range(0, len(table), 4)),
            kind.table_deviation,
        )


@triton.jit
def narrowed(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Float16 saturates, but keeps a NaN."""
    if tl.float16 == TYPE:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x.to(TYPE)


@triton.jit
def _hadamard(x: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """Multiply each run of 2 ** ROUNDS features by the orthonormal Hadamard matrix."""
    FEATURES: tl.constexpr = x.shape[0]
    for _ in tl.static_range(ROUNDS):
        even, odd = tl.split(tl.reshape(x, (FEATURES // 2**ROUNDS, 2**ROUNDS // 2, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (FEATURES,)) * 0.7071067811865476
    return x


@triton.jit
def _signed(x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.has_signs:
        feature = tl.arange(0, x.shape[0])
        x = tl.where((feature * feature * SIGN_FACTOR & SIGN_BIT) > 0, -x, x)
    return x


@triton.jit
def mixed(x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return _hadamard(_signed(x, F), F.rounds)


@triton.jit
def unmixed(x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return _signed(_hadamard(x, F.rounds), F)


@triton.jit
def _as_float_type(x: tl.tensor, TYPE: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """Round to nearest even. Older cards have no instructions for bf16 or FP8, so those are stored as integers."""
    bits = x.to(tl.int32, bitcast=True)
    if F.name == "bf16":
        stored = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(TYPE)
    elif F.bits == 8:
        size = tl.minimum(tl.where(x == x, tl.abs(x), 0.0), FP8_LARGEST)
        size_bits = size.to(tl.int32, bitcast=True)
        normal = ((size_bits + 0x7FFFF + ((size_bits >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last bit stands for 2 ** -9
        code = tl.where(size < 0.015625, subnormal, normal) | ((bits >> 24) & 0x80)
        stored = tl.where(x == x, code, 0x7F).to(TYPE)
    else:
        stored = narrowed(x, TYPE)
    return stored


@triton.jit
def _from_float_type(x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.name == "bf16":
        x = narrowed((x.to(tl.int32) << 16).to(tl.float32, bitcast=True), tl.float16)
    elif F.bits == 8:  # In a float16, the same fields stand for 1/256 of the number.
        halves = (x.to(tl.int32) << 7) & 0xBF80
        halves = tl.where((halves & 0x3F80) == 0x3F80, 0x7E00, halves)
        x = halves.to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    return x


@triton.jit
def _nearest_levels(ratio: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """Each number's code, counted from the lowest level, and that level. A NaN gets the lowest."""
    if len(F.table) > 0:
        codes, levels = tl.zeros(ratio.shape, tl.int32), tl.full(ratio.shape, F.lowest, tl.float32)
        for index in tl.static_range(len(F.thresholds)):
            codes += (ratio > F.thresholds[index]).to(tl.int32)
            levels = tl.where(ratio > F.thresholds[index], F.table[index + 1] * 1.0, levels)
    else:
        levels = tl.floor(ratio + 0.5)
        levels = tl.minimum(tl.where(levels >= F.lowest, levels, F.lowest * 1.0), F.highest * 1.0)
        codes = levels.to(tl.int32) - F.lowest
    return codes, levels


@triton.jit
def _store_plane(plane: tl.tensor, slot: tl.tensor, pieces: tl.tensor, WIDTH: tl.constexpr, F: tl.constexpr) -> None:
    PER_WORD: tl.constexpr = 32 // WIDTH
    WORDS: tl.constexpr = F.head_size // PER_WORD
    within = tl.arange(0, PER_WORD)[None, :]
    words = tl.sum(
        tl.reshape(pieces, (pieces.shape[0] // PER_WORD, PER_WORD)) << (within // 2 * WIDTH + within % 2 * 16), 1
    )
    place = tl.arange(0, words.shape[0])
    tl.store(plane + slot * WORDS + place, words, place < WORDS)


@triton.jit
def _quantize(numbers: tl.tensor, x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Store a head's steps and minimums, and return its codes."""
    FEATURES: tl.constexpr = x.shape[0]
    blocks, index = tl.reshape(x, (FEATURES // F.block, F.block)), tl.arange(0, FEATURES // F.block)
    if F.rule == "norm":
        squares = tl.sum(x * x)
        codes, levels = _nearest_levels(x * (F.table_deviation * F.head_size**0.5 / tl.sqrt(squares)), F)
        level_squares = tl.sum(tl.where(tl.arange(0, FEATURES) < F.head_size, levels * levels, 0.0))
        tl.store(numbers, narrowed(tl.sqrt(squares / level_squares), tl.float16))
    else:
        greatest, least, faults = tl.max(blocks, 1), tl.min(blocks, 1), tl.sum(blocks * 0.0, 1)
        if F.rule == "range":
            step, minimum = narrowed((greatest - least + faults) / F.highest, tl.float16), narrowed(least, tl.float16)
            tl.store(numbers + 2 * index, step, 2 * index < F.numbers)
            tl.store(numbers + 2 * index + 1, minimum, 2 * index < F.numbers)
            blocks -= minimum.to(tl.float32)[:, None]
        else:
            step = narrowed((tl.where(greatest + least >= 0, greatest, least) + faults) / F.lowest, tl.float16)
            tl.store(numbers + index, step, index < F.numbers)
        codes, _ = _nearest_levels(tl.reshape(blocks / step.to(tl.float32)[:, None], (FEATURES,)), F)
    return codes


@triton.jit
def write_q8_row(target: tl.tensor, x: tl.tensor, F: tl.constexpr) -> None:
    """See `q8_row_bytes`. `x` is padded to a power of two."""
    codes, feature = _quantize((target + F.head_size).to(tl.pointer_type(tl.float16)), x, F), tl.arange(0, x.shape[0])
    tl.store(target + feature, (codes + F.lowest).to(tl.int8), feature < F.head_size)


@triton.jit
def read_vectors(vectors: tl.tensor, features: tl.tensor, used: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Features of a window or of entries, from each vector's address. `q8_0` rows come as float16."""
    numbers = tl.load(vectors + features, used, 0)
    if vectors.dtype.element_ty == tl.int8:
        steps = (vectors + SIZE).to(tl.pointer_type(tl.float16)) + features // CACHE_BLOCK
        numbers = numbers.to(tl.float16) * tl.load(steps, used, 0.0)
    return numbers


@triton.jit
def write(store: tl.tuple, slot: tl.tensor, x: tl.tensor, F: tl.constexpr) -> None:
    low, high, numbers = store
    feature = tl.arange(0, x.shape[0])
    if F.rule == "float":
        tl.store(low + slot * F.head_size + feature, _as_float_type(x, low.dtype.element_ty, F), feature < F.head_size)
    else:
        codes = _quantize(numbers + slot * F.numbers, x, F)
        if F.bits == 8:
            tl.store(low + slot * F.head_size + feature, (codes + F.lowest).to(tl.int8), feature < F.head_size)
        else:
            _store_plane(low, slot, codes & ((1 << F.low_bits) - 1), F.low_bits, F)
            if F.bits > F.low_bits:
                _store_plane(high, slot, codes >> F.low_bits, 1, F)


@triton.jit
def _rows(source: tl.tensor, slots: tl.tensor, used: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """[len(slots), PADDED], from a tensor that has COUNT items for each slot. The rest are zero."""
    place = tl.arange(0, PADDED)[None, :]
    return tl.load(source + slots[:, None] * COUNT + place, used[:, None] & (place < COUNT), 0)


@triton.jit
def _plane_pairs(
    plane: tl.tensor, slots: tl.tensor, used: tl.tensor, WIDTH: tl.constexpr, FEATURES: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    words = _rows(plane, slots, used, F.head_size * WIDTH // 32, FEATURES * WIDTH // 32)
    pairs = words[:, :, None] >> (tl.arange(0, 16 // WIDTH) * WIDTH)[None, None, :]
    return tl.reshape(pairs, (slots.shape[0], FEATURES // 2)) & (((1 << WIDTH) - 1) * BOTH_HALVES)


@triton.jit
def _looked_up(pairs: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """From pairs of codes to pairs of levels above the lowest. The bytes between look up code 0, and stay zero."""
    selector = pairs | (pairs >> 8)
    levels = permute_bytes(F.table_words[0], F.table_words[1], selector & 0x0707)
    if F.bits == 4:
        upper = permute_bytes(F.table_words[2], F.table_words[3], selector & 0x0707)
        levels = permute_bytes(levels, upper, ((selector >> 1) & 0x0404) | 0x3210)
    return levels


@triton.jit
def read(store: tl.tuple, slots: tl.tensor, used: tl.tensor, FEATURES: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """[len(slots), FEATURES], with zeros where a slot is not used. Padding features are finite."""
    COUNT: tl.constexpr = slots.shape[0]
    BLOCKS: tl.constexpr = FEATURES // F.block
    low, high, numbers = store
    if F.rule == "float":
        x = _from_float_type(_rows(low, slots, used, F.head_size, FEATURES), F)
    elif F.bits == 8:
        codes = tl.reshape(_rows(low, slots, used, F.head_size, FEATURES), (COUNT, BLOCKS, F.block))
        x = tl.reshape(
            codes.to(tl.float16) * _rows(numbers, slots, used, F.numbers, BLOCKS)[:, :, None], (COUNT, FEATURES)
        )
    else:
        pairs = _plane_pairs(low, slots, used, F.low_bits, FEATURES, F)
        if F.bits > F.low_bits:
            pairs |= _plane_pairs(high, slots, used, 1, FEATURES, F) << F.low_bits
        if len(F.table) > 0:
            pairs = _looked_up(pairs, F)
        levels = tl.reshape(from_biased(pairs | (HALF_1024 * BOTH_HALVES), 1, F.lowest), (COUNT, BLOCKS, F.block // 2))
        if F.rule == "range":
            both = _rows(numbers.to(tl.pointer_type(tl.int32)), slots, used, F.numbers // 2, BLOCKS)[:, :, None]
            pairs = multiply_add(levels, permute_bytes(both, 0, 0x1010), permute_bytes(both, 0, 0x3232))
        else:
            pairs = multiply_add(levels, as_pair(_rows(numbers, slots, used, F.numbers, BLOCKS))[:, :, None], 0)
        x = tl.reshape(as_halves(pairs), (COUNT, FEATURES))
    return x
