"""The sampling rule, in two launches.

`adjust_logits` is spread over the vocabulary. It applies the penalties, biases and masks, and summarizes each group of
GROUP logits. `sample` has one program for each row. From the summaries it finds a floor that every token which the
filters keep must reach, and it reads only the groups that reach it. A filter keeps a prefix of the ranking, so it is a
threshold on a rank key.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from longdraft.runtime.backends import sampling_rule as rule
from longdraft.runtime.backends.cuda import tiles
from longdraft.runtime.backends.cuda.batch import live_rows, position_of, slot_of
from longdraft.runtime.backends.cuda.ordering import load_fresh, wait_for_inputs

_NAMES = "seed", "top_k", "last_n", "temperature", "top_p", "min_p", "repeat", "frequency", "presence", "banned_count"
SEED, TOP_K, LAST_N, TEMPERATURE, TOP_P, MIN_P, REPEAT, FREQUENCY, PRESENCE, BANNED_COUNT, BANNED = (
    tl.constexpr(rule.WORD_OF[name]) for name in (*_NAMES, "banned")
)
MASKED, HAS_OFFSETS, OFFSET_WORDS = map(
    tl.constexpr, (rule.WORD_OF["masked"], rule.WORD_OF["has_offsets"], rule.OFFSET_WORDS)
)
NOISE_OFFSET = tl.constexpr(rule.WORD_OF["noise_offset"])
STRIDE, MIX_FIRST, MIX_SECOND = map(tl.constexpr, (rule.STRIDE, rule.MIX_FIRST, rule.MIX_SECOND))
MAX_BANNED, NOT_FINITE, LARGEST_LOGIT = map(tl.constexpr, (rule.MAX_BANNED, rule.NOT_FINITE, rule.LARGEST_LOGIT))
ID_BITS, ID_MASK = tl.constexpr(rule.ID_BITS), tl.constexpr((1 << rule.ID_BITS) - 1)
SETTINGS_WORDS = tl.constexpr(rule.SETTINGS_WORDS)
INFINITY, LOWEST = tl.constexpr(math.inf), tl.constexpr(-3e38)
GROUP, CHUNK = tl.constexpr(tiles.LOGIT_GROUP), tl.constexpr(tiles.LOGIT_CHUNK)
BLOCK = tl.constexpr(256)  # entries of a list at a time
DIGIT_BITS, DIGITS = tl.constexpr(4), tl.constexpr(16)  # of the radix search


class SamplerScratch(NamedTuple):
    """Each has a row for each scored row. The first three are as long as the vocabulary, in whole chunks."""

    adjusted: Any  # the logits after penalties, biases and masks
    counts: Any  # how often each token is in the penalty window
    keys: Any  # the candidates' rank keys
    peaks: Any  # each group's largest adjusted logit
    masses: Any  # each group's sum of `exp(logit - peak)`, or NaN if one of the model's logits is not finite
    listed: Any  # the groups that reach the floor; or, with no filter, the token that wins each group's draw


@triton.jit
def _number(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def _is_unfiltered(settings: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    return (
        (tl.load(settings + TOP_K) >= vocabulary) & (_number(settings + TOP_P) >= 1) & (_number(settings + MIN_P) <= 0)
    )


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * MIX_FIRST
    x = (x ^ (x >> 27)) * MIX_SECOND
    return x ^ (x >> 31)


@triton.jit
def _noisy_scores(below_best: tl.tensor, token: tl.tensor, position: tl.tensor, settings: tl.tensor) -> tl.tensor:
    """The token with the highest score is the draw. At temperature 0 there is no noise."""
    seed, temperature = tl.load(settings + SEED).to(tl.uint32, bitcast=True), _number(settings + TEMPERATURE)
    scores = below_best
    if temperature > 0:
        position_in_run = position + tl.load(settings + NOISE_OFFSET)
        stream = _mix(((seed.to(tl.uint64) << 32) | position_in_run.to(tl.uint64)) + STRIDE)
        uniform = ((_mix(stream + (token + 1).to(tl.uint64) * STRIDE) >> 41).to(tl.float32) + 0.5) / (1 << 23)
        scores = below_best / temperature - tl.log(-tl.log(uniform))
    return scores


@triton.jit
def _penalized(
    logits: tl.tensor, counts: tl.tensor, token: tl.tensor, history: tl.tensor, end: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    """Count this chunk's tokens in the window, and penalize them. Integer atomics give one result in any order."""
    tl.store(counts + token, 0)
    tl.debug_barrier()
    for start in range(tl.maximum(end - tl.load(settings + LAST_N), 0), end, BLOCK):
        position = start + tl.arange(0, BLOCK)
        seen = tl.load(history + position, position < end, 0)
        tl.atomic_add(counts + seen, 1, (position < end) & (seen // CHUNK == tl.program_id(1)), sem="relaxed")
    tl.debug_barrier()
    count, repeat = load_fresh(counts + token, token >= 0), _number(settings + REPEAT)
    penalty = count.to(tl.float32) * _number(settings + FREQUENCY) + _number(settings + PRESENCE)
    penalized = tl.where(logits > 0, tl.div_rn(logits, repeat), logits * repeat) - penalty
    return tl.where(count > 0, tl.minimum(tl.maximum(penalized, -LARGEST_LOGIT), LARGEST_LOGIT), logits)


@triton.jit
def _with_offsets(logits: tl.tensor, adjusted: tl.tensor, token: tl.tensor, logit_offsets: tl.tensor) -> tl.tensor:
    """Add the logit biases that fall in this chunk. They are scattered, so they go through memory."""
    tl.store(adjusted + token, logits)
    tl.debug_barrier()
    count = tl.load(logit_offsets)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        moved = tl.load(logit_offsets + 1 + 2 * index, index < count, 0)
        amount = tl.load(logit_offsets + 2 + 2 * index, index < count, 0).to(tl.float32, bitcast=True)
        is_own = (index < count) & (moved // CHUNK == tl.program_id(1))
        tl.store(adjusted + moved, tl.load(adjusted + moved, is_own, 0.0) + amount, is_own)
    tl.debug_barrier()
    logits = tl.load(adjusted + token)
    tl.debug_barrier()  # the caller stores to the same places
    return logits


@triton.jit
def adjust_logits(
    batch: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    all_settings: tl.tensor,
    histories: tl.tensor,
    history_stride: tl.tensor,
    masks: tl.tensor,
    logit_offsets: tl.tensor,
    scratch: tl.tuple,
) -> None:
    """A program has one chunk of one row."""
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        position, slot = position_of(batch, row), slot_of(batch, row)
        settings, history = all_settings + slot * SETTINGS_WORDS, histories + slot.to(tl.int64) * history_stride
        row_start = row * tl.num_programs(1) * CHUNK
        group = tl.program_id(1) * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
        token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = tl.load(logits + row * stride + token, token < vocabulary, 0.0)
        faults = tl.sum(values * 0.0, 1)
        values = _penalized(values, scratch.counts + row_start, token, history, position + 1, settings)
        if tl.load(settings + HAS_OFFSETS) != 0:
            values = _with_offsets(values, scratch.adjusted + row_start, token, logit_offsets + row * OFFSET_WORDS)
        is_allowed = token < vocabulary
        for index in range(tl.load(settings + BANNED_COUNT)):
            is_allowed &= token != tl.load(settings + BANNED + index)
        if tl.load(settings + MASKED) != 0:
            words = tl.load(masks + row * tl.cdiv(vocabulary, 32) + token // 32, token < vocabulary, 0)
            is_allowed &= ((words >> (token % 32)) & 1) != 0
        values = tl.where(is_allowed, values, -INFINITY)
        tl.store(scratch.adjusted + row_start + token, values)

        peaks, summary = tl.maximum(tl.max(values, 1), LOWEST), row_start // GROUP + group
        tl.store(scratch.peaks + summary, peaks)
        tl.store(scratch.masses + summary, tl.sum(tl.exp(values - peaks[:, None]), 1) + faults)
        if _is_unfiltered(settings, vocabulary):
            scores = _noisy_scores(values - peaks[:, None], token, position, settings)
            tl.store(scratch.listed + summary, group * GROUP + tl.argmax(scores, 1))


@triton.jit
def rank_keys(logits: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Positive integers in the order of the ranking: by logit, and then by the lower id."""
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + (1 << 31)
    return (ordered << ID_BITS) | (token ^ ID_MASK)


@triton.jit
def logits_of(keys: tl.tensor) -> tl.tensor:
    ordered = ((keys >> ID_BITS) - (1 << 31)).to(tl.int32)
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _threshold(
    keys: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
    wanted: tl.tensor,
    WEIGHTED: tl.constexpr,
    LOWEST_BIT: tl.constexpr,
) -> tl.tensor:
    """The highest key at which the keys that reach it still have the wanted count, or the wanted mass.

    It is found one digit at a time, down to LOWEST_BIT. It is 0 if all the keys together have too little.
    """
    cut, digit = tl.full((), 0, tl.int64), tl.arange(0, DIGITS).to(tl.int64)
    for shift in range(32 + ID_BITS - DIGIT_BITS, LOWEST_BIT - 1, -DIGIT_BITS):
        trials, amounts = cut | (digit << shift), tl.zeros((DIGITS, BLOCK), tl.float32)
        for start in range(0, count, BLOCK):
            index = start + tl.arange(0, BLOCK)
            key = tl.load(keys + index, index < count, -1)[None, :]
            amounts += tl.where(key >= trials[:, None], tl.exp(logits_of(key) - best) if WEIGHTED else 1.0, 0.0)
        cut = tl.max(tl.where(tl.sum(amounts, 1) >= wanted, trials, cut))
    return cut


@triton.jit
def _best_and_mass(peaks: tl.tensor, masses: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """The largest logit of all, and the sum of `exp(logit - best)`."""
    highest, total = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        highest = tl.maximum(highest, tl.load(peaks + group, group < groups, LOWEST))
    best = tl.max(highest)
    for start in range(0, groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        peak = tl.load(peaks + group, group < groups, LOWEST)
        total += tl.load(masses + group, group < groups, 0.0) * tl.exp(peak - best)
    return best, tl.sum(total)


@triton.jit
def _top_k_floor(peaks: tl.tensor, groups: tl.tensor, keys: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A little under the k-th highest peak, so that at least k tokens reach it."""
    floor = tl.full((), LOWEST, tl.float32)
    if top_k <= groups:
        for start in range(0, groups, BLOCK):
            group = start + tl.arange(0, BLOCK)
            tl.store(keys + group, rank_keys(tl.load(peaks + group, group < groups, 0.0), group), group < groups)
        tl.debug_barrier()
        floor = tl.maximum(logits_of(_threshold(keys, groups, 0.0, top_k.to(tl.float32), False, ID_BITS + 12)), floor)
        tl.debug_barrier()  # the caller overwrites the keys
    return floor


@triton.jit
def _top_p_floor(
    peaks: tl.tensor, masses: tl.tensor, groups: tl.tensor, best: tl.tensor, spare_mass: tl.tensor
) -> tl.tensor:
    """Try 16 floors, 1.5 apart. Return the highest that surely discards less than `spare_mass`."""
    gaps = (tl.arange(0, DIGITS) + 1) * 1.5
    below = tl.zeros((DIGITS, BLOCK), tl.float32)
    for start in range(0, groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        peak = tl.load(peaks + group, group < groups, LOWEST)
        mass = tl.load(masses + group, group < groups, 0.0) * tl.exp(peak - best)
        below += tl.minimum(mass[None, :], GROUP * tl.exp(-gaps)[:, None])
    return tl.max(tl.where(tl.sum(below, 1) < 0.99 * spare_mass, best - gaps, LOWEST))


@triton.jit
def _append(values: tl.tensor, wanted: tl.tensor, out: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Add the wanted values to a list of `count`, in order. Return its new length."""
    flags = wanted.to(tl.int32)
    tl.store(out + count + tl.cumsum(flags, 0) - 1, values, wanted)
    return count + tl.sum(flags)


@triton.jit
def _list_candidates(
    adjusted: tl.tensor, peaks: tl.tensor, groups: tl.tensor, floor: tl.tensor, listed: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """List the keys of the tokens that reach the floor, by id. Return their count."""
    reaching = tl.full((), 0, tl.int32)
    for start in range(0, groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        reaching = _append(group, tl.load(peaks + group, group < groups, -INFINITY) >= floor, listed, reaching)
    tl.debug_barrier()
    count = tl.full((), 0, tl.int32)
    for first in range(0, reaching * GROUP, CHUNK):
        place = first + tl.arange(0, CHUNK)
        is_listed = place < reaching * GROUP
        token = tl.load(listed + place // GROUP, is_listed, 0) * GROUP + place % GROUP
        logits = tl.load(adjusted + token, is_listed, -INFINITY)
        count = _append(rank_keys(logits, token), logits >= floor, keys, count)
    return count


@triton.jit
def _list_group_winners(adjusted: tl.tensor, groups: tl.tensor, listed: tl.tensor, keys: tl.tensor) -> tl.tensor:
    for start in range(0, groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        token = tl.load(listed + group, group < groups, 0)
        tl.store(keys + group, rank_keys(tl.load(adjusted + token), token), group < groups)
    return groups


@triton.jit
def _mass_from(keys: tl.tensor, count: tl.tensor, best: tl.tensor, cut: tl.tensor) -> tl.tensor:
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        key = tl.load(keys + index, index < count, -1)
        mass += tl.where(key >= cut, tl.exp(logits_of(key) - best), 0.0)
    return tl.sum(mass)


@triton.jit
def _draw(
    keys: tl.tensor, count: tl.tensor, cut: tl.tensor, best: tl.tensor, position: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    winner, highest = tl.full((), 0, tl.int32), tl.full((), -INFINITY, tl.float32)
    for start in range(0, count, BLOCK):  # in order of id, so a tie stays with the lower one
        index = start + tl.arange(0, BLOCK)
        key = tl.load(keys + index, index < count, -1)
        token, below_best = ((key & ID_MASK) ^ ID_MASK).to(tl.int32), logits_of(key) - best
        is_kept = (key >= cut) & (tl.exp(below_best) >= _number(settings + MIN_P))
        scores = tl.where(is_kept, _noisy_scores(below_best, token, position, settings), -INFINITY)
        peak = tl.max(scores)
        winner = tl.where(peak > highest, tl.min(tl.where(scores == peak, token, ID_MASK)), winner)
        highest = tl.maximum(highest, peak)
    return winner


@triton.jit
def sample(
    batch: tl.tensor, vocabulary: tl.tensor, all_settings: tl.tensor, scratch: tl.tuple, picks: tl.tensor
) -> None:
    """The phases talk through global memory, so a barrier follows each one that writes."""
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        row_start, groups = row * tl.cdiv(vocabulary, CHUNK) * CHUNK, tl.cdiv(vocabulary, GROUP)
        adjusted, keys = scratch.adjusted + row_start, scratch.keys + row_start
        peaks, masses = scratch.peaks + row_start // GROUP, scratch.masses + row_start // GROUP
        listed = scratch.listed + row_start // GROUP
        settings = all_settings + slot_of(batch, row) * SETTINGS_WORDS
        top_k, top_p = tl.load(settings + TOP_K), _number(settings + TOP_P)
        best, total = _best_and_mass(peaks, masses, groups)
        if total < INFINITY:
            if _is_unfiltered(settings, vocabulary):
                count = _list_group_winners(adjusted, groups, listed, keys)
            else:
                if top_k < vocabulary:  # top-p and the probability need the mass of all k, so only k sets the floor
                    floor = _top_k_floor(peaks, groups, keys, top_k)
                else:
                    floor = _top_p_floor(peaks, masses, groups, best, (1 - top_p) * total)
                    floor = tl.maximum(floor, best + tl.log(_number(settings + MIN_P)) - 0.01)
                count = _list_candidates(adjusted, peaks, groups, floor, listed, keys)
            tl.debug_barrier()
            cut = tl.full((), 0, tl.int64)
            if top_k < count:
                cut = _threshold(keys, count, best, top_k.to(tl.float32), False, 0)
            if top_k < vocabulary:
                total = _mass_from(keys, count, best, cut)
            if top_p < 1.0:  # the best token weighs 1, and always stays
                cut = tl.maximum(cut, _threshold(keys, count, best, tl.maximum(top_p * total, 0.5), True, 0))
            token = _draw(keys, count, cut, best, position_of(batch, row), settings)
            probability = tl.exp(tl.load(adjusted + token) - best) / total
            tl.store(picks + row * 2, token)
            tl.store(picks + row * 2 + 1, probability.to(tl.int32, bitcast=True))
        else:
            tl.store(picks + row * 2, NOT_FINITE)
