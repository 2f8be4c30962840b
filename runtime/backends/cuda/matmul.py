"""Matrix products in floats, on weights that are packed as `packing.py` describes.

An output is the sum of its segments in order, and a segment is a chain of dot products over its columns. A decoding
step gives each segment its own program (split-K), and the last of them to finish adds them up. In prefill one program
walks through all the segments. The additions are the same, so the bits are.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from longdraft.runtime.backends.cuda import tiles
from longdraft.runtime.backends.cuda.batch import TOKEN, live_rows, row_record
from longdraft.runtime.backends.cuda.ordering import arrives_last, load_fresh, prefetch_weights, wait_for_inputs
from longdraft.runtime.backends.cuda.unpack import row_scales_of, unpack

PANEL, TOKENS, FEW_TOKENS = tl.constexpr(tiles.PANEL), tl.constexpr(tiles.TOKENS), tl.constexpr(tiles.FEW_TOKENS)
PROGRAMS = tl.constexpr(tiles.PROGRAMS)


class Matrices(NamedTuple):
    """Weights of one format that a launch multiplies by the same input. Each tuple has an entry for each weight."""

    x: Any  # the staged input
    codebook: Any
    planes: tuple[Any, ...]  # planes[plane][weight]
    biases: tuple[Any, ...]  # empty if they have none
    outs: tuple[Any, ...]
    out_strides: tuple[int, ...]
    rows: tuple[int, ...]
    segment_columns: tuple[int, ...]


@triton.jit
def embed(
    batch: tl.tensor,
    planes: tl.tuple,
    codebook: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ids: tl.tensor,
    id_stride: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, step = tl.program_id(0), tl.program_id(1)
    if row < live_rows(batch):
        token = tl.load(row_record(batch, row) + TOKEN if ids is None else ids + row * id_stride)
        tile = (token // PANEL).to(tl.int64) * tl.num_programs(1) + step
        weights = unpack(planes, codebook, tile, tl.float32, FORMAT)
        if FORMAT.has_row_scales:
            weights *= row_scales_of(planes, token // PANEL)
        values = tl.sum(tl.where(tl.arange(0, PANEL)[:, None] == token % PANEL, weights, 0.0), 0)
        column = step * FORMAT.step + tl.arange(0, FORMAT.step)
        tl.store(out + row * out_stride + column, values, column < columns)


@triton.constexpr_function
def _move_instruction(number: int) -> str:
    return f"mov.b32 $0, $1; // {number}"


@triton.jit
def _own_copy(weights: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """A copy that Triton cannot merge with the other numbers' copies. ptxas removes it, so it costs nothing.

    If several dot products read one tile, Triton 3.8 unpacks it in registers only for the first. It passes the tile to
    the others through shared memory, which triples the instructions (see triton-lang/triton issue 11526).
    """
    return tl.inline_asm_elementwise(_move_instruction(NUMBER), "=r,r", [weights], weights.dtype, True, 2)


@triton.jit
def multiply_segment(
    planes: tl.tuple,
    codebook: tl.tensor,
    panel: tl.tensor,
    inputs: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    columns: tl.tensor,
    F: tl.constexpr,
    BATCHES: tl.constexpr = 1,
    TOKEN_STRIDE: tl.constexpr = 0,
) -> tl.tuple:
    """Multiply one panel by each batch of inputs, over `length` columns from `start`.

    `inputs` has the address of each token's row in the first batch. A batch's result is [PANEL, tokens]. Idle rows are
    read too, so the staged input is padded to whole batches.
    """
    first_tile = panel.to(tl.int64) * tl.cdiv(columns, F.step)
    sums: tl.tuple = (tl.zeros((PANEL, inputs.shape[0]), tl.float32),) * BATCHES
    for step in range(start // F.step, tl.cdiv(tl.minimum(start + length, columns), F.step)):
        weights = unpack(planes, codebook, first_tile + step, inputs.dtype.element_ty, F)
        column = step * F.step + tl.arange(0, F.step)
        grown: tl.tuple = ()
        for block in tl.static_range(BATCHES):
            values = tl.load(inputs[None, :] + column[:, None] + block * TOKENS * TOKEN_STRIDE)
            own = _own_copy(weights, block) if BATCHES > 1 else weights
            grown += (tl.dot(own, values, sums[block], input_precision="ieee"),)
        sums = grown
    if F.has_row_scales:
        row_scales = row_scales_of(planes, panel)
        scaled: tl.tuple = ()
        for block in tl.static_range(BATCHES):
            scaled += (sums[block] * row_scales,)
        sums = scaled
    return sums


@triton.jit
def select(index: tl.tensor, options: tl.tuple) -> tl.tensor:
    """`options[index]`, for an index that is known only at run time."""
    chosen = options[0]
    for other in tl.static_range(1, len(options)):
        chosen = tl.where(index == other, options[other], chosen)
    return chosen


@triton.jit
def select_planes(index: tl.tensor, planes: tl.tuple) -> tl.tuple:
    chosen: tl.tuple = ()
    for plane in tl.static_range(len(planes)):
        chosen += (select(index, planes[plane]),)
    return chosen


@triton.jit
def locate(program: tl.tensor, counts: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return which weight a program belongs to, and its number among that weight's `counts` programs."""
    index = tl.full((), 0, tl.int32)
    for earlier in tl.static_range(len(counts) - 1):
        is_past = (index == earlier) & (program >= counts[earlier])
        program = tl.where(is_past, program - counts[earlier], program)
        index += is_past.to(tl.int32)
    return index, program


@triton.jit
def _input_rows(token: tl.tensor, panel: tl.tensor, rows: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Each matrix of a stack of GROUPS reads its own row of the staged input."""
    if GROUPS > 1:
        token = token * GROUPS + panel // tl.cdiv(rows, PANEL)
    return token


@triton.jit
def _write(
    total: tl.tensor,
    matrices: tl.tuple,
    index: tl.tensor,
    panel: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    GROUPS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    rows = select(index, matrices.rows)
    row = panel * PANEL + tl.arange(0, PANEL)[:, None]
    column = row
    if GROUPS > 1:
        group = panel // tl.cdiv(rows, PANEL)
        row -= group * tl.cdiv(rows, PANEL) * PANEL
        column = group * rows + row
    out = select(index, matrices.outs) + token[None, :] * select(index, matrices.out_strides) + column
    inside = (token[None, :] < live) & (row < rows)
    result = (
        total * tl.load(matrices.x.row_scales + _input_rows(token, panel, rows, GROUPS), token < live, 0.0)[None, :]
    )
    if ADD:
        result += tl.load(out, inside, 0.0)
        tl.debug_barrier()  # In a small tile, several warps load an output that one of them then stores.
    if len(matrices.biases) > 0:
        # A stack's biases lie one after the other, as its outputs do.
        result += tl.load(select(index, matrices.biases) + column, row < rows, 0.0)
    tl.store(out, result, inside)


@triton.jit
def _partial_sums(parts: tl.tensor, token: tl.tensor) -> tl.tensor:
    return parts + token[None, :] * PANEL + tl.arange(0, PANEL)[:, None]


@triton.jit
def _step_tokens(
    matrices: tl.tuple,
    index: tl.tensor,
    panel: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    parts: tl.tensor,
    X_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    ADD: tl.constexpr,
    F: tl.constexpr,
    BATCHES: tl.constexpr = 1,
) -> None:
    """Multiply one segment for some tokens. Write the outputs if it is the only one, and otherwise partial sums."""
    length = select(index, matrices.segment_columns)
    inputs = matrices.x.numbers + _input_rows(token, panel, select(index, matrices.rows), GROUPS) * X_STRIDE
    planes = select_planes(index, matrices.planes)
    sums = multiply_segment(
        planes, matrices.codebook, panel, inputs, start, length, columns, F, BATCHES, GROUPS * X_STRIDE
    )
    for block in tl.static_range(BATCHES):
        own = token + block * TOKENS
        if length >= columns:
            # Start from +0, as prefill does, so that -0 gets the same bits.
            _write(tl.zeros_like(sums[block]) + sums[block], matrices, index, panel, own, live, GROUPS, ADD)
        else:
            tl.store(_partial_sums(parts, own), sums[block], own[None, :] < live)


@triton.jit
def _step_program(
    batch: tl.tensor,
    matrices: tl.tuple,
    program: tl.tensor,
    counts: tl.tuple,
    columns: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    GROUPS: tl.constexpr,
    ADD: tl.constexpr,
    FORMATS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    F: tl.constexpr = FORMATS.each[KIND]
    index, program = locate(program, counts)
    length = select(index, matrices.segment_columns)
    segments = tl.cdiv(columns, length)
    panel, start = program // segments, program % segments * length
    first_tile = panel.to(tl.int64) * tl.cdiv(columns, F.step) + start // F.step
    tile_count = tl.cdiv(tl.minimum(length, columns - start), F.step)
    prefetch_weights(select(index, matrices.planes[0]) + first_tile * F.tile_elements, tile_count * F.tile_elements)
    wait_for_inputs()

    live = live_rows(batch)
    own = parts + (index * PROGRAMS + program) * (WIDTH * PANEL)
    if live > 0:
        if F.tensor_cores:
            token = tl.arange(0, TOKENS)
            _step_tokens(
                matrices, index, panel, start, columns, token, live, own, X_STRIDE, GROUPS, ADD, F, WIDTH // TOKENS
            )
        elif live == 1:  # without tensor cores, each idle row of a product costs as much as a live one
            only = tl.arange(0, 1)
            _step_tokens(matrices, index, panel, start, columns, only, live, own, X_STRIDE, GROUPS, ADD, F)
        else:
            for first in range(0, live, FEW_TOKENS):
                few = first + tl.arange(0, FEW_TOKENS)
                _step_tokens(matrices, index, panel, start, columns, few, live, own, X_STRIDE, GROUPS, ADD, F)
        if segments > 1:  # noqa: SIM102, since Triton evaluates both sides of an `and`
            if arrives_last(arrivals + index * PROGRAMS + panel, segments):
                for block in tl.static_range(WIDTH // TOKENS):
                    every = block * TOKENS + tl.arange(0, TOKENS)
                    sums = _partial_sums(own - program % segments * (WIDTH * PANEL), every)
                    total = tl.zeros((PANEL, TOKENS), tl.float32)
                    for segment in tl.static_range(SEGMENTS):
                        is_written = (every[None, :] < live) & (segment < segments)
                        total += load_fresh(sums + segment * WIDTH * PANEL, is_written)
                    _write(total, matrices, index, panel, every, live, GROUPS, ADD)


@triton.jit(do_not_specialize=["columns"])
def matmul(
    batch: tl.tensor,
    by_format: tl.tuple,
    columns: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    GROUPS: tl.constexpr,
    ADD: tl.constexpr,
    FORMATS: tl.constexpr,
) -> None:
    """A decoding step's product. The grid lists each weight's panels in turn, and each panel's segments.

    `by_format` has the `Matrices` of each of FORMATS. SEGMENTS is the most that any weight has. The step has up to
    WIDTH rows, which share each unpacked tile.
    """
    program, first_weight = tl.program_id(0), 0
    for kind in tl.static_range(len(by_format)):
        counts: tl.tuple = ()
        total = 0
        for weight in tl.static_range(len(by_format[kind].rows)):
            panels = GROUPS * tl.cdiv(by_format[kind].rows[weight], PANEL)
            counts += (panels * tl.cdiv(columns, by_format[kind].segment_columns[weight]),)
            total += counts[weight]
        if (program >= 0) & (program < total):
            own_parts = parts + first_weight * (PROGRAMS * WIDTH * PANEL)
            own_arrivals = arrivals + first_weight * PROGRAMS
            _step_program(
                batch,
                by_format[kind],
                program,
                counts,
                columns,
                own_parts,
                own_arrivals,
                WIDTH,
                X_STRIDE,
                SEGMENTS,
                GROUPS,
                ADD,
                FORMATS,
                kind,
            )
        program -= total
        first_weight += len(by_format[kind].rows)


# If the compiler knew a loop to run once, it could fold a segment's dot product into the running total.
@triton.jit(do_not_specialize=["columns"])
def matmul_prefill(
    batch: tl.tensor,
    matrices: tl.tuple,
    columns: tl.tensor,
    X_STRIDE: tl.constexpr,
    BATCHES: tl.constexpr,
    GROUPS: tl.constexpr,
    ADD: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """A program multiplies one panel by BATCHES batches of TOKENS rows, which share each unpacked tile."""
    wait_for_inputs()
    live, first_token = live_rows(batch), tl.program_id(0) * (BATCHES * TOKENS)
    if first_token < live:
        counts: tl.tuple = ()
        for weight in tl.static_range(len(matrices.rows)):
            counts += (GROUPS * tl.cdiv(matrices.rows[weight], PANEL),)
        index, panel = locate(tl.program_id(1), counts)
        planes, length = select_planes(index, matrices.planes), select(index, matrices.segment_columns)
        token = first_token + tl.arange(0, TOKENS)
        inputs = matrices.x.numbers + _input_rows(token, panel, select(index, matrices.rows), GROUPS) * X_STRIDE
        totals: tl.tuple = (tl.zeros((PANEL, TOKENS), tl.float32),) * BATCHES
        for start in range(0, columns, length):
            sums = multiply_segment(
                planes, matrices.codebook, panel, inputs, start, length, columns, FORMAT, BATCHES, GROUPS * X_STRIDE
            )
            added: tl.tuple = ()
            for block in tl.static_range(BATCHES):
                added += (totals[block] + sums[block],)
            totals = added
        for block in tl.static_range(BATCHES):
            _write(totals[block], matrices, index, panel, token + block * TOKENS, live, GROUPS, ADD)
