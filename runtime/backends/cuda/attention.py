"""RoPE, and attention through a KV cache.

A sequence's keys are cut into parts of 256 positions, one to a page. Part n belongs to split n % SPLITS, whatever the
step or the page.
`softmax.py` describes how the splits are combined.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from longdraft.runtime.backends import cache_types, sizes
from longdraft.runtime.backends.cuda.batch import (
    FIRST_POSITION,
    FIRST_ROW,
    ROW_COUNT,
    SPAN_SLOT,
    live_rows,
    locate_in_spans,
    of_each_span,
    position_of,
    slot_of,
)
from longdraft.runtime.backends.cuda.cache import CacheFormat, mixed, narrowed, read, write
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.rows import apply_rope, normed, recalled
from longdraft.runtime.backends.cuda.softmax import MASS_COLUMNS, absorb, empty_state, fold, store_state

PART, MAX_SPAN_ROWS = tl.constexpr(sizes.ATTENTION_PART), tl.constexpr(sizes.MAX_SPAN_ROWS)
FIRST_EXACT = tl.constexpr(cache_types.FIRST_EXACT)
TAU, INFINITY = tl.constexpr(math.tau), tl.constexpr(math.inf)


class ExactCopies(NamedTuple):
    """The tensors of `ExactTokens`."""

    first: Any
    ring: Any
    fresh: Any


@dataclass(frozen=True)
class AttentionConstants:
    """Those that are the same at every step width."""

    kv_heads: int
    sharing: int  # query heads for each KV head
    head_size: int
    scale: float
    keys: CacheFormat
    values: CacheFormat
    tail: int  # as in `ExactTokens`, or 0
    window: int
    first: int
    causal: bool
    splits: int
    block_keys: int


@triton.jit
def rotation(
    batch: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
    OFFSET: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        feature = tl.arange(0, FEATURES)
        rate = tl.load(frequencies + feature, feature < HEAD, 0.0)
        total = rate * (position_of(batch, row) // BLOCK * BLOCK + OFFSET).to(tl.float64)
        angle = (total - tl.floor(total + 0.5)).to(tl.float32) * TAU
        scale = tl.where(rate == 0, 1.0, magnitude)
        tl.store(cos + row * stride + feature, tl.cos(angle) * scale, feature < HEAD)
        tl.store(sin + row * stride + feature, tl.sin(angle) * scale, feature < HEAD)


@triton.jit
def rope_and_store(
    batch: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    kv_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_stride: tl.tensor,
    q_scales: tl.tensor,
    q_eps: tl.tensor,
    k_scales: tl.tensor,
    k_eps: tl.tensor,
    queries: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    pages: tl.tensor,
    page_stride: tl.tensor,
    exact: tl.tuple,
    SHARING: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """`queries` is [row, head, feature], in the type that keys are read as."""
    wait_for_inputs()
    row, head = tl.program_id(0), tl.program_id(1)
    if row < live_rows(batch):
        feature = tl.arange(0, FEATURES)
        inside = feature < HEAD
        c, s = cos + row * angle_stride, sin + row * angle_stride
        for own in range(head * SHARING, (head + 1) * SHARING):
            query = normed(tl.load(q + row * q_stride + own * HEAD + feature, inside, 0.0), q_scales, q_eps, HEAD)
            stored = narrowed(mixed(apply_rope(query, c, s, HEAD, HEAD), KEYS), queries.dtype.element_ty)
            tl.store(queries + (row * tl.num_programs(1) * SHARING + own) * HEAD + feature, stored, inside)
        key = normed(tl.load(k + row * kv_stride + head * HEAD + feature, inside, 0.0), k_scales, k_eps, HEAD)
        key = apply_rope(key, c, s, HEAD, HEAD)
        value = tl.load(v + row * kv_stride + head * HEAD + feature, inside, 0.0)
        position = position_of(batch, row)
        page = tl.load(pages + slot_of(batch, row) * page_stride + position // PART)
        slot = (page.to(tl.int64) * tl.num_programs(1) + head) * PART + position % PART
        # Earlier rows multiply this value by zero, so it must be finite. Its key carries any fault to later rows.
        key, value = mixed(key + value * 0.0, KEYS), mixed(tl.where(tl.abs(value) < INFINITY, value, 0.0), VALUES)
        write(keys, slot, key, KEYS)
        write(values, slot, value, VALUES)
        if exact is not None:
            columns = 2 * tl.num_programs(1) * HEAD
            first = exact.first + (slot_of(batch, row).to(tl.int64) * FIRST_EXACT + position) * columns
            for part in tl.static_range(2):
                copy = narrowed(value if part else key, tl.float16)
                column = (part * tl.num_programs(1) + head) * HEAD + feature
                tl.store(exact.fresh + row * columns + column, copy, inside)
                tl.store(first + column, copy, inside & (position < FIRST_EXACT))


@triton.jit
def _blocks_below(limit: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr, PER_PART: tl.constexpr) -> tl.tensor:
    """How many of the cache's first `limit` blocks of keys belong to a split."""
    in_last_round = tl.minimum(tl.maximum(limit % (SPLITS * PER_PART) - split * PER_PART, 0), PER_PART)
    return limit // (SPLITS * PER_PART) * PER_PART + in_last_round


@triton.jit
def _is_seen(q_position: tl.tensor, position: tl.tensor, end: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    distance = q_position[:, None] - position[None, :]
    is_seen = (distance < HOW.window) & (distance >= 0 if HOW.causal else position[None, :] < end)
    if HOW.first > 0:
        is_seen &= position[None, :] >= HOW.first
    return is_seen


@triton.jit
def _is_exact(q_position: tl.tensor, position: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    return (q_position[:, None] - position[None, :] < HOW.tail) | (position[None, :] < FIRST_EXACT)


@triton.jit
def _exact_copies(
    exact: tl.tuple, span: tl.tensor, position: tl.tensor, column: tl.tensor, inside: tl.tensor, HOW: tl.constexpr
) -> tl.tensor:
    """A position that has no copy gets another's."""
    COLUMNS: tl.constexpr = 2 * HOW.kv_heads * HOW.head_size
    is_first, slot = position < FIRST_EXACT, tl.load(span + SPAN_SLOT).to(tl.int64)
    later = recalled(
        position, span, exact.fresh, exact.ring, column, inside & ~is_first, COLUMNS, HOW.tail + MAX_SPAN_ROWS
    )
    return tl.load(exact.first + (slot * FIRST_EXACT + position) * COLUMNS + column, inside & is_first, later)


@triton.jit
def _attend_exact(
    q: tl.tensor,
    q_position: tl.tensor,
    exact: tl.tuple,
    span: tl.tensor,
    head: tl.tensor,
    end: tl.tensor,
    HOW: tl.constexpr,
) -> tl.tuple:
    """The running softmax over the exact copies below `end`: the cache's first block of keys, and then the tail's."""
    KEYS: tl.constexpr = HOW.block_keys
    peak, _, output = empty_state(q.shape[0], q.shape[1])
    masses, feature = tl.zeros((q.shape[0], MASS_COLUMNS), tl.float32), tl.arange(0, q.shape[1])[None, :]
    before_tail = tl.maximum(tl.min(q_position) + 1 - HOW.tail - KEYS, 0) // KEYS
    for block in tl.range(before_tail, tl.cdiv(end, KEYS), num_stages=1):
        position = tl.where(block == before_tail, 0, block) * KEYS + tl.arange(0, KEYS)
        column, inside = head * HOW.head_size + feature, (position < end)[:, None] & (feature < HOW.head_size)
        k = _exact_copies(exact, span, position[:, None], column, inside, HOW).to(q.dtype)
        v = _exact_copies(exact, span, position[:, None], column + HOW.kv_heads * HOW.head_size, inside, HOW)
        is_seen = _is_seen(q_position, position, end, HOW) & _is_exact(q_position, position, HOW)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * HOW.scale
        peak, masses, output = absorb(peak, masses, output, tl.where(is_seen, scores, -INFINITY), v)
    return peak, masses, output


@triton.jit
def _attend_split(
    q: tl.tensor,
    q_position: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    exact: tl.tuple,
    span: tl.tensor,
    pages: tl.tensor,
    head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    split: tl.tensor,
    HOW: tl.constexpr,
) -> tl.tuple:
    """The softmax state over one split's keys from `begin` to `end`. One loop covers them, so its loads stay ahead.

    The exact copies belong to the first split.
    """
    KEYS: tl.constexpr = HOW.block_keys
    PER_PART: tl.constexpr = PART.value // KEYS
    KEY_FORMAT: tl.constexpr = HOW.keys  # Triton 3.6 cannot pass such an object on unless it has a name
    VALUE_FORMAT: tl.constexpr = HOW.values
    peak, _, output = empty_state(q.shape[0], q.shape[1])
    masses = tl.zeros((q.shape[0], MASS_COLUMNS), tl.float32)
    if exact is not None:
        peak, masses, output = _attend_exact(q, q_position, exact, span, head, tl.where(split == 0, end, 0), HOW)
    first_block = _blocks_below(begin // KEYS, split, HOW.splits, PER_PART)
    for block in range(first_block, _blocks_below(tl.cdiv(end, KEYS), split, HOW.splits, PER_PART)):
        part, within = block // PER_PART * HOW.splits + split, block % PER_PART * KEYS + tl.arange(0, KEYS)
        position = part * PART + within
        slots = (tl.load(pages + part).to(tl.int64) * HOW.kv_heads + head) * PART + within
        k = read(keys, slots, position < end, q.shape[1], KEY_FORMAT)
        v = read(values, slots, position < end, q.shape[1], VALUE_FORMAT)
        is_seen = _is_seen(q_position, position, end, HOW)
        if exact is not None:
            is_seen &= ~_is_exact(q_position, position, HOW)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * HOW.scale
        peak, masses, output = absorb(peak, masses, output, tl.where(is_seen, scores, -INFINITY), v)
    return peak, tl.max(masses, 1), output


@triton.jit
def _work_of_span(
    first: tl.tensor, rows: tl.tensor, QUERIES: tl.constexpr, HOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its tiles of queries for each KV head, and the splits that have keys."""
    return tl.cdiv(rows * HOW.sharing, QUERIES), tl.minimum(tl.cdiv(first + rows, PART), HOW.splits)


@triton.jit
def attend(
    batch: tl.tensor,
    queries: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    exact: tl.tuple,
    pages: tl.tensor,
    page_stride: tl.tensor,
    partials: tl.tuple,
    SPANS: tl.constexpr,
    QUERIES: tl.constexpr,
    FEATURES: tl.constexpr,
    PREFILL: tl.constexpr,
    HOW: tl.constexpr,
) -> None:
    """A piece of work is QUERIES queries of one span and one KV head: for one split, or in prefill for all of them."""
    wait_for_inputs()
    firsts, row_counts = of_each_span(batch, FIRST_POSITION, SPANS), of_each_span(batch, ROW_COUNT, SPANS)
    tile_counts, split_counts = _work_of_span(firsts, row_counts, QUERIES, HOW)
    pieces = tile_counts * HOW.kv_heads * (1 if PREFILL else split_counts)
    for piece in tl.range(tl.program_id(0), tl.sum(pieces), tl.num_programs(0), disable_licm=True):
        span, work = locate_in_spans(batch, piece, pieces)
        first, rows = tl.load(span + FIRST_POSITION), tl.load(span + ROW_COUNT)
        own_pages = pages + tl.load(span + SPAN_SLOT) * page_stride
        tiles, splits = _work_of_span(first, rows, QUERIES, HOW)
        start, head = work % tiles * QUERIES, work // tiles % HOW.kv_heads
        index, feature = start + tl.arange(0, QUERIES), tl.arange(0, FEATURES)
        row = index // HOW.sharing  # within the span
        query = ((tl.load(span + FIRST_ROW) + row) * HOW.kv_heads + head) * HOW.sharing + index % HOW.sharing
        inside = (row < rows)[:, None] & (feature[None, :] < HOW.head_size)
        q = tl.load(queries + query[:, None] * HOW.head_size + feature[None, :], inside, 0.0)
        begin = tl.maximum(first + start // HOW.sharing + 1 - HOW.window, 0)
        end = first + (tl.minimum((start + QUERIES - 1) // HOW.sharing + 1, rows) if HOW.causal else rows)
        if PREFILL:
            total = empty_state(QUERIES, FEATURES)
            for each in tl.range(splits, disable_licm=True):
                part = _attend_split(q, first + row, keys, values, exact, span, own_pages, head, begin, end, each, HOW)
                total = fold(total, part)
            store_state(partials, total, query, row < rows, feature, 0, 1, 1, HOW.head_size)
        else:
            split = work // (tiles * HOW.kv_heads)
            state = _attend_split(q, first + row, keys, values, exact, span, own_pages, head, begin, end, split, HOW)
            store_state(partials, state, query, row < rows, feature, split, splits, HOW.splits, HOW.head_size)
