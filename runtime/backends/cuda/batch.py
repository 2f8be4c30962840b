"""How kernels read the batch table and the page table. No other CUDA file knows their layout."""

import triton
import triton.language as tl

from longdraft.runtime.backends import batch_table as layout
from longdraft.runtime.backends import sizes

PAGE = tl.constexpr(sizes.PAGE)
SPAN_COUNT, LIVE_ROWS = tl.constexpr(layout.SPAN_COUNT), tl.constexpr(layout.LIVE_ROWS)
SPANS_AT, WORK_ROWS = tl.constexpr(layout.SPANS_AT), tl.constexpr(layout.WORK_ROWS)
HEADER_WORDS = tl.constexpr(layout.HEADER_WORDS)
ROW_WORDS, SPAN_WORDS = tl.constexpr(layout.ROW_WORDS), tl.constexpr(layout.SPAN_WORDS)

# The offsets of a record's fields.
TOKEN, POSITION, SLOT, SOURCE, SPAN_AT = map(tl.constexpr, range(layout.ROW_WORDS))
FIRST_ROW, ROW_COUNT, FIRST_POSITION, SPAN_SLOT, STATE_AT, STATE_UNTIL, FIRST_WORK_ROW = map(
    tl.constexpr, range(layout.SPAN_WORDS)
)


@triton.jit
def live_rows(batch: tl.tensor) -> tl.tensor:
    return tl.load(batch + LIVE_ROWS)


@triton.jit
def row_record(batch: tl.tensor, row: tl.tensor) -> tl.tensor:
    return batch + HEADER_WORDS + row * ROW_WORDS


@triton.jit
def position_of(batch: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(row_record(batch, row) + POSITION)


@triton.jit
def slot_of(batch: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(row_record(batch, row) + SLOT)


@triton.jit
def span_record(batch: tl.tensor, index: tl.tensor) -> tl.tensor:
    return batch + tl.load(batch + SPANS_AT) + index * SPAN_WORDS


@triton.jit
def span_of(batch: tl.tensor, row: tl.tensor) -> tl.tensor:
    return batch + tl.load(row_record(batch, row) + SPAN_AT)


@triton.jit
def span_end(span: tl.tensor) -> tl.tensor:
    """The position after the span's last row."""
    return tl.load(span + FIRST_POSITION) + tl.load(span + ROW_COUNT)


@triton.jit
def of_each_span(batch: tl.tensor, FIELD: tl.constexpr, SPANS: tl.constexpr) -> tl.tensor:
    """A vector of one field, with zeros after the last span."""
    index = tl.arange(0, SPANS)
    return tl.load(span_record(batch, index) + FIELD, index < tl.load(batch + SPAN_COUNT), 0)


@triton.jit
def locate_in_spans(batch: tl.tensor, work: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Each span has `counts` pieces of work. Return the record of a piece's span, and the piece's number within it."""
    if counts.shape[0] == 1:
        index, within = 0, work
    else:
        is_before = tl.cumsum(counts, 0) <= work
        index, within = tl.sum(is_before.to(tl.int32)), work - tl.sum(tl.where(is_before, counts, 0))
    return span_record(batch, index), within


@triton.jit
def entry_rows(pages: tl.tensor, entry: tl.tensor, is_used: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    """The rows of a paged matrix that hold these entries. `pages` is their slot's row of the page table."""
    PER_PAGE: tl.constexpr = PAGE // RATIO
    return tl.load(pages + entry // PER_PAGE, is_used, 0) * PER_PAGE + entry % PER_PAGE
