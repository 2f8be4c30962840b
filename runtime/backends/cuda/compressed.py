"""DeepSeek-V4's attention. A program serves one row, whose keys are a list of its own, so step width changes no bit."""

import math

import triton
import triton.language as tl

from runtime.backends.cuda import tiles
from runtime.backends.cuda.cache import narrowed
from runtime.backends.cuda.rows import normed, recalled, turned

HEADS, INFINITY = tl.constexpr(tiles.QUERIES), tl.constexpr(math.inf)
SCAN, DIGIT_BITS, DIGITS = tl.constexpr(512), tl.constexpr(4), tl.constexpr(16)


@triton.jit
def compress(
    span: tl.tensor,
    x: tl.tensor,
    ring: tl.tensor,
    ape: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    entries: tl.tensor,
    LENGTH: tl.constexpr,
    RATIO: tl.constexpr,
    OVERLAP: tl.constexpr,
    TURNED: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    HALF: tl.constexpr = OVERLAP * HEAD
    first = tl.load(span)
    block = first // RATIO + tl.program_id(0)
    end = (block + 1) * RATIO
    if end <= first + tl.load(span + 1):
        feature = tl.arange(0, FEATURES)
        inside, peak = feature < HEAD, tl.full((FEATURES,), -INFINITY, tl.float32)
        mass, total = tl.zeros_like(peak), tl.zeros_like(peak)
        for position in range(tl.maximum(end - RATIO * OVERLAP, 0), end):
            column = (position // RATIO + OVERLAP - 1 - block) * HEAD + feature
            value = recalled(position, first, x, ring, column, inside, 2 * HALF, LENGTH)
            score = recalled(position, first, x, ring, HALF + column, inside, 2 * HALF, LENGTH)
            score += tl.load(ape + position % RATIO * HALF + column, inside, 0.0)
            higher = tl.maximum(peak, score)
            kept, weight = tl.exp(peak - higher), tl.exp(score - higher)
            peak, mass, total = higher, mass * kept + weight, total * kept + value * weight
        angles = (end - 1 - first) * TURNED
        pooled = turned(normed(total / mass, scales, eps, HEAD), cos + angles, sin + angles, HEAD, TURNED)
        tl.store(entries + block.to(tl.int64) * HEAD + feature, narrowed(pooled, entries.dtype.element_ty), inside)


@triton.jit
def _dots(queries: tl.tensor, keys: tl.tensor, used: tl.tensor, HEAD: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """[head, key], from the address of each one's first feature."""
    total = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for start in range(0, HEAD, STEP):
        feature = start + tl.arange(0, STEP)
        k = tl.load(keys[None, :] + feature[:, None], used[None, :], 0.0)
        q = narrowed(tl.load(queries[:, None] + feature[None, :]), k.dtype)
        total = tl.dot(q, k, total, input_precision="ieee")
    return total


@triton.jit
def score_entries(
    span: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    COUNT: tl.constexpr,
    RATIO: tl.constexpr,
    TOP: tl.constexpr,
    HEAD: tl.constexpr,
    STEP: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Scores are written as integers that have the same order."""
    row = tl.program_id(0).to(tl.int64)
    visible = (tl.load(span) + tl.program_id(0) + 1) // RATIO
    if (row < tl.load(span + 1)) & (visible > TOP):
        for start in range(tl.program_id(1) * KEYS, visible, tl.num_programs(1) * KEYS):
            entry, total = start + tl.arange(0, KEYS), tl.zeros((KEYS,), tl.float32)
            for group in range(0, COUNT, HEADS):
                head = group + tl.arange(0, HEADS)
                queries = q + (row * COUNT + tl.minimum(head, COUNT - 1)) * HEAD
                dots = _dots(queries, keys + entry.to(tl.int64) * HEAD, entry < visible, HEAD, STEP)
                weight = tl.load(weights + row * weight_stride + head, head < COUNT, 0.0)
                total += tl.sum(tl.maximum(dots, 0.0) * weight[:, None], 0)
            bits = total.to(tl.int32, bitcast=True)
            ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
            tl.store(scores + row * score_stride + entry, ordered, entry < visible)


@triton.jit
def select_entries(
    span: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    chosen: tl.tensor,
    chosen_stride: tl.tensor,
    RATIO: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(span + 1):
        visible, own = (tl.load(span) + row + 1) // RATIO, scores + row.to(tl.int64) * score_stride
        bar = tl.full((), -(2**31), tl.int64)  # rises, digit by digit, to the score of the last entry that is chosen
        above = tl.full((), 0, tl.int32)
        digit = tl.arange(0, DIGITS).to(tl.int64)
        for shift in range(32 - DIGIT_BITS, tl.where(visible > TOP, -1, 32), -DIGIT_BITS):
            trials, counts = (bar + (digit << shift)).to(tl.int32), tl.zeros((DIGITS,), tl.int32)
            for start in range(0, visible, SCAN):
                across = start + tl.arange(0, SCAN)[None, :]
                reached = (tl.load(own + across, across < visible, 0) >= trials[:, None]) & (across < visible)
                counts += tl.sum(reached.to(tl.int32), 1)
            bar += tl.max(tl.where(counts >= TOP, digit, 0)) << shift
            above = tl.maximum(above, tl.max(tl.where(counts < TOP, counts, 0)))
        ties, taken = TOP - above, tl.full((), 0, tl.int32)
        for start in range(0, visible, SCAN):
            entry = start + tl.arange(0, SCAN)
            score = tl.load(own + entry, (entry < visible) & (visible > TOP), -(2**31)).to(tl.int64)
            tied = ((score == bar) & (entry < visible)).to(tl.int32)
            wanted = ((score > bar) | (tied > 0) & (tl.cumsum(tied, 0) <= ties)).to(tl.int32)
            tl.store(chosen + row * chosen_stride + taken + tl.cumsum(wanted, 0) - 1, entry, wanted > 0)
            ties, taken = ties - tl.sum(tied), taken + tl.sum(wanted)


@triton.jit
def attend_shared(
    span: tl.tensor,
    q: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    chosen: tl.tensor,
    chosen_stride: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    COUNT: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    RATIO: tl.constexpr,
    TOP: tl.constexpr,
    HEAD: tl.constexpr,
    STEP: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Write some features of some heads."""
    row, first, live = tl.program_id(0), tl.load(span), tl.load(span + 1)
    if row < live:
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
        feature = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
        own = (row.to(tl.int64) * COUNT + tl.minimum(head, COUNT - 1)) * HEAD
        peak, mass = tl.load(sinks + head, head < COUNT, 0.0), tl.full((HEADS,), 1.0, tl.float32)
        output = tl.zeros((HEADS, VALUES), tl.float32)
        end = first + (row + 1 if CAUSAL else live)
        for start in range(tl.maximum(first + row + 1 - WINDOW, 0), end, KEYS):
            position = start + tl.arange(0, KEYS)
            keys = window + position % length * HEAD
            peak, mass, output = _absorb(q + own, keys, position < end, feature, peak, mass, output, HEAD, STEP)
        if entries is not None:
            count = tl.minimum((first + row + 1) // RATIO, TOP)
            for start in range(0, count, KEYS):
                entry = start + tl.arange(0, KEYS)
                used = entry < count
                if chosen is not None:
                    entry = tl.load(chosen + row * chosen_stride + entry, used, 0)
                keys = entries + entry.to(tl.int64) * HEAD
                peak, mass, output = _absorb(q + own, keys, used, feature, peak, mass, output, HEAD, STEP)
        tl.store(out + own[:, None] + feature, output / mass[:, None], head[:, None] < COUNT)


@triton.jit
def _absorb(
    queries: tl.tensor,
    keys: tl.tensor,
    used: tl.tensor,
    feature: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    output: tl.tensor,
    HEAD: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    scores = tl.where(used[None, :], _dots(queries, keys, used, HEAD, STEP) * HEAD**-0.5, -INFINITY)
    higher = tl.maximum(peak, tl.max(scores, 1))
    kept, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
    values = tl.load(keys[:, None] + feature, used[:, None], 0.0)
    output = tl.dot(weights.to(values.dtype), values, output * kept[:, None], input_precision="ieee")
    return higher, mass * kept + tl.sum(weights, 1), output
