"""Attention in which heads share their keys: DeepSeek's, and Qwen's sparse form.

A program serves one row, whose keys are a list of its own, so step width changes no bit.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from longdraft.runtime.backends.cuda import tiles
from longdraft.runtime.backends.cuda.batch import (
    POSITION,
    entry_rows,
    live_rows,
    position_of,
    row_record,
    slot_of,
    span_end,
    span_of,
)
from longdraft.runtime.backends.cuda.cache import narrowed, read_vectors
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.rows import apply_rope, normed, recalled
from longdraft.runtime.backends.cuda.softmax import MASS_COLUMNS, NO_SCORE, absorb, empty_state, fold, store_state

HEADS, INFINITY = tl.constexpr(tiles.QUERIES), tl.constexpr(math.inf)
SPLITS = tl.constexpr(tiles.SHARED_SPLITS)
SCAN, DIGIT_BITS, DIGITS = tl.constexpr(512), tl.constexpr(4), tl.constexpr(16)


@triton.jit
def compress(
    batch: tl.tensor,
    x: tl.tensor,
    ring: tl.tensor,
    ape: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    entries: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    LENGTH: tl.constexpr,
    RATIO: tl.constexpr,
    OVERLAP: tl.constexpr,
    ROPE_DIMS: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """The program of a block's last row writes the block's entry."""
    wait_for_inputs()
    HALF: tl.constexpr = OVERLAP * HEAD
    row = tl.program_id(0)
    is_live = row < live_rows(batch)
    end = tl.load(row_record(batch, row) + POSITION, is_live, 0) + 1
    if is_live & (end % RATIO == 0):
        span, block = span_of(batch, row), end // RATIO - 1
        feature = tl.arange(0, FEATURES)
        inside, peak = feature < HEAD, tl.full((FEATURES,), -INFINITY, tl.float32)
        mass, total = tl.zeros_like(peak), tl.zeros_like(peak)
        for position in range(tl.maximum(end - RATIO * OVERLAP, 0), end):
            column = (position // RATIO + OVERLAP - 1 - block) * HEAD + feature
            value = recalled(position, span, x, ring, column, inside, 2 * HALF, LENGTH)
            score = recalled(position, span, x, ring, HALF + column, inside, 2 * HALF, LENGTH)
            score += tl.load(ape + position % RATIO * HALF + column, inside, 0.0)
            higher = tl.maximum(peak, score)
            kept, weight = tl.exp(peak - higher), tl.exp(score - higher)
            peak, mass, total = higher, mass * kept + weight, total * kept + value * weight
        angles = row * ROPE_DIMS
        pooled = apply_rope(normed(total / mass, scales, eps, HEAD), cos + angles, sin + angles, HEAD, ROPE_DIMS)
        place = entry_rows(pages + slot_of(batch, row) * page_stride, block, is_live, RATIO)
        tl.store(entries + place.to(tl.int64) * HEAD + feature, narrowed(pooled, entries.dtype.element_ty), inside)


@triton.jit
def _dots(queries: tl.tensor, keys: tl.tensor, used: tl.tensor, HEAD: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """[head, key], from the address of each one's first feature. A `q8_0` key is a whole vector."""
    total = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for start in range(0, HEAD, STEP):
        feature = start + tl.arange(0, STEP)
        k = read_vectors(keys[None, :], feature[:, None], used[None, :], HEAD)
        q = narrowed(tl.load(queries[:, None] + feature[None, :]), k.dtype)
        total = tl.dot(q, k, total, input_precision="ieee")
    return total


@triton.jit
def score_entries(
    batch: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    COUNT: tl.constexpr,
    RATIO: tl.constexpr,
    TOP: tl.constexpr,
    HEAD: tl.constexpr,
    STEP: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Scores are written as integers that have the same order."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    is_live = row < live_rows(batch)
    visible = (tl.load(row_record(batch, row) + POSITION, is_live, 0) + 1) // RATIO
    if is_live & (visible > TOP):
        own_pages = pages + slot_of(batch, row) * page_stride
        for start in range(tl.program_id(1) * KEYS, visible, tl.num_programs(1) * KEYS):
            entry, total = start + tl.arange(0, KEYS), tl.zeros((KEYS,), tl.float32)
            places = entry_rows(own_pages, entry, entry < visible, RATIO)
            for group in range(0, COUNT, HEADS):
                head = group + tl.arange(0, HEADS)
                queries = q + (row * COUNT + tl.minimum(head, COUNT - 1)) * HEAD
                dots = _dots(queries, keys + places.to(tl.int64) * HEAD, entry < visible, HEAD, STEP)
                weight = tl.load(weights + row * weight_stride + head, head < COUNT, 0.0)
                total += tl.sum(tl.maximum(dots, 0.0) * weight[:, None], 0)
            bits = total.to(tl.int32, bitcast=True)
            ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
            tl.store(scores + row * score_stride + entry, ordered, entry < visible)


@triton.jit
def select_entries(
    batch: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    chosen: tl.tensor,
    chosen_stride: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    RATIO: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        visible, own = (position_of(batch, row) + 1) // RATIO, scores + row.to(tl.int64) * score_stride
        own_pages = pages + slot_of(batch, row) * page_stride
        bar = tl.full((), -(2**31), tl.int64)  # rises, digit by digit, to the score of the last entry that is chosen
        above = tl.full((), 0, tl.int32)
        digit = tl.arange(0, DIGITS).to(tl.int64)
        for shift in range(32 - DIGIT_BITS, tl.where(visible > TOP, -1, 32), -DIGIT_BITS):
            trials, tallies = (bar + (digit << shift)).to(tl.int32), tl.zeros((DIGITS, SCAN), tl.int32)
            for start in range(0, visible, SCAN):
                across = start + tl.arange(0, SCAN)[None, :]
                reached = (tl.load(own + across, across < visible, 0) >= trials[:, None]) & (across < visible)
                tallies += reached.to(tl.int32)
            counts = tl.sum(tallies, 1)
            bar += tl.max(tl.where(counts >= TOP, digit, 0)) << shift
            above = tl.maximum(above, tl.max(tl.where(counts < TOP, counts, 0)))
        ties, taken = TOP - above, tl.full((), 0, tl.int32)
        for start in range(0, visible, SCAN):
            entry = start + tl.arange(0, SCAN)
            score = tl.load(own + entry, (entry < visible) & (visible > TOP), -(2**31)).to(tl.int64)
            tied = ((score == bar) & (entry < visible)).to(tl.int32)
            wanted = ((score > bar) | (tied > 0) & (tl.cumsum(tied, 0) <= ties)).to(tl.int32)
            places = entry_rows(own_pages, entry, wanted > 0, RATIO)
            tl.store(chosen + row * chosen_stride + taken + tl.cumsum(wanted, 0) - 1, places, wanted > 0)
            ties, taken = ties - tl.sum(tied), taken + tl.sum(wanted)


@dataclass(frozen=True)
class SharedConstants:
    """Those of `attend_shared` that are the same at every step width."""

    heads: int
    head_size: int  # of a cached vector
    row_length: int  # the elements that it takes in memory
    key_size: int
    value_size: int
    window: int
    causal: bool
    ratio: int
    block: int
    most_entries: int
    block_keys: int
    dot_features: int  # in each dot product of queries and keys


@triton.jit
def _entry_count(visible: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """How many of the visible entries a row attends to."""
    return tl.minimum(visible // HOW.block, HOW.most_entries) * HOW.block + visible % HOW.block


@triton.jit
def _attend_split(
    queries: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    ring_length: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    entries: tl.tensor,
    pages: tl.tensor,
    chosen: tl.tensor,
    visible: tl.tensor,
    feature: tl.tensor,
    split: tl.tensor,
    HOW: tl.constexpr,
) -> tl.tuple:
    """The softmax state over one split. A row's blocks of keys are its window's and then its entries'.

    Block n belongs to split n % SPLITS. The sinks belong to the first split.
    """
    KEYS: tl.constexpr = HOW.block_keys
    peak = tl.where(split == 0, sinks, NO_SCORE)
    masses = tl.zeros((HEADS, MASS_COLUMNS), tl.float32) + tl.where(split == 0, 1.0, 0.0)
    output = tl.zeros((HEADS, feature.shape[0]), tl.float32)
    window_blocks, entry_count = tl.cdiv(end - begin, KEYS), _entry_count(visible, HOW)
    for block in range(split, window_blocks + tl.cdiv(entry_count, KEYS), SPLITS):
        position = begin + block * KEYS + tl.arange(0, KEYS)
        keys, is_used = window + position % ring_length * HOW.head_size, position < end
        if entries is not None:
            entry = (block - window_blocks) * KEYS + tl.arange(0, KEYS)
            is_entry = (entry >= 0) & (entry < entry_count)
            if chosen is not None:
                is_listed = is_entry & (entry < entry_count - visible % HOW.block)
                place = tl.load(chosen + entry // HOW.block, is_listed, 0) * HOW.block + entry % HOW.block
                if HOW.block > 1:
                    latest = entry_rows(pages, visible - entry_count + entry, is_entry & ~is_listed, HOW.ratio)
                    place = tl.where(is_listed, place, latest)
            else:
                place = entry_rows(pages, entry, is_entry, HOW.ratio)
            keys = tl.where(block < window_blocks, keys, entries + place.to(tl.int64) * HOW.row_length)
            is_used |= is_entry
        own_keys = keys + (HOW.head_size - HOW.key_size)
        scores = _dots(queries, own_keys, is_used, HOW.key_size, HOW.dot_features) * HOW.key_size**-0.5
        values = read_vectors(keys[:, None], feature[None, :], is_used[:, None], HOW.head_size)
        peak, masses, output = absorb(peak, masses, output, tl.where(is_used[None, :], scores, -INFINITY), values)
    return peak, tl.max(masses, 1), output


@triton.jit
def attend_shared(
    batch: tl.tensor,
    q: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    ring_length: tl.tensor,
    entries: tl.tensor,
    chosen: tl.tensor,
    chosen_stride: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    partials: tl.tuple,
    VALUES: tl.constexpr,
    PREFILL: tl.constexpr,
    HOW: tl.constexpr,
) -> None:
    """A piece of work is VALUES features of HEADS heads of one row: for one split, or in prefill for all of them."""
    wait_for_inputs()
    SLICES: tl.constexpr = HOW.value_size // VALUES
    live = live_rows(batch)
    tiles = SLICES * tl.cdiv(HOW.heads, HEADS)
    pieces = live * tiles * (1 if PREFILL else SPLITS)
    for work in tl.range(tl.program_id(0), pieces, tl.num_programs(0), disable_licm=True):
        row, split = work // tiles % live, work // (tiles * live)
        head = work % tiles // SLICES * HEADS + tl.arange(0, HEADS)
        feature, is_head = work % SLICES * VALUES + tl.arange(0, VALUES), head < HOW.heads
        query = row * HOW.heads + tl.minimum(head, HOW.heads - 1)
        queries, own_sinks = q + query.to(tl.int64) * HOW.key_size, tl.load(sinks + head, is_head, 0.0)
        position, slot = position_of(batch, row), slot_of(batch, row)
        ring, own_pages = window + slot.to(tl.int64) * ring_length * HOW.head_size, pages + slot * page_stride
        begin = tl.maximum(position + 1 - HOW.window, 0)
        end = position + 1 if HOW.causal else span_end(span_of(batch, row))
        visible = (position + 1) // HOW.ratio
        count = _entry_count(visible, HOW)
        splits = tl.minimum(tl.cdiv(end - begin, HOW.block_keys) + tl.cdiv(count, HOW.block_keys), SPLITS)
        own = None if chosen is None else chosen + row * chosen_stride
        if PREFILL:
            total = empty_state(HEADS, VALUES)
            for each in tl.range(splits, disable_licm=True):
                part = _attend_split(
                    queries,
                    own_sinks,
                    ring,
                    ring_length,
                    begin,
                    end,
                    entries,
                    own_pages,
                    own,
                    visible,
                    feature,
                    each,
                    HOW,
                )
                total = fold(total, part)
            store_state(partials, total, query, is_head, feature, 0, 1, 1, HOW.value_size)
        elif split < splits:
            state = _attend_split(
                queries, own_sinks, ring, ring_length, begin, end, entries, own_pages, own, visible, feature, split, HOW
            )
            store_state(partials, state, query, is_head, feature, split, splits, SPLITS, HOW.value_size)
