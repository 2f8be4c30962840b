"""Multiplies by the chosen experts alone. A pair is `row * USED + rank`, and each expert is read once for its pairs.

Quantized stacks have a TILE, and `integer_product` multiplies them. For float stacks it is None. As in `matmul`, their
results are sums of segments: a decoding step stores each segment's product, and in prefill a program adds them up
itself. The additions are the same.

In a decoding step, the last program to finish does what comes next: the GLU after gate and up, or the weighted sum
after down. In prefill those two are launches of their own.

A stack may hold only some of the experts. `places` then has each expert's place, as `ExpertChoice.places` gives it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from longdraft.runtime.backends.cuda.batch import live_rows
from longdraft.runtime.backends.cuda.expert_results import (
    ROW_ALIGNMENT,
    activate_pair,
    combine_rows,
    padded,
    power_of_2,
)
from longdraft.runtime.backends.cuda.integer_product import (
    for_each_thread,
    multiply,
    row_of,
    thread_rows,
    thread_tokens,
    token_of,
)
from longdraft.runtime.backends.cuda.matmul import FEW_TOKENS, PANEL, TOKENS, multiply_segment, select, select_planes
from longdraft.runtime.backends.cuda.ordering import arrives_last, wait_for_inputs
from longdraft.runtime.backends.cuda.routing import experts_of


class Stacks(NamedTuple):
    """Stacks of experts of one format and shape, which a launch multiplies by the same input."""

    x: Any  # the staged input
    codebook: Any
    planes: tuple[Any, ...]  # for each plane, its tensor in each stack. Quantized stacks have one plane.
    matrix_bytes: int  # of a quantized stack
    biases: tuple[Any, ...]  # one for each stack, or none
    products: tuple[Any, ...]  # for each stack: [pair, segment, row]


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
    """[PANEL, len(pair)], of a float stack. The first segment carries the bias."""
    source = (pair // PAIRS_PER_INPUT).to(tl.int64)
    planes, inputs = select_planes(which, stacks.planes), stacks.x.numbers + source * X_STRIDE
    own_panel = expert * tl.cdiv(ROWS, PANEL) + panel
    product = multiply_segment(planes, stacks.codebook, own_panel, inputs, start, length, columns, F)[0]
    product *= tl.load(stacks.x.row_scales + source)[None, :]
    if len(stacks.biases) > 0:
        row = panel * PANEL + tl.arange(0, PANEL)
        bias = select(which, stacks.biases) + expert * padded(ROWS, ROW_ALIGNMENT) + row
        product += tl.load(bias, (row < ROWS) & (start == 0), 0.0)[:, None]
    return product


@triton.jit
def _store_product(
    products: tl.tensor, product: tl.tensor, line: tl.tensor, is_used: tl.tensor, panel: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Adding +0 turns -0 into +0, as the sum of the segments in prefill does."""
    row = panel * PANEL + tl.arange(0, PANEL)[:, None]
    place = line.to(tl.int64)[None, :] * padded(ROWS, ROW_ALIGNMENT) + row
    tl.store(products + place, product + 0.0, is_used[None, :] & (row < ROWS))


@triton.jit
def _multiply_integers(
    stacks: tl.tuple,
    which: tl.tensor,
    expert: tl.tensor,
    matrix: tl.tensor,
    panel: tl.tensor,
    pairs: tl.tuple,
    count: tl.tensor,
    ROWS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`pairs` has a pair for each of the `thread_tokens`. The first `count` tokens of the tile get their products."""
    rows, tokens = thread_rows(panel * T.rows, T), thread_tokens(T)
    panels = select(which, stacks.planes[0]) + matrix.to(tl.int64) * stacks.matrix_bytes
    input_rows = [pair // PAIRS_PER_INPUT for pair in pairs]
    totals = multiply(panels, stacks.codebook, rows, ROWS, stacks.x, input_rows, F, T)
    for i in tl.static_range(len(totals)):
        row, product = rows[row_of(i, T)], totals[i]
        if len(stacks.biases) > 0:
            bias = select(which, stacks.biases) + expert * padded(ROWS, ROW_ALIGNMENT) + row
            product += tl.load(bias, row < ROWS, 0.0)
        out = select(which, stacks.products) + pairs[token_of(i, T)].to(tl.int64) * padded(ROWS, ROW_ALIGNMENT) + row
        tl.store(out, product, (tokens[token_of(i, T)] < count) & (row < ROWS))


@triton.jit
def _pair_in(slot: tl.tensor, slot_of_pair: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(slot_of_pair == slot, tl.arange(0, slot_of_pair.shape[0]), 0))


@triton.jit
def _pairs_in(slot: tl.tensor, slot_of_pair: tl.tensor) -> tl.tensor:
    """The pair that has each slot, or pair 0 if none has."""
    pair = tl.arange(0, slot_of_pair.shape[0])
    return tl.sum(tl.where(slot_of_pair[None, :] == slot[:, None], pair[None, :], 0), 1)


@triton.jit
def _integer_pairs(
    stacks: tl.tuple,
    which: tl.tensor,
    expert: tl.tensor,
    matrix: tl.tensor,
    panel: tl.tensor,
    own_pair: tl.tensor,
    count: tl.tensor,
    slot_of_pair: tl.tensor,
    ROWS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Multiply a quantized expert by the `count` pairs that chose it. The first is `own_pair`."""
    own = for_each_thread(own_pair, T)
    ONE_TOKEN: tl.constexpr = T.for_one_token
    if ONE_TOKEN is not None:  # noqa: SIM102, since only the first condition is a constant
        if count == 1:
            _multiply_integers(stacks, which, expert, matrix, panel, (own,), count, ROWS, PAIRS_PER_INPUT, F, ONE_TOKEN)
            count = 0
    tokens = thread_tokens(T)
    for first in tl.range(0, count, T.tokens, disable_licm=True):
        # A reduction to a vector would give it another layout than one element for each thread.
        pairs = (own,) * len(tokens)
        for slot in range(tl.maximum(first, 1), tl.minimum(first + T.tokens, count)):
            pair = _pair_in(slot, slot_of_pair)
            found: tl.tuple = ()
            for i in tl.static_range(len(tokens)):
                found += (tl.where(first + tokens[i] == slot, pair, pairs[i]),)
            pairs = found
        _multiply_integers(stacks, which, expert, matrix, panel, pairs, count - first, ROWS, PAIRS_PER_INPUT, F, T)


@triton.jit
def _float_pairs(
    stacks: tl.tuple,
    which: tl.tensor,
    expert: tl.tensor,
    panel: tl.tensor,
    segment: tl.tensor,
    own_pair: tl.tensor,
    count: tl.tensor,
    slot_of_pair: tl.tensor,
    length: tl.tensor,
    columns: tl.tensor,
    X_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """As `_integer_pairs`, for one segment of a float expert."""
    BATCH: tl.constexpr = TOKENS if F.tensor_cores else FEW_TOKENS
    products, start = select(which, stacks.products), segment * length
    if not F.tensor_cores:  # noqa: SIM102, since only the first condition is a constant
        if count == 1:  # without tensor cores, each idle row of a product costs as much as a live one
            only = own_pair + tl.arange(0, 1)
            single = _segment_product(
                stacks, which, expert, panel, only, start, length, columns, X_STRIDE, ROWS, PAIRS_PER_INPUT, F
            )
            _store_product(products, single, only * SEGMENTS + segment, only >= 0, panel, ROWS)
            count = 0
    for first in tl.range(0, count, BATCH, disable_licm=True):
        slot = first + tl.arange(0, BATCH)
        pair = _pairs_in(slot, slot_of_pair)
        product = _segment_product(
            stacks, which, expert, panel, pair, start, length, columns, X_STRIDE, ROWS, PAIRS_PER_INPUT, F
        )
        _store_product(products, product, pair * SEGMENTS + segment, slot < count, panel, ROWS)


@triton.jit(do_not_specialize=["slots", "columns"])
def matmul_experts(
    batch: tl.tensor,
    chosen: tl.tensor,
    stacks: tl.tuple,
    places: tl.tensor,
    slots: tl.tensor,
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
    HIDDEN: tl.constexpr,
    STACKS: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A decoding step's product. A program has one segment of one panel of one stack, and a share of the pairs.

    The first pair that chose an expert multiplies for every pair that chose it, and the others skip it. So one token
    keeps many programs busy, and nothing has to be sorted first.
    """
    wait_for_inputs()
    PANEL_ROWS: tl.constexpr = PANEL if TILE is None else TILE.rows
    PANELS: tl.constexpr = padded(ROWS, PANEL_ROWS) // PANEL_ROWS
    program, live = tl.program_id(0), live_rows(batch)
    which, panel, segment = program // (PANELS * SEGMENTS), program // SEGMENTS % PANELS, program % SEGMENTS
    every_pair = tl.arange(0, power_of_2(TOKENS * USED))
    experts = experts_of(chosen, every_pair, live * USED, USED)
    for own_pair in tl.range(tl.program_id(1), live * USED, tl.num_programs(1), disable_licm=True):
        expert = experts_of(chosen, own_pair, live * USED, USED)
        shares = (experts == expert).to(tl.int32)
        matrix, is_own = expert, tl.sum(tl.where(every_pair < own_pair, shares, 0)) == 0
        if places is not None:
            matrix = tl.load(places + expert)
            is_own &= matrix < slots
        if is_own:
            count, slot_of_pair = tl.sum(shares), tl.where(shares > 0, tl.cumsum(shares, 0) - 1, -1)
            # fmt: off
            if TILE is None:
                _float_pairs(stacks, which, expert, panel, segment, own_pair, count, slot_of_pair, length, columns,
                             X_STRIDE, ROWS, SEGMENTS, PAIRS_PER_INPUT, FORMAT)
            else:
                _integer_pairs(stacks, which, expert, matrix, panel, own_pair, count, slot_of_pair,
                               ROWS, PAIRS_PER_INPUT, FORMAT, TILE)
            # fmt: on
            if activation is not None:  # noqa: SIM102
                # The count covers both gate and up, even where their types differ and each has its own launch.
                if arrives_last(arrivals + own_pair, STACKS * PANELS * SEGMENTS):
                    for finished in range(count):
                        activate_pair(activation, _pair_in(finished, slot_of_pair), ROWS, SEGMENTS, ACTIVATION, HIDDEN)
    if combination is not None:
        working = tl.minimum(live * USED, tl.num_programs(1))
        if tl.program_id(1) < working:  # noqa: SIM102, since Triton evaluates both sides of an `and`
            if arrives_last(arrivals + panel, working * SEGMENTS):
                row = panel * PANEL_ROWS + tl.arange(0, PANEL_ROWS)
                combine_rows(combination, None, tl.arange(0, TOKENS), live, row, ROWS, SEGMENTS, USED, ADD)


@triton.jit(do_not_specialize=["first_place", "matrix_count", "columns"])
def matmul_experts_prefill(
    groups: tl.tensor,
    order: tl.tensor,
    stacks: tl.tuple,
    places: tl.tensor,
    first_place: tl.tensor,
    matrix_count: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    X_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COUNT: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A batch is a tile's worth of one expert's pairs, from `group_pairs`. A panel's programs take the batches in turn.

    With `places`, the stacks hold the `matrix_count` experts from `first_place` on.
    """
    wait_for_inputs()
    BATCH: tl.constexpr = TOKENS if TILE is None else TILE.tokens
    PANEL_ROWS: tl.constexpr = PANEL if TILE is None else TILE.rows
    which, panel = tl.program_id(0) // tl.cdiv(ROWS, PANEL_ROWS), tl.program_id(0) % tl.cdiv(ROWS, PANEL_ROWS)
    index = tl.arange(0, power_of_2(COUNT))
    is_here = index < COUNT
    if places is not None:
        matrices = tl.load(places + index, is_here, 0) - first_place
        is_here &= (matrices >= 0) & (matrices < matrix_count)
    batches = tl.cdiv(tl.load(groups + index * 2 + 1, is_here, 0), BATCH)
    ends = tl.cumsum(batches, 0)
    for batch in range(tl.program_id(1), tl.sum(batches), tl.num_programs(1)):
        expert = tl.sum((ends <= batch).to(tl.int32))
        done = (batch - tl.sum(tl.where(ends <= batch, batches, 0))) * BATCH
        own_order, count = order + tl.load(groups + expert * 2) + done, tl.load(groups + expert * 2 + 1) - done
        if TILE is None:
            slot = tl.arange(0, TOKENS)
            pair = tl.load(own_order + slot, slot < count, 0)
            total = tl.zeros((PANEL, TOKENS), tl.float32)
            for start in range(0, columns, length):
                total += _segment_product(
                    stacks, which, expert, panel, pair, start, length, columns, X_STRIDE, ROWS, PAIRS_PER_INPUT, FORMAT
                )
            _store_product(select(which, stacks.products), total, pair, slot < count, panel, ROWS)
        else:
            matrix = expert if places is None else tl.load(places + expert) - first_place
            pairs = [tl.load(own_order + tl.minimum(token, count - 1)) for token in thread_tokens(TILE)]
            _multiply_integers(stacks, which, expert, matrix, panel, pairs, count, ROWS, PAIRS_PER_INPUT, FORMAT, TILE)
