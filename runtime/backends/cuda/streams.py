"""Hyper-connections. Each program works out its row's few weights for itself."""

import triton
import triton.language as tl

from longdraft.runtime.backends import ops, sizes
from longdraft.runtime.backends.cuda.batch import live_rows
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.rows import sigmoid

STREAMS = tl.constexpr(sizes.STREAMS)
SMALLEST_MATCH = tl.constexpr(ops.SMALLEST_MATCH)


@triton.jit
def merge_streams(
    batch: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    mixes: tl.tensor,
    mix_stride: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        column, total = tl.program_id(1) * SIZE + tl.arange(0, SIZE), tl.zeros((SIZE,), tl.float32)
        for stream in tl.static_range(STREAMS):
            values = tl.load(x + row * stride + stream * WIDTH + column, column < WIDTH, 0.0)
            if mixes is None:
                total += values / STREAMS
            else:
                mix = tl.load(mixes + row * mix_stride + stream) * tl.load(scale) + tl.load(base + stream)
                total += values * (sigmoid(mix) + eps)
        tl.store(out + row * out_stride + column, total, column < WIDTH)


@triton.jit
def spread_streams(
    batch: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    mixes: tl.tensor,
    mix_stride: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    ROUNDS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        stream, own = tl.arange(0, STREAMS), mixes + row * mix_stride
        post = 2 * sigmoid(tl.load(own + STREAMS + stream) * tl.load(scale + 1) + tl.load(base + STREAMS + stream))
        cell = (2 + stream[:, None]) * STREAMS + stream[None, :]
        matrix = tl.load(own + cell) * tl.load(scale + 2) + tl.load(base + cell)
        matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
        matrix = matrix / tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
        for _ in range(ROUNDS - 1):
            matrix /= tl.sum(matrix, 1)[:, None] + eps
            matrix /= tl.sum(matrix, 0)[None, :] + eps
        column = tl.program_id(1) * SIZE + tl.arange(0, SIZE)[None, :]
        total = post[:, None] * tl.load(y + row * y_stride + column, column < WIDTH, 0.0)
        for source in tl.static_range(STREAMS):
            shares = tl.sum(tl.where(stream[:, None] == source, matrix, 0.0), 0)
            total += shares[:, None] * tl.load(x + row * stride + source * WIDTH + column, column < WIDTH, 0.0)
        tl.debug_barrier()  # a thread writes streams that others read
        tl.store(x + row * stride + stream[:, None] * WIDTH + column, total, column < WIDTH)


@triton.jit
def sum_gated_streams(
    batch: tl.tensor, x: tl.tensor, gates: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        column, total = tl.program_id(1) * SIZE + tl.arange(0, SIZE), tl.zeros((SIZE,), tl.float32)
        for stream in tl.static_range(STREAMS):
            place = (row * STREAMS + stream) * WIDTH + column
            total += tl.load(x + place, column < WIDTH, 0.0) * sigmoid(tl.load(gates + place, column < WIDTH, 0.0))
        tl.store(out + row * WIDTH + column, total, column < WIDTH)


@triton.jit
def add_to_streams(
    batch: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        column = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
        result = tl.load(y + row * WIDTH + column, column < WIDTH, 0.0)
        for stream in tl.static_range(STREAMS):
            target = x + (row * STREAMS + stream) * WIDTH + column
            share = 2 * sigmoid(tl.load(weights + row * weight_stride + stream))
            tl.store(target, tl.load(target, column < WIDTH, 0.0) + share * result, column < WIDTH)


@triton.jit
def gate_by_match(
    batch: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        column = tl.arange(0, SIZE)
        place, inside = (row * STREAMS + tl.program_id(1)) * WIDTH + column, column < WIDTH
        match = tl.sum(tl.load(keys + place, inside, 0.0) * tl.load(queries + place, inside, 0.0)) * WIDTH**-0.5
        root = tl.sqrt(tl.maximum(tl.abs(match), SMALLEST_MATCH))
        gate = sigmoid(tl.where(match < 0, -root, tl.where(match == 0, 0.0, root)))
        tl.store(out + place, tl.load(y + row * WIDTH + column, inside, 0.0) * gate, inside)
