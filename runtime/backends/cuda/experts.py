"""Multiplies by the chosen experts alone. A pair is `row * USED + rank`, and each expert is read once for its pairs.

As in `matmul`, a result is the sum of its segments in order. A decoding step stores each segment's product, and the
last program to finish does what comes next: the SwiGLU after gate and up, or the weighted sum after down. In prefill a
program adds up the segments itself, and those two steps are launches of their own. The additions are the same.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from longdraft.runtime.backends import sizes
from longdraft.runtime.backends.cuda.batch import live_rows
from longdraft.runtime.backends.cuda.matmul import FEW_TOKENS, PANEL, TOKENS, multiply_segment, select, select_planes
from longdraft.runtime.backends.cuda.ordering import arrives_last, load_fresh, wait_for_inputs
from longdraft.runtime.backends.cuda.routing import experts_of, rank_stride
from longdraft.runtime.backends.cuda.staging import glu, store_staged

ROW_ALIGNMENT = tl.constexpr(sizes.ROW_ALIGNMENT)


class Stacks(NamedTuple):
    """Stacks of experts of one format and shape, which a launch multiplies by the same input."""

    x: Any  # the staged input
    codebook: Any
    planes: tuple[Any, ...]  # for each plane, its tensor in each stack
    biases: tuple[Any, ...]  # one for each stack, or none
    products: tuple[Any, ...]  # for each stack: [pair, segment, row]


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


@triton.constexpr_function
def _padded(columns: int, multiple: int) -> int:
    return -(-columns // multiple) * multiple


@triton.constexpr_function
def _power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def _segment_product(
    stacks: tl.tuple,
    which: tl.tensor,
    expert: tl.tensor,
    panel: tl.tensor,
    pair: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    columns: tl.tensor,
    X_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """[PANEL, len(pair)]. The first segment carries the bias."""
    source = (pair // PAIRS_PER_INPUT).to(tl.int64)
    planes, inputs = select_planes(which, stacks.planes), stacks.x.numbers + source * X_STRIDE
    own_panel = expert * tl.cdiv(ROWS, PANEL) + panel
    product = multiply_segment(planes, stacks.codebook, own_panel, inputs, start, length, columns, F)[0]
    product *= tl.load(stacks.x.row_scales + source)[None, :]
    if len(stacks.biases) > 0:
        row = panel * PANEL + tl.arange(0, PANEL)
        bias = select(which, stacks.biases) + expert * _padded(ROWS, ROW_ALIGNMENT) + row
        product += tl.load(bias, (row < ROWS) & (start == 0), 0.0)[:, None]
    return product


@triton.jit
def _store_product(
    products: tl.tensor, product: tl.tensor, line: tl.tensor, is_used: tl.tensor, panel: tl.tensor, ROWS: tl.constexpr
) -> None:
    row = panel * PANEL + tl.arange(0, PANEL)[:, None]
    place = line.to(tl.int64)[None, :] * _padded(ROWS, ROW_ALIGNMENT) + row
    tl.store(products + place, product, is_used[None, :] & (row < ROWS))


@triton.jit
def _sum_segments(
    products: tl.tensor, pair: tl.tensor, row: tl.tensor, mask: tl.tensor, ROWS: tl.constexpr, SEGMENTS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(mask.shape, tl.float32)
    for segment in tl.static_range(SEGMENTS):
        line = pair.to(tl.int64) * SEGMENTS + segment
        total += load_fresh(products + line * _padded(ROWS, ROW_ALIGNMENT) + row, mask)
    return total


@triton.jit
def _activate(
    activation: tl.tuple, pair: tl.tensor, ROWS: tl.constexpr, SEGMENTS: tl.constexpr, KIND: tl.constexpr
) -> None:
    STRIDE: tl.constexpr = _padded(ROWS, 32)
    row = tl.arange(0, _power_of_2(STRIDE))
    gate = _sum_segments(activation.gate, pair, row, row < ROWS, ROWS, SEGMENTS)
    up = _sum_segments(activation.up, pair, row, row < ROWS, ROWS, SEGMENTS)
    hidden = glu(up, gate, activation.limit, KIND)
    store_staged(hidden, (activation.hidden,), pair.to(tl.int64), row, row >= 0, STRIDE)


@triton.jit
def _combine(
    combination: tl.tuple,
    token: tl.tensor,
    live: tl.tensor,
    panel: tl.tensor,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    USED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    row = panel * PANEL + tl.arange(0, PANEL)[None, :]
    inside = (token[:, None] < live) & (row < ROWS)
    out = combination.out + token[:, None] * _padded(ROWS, ROW_ALIGNMENT) + row
    total = tl.load(out, inside, 0.0) if ADD else tl.zeros(inside.shape, tl.float32)
    for rank in tl.static_range(USED):
        result = _sum_segments(combination.down, token[:, None] * USED + rank, row, inside, ROWS, SEGMENTS)
        total += result * tl.load(combination.weights + token * rank_stride(USED) + rank, token < live, 0.0)[:, None]
    tl.store(out, total, inside)


@triton.jit
def _pairs_in(slot: tl.tensor, slot_of_pair: tl.tensor) -> tl.tensor:
    """The pair that has each slot, or pair 0 if none has."""
    pair = tl.arange(0, slot_of_pair.shape[0])
    return tl.sum(tl.where(slot_of_pair[None, :] == slot[:, None], pair[None, :], 0), 1)


@triton.jit(do_not_specialize=["columns"])
def matmul_experts(
    batch: tl.tensor,
    chosen: tl.tensor,
    stacks: tl.tuple,
    columns: tl.tensor,
    length: tl.tensor,
    arrivals: tl.tensor,
    activation: tl.tuple,
    combination: tl.tuple,
    X_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    USED: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    ADD: tl.constexpr,
    ACTIVATION: tl.constexpr,
    STACKS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """A decoding step's product. A program has one segment of one panel of one stack, and one rank.

    It goes through the pairs of that rank. The first pair that chose an expert multiplies for every pair that chose it,
    and the others skip it. So one token keeps every program busy, and nothing has to be sorted first.
    """
    wait_for_inputs()
    PANELS: tl.constexpr = _padded(ROWS, PANEL) // PANEL
    BATCH: tl.constexpr = TOKENS if FORMAT.tensor_cores else FEW_TOKENS
    program, rank, live = tl.program_id(0), tl.program_id(1), live_rows(batch)
    which, panel, segment = program // (PANELS * SEGMENTS), program // SEGMENTS % PANELS, program % SEGMENTS
    products, start = select(which, stacks.products), segment * length
    every_pair = tl.arange(0, _power_of_2(TOKENS * USED))
    experts = experts_of(chosen, every_pair, live * USED, USED)
    for own_pair in tl.range(rank, live * USED, USED, disable_licm=True):
        expert = experts_of(chosen, own_pair, live * USED, USED)
        shares = (experts == expert).to(tl.int32)
        if tl.sum(tl.where(every_pair < own_pair, shares, 0)) == 0:
            count, slot_of_pair = tl.sum(shares), tl.where(shares > 0, tl.cumsum(shares, 0) - 1, -1)
            batched = count
            if not FORMAT.tensor_cores:  # noqa: SIM102, since only the first condition is a constant
                if count == 1:  # without tensor cores, each idle row of a product costs as much as a live one
                    only = own_pair + tl.arange(0, 1)
                    single = _segment_product(
                        stacks,
                        which,
                        expert,
                        panel,
                        only,
                        start,
                        length,
                        columns,
                        X_STRIDE,
                        ROWS,
                        PAIRS_PER_INPUT,
                        FORMAT,
                    )
                    _store_product(products, single, only * SEGMENTS + segment, only >= 0, panel, ROWS)
                    batched = 0
            for first in tl.range(0, batched, BATCH, disable_licm=True):
                slot = first + tl.arange(0, BATCH)
                pair = _pairs_in(slot, slot_of_pair)
                product = _segment_product(
                    stacks, which, expert, panel, pair, start, length, columns, X_STRIDE, ROWS, PAIRS_PER_INPUT, FORMAT
                )
                _store_product(products, product, pair * SEGMENTS + segment, slot < count, panel, ROWS)
            if activation is not None:  # noqa: SIM102
                # The count covers both gate and up, even where their types differ and each has its own launch.
                if arrives_last(arrivals + own_pair, STACKS * PANELS * SEGMENTS):
                    for finished in range(count):
                        finished_pair = tl.sum(tl.where(slot_of_pair == finished, every_pair, 0))
                        _activate(activation, finished_pair, ROWS, SEGMENTS, ACTIVATION)
    if combination is not None:  # noqa: SIM102
        if arrives_last(arrivals + panel, USED * SEGMENTS):
            _combine(combination, tl.arange(0, TOKENS), live, panel, ROWS, SEGMENTS, USED, ADD)


@triton.jit(do_not_specialize=["columns"])
def matmul_experts_prefill(
    groups: tl.tensor,
    order: tl.tensor,
    stacks: tl.tuple,
    columns: tl.tensor,
    length: tl.tensor,
    X_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COUNT: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """A batch is up to TOKENS pairs of one expert, from `group_pairs`. A panel's programs take the batches in turn."""
    wait_for_inputs()
    which, panel = tl.program_id(0) // tl.cdiv(ROWS, PANEL), tl.program_id(0) % tl.cdiv(ROWS, PANEL)
    index = tl.arange(0, _power_of_2(COUNT))
    batches = tl.cdiv(tl.load(groups + index * 2 + 1, index < COUNT, 0), TOKENS)
    ends = tl.cumsum(batches, 0)
    for batch in range(tl.program_id(1), tl.sum(batches), tl.num_programs(1)):
        expert = tl.sum((ends <= batch).to(tl.int32))
        slot = (batch - tl.sum(tl.where(ends <= batch, batches, 0))) * TOKENS + tl.arange(0, TOKENS)
        is_used = slot < tl.load(groups + expert * 2 + 1)
        pair = tl.load(order + tl.load(groups + expert * 2) + slot, is_used, 0)
        total = tl.zeros((PANEL, TOKENS), tl.float32)
        for start in range(0, columns, length):
            total += _segment_product(
                stacks, which, expert, panel, pair, start, length, columns, X_STRIDE, ROWS, PAIRS_PER_INPUT, FORMAT
            )
        _store_product(select(which, stacks.products), total, pair, is_used, panel, ROWS)


@triton.jit
def activate(
    batch: tl.tensor,
    activation: tl.tuple,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    USED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    wait_for_inputs()
    if tl.program_id(0) < live_rows(batch) * USED:
        _activate(activation, tl.program_id(0), ROWS, SEGMENTS, ACTIVATION)


@triton.jit
def combine(batch: tl.tensor, combination: tl.tuple, ROWS: tl.constexpr, USED: tl.constexpr, ADD: tl.constexpr) -> None:
    wait_for_inputs()
    first, live = tl.program_id(0) * TOKENS, live_rows(batch)
    if first < live:
        _combine(combination, first + tl.arange(0, TOKENS), live, tl.program_id(1), ROWS, 1, USED, ADD)
