"""Chooses experts, and multiplies by the chosen ones alone. A pair is `row * USED + rank`."""

import math

import triton
import triton.language as tl

from runtime.backends.cuda import tiles
from runtime.backends.cuda.rows import softplus
from runtime.backends.cuda.unpack import unpack
from runtime.backends.sizes import MAX_USED_EXPERTS

PANEL, TOKENS, RANKS = tl.constexpr(tiles.PANEL), tl.constexpr(tiles.TOKENS), tl.constexpr(MAX_USED_EXPERTS)
INFINITY, SCAN = tl.constexpr(math.inf), tl.constexpr(256)


@triton.jit
def route(
    span: tl.tensor,
    logits: tl.tensor,
    logit_stride: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    USED: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(span + 1):
        index, place = tl.arange(0, SIZE), tl.arange(0, RANKS)
        x = tl.load(logits + row * logit_stride + index, index < COUNT, 0.0)
        if table is not None:
            chosen = tl.load(table + tl.load(tokens + tl.load(span) + row) * USED + place, place < USED, 0)
        else:
            ranks = x if SOFTMAX else tl.sqrt(softplus(x))
            if bias is not None:
                ranks += tl.load(bias + index, index < COUNT, 0.0)
            ranks = tl.where(index < COUNT, tl.where(tl.abs(ranks) < INFINITY, ranks, 0.0), -INFINITY)
            chosen = tl.zeros((RANKS,), tl.int32)
            for rank in range(USED):
                best = tl.min(tl.where(ranks == tl.max(ranks), index, SIZE))
                chosen, ranks = tl.where(place == rank, best, chosen), tl.where(index == best, -INFINITY, ranks)
        picked = tl.load(logits + row * logit_stride + chosen, place < USED, -INFINITY)
        scores = tl.where(place < USED, tl.exp(picked - tl.max(picked)) if SOFTMAX else tl.sqrt(softplus(picked)), 0.0)
        if NORMALIZED:
            scores /= tl.maximum(tl.sum(scores), 1e-20)
        tl.store(experts + row * RANKS + place, chosen, place < USED)
        fault = tl.sum(x * 0.0)  # NaN if any logit is not finite
        tl.store(weights + row * RANKS + place, scores * scale + fault, place < USED)


@triton.jit
def _experts_of(chosen: tl.tensor, pair: tl.tensor, pairs: tl.tensor, USED: tl.constexpr) -> tl.tensor:
    expert = pair % USED
    if chosen is not None:
        expert = tl.load(chosen + pair // USED * RANKS + expert, pair < pairs, 0)
    return tl.where(pair < pairs, expert, 1 << 30)


@triton.jit
def group_pairs(span: tl.tensor, chosen: tl.tensor, groups: tl.tensor, order: tl.tensor, USED: tl.constexpr) -> None:
    """Sort one expert's pairs into `order`, and note their first slot and count. With no choices, rank is expert."""
    expert, pairs = tl.program_id(0), tl.load(span + 1) * USED
    first = tl.full((), 0, tl.int32)
    for start in range(0, pairs, SCAN):
        first += tl.sum((_experts_of(chosen, start + tl.arange(0, SCAN), pairs, USED) < expert).to(tl.int32))
    count = tl.full((), 0, tl.int32)
    for start in range(0, pairs, SCAN):
        pair = start + tl.arange(0, SCAN)
        own = (_experts_of(chosen, pair, pairs, USED) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(own, 0) - 1, pair, own > 0)
        count += tl.sum(own)
    tl.store(groups + expert * 2, first)
    tl.store(groups + expert * 2 + 1, count)


@triton.jit(do_not_specialize=["steps"])
def matmul_stacked(
    groups: tl.tensor,
    order: tl.tensor,
    planes: tl.tuple,
    table: tl.tensor,
    x: tl.tensor,
    X_STRIDE: tl.constexpr,
    row_scales: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """A batch is up to TOKENS pairs of one expert. The programs of a panel take the batches in turn."""
    panel, index = tl.program_id(0), tl.arange(0, SIZE)
    batches = tl.cdiv(tl.load(groups + index * 2 + 1, index < COUNT, 0), TOKENS)
    ends = tl.cumsum(batches, 0)
    for batch in range(tl.program_id(1), tl.sum(batches), tl.num_programs(1)):
        expert = tl.sum((ends <= batch).to(tl.int32))
        slot = (batch - tl.sum(tl.where(ends <= batch, batches, 0))) * TOKENS + tl.arange(0, TOKENS)[None, :]
        used = slot < tl.load(groups + expert * 2 + 1)
        pair = tl.load(order + tl.load(groups + expert * 2) + slot, used, 0).to(tl.int64)
        inputs = x + pair // PAIRS_PER_INPUT * X_STRIDE + tl.arange(0, STEP)[:, None]
        total = tl.zeros((PANEL, TOKENS), tl.float32)
        for step in range(steps):
            tile = (expert * tl.num_programs(0) + panel).to(tl.int64) * steps + step
            weights = unpack(planes, table, tile, x.dtype.element_ty, STEP, FORMAT)
            total = tl.dot(weights, tl.load(inputs + step * STEP), total, input_precision="ieee")
        row = panel * PANEL + tl.arange(0, PANEL)[:, None]
        result = total * tl.load(row_scales + pair // PAIRS_PER_INPUT)
        tl.store(out + pair * out_stride + row, result, used & (row < rows))


@triton.jit
def weigh_pairs(
    span: tl.tensor,
    weights: tl.tensor,
    results: tl.tensor,
    result_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    USED: tl.constexpr,
    ADD: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(span + 1):
        column = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
        total = tl.load(out + row * out_stride + column, (column < columns) & ADD, 0.0)
        for rank in tl.static_range(USED):
            result = tl.load(results + (row * USED + rank) * result_stride + column, column < columns, 0.0)
            total += result * tl.load(weights + row * RANKS + rank)
        tl.store(out + row * out_stride + column, total, column < columns)
