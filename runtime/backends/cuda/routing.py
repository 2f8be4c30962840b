"""Chooses each row's experts, and sorts a prefill step's work by expert. A pair is `row * USED + rank`."""

import math

import triton
import triton.language as tl

from longdraft.runtime.backends import sizes
from longdraft.runtime.backends.cuda.batch import TOKEN, live_rows, row_record
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.rows import sigmoid, softplus

ROW_ALIGNMENT = tl.constexpr(sizes.ROW_ALIGNMENT)
SMALLEST_SCORE_SUM = tl.constexpr(sizes.SMALLEST_SCORE_SUM)
INFINITY, SCAN, NO_EXPERT = tl.constexpr(math.inf), tl.constexpr(256), tl.constexpr(1 << 30)


@triton.constexpr_function
def rank_stride(used: int) -> int:
    """Of a row of experts, and of their weights."""
    return -(-used // ROW_ALIGNMENT.value) * ROW_ALIGNMENT.value


@triton.jit
def _scores(x: tl.tensor, all_logits: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """`all_logits` are those that a softmax runs over, with minus infinity in the unused places."""
    if SCORE == "softmax":
        peak = tl.max(all_logits)
        scores = tl.exp(x - peak) / tl.sum(tl.exp(all_logits - peak))
    elif SCORE == "sigmoid":
        scores = sigmoid(x)
    else:
        scores = tl.sqrt(softplus(x))
    return scores


@triton.jit
def _in_best_groups(ranks: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, USED: tl.constexpr) -> tl.tensor:
    """The other experts' ranks become minus infinity."""
    index = tl.arange(0, ranks.shape[0])
    sums = tl.full(ranks.shape, -INFINITY, tl.float32)  # for each expert, its group's
    for group in range(GROUPS):
        own = tl.where(index // SIZE == group, ranks, -INFINITY)
        best = tl.max(own)
        second = tl.max(tl.where(index == tl.min(tl.where(own == best, index, NO_EXPERT)), -INFINITY, own))
        sums = tl.where(index // SIZE == group, best + second, sums)
    kept = tl.full(ranks.shape, -INFINITY, tl.float32)
    for _ in range(USED):
        is_best = index // SIZE == tl.min(tl.where(sums == tl.max(sums), index, NO_EXPERT)) // SIZE
        kept, sums = tl.where(is_best, ranks, kept), tl.where(is_best, -INFINITY, sums)
    return kept


@triton.jit
def route(
    batch: tl.tensor,
    logits: tl.tensor,
    logit_stride: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    expert_scales: tl.tensor,
    scale: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    USED: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALIZED: tl.constexpr,
    GROUPS: tl.constexpr,
    USED_GROUPS: tl.constexpr,
) -> None:
    """As `RoutingRule` describes."""
    wait_for_inputs()
    RANKS: tl.constexpr = rank_stride(USED)
    SOFTMAX: tl.constexpr = SCORE == "softmax"
    row = tl.program_id(0)
    if row < live_rows(batch):
        index, place = tl.arange(0, SIZE), tl.arange(0, RANKS)
        x = tl.load(logits + row * logit_stride + index, index < COUNT, -INFINITY)
        if table is not None:
            chosen = tl.load(table + tl.load(row_record(batch, row) + TOKEN) * USED + place, place < USED, 0)
        else:
            if bias is not None:
                ranks = _scores(x, x, SCORE) + tl.load(bias + index, index < COUNT, 0.0)
            else:
                ranks = x if SOFTMAX else _scores(x, x, SCORE)
            ranks = tl.where(index < COUNT, tl.where(tl.abs(ranks) < INFINITY, ranks, 0.0), -INFINITY)
            if GROUPS > 1:
                ranks = _in_best_groups(ranks, COUNT // GROUPS, GROUPS, USED_GROUPS)
            chosen = tl.zeros((RANKS,), tl.int32)
            for rank in range(USED):
                best = tl.min(tl.where(ranks == tl.max(ranks), index, SIZE))
                chosen, ranks = tl.where(place == rank, best, chosen), tl.where(index == best, -INFINITY, ranks)
        picked = tl.load(logits + row * logit_stride + chosen, place < USED, -INFINITY)
        # Normalizing cancels the other experts' terms of a softmax.
        scores = tl.where(place < USED, _scores(picked, picked if NORMALIZED else x, SCORE), 0.0)
        if NORMALIZED and not SOFTMAX:
            scores /= tl.maximum(tl.sum(scores), SMALLEST_SCORE_SUM)
        if expert_scales is not None:
            scores *= tl.load(expert_scales + chosen, place < USED, 0.0)
        tl.store(experts + row * RANKS + place, chosen, place < USED)
        fault = tl.sum(tl.where(index < COUNT, x * 0.0, 0.0))  # NaN if any logit is not finite
        tl.store(weights + row * RANKS + place, scores * scale + fault, place < USED)


@triton.jit
def experts_of(chosen: tl.tensor, pair: tl.tensor, live_pairs: tl.tensor, USED: tl.constexpr) -> tl.tensor:
    return tl.load(chosen + pair // USED * rank_stride(USED) + pair % USED, pair < live_pairs, NO_EXPERT)


@triton.jit
def group_pairs(batch: tl.tensor, chosen: tl.tensor, groups: tl.tensor, order: tl.tensor, USED: tl.constexpr) -> None:
    """Sort one expert's pairs into `order`, and note their first slot and their count in `groups`."""
    wait_for_inputs()
    expert, pairs = tl.program_id(0), live_rows(batch) * USED
    first = tl.full((), 0, tl.int32)
    for start in range(0, pairs, SCAN):
        first += tl.sum((experts_of(chosen, start + tl.arange(0, SCAN), pairs, USED) < expert).to(tl.int32))
    count = tl.full((), 0, tl.int32)
    for start in range(0, pairs, SCAN):
        pair = start + tl.arange(0, SCAN)
        own = (experts_of(chosen, pair, pairs, USED) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(own, 0) - 1, pair, own > 0)
        count += tl.sum(own)
    tl.store(groups + expert * 2, first)
    tl.store(groups + expert * 2 + 1, count)
