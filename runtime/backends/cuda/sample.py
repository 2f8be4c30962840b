"""The sampling rule, one program per row. A filter keeps a prefix of the ranking, so it is a threshold on a key."""

import math

import triton
import triton.language as tl

from runtime.backends import sampling_rule as rule
from runtime.backends.cuda.rows import sigmoid

_NAMES = "seed", "top_k", "last_n", "temperature", "top_p", "min_p", "repeat", "frequency", "presence", "banned_count"
SEED, TOP_K, LAST_N, TEMPERATURE, TOP_P, MIN_P, REPEAT, FREQUENCY, PRESENCE, BANNED_COUNT, BANNED = (
    tl.constexpr(rule.WORD_OF[name]) for name in (*_NAMES, "banned")
)
MASKED, NUDGED, NUDGE_WORDS = map(tl.constexpr, (rule.WORD_OF["masked"], rule.WORD_OF["nudged"], rule.NUDGE_WORDS))
STRIDE, MIX_FIRST, MIX_SECOND = map(tl.constexpr, (rule.STRIDE, rule.MIX_FIRST, rule.MIX_SECOND))
MAX_BANNED, NOT_FINITE, LARGEST_LOGIT = map(tl.constexpr, (rule.MAX_BANNED, rule.NOT_FINITE, rule.LARGEST_LOGIT))
ID_BITS, ID_MASK = tl.constexpr(rule.ID_BITS), tl.constexpr((1 << rule.ID_BITS) - 1)
TOP_BIT, INFINITY = tl.constexpr(1 << 31 + rule.ID_BITS), tl.constexpr(math.inf)
SCAN, LIST, WINDOW = tl.constexpr(4096), tl.constexpr(512), tl.constexpr(64)  # values at a time


@triton.jit
def _number(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def _copy_if_finite(logits: tl.tensor, work: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    faults = tl.zeros((SCAN,), tl.int32)
    for start in range(0, vocabulary, SCAN):
        token = start + tl.arange(0, SCAN)
        values = tl.load(logits + token, token < vocabulary, 0.0)
        faults |= tl.where(tl.abs(values) < INFINITY, 0, 1)
        tl.store(work + token, values, token < vocabulary)
    return tl.max(faults) == 0


@triton.jit
def _penalize(logits: tl.tensor, work: tl.tensor, tokens: tl.tensor, end: tl.tensor, settings: tl.tensor) -> None:
    first, repeat = tl.maximum(end - tl.load(settings + LAST_N), 0), _number(settings + REPEAT)
    for start in range(first, end, WINDOW):
        position = start + tl.arange(0, WINDOW)
        token = tl.load(tokens + position, position < end, 0)
        count = tl.zeros((WINDOW,), tl.int32)
        for other_start in range(first, end, WINDOW):
            other = other_start + tl.arange(0, WINDOW)
            count += tl.sum((token[:, None] == tl.load(tokens + other, other < end, -1)[None, :]).to(tl.int32), 1)
        logit = tl.load(logits + token)
        penalty = count.to(tl.float32) * _number(settings + FREQUENCY) + _number(settings + PRESENCE)
        penalized = tl.where(logit > 0, tl.div_rn(logit, repeat), logit * repeat) - penalty
        tl.store(work + token, tl.minimum(tl.maximum(penalized, -LARGEST_LOGIT), LARGEST_LOGIT), position < end)
    tl.debug_barrier()
    index = tl.arange(0, MAX_BANNED)
    tl.store(work + tl.load(settings + BANNED + index), -INFINITY, index < tl.load(settings + BANNED_COUNT))


@triton.jit
def _nudge(work: tl.tensor, nudges: tl.tensor) -> None:
    count = tl.load(nudges)
    tl.debug_barrier()
    for start in range(0, count, LIST):
        index = start + tl.arange(0, LIST)
        logit = work + tl.load(nudges + 1 + 2 * index, index < count, 0)
        amount = tl.load(nudges + 2 + 2 * index, index < count, 0).to(tl.float32, bitcast=True)
        tl.store(logit, tl.load(logit) + amount, index < count)
    tl.debug_barrier()


@triton.jit
def _apply_mask(work: tl.tensor, mask: tl.tensor, vocabulary: tl.tensor) -> None:
    for start in range(0, vocabulary, SCAN):
        token = start + tl.arange(0, SCAN)
        allowed = (tl.load(mask + token // 32, token < vocabulary, -1) >> (token % 32)) & 1
        tl.store(work + token, -INFINITY, allowed == 0)


@triton.jit
def _largest(work: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    peaks = tl.full((SCAN,), -INFINITY, tl.float32)
    for start in range(0, vocabulary, SCAN):
        token = start + tl.arange(0, SCAN)
        peaks = tl.maximum(peaks, tl.load(work + token, token < vocabulary, -INFINITY))
    return tl.max(peaks)


@triton.jit
def _survey(work: tl.tensor, vocabulary: tl.tensor, best: tl.tensor, floor: tl.tensor) -> tl.tuple:
    """The number and the mass of the tokens whose logit is at least `floor`."""
    count, mass = tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.float32)
    for start in range(0, vocabulary, SCAN):
        token = start + tl.arange(0, SCAN)
        logit = tl.load(work + token, token < vocabulary, -INFINITY)
        count += (logit >= floor).to(tl.int32)
        mass += tl.where(logit >= floor, tl.exp(logit - best), 0.0)
    return tl.sum(count), tl.sum(mass)


@triton.jit
def _floor(
    work: tl.tensor, vocabulary: tl.tensor, best: tl.tensor, whole_mass: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    """A logit that every token which the filters keep reaches, so that the search for thresholds has few to look at."""
    top_k, top_p = tl.load(settings + TOP_K), _number(settings + TOP_P)
    gap, enough = tl.full((), 2.0, tl.float32), tl.full((), 0, tl.int1)
    while (gap < 32.0) & (enough == 0):
        gap *= 1.5
        count, mass = _survey(work, vocabulary, best, best - gap)
        filtered = ((top_p < 1.0) & (mass > top_p * whole_mass)) | (tl.exp(-gap) < _number(settings + MIN_P))
        enough = (count >= top_k) | ((top_k >= vocabulary) & filtered)
    return tl.where(enough, best - gap, -3e38)


@triton.jit
def _list_candidates(
    work: tl.tensor, vocabulary: tl.tensor, best: tl.tensor, floor: tl.tensor, keys: tl.tensor, weights: tl.tensor
) -> tl.tensor:
    count = tl.full((), 0, tl.int32)
    for start in range(0, vocabulary, SCAN):
        token = start + tl.arange(0, SCAN)
        logit = tl.load(work + token, token < vocabulary, -INFINITY)
        near = logit >= floor
        slot = count + tl.cumsum(near.to(tl.int32), 0) - 1
        bits = tl.where(logit == 0, 0, logit.to(tl.int32, bitcast=True))
        ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + (1 << 31)
        tl.store(keys + slot, (ordered << ID_BITS) | (token ^ ID_MASK), near)
        tl.store(weights + slot, tl.exp(logit - best), near)
        count += tl.sum(near.to(tl.int32))
    return count


@triton.jit
def _mass(keys: tl.tensor, weights: tl.tensor, count: tl.tensor, cut: tl.tensor, WEIGHTED: tl.constexpr) -> tl.tensor:
    mass = tl.zeros((LIST,), tl.float32)
    for start in range(0, count, LIST):
        index = start + tl.arange(0, LIST)
        kept = tl.load(keys + index, index < count, -1) >= cut
        mass += tl.load(weights + index, kept, 0.0) if WEIGHTED else kept.to(tl.float32)
    return tl.sum(mass)


@triton.jit
def _threshold(
    keys: tl.tensor, weights: tl.tensor, count: tl.tensor, wanted: tl.tensor, WEIGHTED: tl.constexpr
) -> tl.tensor:
    """The highest key that still leaves the wanted mass, found bit by bit."""
    cut, bit = tl.full((), 0, tl.int64), tl.full((), TOP_BIT, tl.int64)
    while bit > 0:
        cut = tl.where(_mass(keys, weights, count, cut | bit, WEIGHTED) >= wanted, cut | bit, cut)
        bit >>= 1
    return cut


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * MIX_FIRST
    x = (x ^ (x >> 27)) * MIX_SECOND
    return x ^ (x >> 31)


@triton.jit
def _draw(
    work: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    cut: tl.tensor,
    best: tl.tensor,
    position: tl.tensor,
    settings: tl.tensor,
) -> tl.tensor:
    seed, temperature = tl.load(settings + SEED).to(tl.uint32, bitcast=True), _number(settings + TEMPERATURE)
    stream = _mix(((seed.to(tl.uint64) << 32) | position.to(tl.uint64)) + STRIDE)
    winner, highest = tl.full((), 0, tl.int32), tl.full((), -INFINITY, tl.float32)
    for start in range(0, count, LIST):  # in order of id, so a tie stays with the lower one
        index = start + tl.arange(0, LIST)
        key = tl.load(keys + index, index < count, -1)
        kept = (key >= cut) & (tl.load(weights + index, index < count, 0.0) >= _number(settings + MIN_P))
        token = ((key & ID_MASK) ^ ID_MASK).to(tl.int32)
        uniform = ((_mix(stream + (token + 1).to(tl.uint64) * STRIDE) >> 41).to(tl.float32) + 0.5) / (1 << 23)
        score = tl.load(work + token, kept, -INFINITY) - best
        if temperature > 0:
            score = score / temperature - tl.log(-tl.log(uniform))
        peak = tl.max(score)
        winner = tl.where(peak > highest, tl.min(tl.where(score == peak, token, ID_MASK)), winner)
        highest = tl.maximum(highest, peak)
    return winner


@triton.jit
def sample(
    span: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    tokens: tl.tensor,
    settings: tl.tensor,
    masks: tl.tensor,
    nudges: tl.tensor,
    work: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    picks: tl.tensor,
) -> None:
    """The phases talk through global memory, so a barrier follows each one that writes."""
    row = tl.program_id(0)
    if row < tl.load(span + 1):
        position, offset = tl.load(span) + row, row * stride
        own_work, own_keys, own_weights = work + offset, keys + offset, weights + offset
        if _copy_if_finite(logits + offset, own_work, vocabulary):
            tl.debug_barrier()
            _penalize(logits + offset, own_work, tokens, position + 1, settings)
            if tl.load(settings + NUDGED) != 0:
                _nudge(own_work, nudges + row * NUDGE_WORDS)
            if tl.load(settings + MASKED) != 0:
                _apply_mask(own_work, masks + row * tl.cdiv(vocabulary, 32), vocabulary)
            tl.debug_barrier()
            best, top_k, top_p = _largest(own_work, vocabulary), tl.load(settings + TOP_K), _number(settings + TOP_P)
            total = tl.full((), 0.0, tl.float32)
            if top_k >= vocabulary:
                _, total = _survey(own_work, vocabulary, best, -3e38)
            floor = _floor(own_work, vocabulary, best, total, settings)
            count = _list_candidates(own_work, vocabulary, best, floor, own_keys, own_weights)
            tl.debug_barrier()
            cut = tl.full((), 0, tl.int64)
            if top_k < count:
                cut = _threshold(own_keys, own_weights, count, top_k.to(tl.float32), False)
            if top_k < vocabulary:
                total = _mass(own_keys, own_weights, count, cut, True)
            if top_p < 1.0:  # the best token weighs 1, and always stays
                cut = _threshold(own_keys, own_weights, count, tl.maximum(top_p * total, 0.5), True)
            token = _draw(own_work, own_keys, own_weights, count, cut, best, position, settings)
            probability = tl.exp(tl.load(own_work + token) - best) / total
            tl.store(picks + row * 2, token)
            tl.store(picks + row * 2 + 1, probability.to(tl.int32, bitcast=True))
        else:
            tl.store(picks + row * 2, NOT_FINITE)


@triton.jit
def extend(span: tl.tensor, picks: tl.tensor, confidence: tl.tensor, tokens: tl.tensor, draft: tl.tensor) -> None:
    token, chance, position, count = tl.load(picks), _number(picks + 1), tl.load(span) + 1, tl.load(draft) + 1
    if confidence is not None:
        chance = sigmoid(tl.load(confidence))
    sure = (tl.load(span + 1) > 0) & (token >= 0) & (chance >= _number(draft + 1))
    tl.debug_barrier()  # every thread has read what one of them now changes
    tl.store(span + 1, sure.to(tl.int32))
    if sure:
        tl.store(span, position)
        tl.store(tokens + position, token)
        tl.store(draft, count)
        tl.store(draft + count * 2, token)
        tl.store(draft + count * 2 + 1, chance.to(tl.int32, bitcast=True))
