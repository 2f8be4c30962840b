"""Steps 3 and 4 of `backends/portable.py`: quantized weights times int8 activations, with integer sums.

Triton has no int8 dot product before sm_80, and none that stops after each group to scale its sum. So this code is
written as for one CUDA thread: every tensor has one element for each thread of the program, and a tuple is a set of
registers. T is an `IntegerTile`, and F a `PanelFormat`.

| instruction | a thread's rows | its tokens | its quads of a group |
|---|---|---|---|
| `dp4a`, on sm_70 and sm_75 | its own | all | all |
| `mma.sync`, from sm_80 | two of each panel of its warp | two of each eight | a quarter |

A thread's results are one flat tuple. `row_of` and `token_of` say whose each result is.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from longdraft.runtime.backends.cuda.ordering import CACHE_LINE, prefetch_lines
from longdraft.runtime.backends.cuda.panels import (
    LANES,
    PanelFormat,
    block_d,
    block_dmin,
    group_scale,
    load_float,
    load_int,
    load_two_ints,
    min_pair,
    quad,
    row_scale,
)
from longdraft.runtime.backends.cuda.tiles import IntegerTile

_MMA_32 = tl.constexpr(
    "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $13}, "
    "{$4, $5, $6, $7};"
)
_MMA_16 = tl.constexpr(
    "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {$0, $1, $2, $3}, {$8, $9}, {$10}, {$4, $5, $6, $7};"
)


@triton.constexpr_function
def _registers(results: int, operands: int) -> str:
    return ",".join(["=r"] * results + ["r"] * operands)


@triton.constexpr_function
def _blocks_per_step(kind: PanelFormat, tile: IntegerTile) -> int:
    return tile.blocks_per_step(kind.block, kind.columns)


@triton.constexpr_function
def row_of(result: int, tile: IntegerTile) -> int:
    return result // min(tile.thread_tokens, 2) % tile.thread_rows


@triton.constexpr_function
def token_of(result: int, tile: IntegerTile) -> int:
    """The results come in the order of `mma.sync`: two tokens of one row, and then those two of the next row."""
    pair = min(tile.thread_tokens, 2)
    return result // (pair * tile.thread_rows) * pair + result % pair


@triton.jit
def for_each_thread(value: tl.tensor, T: tl.constexpr) -> tl.tensor:
    THREADS: tl.constexpr = T.threads
    return tl.zeros((THREADS,), tl.int32) + value


@triton.jit
def thread_rows(first_row: tl.tensor, T: tl.constexpr) -> tl.tuple:
    thread = tl.arange(0, T.threads)
    ROWS: tl.constexpr = T.thread_rows
    rows: tl.tuple = ()
    for index in tl.static_range(ROWS):
        if T.tensor_cores:
            rows += (first_row + (thread // 32 * T.thread_rows + index) * 8 + thread % 32 // 4,)
        else:
            rows += (first_row + index * T.threads + thread,)
    return rows


@triton.jit
def thread_tokens(T: tl.constexpr) -> tl.tuple:
    """The tile's tokens that the thread has results for. With tensor cores, those whose codes it loads come after."""
    thread = tl.arange(0, T.threads)
    TOKENS: tl.constexpr = T.thread_tokens
    tokens: tl.tuple = ()
    for index in tl.static_range(TOKENS):
        if T.tensor_cores:
            tokens += (index // 2 * 8 + thread % 4 * 2 + index % 2,)
        else:
            tokens += (for_each_thread(index, T),)
    if T.tensor_cores:
        for index in tl.static_range(T.tokens // 8):
            tokens += (index * 8 + thread % 32 // 4,)
    return tokens


@triton.jit
def _four_results(INSTRUCTION: tl.constexpr, REGISTERS: tl.constexpr, operands: tl.tuple) -> tl.tuple:
    """The instruction is not pure, so the compiler leaves it in its place."""
    a, b, c, d = tl.inline_asm_elementwise(
        INSTRUCTION, REGISTERS, operands, (tl.int32, tl.int32, tl.int32, tl.int32), is_pure=False, pack=1
    )
    return a, b, c, d


@triton.jit
def _load_quads(address: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Consecutive quads of codes, with the widest loads."""
    if COUNT == 1:
        quads: tl.tuple = (load_int(address, "b32"),)
    elif COUNT == 2:
        quads = load_two_ints(address)
    else:
        quads = ()
        for first in tl.static_range(0, COUNT, 4):
            quads += _four_results("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,l", (address + 4 * first,))
    return quads


@triton.jit
def _mma(sums: tl.tuple, first: tl.tuple, second: tl.tuple, codes: tl.tuple) -> tl.tuple:
    """`first` and `second` are the quads of two rows. The whole warp takes part."""
    if len(codes) == 2:
        return _four_results(_MMA_32, _registers(4, 10), sums + (first[0], second[0], first[1], second[1]) + codes)
    return _four_results(_MMA_16, _registers(4, 7), sums + (first[0], second[0]) + codes)


@triton.jit
def _dp4a(total: tl.tensor, weights: tl.tuple, codes: tl.tuple) -> tl.tensor:
    for index in tl.static_range(len(weights)):
        operands = weights[index], codes[index], total
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    return total


@triton.jit
def _add_group(
    sums: tl.tuple,
    blocks: tl.tuple,
    lanes: tl.tuple,
    grid: tl.tensor,
    inputs: tl.tuple,
    run: tl.tensor,
    FIRST_QUAD: tl.constexpr,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Add the products of one group to the sums, without its scale."""
    QUADS: tl.constexpr = F.group // (16 if T.tensor_cores else 4)  # of a thread, for one row
    part = tl.arange(0, T.threads) % 4 * QUADS if T.tensor_cores else 0
    weights: tl.tuple = ()
    for row in tl.static_range(len(blocks)):
        quads: tl.tuple = ()
        for index in tl.static_range(QUADS):
            quads += (quad(blocks[row], lanes[row], grid, run, part, FIRST_QUAD + index, F),)
        weights += (quads,)
    codes: tl.tuple = ()
    FIRST_LOADED: tl.constexpr = T.thread_tokens if T.tensor_cores else 0
    for token in tl.static_range(FIRST_LOADED, len(inputs)):
        codes += (_load_quads(inputs[token] + part * 4 + (run * 32 + FIRST_QUAD * 4), QUADS),)

    grown: tl.tuple = ()
    for i in tl.static_range(0, len(sums), 4 if T.tensor_cores else 1):
        if T.tensor_cores:
            four = sums[i], sums[i + 1], sums[i + 2], sums[i + 3]
            grown += _mma(four, weights[row_of(i, T)], weights[row_of(i, T) + 1], codes[token_of(i, T) // 2])
        else:
            grown += (_dp4a(sums[i], weights[row_of(i, T)], codes[token_of(i, T)]),)
    return grown


@triton.jit
def _zeros(TYPE: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    RESULTS: tl.constexpr = T.results
    return (for_each_thread(0, T).to(TYPE),) * RESULTS


@triton.jit
def _scaled_sums(
    blocks: tl.tuple, lanes: tl.tuple, grid: tl.tensor, inputs: tl.tuple, F: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """Of one block, with the groups' scales. They are int32, or float32 for a type with float scales."""
    RUNS: tl.constexpr = F.block // 32
    totals = _zeros(tl.float32 if F.float_scales else tl.int32, T)
    for run in tl.range(RUNS, num_stages=1, loop_unroll_factor=min(RUNS, T.unrolled_runs)):
        for half in tl.static_range(32 // F.group):
            if F.scale_bits == 0:
                totals = _add_group(totals, blocks, lanes, grid, inputs, run, 0, F, T)
            else:
                scales: tl.tuple = ()
                for row in tl.static_range(len(blocks)):
                    scales += (group_scale(blocks[row], lanes[row], run * (32 // F.group) + half, F),)
                sums = _add_group(_zeros(tl.int32, T), blocks, lanes, grid, inputs, run, 4 * half, F, T)
                grown: tl.tuple = ()
                for i in tl.static_range(len(sums)):
                    if F.float_scales:
                        grown += (tl.fma(sums[i].to(tl.float32), scales[row_of(i, T)], totals[i]),)
                    else:
                        grown += (totals[i] + sums[i] * scales[row_of(i, T)],)
                totals = grown
    return totals


@triton.jit
def _dmin_factors(blocks: tl.tuple, lanes: tl.tuple, inputs: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """The integers that multiply a block's dmin."""
    totals = _zeros(tl.int32, T)
    factors: tl.tuple = ()
    if F.mins_at == 0:
        for i in tl.static_range(len(totals)):
            factors += (load_int(inputs[token_of(i, T)] + F.input.sums, "s16"),)
    else:
        PAIRS: tl.constexpr = F.block // F.group // 2
        for pair in tl.range(PAIRS, loop_unroll_factor=PAIRS):
            mins: tl.tuple = ()
            for row in tl.static_range(len(blocks)):
                mins += (min_pair(blocks[row], lanes[row], pair, F),)
            grown: tl.tuple = ()
            for i in tl.static_range(len(totals)):
                two_sums = load_int(inputs[token_of(i, T)] + (F.input.sums + 4 * pair), "b32")
                operands = two_sums, mins[row_of(i, T)], totals[i]
                grown += (
                    tl.inline_asm_elementwise(
                        "dp2a.lo.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1
                    ),
                )
            totals = grown
        for i in tl.static_range(len(totals)):
            factors += (-totals[i],)
    return factors


@triton.jit
def _add_block(
    totals: tl.tuple,
    blocks: tl.tuple,
    lanes: tl.tuple,
    grid: tl.tensor,
    inputs: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    sums = _scaled_sums(blocks, lanes, grid, inputs, F, T)
    if F.dmin_at > 0:
        factors = _dmin_factors(blocks, lanes, inputs, F, T)
    grown: tl.tuple = ()
    for i in tl.static_range(len(totals)):
        block, lane = blocks[row_of(i, T)], lanes[row_of(i, T)]
        value = sums[i] if F.float_scales else sums[i].to(tl.float32) * block_d(block, lane, F)
        if F.dmin_at > 0:
            value = tl.fma(factors[i].to(tl.float32), block_dmin(block, lane, F), value)
        grown += (tl.fma(value, load_float(inputs[token_of(i, T)] + F.input.step), totals[i]),)
    return grown


@triton.jit
def _moved(addresses: tl.tuple, nbytes: tl.tensor) -> tl.tuple:
    return [address + nbytes for address in addresses]


@triton.jit
def _prefetch_step(panels: tl.tuple, step: tl.tensor, F: tl.constexpr, T: tl.constexpr) -> None:
    """The largest cards need more loads in flight than a decoding step's warps have. Others have too little L2."""
    if cuda_capability_geq(9):
        STEP_BYTES: tl.constexpr = _blocks_per_step(F, T) * F.block_bytes
        offset = step * STEP_BYTES + tl.arange(0, T.threads) % 32 * CACHE_LINE
        for row in tl.static_range(0, len(panels), 2):
            for first in tl.static_range(0, STEP_BYTES, 32 * CACHE_LINE):
                prefetch_lines(panels[row] + tl.minimum(offset + first, F.panel_bytes - 1))


@triton.jit
def multiply(
    matrix: tl.tensor,
    grid: tl.tensor,
    rows: tl.tuple,
    row_count: tl.tensor,
    staged: tl.tensor,
    input_rows: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """`rows` are the `thread_rows`. `input_rows` has a row of the staged input for each of the `thread_tokens`.

    Rows past the end of the matrix read its last panel, and their results mean nothing.
    """
    BLOCKS: tl.constexpr = F.columns // F.block
    PER_STEP: tl.constexpr = _blocks_per_step(F, T)
    last_panel = (row_count - 1) // LANES
    panels = [matrix + tl.minimum(row // LANES, last_panel).to(tl.int64) * F.panel_bytes for row in rows]
    lanes = [row & (LANES - 1) for row in rows]
    blocks = _moved(panels, F.first_block)
    inputs = [staged + row.to(tl.int64) * (BLOCKS * F.input.nbytes) for row in input_rows]
    totals = _zeros(tl.float32, T)
    _prefetch_step(panels, 0, F, T)
    for step in tl.range(BLOCKS // PER_STEP, num_stages=1):
        _prefetch_step(panels, step + 1, F, T)
        for _ in tl.range(PER_STEP, loop_unroll_factor=PER_STEP):
            totals = _add_block(totals, blocks, lanes, grid, inputs, F, T)
            blocks, inputs = _moved(blocks, F.block_bytes), _moved(inputs, F.input.nbytes)
    if F.first_block > 0:
        scaled: tl.tuple = ()
        for i in tl.static_range(len(totals)):
            scaled += (totals[i] * row_scale(panels[row_of(i, T)], lanes[row_of(i, T)]),)
        totals = scaled
    return totals
