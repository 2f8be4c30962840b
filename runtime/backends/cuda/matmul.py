"""Kernels that read packed weights.

An output is the sum of its segments in order, and a segment is a chain of dot products of one shape. A short step gives
each segment its own program, and a prompt step walks through them all. The additions are the same.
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


# A step count of 1 would remove a loop, and Triton would then fold a segment's dot product into the running total.
@triton.jit(do_not_specialize=["steps", "segment_steps"])
def matmul(
    span: tl.tensor,
    planes: tl.tuple,
    table: tl.tensor,
    x: tl.tensor,
    X_STRIDE: tl.constexpr,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    segment_steps: tl.tensor,
    BATCHES: tl.constexpr,
    SPLIT: tl.constexpr,
    ADD: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """With SPLIT, a program does one segment, and `out` is [segment, token, row] for `add_segments` to read."""
    live, panel = tl.load(span + 1), tl.program_id(1)
    first_token, first_step, end_step = tl.program_id(0) * (BATCHES * TOKENS), 0, steps
    if SPLIT:
        first_token, first_step = 0, tl.program_id(0) * segment_steps
        end_step = tl.minimum(first_step + segment_steps, steps)
    if first_token < live:
        token = first_token + tl.arange(0, TOKENS)[None, :]
        row = panel * PANEL + tl.arange(0, PANEL)[:, None]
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
        if SPLIT:
            tl.store(out + (tl.program_id(0) * TOKENS + token) * out_stride + row, totals[0], token < live)
        else:
            for batch in tl.static_range(BATCHES):
                _write(totals[batch], token + batch * TOKENS, row, live, rows, row_scales, bias, out, out_stride, ADD)


@triton.jit
def add_segments(
    span: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    SEGMENTS: tl.constexpr,
    ADD: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token, live = tl.program_id(0), tl.load(span + 1)
    if token < live:
        row = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
        total = tl.zeros((SIZE,), tl.float32)
        for segment in tl.static_range(SEGMENTS):
            total += tl.load(parts + (segment * TOKENS + token) * part_stride + row, row < rows, 0.0)
        _write(total, token + tl.zeros_like(row), row, live, rows, row_scales, bias, out, out_stride, ADD)
