"""How kernels write and read cached keys and values.

A store is numbers or codes as [page, head, position, feature], with two neighbouring 4-bit codes in a byte. The steps
of a quantized type are [page, head, position, block]. Here a slot is one head's place at one position.
"""

import triton
import triton.language as tl

from runtime.backends.cache_types import CACHE_BLOCK

BLOCK = tl.constexpr(CACHE_BLOCK)


@triton.jit
def narrowed(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Float16 saturates, but keeps a NaN."""
    if tl.float16 == TYPE:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x.to(TYPE)


@triton.jit
def hadamard(x: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """Multiply each run of 2 ** ROUNDS features by the orthonormal Hadamard matrix."""
    FEATURES: tl.constexpr = x.shape[0]
    for _ in tl.static_range(ROUNDS):
        even, odd = tl.split(tl.reshape(x, (FEATURES // 2**ROUNDS, 2**ROUNDS // 2, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (FEATURES,)) * 0.7071067811865476
    return x


@triton.jit
def write(store: tl.tuple, slot: tl.tensor, x: tl.tensor, HEAD: tl.constexpr, BITS: tl.constexpr) -> None:
    FEATURES: tl.constexpr = x.shape[0]
    numbers, steps = store
    if BITS >= 16:
        stored = narrowed(x, numbers.dtype.element_ty)
    else:
        LOWEST: tl.constexpr = -(2.0 ** (BITS - 1))
        blocks, index = tl.reshape(x, (FEATURES // BLOCK, BLOCK)), tl.arange(0, FEATURES // BLOCK)
        high, low = tl.max(blocks, 1), tl.min(blocks, 1)
        step = narrowed((tl.where(high + low >= 0, high, low) + tl.sum(blocks * 0.0, 1)) / LOWEST, tl.float16)
        tl.store(steps + slot * (HEAD // BLOCK) + index, step, index < HEAD // BLOCK)
        ratio = tl.floor(blocks / step.to(tl.float32)[:, None] + 0.5)
        stored = tl.reshape(tl.minimum(tl.where(ratio >= LOWEST, ratio, LOWEST), -LOWEST - 1), (FEATURES,)).to(tl.int8)
        if BITS == 4:
            even, odd = tl.split(tl.reshape(stored, (FEATURES // 2, 2)))
            stored = (even & 15) | (odd << 4)
    WIDTH: tl.constexpr = HEAD // 2 if BITS == 4 else HEAD
    place = tl.arange(0, stored.shape[0])
    tl.store(numbers + slot * WIDTH + place, stored, place < WIDTH)


@triton.jit
def read(
    store: tl.tuple, slots: tl.tensor, used: tl.tensor, HEAD: tl.constexpr, FEATURES: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """[len(slots), FEATURES], with zeros where a slot is not used."""
    COUNT: tl.constexpr = slots.shape[0]
    PER_BYTE: tl.constexpr = 2 if BITS == 4 else 1
    numbers, steps = store
    place = tl.arange(0, FEATURES // PER_BYTE)[None, :]
    x = tl.load(numbers + slots[:, None] * (HEAD // PER_BYTE) + place, used[:, None] & (place < HEAD // PER_BYTE), 0)
    if BITS == 4:
        x = tl.join((x << 4) >> 4, x >> 4)
    if BITS < 16:
        index = tl.arange(0, FEATURES // BLOCK)[None, :]
        step = tl.load(steps + slots[:, None] * (HEAD // BLOCK) + index, used[:, None] & (index < HEAD // BLOCK), 0)
        x = tl.reshape(
            tl.reshape(x, (COUNT, FEATURES // BLOCK, BLOCK)).to(tl.float16) * step[:, :, None], (COUNT, FEATURES)
        )
    return x
