"""What follows the products of experts: the GLU after gate and up, and the weighted sum after down.

A pair is `row * USED + rank`. A product is stored as [pair, segment, row], and is the sum of its segments in order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from longdraft.runtime.backends import sizes
from longdraft.runtime.backends.cuda.batch import live_rows
from longdraft.runtime.backends.cuda.matmul import PANEL, TOKENS
from longdraft.runtime.backends.cuda.ordering import load_fresh, wait_for_inputs
from longdraft.runtime.backends.cuda.portable_maths import portable_glu, store_quantized
from longdraft.runtime.backends.cuda.routing import experts_of, rank_stride
from longdraft.runtime.backends.cuda.staging import glu, store_staged

ROW_ALIGNMENT = tl.constexpr(sizes.ROW_ALIGNMENT)
QUANTIZED_AT_ONCE = tl.constexpr(512)  # values of a hidden row


class Activation(NamedTuple):
    """The GLU of the gate and up products, staged for the down product."""

    gate: Any
    up: Any
    limit: float
    hidden: Any


class Combination(NamedTuple):
    """The sum of each row's down products, by their routing weights."""

    down: Any
    weights: Any
    out: Any


class Misses(NamedTuple):
    """The down products of the pairs whose experts are not in the cache. The CPU has computed them."""

    chosen: Any
    places: Any
    slots: int
    down: Any


@triton.constexpr_function
def padded(columns: int, multiple: int) -> int:
    return -(-columns // multiple) * multiple


@triton.constexpr_function
def power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def _sum_segments(
    products: tl.tensor, pair: tl.tensor, row: tl.tensor, mask: tl.tensor, ROWS: tl.constexpr, SEGMENTS: tl.constexpr
) -> tl.tensor:
    first = products + pair.to(tl.int64) * (SEGMENTS * padded(ROWS, ROW_ALIGNMENT)) + row
    total = load_fresh(first, mask)
    for segment in tl.static_range(1, SEGMENTS):
        total += load_fresh(first + segment * padded(ROWS, ROW_ALIGNMENT), mask)
    return total


@triton.jit
def activate_pair(
    activation: tl.tuple,
    pair: tl.tensor,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    KIND: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """HIDDEN is the `InputBlock` of a quantized down product, and otherwise None."""
    STRIDE: tl.constexpr = padded(ROWS, 32)
    AT_ONCE: tl.constexpr = power_of_2(STRIDE if HIDDEN is None else min(STRIDE, QUANTIZED_AT_ONCE))
    for first in tl.range(0, STRIDE, AT_ONCE, num_stages=1):
        row = first + tl.arange(0, AT_ONCE)
        gate = _sum_segments(activation.gate, pair, row, row < ROWS, ROWS, SEGMENTS)
        up = _sum_segments(activation.up, pair, row, row < ROWS, ROWS, SEGMENTS)
        if HIDDEN is None:
            hidden = glu(up, gate, activation.limit, KIND)
            store_staged(hidden, (activation.hidden,), pair.to(tl.int64), row, row >= 0, STRIDE)
        else:
            hidden = portable_glu(up, gate, activation.limit, KIND)
            store_quantized(hidden, activation.hidden, pair.to(tl.int64), first, ROWS, HIDDEN)


@triton.jit
def combine_rows(
    combination: tl.tuple,
    misses: tl.tuple,
    token: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    USED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    token, row = token[:, None], row[None, :]
    inside = (token < live) & (row < ROWS)
    out = combination.out + token * padded(ROWS, ROW_ALIGNMENT) + row
    total = tl.load(out, inside, 0.0) if ADD else tl.zeros(inside.shape, tl.float32)
    for rank in tl.static_range(USED):
        pair, products = token * USED + rank, combination.down
        if misses is not None:
            place = tl.load(misses.places + experts_of(misses.chosen, pair, live * USED, USED), token < live, 0)
            products = tl.where(place < misses.slots, products, misses.down)
        weight = tl.load(combination.weights + token * rank_stride(USED) + rank, token < live, 0.0)
        total = tl.fma(_sum_segments(products, pair, row, inside, ROWS, SEGMENTS), weight, total)
    tl.store(out, total, inside)


@triton.jit(do_not_specialize=["slots"])
def activate(
    batch: tl.tensor,
    activation: tl.tuple,
    chosen: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    USED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """With `places`, it is only for the pairs whose experts are in the cache."""
    wait_for_inputs()
    pair, live_pairs = tl.program_id(0), live_rows(batch) * USED
    is_wanted = pair < live_pairs
    if places is not None:
        is_wanted &= tl.load(places + experts_of(chosen, pair, live_pairs, USED), is_wanted, 0) < slots
    if is_wanted:
        activate_pair(activation, pair, ROWS, SEGMENTS, ACTIVATION, HIDDEN)


@triton.jit
def combine(
    batch: tl.tensor,
    combination: tl.tuple,
    misses: tl.tuple,
    ROWS: tl.constexpr,
    USED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    wait_for_inputs()
    first, live = tl.program_id(0) * TOKENS, live_rows(batch)
    if first < live:
        row = tl.program_id(1) * PANEL + tl.arange(0, PANEL)
        combine_rows(combination, misses, first + tl.arange(0, TOKENS), live, row, ROWS, 1, USED, ADD)
