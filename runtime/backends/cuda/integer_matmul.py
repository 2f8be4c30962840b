"""The dense kernels for weights in the CPU's layout. One thread adds up all of an output's blocks, in any step."""

import triton
import triton.language as tl

from longdraft.runtime.backends.cuda.batch import TOKEN, live_rows, row_record
from longdraft.runtime.backends.cuda.integer_product import multiply, row_of, thread_rows, thread_tokens, token_of
from longdraft.runtime.backends.cuda.matmul import PANEL, locate, select
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.panels import LANES, dequantize


@triton.jit
def embed_panels(
    batch: tl.tensor,
    table: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ids: tl.tensor,
    id_stride: tl.tensor,
    SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    if row < live_rows(batch):
        token = tl.load(row_record(batch, row) + TOKEN if ids is None else ids + row * id_stride)
        panel = table + (token // LANES).to(tl.int64) * FORMAT.panel_bytes
        values = dequantize(panel, token % LANES, grid, tl.minimum(column, FORMAT.columns - 1), FORMAT)
        tl.store(out + row * out_stride + column, values, column < FORMAT.columns)


@triton.jit
def _multiply_tile(
    matrices: tl.tuple,
    first_token: tl.tensor,
    live: tl.tensor,
    GROUPS: tl.constexpr,
    ADD: tl.constexpr,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Each matrix of a stack of GROUPS reads its own row of the staged input."""
    counts = [GROUPS * tl.cdiv(row_count, T.rows) for row_count in matrices.rows]
    index, tile = locate(tl.program_id(1), counts)
    row_count = select(index, matrices.rows)
    group = tile // tl.cdiv(row_count, T.rows) if GROUPS > 1 else 0
    rows = thread_rows((tile - group * tl.cdiv(row_count, T.rows)) * T.rows, T)
    tokens = [first_token + token for token in thread_tokens(T)]

    panels_before = group * tl.cdiv(row_count, PANEL) * (PANEL // LANES)
    matrix = select(index, matrices.planes[0]) + panels_before.to(tl.int64) * F.panel_bytes
    input_rows = [tl.minimum(token, live - 1) * GROUPS + group for token in tokens]
    totals = multiply(matrix, matrices.codebook, rows, row_count, matrices.x, input_rows, F, T)

    out, out_stride = select(index, matrices.outs), select(index, matrices.out_strides)
    for i in tl.static_range(len(totals)):
        row, token, result = rows[row_of(i, T)], tokens[token_of(i, T)], totals[i]
        column, is_inside = group * row_count + row, (row < row_count) & (token < live)
        if ADD:
            result += tl.load(out + token * out_stride + column, is_inside, 0.0)
        if len(matrices.biases) > 0:
            result += tl.load(select(index, matrices.biases) + column, is_inside, 0.0)
        tl.store(out + token * out_stride + column, result, is_inside)


@triton.jit
def matmul_integer(
    batch: tl.tensor,
    matrices: tl.tuple,
    GROUPS: tl.constexpr,
    ADD: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid has the tiles of tokens, and then each weight's tiles of rows."""
    wait_for_inputs()
    live, first_token = live_rows(batch), tl.program_id(0) * TILE.tokens
    ONE_TOKEN: tl.constexpr = TILE.for_one_token
    if ONE_TOKEN is not None:  # noqa: SIM102, since only the first condition is a constant
        if live == first_token + 1:
            _multiply_tile(matrices, first_token, live, GROUPS, ADD, FORMAT, ONE_TOKEN)
            live = first_token
    if first_token < live:
        _multiply_tile(matrices, first_token, live, GROUPS, ADD, FORMAT, TILE)
