"""The `extend` op: it adds each pick of a draft head to its draft, and moves the batch on to the next draft step."""

import triton
import triton.language as tl

from longdraft.runtime.backends import sampling_rule as rule
from longdraft.runtime.backends.cuda.batch import (
    FIRST_POSITION,
    LIVE_ROWS,
    POSITION,
    SLOT,
    SOURCE,
    SPAN_AT,
    SPAN_COUNT,
    TOKEN,
    live_rows,
    row_record,
)
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.rows import sigmoid

NOT_FINITE = tl.constexpr(rule.NOT_FINITE)
DRAFT_WORDS, DRAFT_HEADER_WORDS = map(tl.constexpr, (rule.DRAFT_WORDS, rule.DRAFT_HEADER_WORDS))
DRAFT_LENGTH, DRAFT_TRIES, DRAFT_LIMIT, DRAFT_LOWEST_CHANCE = map(
    tl.constexpr, (rule.DRAFT_LENGTH, rule.DRAFT_TRIES, rule.DRAFT_LIMIT, rule.DRAFT_LOWEST_CHANCE)
)


@triton.jit
def extend(
    batch: tl.tensor,
    picks: tl.tensor,
    confidence: tl.tensor,
    confidence_stride: tl.tensor,
    histories: tl.tensor,
    history_stride: tl.tensor,
    drafts: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program has all the rows."""
    wait_for_inputs()
    row = tl.arange(0, ROWS)
    is_live = row < live_rows(batch)
    record, draft = row_record(batch, row), drafts + row * DRAFT_WORDS
    token = tl.load(picks + row * 2, is_live, NOT_FINITE)
    chance = tl.load(picks + row * 2 + 1, is_live, 0).to(tl.float32, bitcast=True)
    if confidence is not None:
        chance = sigmoid(tl.load(confidence + row * confidence_stride, is_live, 0.0))
    length, tries = tl.load(draft + DRAFT_LENGTH, is_live, 0), tl.load(draft + DRAFT_TRIES, is_live, 0)
    lowest_chance = tl.load(draft + DRAFT_LOWEST_CHANCE, is_live, 0).to(tl.float32, bitcast=True)
    is_kept = (length == tries) & (token >= 0) & (chance >= lowest_chance)
    moves = tries + 1 < tl.load(draft + DRAFT_LIMIT, is_live, 0)
    position, source = tl.load(record + POSITION, is_live, 0) + 1, tl.load(record + SOURCE, is_live, 0) + 1
    history = histories + tl.load(record + SLOT, is_live, 0).to(tl.int64) * history_stride
    span = batch + tl.load(record + SPAN_AT, is_live, 0)
    live = tl.max(tl.where(is_kept & moves, row + 1, 0))
    tl.debug_barrier()  # every thread has read what others now change

    tl.store(draft + DRAFT_HEADER_WORDS + length * 2, token, is_kept)
    tl.store(draft + DRAFT_HEADER_WORDS + length * 2 + 1, chance.to(tl.int32, bitcast=True), is_kept)
    tl.store(draft + DRAFT_LENGTH, length + 1, is_kept)
    tl.store(draft + DRAFT_TRIES, tries + 1, is_live)
    tl.store(history + position, tl.maximum(token, 0), moves)
    tl.store(record + TOKEN, tl.maximum(token, 0), moves)
    tl.store(record + POSITION, position, moves)
    tl.store(record + SOURCE, source, moves)
    tl.store(span + FIRST_POSITION, position, moves)
    tl.store(batch + SPAN_COUNT, live)
    tl.store(batch + LIVE_ROWS, live)
