"""RoPE and attention.

Part n of the cache belongs to worker n % WORKERS, whatever the step or the capacity. A worker keeps a running softmax
over its parts, and `merge` combines the workers. Every step width runs the very same compiled kernels.
"""

import math

import triton
import triton.language as tl

from runtime.backends.cuda import tiles
from runtime.backends.cuda.cache import mixed, narrowed, read, write
from runtime.backends.cuda.rows import normed, turned
from runtime.backends.sizes import ATTENTION_PART

PART, QUERIES, WORKERS = tl.constexpr(ATTENTION_PART), tl.constexpr(tiles.QUERIES), tl.constexpr(tiles.WORKERS)
TAU, INFINITY = tl.constexpr(math.tau), tl.constexpr(math.inf)
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def rotation(
    span: tl.tensor,
    turns: tl.tensor,
    magnitude: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(span + 1):
        feature = tl.arange(0, FEATURES)
        rate = tl.load(turns + feature, feature < HEAD, 0.0)
        total = rate * ((tl.load(span) + row) // BLOCK * BLOCK).to(tl.float64)
        angle = (total - tl.floor(total + 0.5)).to(tl.float32) * TAU
        scale = tl.where(rate == 0, 1.0, magnitude)
        tl.store(cos + row * stride + feature, tl.cos(angle) * scale, feature < HEAD)
        tl.store(sin + row * stride + feature, tl.sin(angle) * scale, feature < HEAD)


@triton.jit
def turn_and_store(
    span: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    kv_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    turn_stride: tl.tensor,
    q_scales: tl.tensor,
    q_eps: tl.tensor,
    k_scales: tl.tensor,
    k_eps: tl.tensor,
    queries: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    capacity: tl.tensor,
    SHARING: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
    KEY_ROUNDS: tl.constexpr,
    VALUE_ROUNDS: tl.constexpr,
) -> None:
    """`queries` is [row, head, feature], in the type that keys are read as."""
    row, head = tl.program_id(0), tl.program_id(1)
    if row < tl.load(span + 1):
        feature = tl.arange(0, FEATURES)
        inside = feature < HEAD
        c, s = cos + row * turn_stride, sin + row * turn_stride
        for own in range(head * SHARING, (head + 1) * SHARING):
            query = normed(tl.load(q + row * q_stride + own * HEAD + feature, inside, 0.0), q_scales, q_eps, HEAD)
            stored = narrowed(mixed(turned(query, c, s, HEAD, HEAD), KEY_ROUNDS), queries.dtype.element_ty)
            tl.store(queries + (row * tl.num_programs(1) * SHARING + own) * HEAD + feature, stored, inside)
        key = normed(tl.load(k + row * kv_stride + head * HEAD + feature, inside, 0.0), k_scales, k_eps, HEAD)
        key = turned(key, c, s, HEAD, HEAD)
        value = tl.load(v + row * kv_stride + head * HEAD + feature, inside, 0.0)
        # Earlier rows multiply this value by zero, so it must be finite. Its key carries any fault to later rows.
        slot = head.to(tl.int64) * capacity + tl.load(span) + row
        write(keys, slot, mixed(key + value * 0.0, KEY_ROUNDS), HEAD, KEY_BITS)
        write(values, slot, mixed(tl.where(tl.abs(value) < INFINITY, value, 0.0), VALUE_ROUNDS), HEAD, VALUE_BITS)


@triton.jit
def attend(
    span: tl.tensor,
    queries: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    capacity: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tensor,
    softmaxes: tl.tensor,
    SHARING: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """Write one worker's output, peak score and mass for some queries of one key head."""
    start, head, worker = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    first, live = tl.load(span), tl.load(span + 1)
    end = first + (tl.minimum((start + QUERIES - 1) // SHARING + 1, live) if CAUSAL else live)
    if (start < live * SHARING) & (worker * PART < end):
        index, feature = start + tl.arange(0, QUERIES), tl.arange(0, FEATURES)[None, :]
        row = index // SHARING
        query = (row * tl.num_programs(1) + head) * SHARING + index % SHARING
        inside = (row < live)[:, None] & (feature < HEAD)
        q = tl.load(queries + query[:, None] * HEAD + feature, inside, 0.0)
        peak, mass = tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32)
        output = tl.zeros((QUERIES, FEATURES), tl.float32)
        for part in range(worker * PART, end, WORKERS * PART):
            for block in range(
                tl.maximum(part, (first + 1 - WINDOW) // KEYS * KEYS), tl.minimum(part + PART, end), KEYS
            ):
                position = block + tl.arange(0, KEYS)
                slots, stored = head.to(tl.int64) * capacity + position, position < end
                k = read(keys, slots, stored, HEAD, FEATURES, KEY_BITS)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
                distance = first + row[:, None] - position[None, :]
                seen = (distance < WINDOW) & (distance >= 0 if CAUSAL else stored[None, :])
                scores = tl.where(seen, scores, -INFINITY)
                higher = tl.maximum(peak, tl.max(scores, 1))
                kept = tl.where(higher == peak, 1.0, tl.exp(peak - higher))  # keys after a query change no bit of it
                weights = tl.exp(scores - higher[:, None])
                peak, mass = higher, mass * kept + tl.sum(weights, 1)
                v = read(values, slots, stored, HEAD, FEATURES, VALUE_BITS)
                output = tl.dot(weights.to(v.dtype), v, output * kept[:, None], input_precision="ieee")
        place = query.to(tl.int64) * WORKERS + worker
        tl.store(outputs + place[:, None] * HEAD + feature, output, inside)
        tl.store(softmaxes + place * 2, peak, row < live)
        tl.store(softmaxes + place * 2 + 1, mass, row < live)


@triton.jit
def merge(
    span: tl.tensor,
    outputs: tl.tensor,
    softmaxes: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
    ROUNDS: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    if row < tl.load(span + 1):
        worker, feature = tl.arange(0, WORKERS), tl.arange(0, FEATURES)
        used = worker * PART < tl.load(span) + (row + 1 if CAUSAL else tl.load(span + 1))
        place = (row * tl.num_programs(1) + head).to(tl.int64) * WORKERS + worker
        peaks = tl.load(softmaxes + place * 2, used, NO_SCORE)
        shares = tl.where(used, tl.exp(peaks - tl.max(peaks)), 0.0)
        mass = tl.sum(tl.load(softmaxes + place * 2 + 1, used, 0.0) * shares)
        parts = tl.load(
            outputs + place[:, None] * HEAD + feature[None, :], used[:, None] & (feature[None, :] < HEAD), 0.0
        )
        result = mixed(tl.sum(parts * shares[:, None], 0) / mass, ROUNDS)
        tl.store(out + row * stride + head * HEAD + feature, result, feature < HEAD)
