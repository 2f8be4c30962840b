"""The int32 table that tells the kernels what a step's rows are. The host writes it before each step.

A span is the consecutive rows of one sequence: a prefill chunk, or a token with its draft.

    header         the number of spans, the number of live rows, where the span records start, and the work rows
    row records    one for each live row
    span records   one for each span

A recurrent layer also goes over the committed rows that its state has not taken in yet. Those rows and the span's own
are its work rows.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from longdraft.runtime.backends.sizes import BatchShape

SPAN_COUNT, LIVE_ROWS, SPANS_AT, WORK_ROWS = range(4)
HEADER_WORDS = 4


class RowRecord(NamedTuple):
    token: int
    position: int
    slot: int
    source: int  # the row of another buffer that `take_rows` copies to this one
    span_at: int  # the word at which its span's record starts


class SpanRecord(NamedTuple):
    first_row: int
    rows: int
    position: int  # of its first row
    slot: int
    state_at: int  # the position at which recurrent state stands before the step
    state_until: int  # and after it
    first_work_row: int


ROW_WORDS, SPAN_WORDS = len(RowRecord._fields), len(SpanRecord._fields)

# What the host gives for a span: slot, position, ids, state_at, state_until, and the source of its first row.
SpanFields = tuple[int, int, Sequence[int], int, int, int]


def table_words(shape: BatchShape) -> int:
    return HEADER_WORDS + shape.width * ROW_WORDS + shape.spans * SPAN_WORDS


def encode(spans: Sequence[SpanFields], source_step: int = 1) -> list[int]:
    """With a `source_step` of 0, all the rows of a span have the source of its first."""
    spans_at = HEADER_WORDS + ROW_WORDS * sum(len(span[2]) for span in spans)
    row_words: list[int] = []
    span_words: list[int] = []
    rows = work_rows = 0
    for slot, position, ids, state_at, state_until, source in spans:
        span_at = spans_at + len(span_words)
        for offset, token in enumerate(ids):
            row_words += token, position + offset, slot, source + offset * source_step, span_at
        span_words += rows, len(ids), position, slot, state_at, state_until, work_rows
        rows += len(ids)
        work_rows += position + len(ids) - state_at
    return [len(spans), rows, spans_at, work_rows, *row_words, *span_words]


def _records(words: Sequence[int], start: int, count: int, size: int) -> Iterable[Sequence[int]]:
    return (words[at : at + size] for at in range(start, start + count * size, size))


def decode_rows(words: Sequence[int]) -> list[RowRecord]:
    return list(map(RowRecord._make, _records(words, HEADER_WORDS, words[LIVE_ROWS], ROW_WORDS)))


def decode_spans(words: Sequence[int]) -> list[SpanRecord]:
    return list(map(SpanRecord._make, _records(words, words[SPANS_AT], words[SPAN_COUNT], SPAN_WORDS)))
