"""Textbook Triton kernels, on which the executor itself is tested."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait


@triton.jit
def add(x, y, out, count, SIZE: tl.constexpr, WAITS: tl.constexpr = False):
    if WAITS:
        gdc_wait()
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@triton.jit
def softmax(x, out, columns, SIZE: tl.constexpr):
    column = tl.arange(0, SIZE)
    row = tl.load(x + tl.program_id(0) * columns + column, column < columns, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * columns + column, weights / tl.sum(weights), column < columns)


@triton.jit
def functions(x, out):
    """`out` has a row of 256 values for each function."""
    at = tl.arange(0, 256)
    values = tl.load(x + at)
    tl.store(out + at, tl.sin(values))
    tl.store(out + 256 + at, tl.log(tl.abs(values)))
    tl.store(out + 512 + at, tl.sort(values))
    tl.store(out + 768 + at, values.to(tl.bfloat16).to(tl.float32))
    tl.store(out + 1024 + at, tl.cumsum(values.to(tl.int32) // 7, 0).to(tl.float32))


@triton.jit
def convert(x, out):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


@triton.jit
def multiply_add_pairs(a, b, c, out):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    operands = [tl.load(a + at), tl.load(b + at), tl.load(c + at)]
    tl.store(
        out + at, tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.float16, True, 2)
    )


@triton.jit
def quotient(x, y, out):
    at = tl.arange(0, 32)
    tl.store(out + at, tl.load(x + at) // tl.load(y + at))


@triton.jit
def product(a, b, out, K, N, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, K, 32):
        k = first + tl.arange(0, 32)
        total = tl.dot(tl.load(a + row[:, None] * K + k[None, :]), tl.load(b + k[:, None] * N + column[None, :]), total)
    tl.store(out + row[:, None] * N + column[None, :], total)


@triton.jit
def split_sum(x, parts, counter, out, ORDER: tl.constexpr):
    """The last of two programs to finish adds up both parts."""
    at = tl.arange(0, 128)
    tl.store(parts + tl.program_id(0) * 128 + at, tl.load(x + tl.program_id(0) * 128 + at))
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem=ORDER) == 1:
        tl.store(out + at, tl.load(parts + at) + tl.load(parts + 128 + at))


@triton.jit
def reverse_in_place(x):
    at = tl.arange(0, 128)
    values = tl.load(x + 127 - at)
    tl.debug_barrier()
    tl.store(x + at, values)


@triton.jit
def count_reversed(counts):
    at = tl.arange(0, 128)
    tl.store(counts + at, 0)
    tl.debug_barrier()
    tl.atomic_add(counts + 127 - at, 1, sem="relaxed")
