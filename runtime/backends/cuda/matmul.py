"""Kernels that read packed weights.

An output is the sum of its segments in order, and a segment is a chain of dot products of one shape. A short step gives
each segment its own program, and the last of them to finish adds them up. A prompt step walks through them all. The
additions are the same.
"""

import triton
import triton.language as tl

from runtime.backends.cuda import tiles
from runtime.backends.cuda.unpack import unpack

PANEL, TOKENS = tl.constexpr(tiles.PANEL), tl.constexpr(tiles.TOKENS)


@triton.jit
def embed(
    span: tl.tensor,
    tokens: tl.tensor,
    planes: tl.tuple,
    table: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    row, step = tl.program_id(0), tl.program_id(1)
    if row < tl.load(span + 1):
        token = tl.load(tokens + tl.load(span) + row)
        tile = (token // PANEL).to(tl.int64) * tl.num_programs(1) + step
        weights = unpack(planes, table, tile, tl.float32, STEP, FORMAT)
        values = tl.sum(tl.where(tl.arange(0, PANEL)[:, None] == token % PANEL, weights, 0.0), 0)
        column = step * STEP + tl.arange(0, STEP)
        tl.store(out + row * out_stride + column, values, column < columns)


@triton.jit
def _write(
    total: tl.tensor,
    token: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    inside = (token < live) & (row < rows)
    result = total * tl.load(row_scales + token, token < live, 0.0)
    if ADD:
        result += tl.load(out + token * out_stride + row, inside, 0.0)
    if bias is not None:
        result += tl.load(bias + row, row < rows, 0.0)
    tl.store(out + token * out_stride + row, result, inside)


@triton.jit
def _own(index: tl.tensor, options: tl.tuple) -> tl.tensor:
    chosen = options[0]
    for other in tl.static_range(1, len(options)):
        chosen = tl.where(index == other, options[other], chosen)
    return chosen


@triton.jit
def _hand_in(
    part: tl.tensor, parts: tl.tensor, arrivals: tl.tensor, is_live: tl.tensor, SEGMENTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return whether this segment is its panel's last to arrive, and if so the sum of them all."""
    place = tl.arange(0, TOKENS)[None, :] * PANEL + tl.arange(0, PANEL)[:, None]
    first = parts + tl.program_id(1) * (SEGMENTS * TOKENS * PANEL) + place
    tl.store(first + tl.program_id(0) * (TOKENS * PANEL), part, is_live)
    tl.debug_barrier()  # one thread counts for all, so all must have stored
    is_last = tl.atomic_add(arrivals + tl.program_id(1), 1, sem="acq_rel") == SEGMENTS - 1
    total = tl.zeros((PANEL, TOKENS), tl.float32)
    if is_last:
        tl.store(arrivals + tl.program_id(1), 0)
        for segment in tl.static_range(SEGMENTS):  # past the L1 cache, which other multiprocessors do not update
            total += tl.load(first + segment * (TOKENS * PANEL), is_live, 0.0, cache_modifier=".cg")
    return is_last, total


# A step count of 1 would remove a loop, and Triton would then fold a segment's dot product into the running total.
@triton.jit(do_not_specialize=["steps", "segment_steps"])
def matmul(
    span: tl.tensor,
    all_planes: tl.tuple,
    table: tl.tensor,
    biases: tl.tuple,
    outs: tl.tuple,
    out_strides: tl.tuple,
    all_rows: tl.tuple,
    x: tl.tensor,
    X_STRIDE: tl.constexpr,
    row_scales: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    steps: tl.tensor,
    segment_steps: tl.tensor,
    BATCHES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ADD: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Multiplies several weights of one type, whose panels follow each other in the grid.

    If SEGMENTS is above 1, a program does one segment.
    """
    live, panel, index = tl.load(span + 1), tl.program_id(1), 0
    for earlier in tl.static_range(len(outs) - 1):
        is_past = (index == earlier) & (panel * PANEL >= all_rows[earlier])
        panel, index = tl.where(is_past, panel - tl.cdiv(all_rows[earlier], PANEL), panel), index + is_past.to(tl.int32)
    planes: tl.tuple = ()
    for plane in tl.static_range(len(all_planes)):
        planes += (_own(index, all_planes[plane]),)
    first_token, first_step, end_step = tl.program_id(0) * (BATCHES * TOKENS), 0, steps
    if SEGMENTS > 1:
        first_token, first_step = 0, tl.program_id(0) * segment_steps
        end_step = tl.minimum(first_step + segment_steps, steps)
    if first_token < live:
        token = first_token + tl.arange(0, TOKENS)[None, :]
        inputs = x + token * X_STRIDE + tl.arange(0, STEP)[:, None]
        zero = tl.zeros((PANEL, TOKENS), tl.float32)
        totals = (zero,) * BATCHES
        for start in range(first_step, end_step, segment_steps):
            sums = (zero,) * BATCHES
            for step in range(start, tl.minimum(start + segment_steps, steps)):
                tile = panel.to(tl.int64) * steps + step
                weights = unpack(planes, table, tile, x.dtype.element_ty, STEP, FORMAT)
                grown: tl.tuple = ()
                for batch in tl.static_range(BATCHES):
                    values = tl.load(inputs + batch * TOKENS * X_STRIDE + step * STEP)  # idle rows go unwritten
                    grown += (tl.dot(weights, values, sums[batch], input_precision="ieee"),)
                sums = grown
            added: tl.tuple = ()
            for batch in tl.static_range(BATCHES):
                added += (totals[batch] + sums[batch],)
            totals = added
        is_whole = True
        if SEGMENTS > 1:
            is_whole, total = _hand_in(totals[0], parts, arrivals, token < live, SEGMENTS)
            totals = (total,)
        if is_whole:
            row, rows = panel * PANEL + tl.arange(0, PANEL)[:, None], _own(index, all_rows)
            out, out_stride, bias = _own(index, outs), _own(index, out_strides), None
            if biases is not None:
                bias = _own(index, biases)
            for batch in tl.static_range(BATCHES):
                _write(totals[batch], token + batch * TOKENS, row, live, rows, row_scales, bias, out, out_stride, ADD)
