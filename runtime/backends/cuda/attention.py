"""RoPE, and attention through a KV cache.

A sequence's keys are cut into parts of 256 positions, one to a page. Part n belongs to split n % SPLITS, whatever the
step or the page.
`softmax.py` describes how the splits are combined.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from runtime.backends.cuda.batch import (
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
from runtime.backends.cuda.cache import hadamard, narrowed, read, write
from runtime.backends.cuda.ordering import wait_for_inputs
from runtime.backends.cuda.rows import apply_rope, normed
from runtime.backends.cuda.softmax import MASS_COLUMNS, absorb, empty_state, fold, store_state
from runtime.backends.sizes import ATTENTION_PART

PART = tl.constexpr(ATTENTION_PART)
TAU, INFINITY = tl.constexpr(math.tau), tl.constexpr(math.inf)


@dataclass(frozen=True)
class AttentionConstants:
    """Those that are the same at every step width."""

    kv_heads: int
    sharing: int  # query heads for each KV head
    head_size: int
    scale: float
    key_bits: int
    value_bits: int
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
    SHARING: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
    KEY_ROUNDS: tl.constexpr,
    VALUE_ROUNDS: tl.constexpr,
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
            stored = narrowed(hadamard(apply_rope(query, c, s, HEAD, HEAD), KEY_ROUNDS), queries.dtype.element_ty)
            tl.store(queries + (row * tl.num_programs(1) * SHARING + own) * HEAD + feature, stored, inside)
        key = normed(tl.load(k + row * kv_stride + head * HEAD + feature, inside, 0.0), k_scales, k_eps, HEAD)
        key = apply_rope(key, c, s, HEAD, HEAD)
        value = tl.load(v + row * kv_stride + head * HEAD + feature, inside, 0.0)
        position = position_of(batch, row)
        page = tl.load(pages + slot_of(batch, row) * page_stride + position // PART)
        slot = (page.to(tl.int64) * tl.num_programs(1) + head) * PART + position % PART
        # Earlier rows multiply this value by zero, so it must be finite. Its key carries any fault to later rows.
        write(keys, slot, hadamard(key + value * 0.0, KEY_ROUNDS), HEAD, KEY_BITS)
        write(values, slot, hadamard(tl.where(tl.abs(value) < INFINITY, value, 0.0), VALUE_ROUNDS), HEAD, VALUE_BITS)


@triton.jit
def _blocks_below(limit: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr, PER_PART: tl.constexpr) -> tl.tensor:
    """How many of the cache's first `limit` blocks of keys belong to a split."""
    in_last_round = tl.minimum(tl.maximum(limit % (SPLITS * PER_PART) - split * PER_PART, 0), PER_PART)
    return limit // (SPLITS * PER_PART) * PER_PART + in_last_round


@triton.jit
def _attend_split(
    q: tl.tensor,
    q_position: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    pages: tl.tensor,
    head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    split: tl.tensor,
    HOW: tl.constexpr,
) -> tl.tuple:
    """The softmax state over one split's keys from `begin` to `end`. One loop covers them, so its loads stay ahead."""
    KEYS: tl.constexpr = HOW.block_keys
    PER_PART: tl.constexpr = PART.value // KEYS
    peak, _, output = empty_state(q.shape[0], q.shape[1])
    masses = tl.zeros((q.shape[0], MASS_COLUMNS), tl.float32)
    first_block = _blocks_below(begin // KEYS, split, HOW.splits, PER_PART)
    for block in range(first_block, _blocks_below(tl.cdiv(end, KEYS), split, HOW.splits, PER_PART)):
        part, within = block // PER_PART * HOW.splits + split, block % PER_PART * KEYS + tl.arange(0, KEYS)
        position = part * PART + within
        slots = (tl.load(pages + part).to(tl.int64) * HOW.kv_heads + head) * PART + within
        k = read(keys, slots, position < end, HOW.head_size, q.shape[1], HOW.key_bits)
        v = read(values, slots, position < end, HOW.head_size, q.shape[1], HOW.value_bits)
        distance = q_position[:, None] - position[None, :]
        is_seen = (distance < HOW.window) & (distance >= 0 if HOW.causal else position[None, :] < end)
        if HOW.first > 0:
            is_seen &= position[None, :] >= HOW.first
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
                total = fold(total, _attend_split(q, first + row, keys, values, own_pages, head, begin, end, each, HOW))
            store_state(partials, total, query, row < rows, feature, 0, 1, 1, HOW.head_size)
        else:
            split = work // (tiles * HOW.kv_heads)
            state = _attend_split(q, first + row, keys, values, own_pages, head, begin, end, split, HOW)
            store_state(partials, state, query, row < rows, feature, split, splits, HOW.splits, HOW.head_size)
