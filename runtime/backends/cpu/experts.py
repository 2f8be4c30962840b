"""Chooses experts, and sorts the work by expert so that each is read once. A pair is `row * used + rank`."""

import math
import mmap

from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, I32, I64, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.layout import ROWS_PER_TILE
from longdraft.runtime.backends.cpu.maths import exp, is_finite, lanes_below, sigmoid, softplus, sqrt
from longdraft.runtime.backends.ops import RoutingScore
from longdraft.runtime.backends.sizes import MAX_EXPERTS, SMALLEST_SCORE_SUM

_READ_AHEAD_BYTES = 128 << 10  # Linux reads only so much for one call, on some disks


def route(
    k: Kernel, kind: RoutingScore, normalized: bool, biased: bool, groups: int, used_groups: int, places: int
) -> None:
    """`places` is the number of used experts, rounded up to whole vectors."""
    batch = BatchTable(k)
    count, used, bias, table, expert_scales = k.words(5)
    scale, logits, experts, weights = k.number(), k.matrix(), k.matrix(), k.matrix()
    row = k.tile(batch.live)
    chosen_logits, chosen_scales, ranks = k.scratch, k.scratch + 4 * places, k.scratch + 8 * places
    chosen_scales.store(k.constant(vec(F32, places), 1))
    softmax = kind == "softmax"

    if softmax and (biased or not normalized):
        peak, mass = _softmax_terms(k, logits[row], count)

    def score(x: Value) -> Value:
        if softmax:
            return exp(k, x - peak) / mass
        return sigmoid(k, x) if kind == "sigmoid" else sqrt(k, softplus(k, x))

    faults = k.variable(vec(F32))  # NaN if any logit is not finite, which the weights pass on
    with k.loop(0, count, LANES) as start:
        x = (logits[row] + start * 4).load(vec(F32))
        faults.value += x * 0.0
        if biased:
            rank = score(x) + (bias + start * 4).load(vec(F32))
        else:
            rank = x if softmax else score(x)
        finite = is_finite(rank).choose(rank, 0.0)
        (ranks + start * 4).store(lanes_below(k, count - start).choose(finite, -math.inf))

    if groups > 1:
        _keep_best_groups(k, ranks, count // groups, groups, used_groups)

    with k.loop(0, used) as place:
        expert = Variable(_take_best(k, ranks, count))
        with k.when(table > 0):
            expert.value = (table + (batch.row(row).token * used + place) * 4).load(I32)
        (experts[row] + place * 4).store(expert.value)
        (chosen_logits + place * 4).store((logits[row] + expert.value.to(I64) * 4).load(F32))
        with k.when(expert_scales > 0):
            (chosen_scales + place * 4).store((expert_scales + expert.value.to(I64) * 4).load(F32))

    x, is_chosen = chosen_logits.load(vec(F32, places)), k.constant(vec(I32, places), range(places)) < used.to(I32)
    if softmax and normalized:  # the other experts' terms cancel out
        scores = exp(k, x - is_chosen.choose(x, -math.inf).fold(Value.at_least))
    else:
        scores = score(x)
    scores = is_chosen.choose(scores, 0.0)
    if normalized:
        scale /= scores.sum().at_least(SMALLEST_SCORE_SUM)
    weights[row].store(scores * (scale + faults.value.sum()) * chosen_scales.load(vec(F32, places)))


def _keep_best_groups(k: Kernel, ranks: Value, size: Value, groups: int, used: int) -> None:
    sums = ranks + 4 * (MAX_EXPERTS + LANES)
    with k.loop(0, groups) as group:
        best, second = k.variable(F32, -math.inf), k.variable(F32, -math.inf)
        with k.loop(group * size, (group + 1) * size) as expert:
            rank = (ranks + expert * 4).load(F32)
            second.value, best.value = second.value.at_least(rank.at_most(best.value)), best.value.at_least(rank)
        (sums + group * 4).store(best.value + second.value)
    with k.loop(0, groups) as group:
        own, ahead = (sums + group * 4).load(F32), k.variable(I64)
        with k.loop(0, groups) as other:
            theirs = (sums + other * 4).load(F32)
            ahead.value += ((theirs > own) | (theirs.equals(own) & (other < group))).to(I64, unsigned=True)
        with k.when(ahead.value >= used), k.loop(group * size, (group + 1) * size) as expert:
            (ranks + expert * 4).store(k.constant(F32, -math.inf))


def _softmax_terms(k: Kernel, logits: Value, count: Value) -> tuple[Value, Value]:
    """Return the largest logit, and the sum of `exp(logit - largest)`."""

    def load(start: Value) -> Value:
        return lanes_below(k, count - start).choose((logits + start * 4).load(vec(F32)), -math.inf)

    peaks, masses = k.variable(vec(F32), -math.inf), k.variable(vec(F32))
    with k.loop(0, count, LANES) as start:
        peaks.value = peaks.value.at_least(load(start))
    peak = peaks.value.fold(Value.at_least)
    with k.loop(0, count, LANES) as start:
        masses.value += exp(k, load(start) - peak)
    return peak, masses.value.sum()


def _take_best(k: Kernel, ranks: Value, count: Value) -> Value:
    peaks, first = k.variable(vec(F32), -math.inf), k.variable(vec(I32), MAX_EXPERTS)
    with k.loop(0, count, LANES) as start:
        values = (ranks + start * 4).load(vec(F32))
        first.value = (values > peaks.value).choose(k.constant(vec(I32), range(LANES)) + start.to(I32), first.value)
        peaks.value = peaks.value.at_least(values)
    best = peaks.value.equals(peaks.value.fold(Value.at_least)).choose(first.value, MAX_EXPERTS).fold(Value.at_most)
    (ranks + best.to(I64) * 4).store(k.constant(F32, -math.inf))
    return best


def group_pairs(k: Kernel) -> None:
    """Sort the pairs into `order`. `groups` gets a count, and then each group's expert, first slot and end.

    With no choices given, a pair's rank is its expert. A pair whose expert is `count` joins no group.
    """
    live = BatchTable(k).live
    count, used, groups, order = k.words(4)
    chosen = k.matrix()
    k.tile(k.constant(I64, 1))

    def counter(pair: Value) -> Value:
        expert = Variable(pair % used)
        with k.when(chosen.address > 0):
            expert.value = (chosen[pair // used] + expert.value * 4).load(I32).to(I64)
        return k.scratch + expert.value * 8

    with k.loop(0, count + 1) as expert:
        (k.scratch + expert * 8).store(k.constant(I64))
    with k.loop(0, live * used) as pair:
        own = counter(pair)
        own.store(own.load(I64) + 1)
    slot, listed = k.variable(I64), k.variable(I64)
    with k.loop(0, count) as expert:
        own = k.scratch + expert * 8
        end = slot.value + own.load(I64)
        own.store(slot.value)
        with k.loop(slot.value, end, ROWS_PER_TILE) as start:
            (groups + listed.value * 24 + 8).store(k.vector([expert, start, (start + ROWS_PER_TILE).at_most(end)]))
            listed.value += 1
        slot.value = end
    groups.store(listed.value)
    (k.scratch + count * 8).store(slot.value)
    with k.loop(0, live * used) as pair:
        own = counter(pair)
        (order + own.load(I64) * 8).store(pair)
        own.store(own.load(I64) + 1)


def group_record(groups: Value, index: Value) -> list[Value]:
    """Its expert, its first slot and its end, as `group_pairs` has listed them."""
    return [(groups + (1 + index * 3 + word) * 8).load(I64) for word in range(3)]


def read_ahead(k: Kernel) -> None:
    """Ask the system to read the chosen matrices of a mapped stack. The disk then works on all of them at once."""
    groups, stack, matrix_bytes = k.words(3)
    expert, _, _ = group_record(groups, k.tile(groups.load(I64)))
    start = stack + expert * matrix_bytes
    with k.loop(start // mmap.PAGESIZE * mmap.PAGESIZE, start + matrix_bytes, _READ_AHEAD_BYTES) as address:
        length = (start + matrix_bytes - address).at_most(_READ_AHEAD_BYTES)
        k.call("madvise", I32, address, length, k.constant(I32, mmap.MADV_WILLNEED))


def copy_runs(k: Kernel) -> None:
    """Each run is three words: its source, its target and its bytes. It is shared out in `parts` tiles."""
    runs, count, parts = k.words(3)
    tile = k.tile(count * parts)
    source, target, nbytes = ((runs + (tile // parts * 3 + word) * 8).load(I64) for word in range(3))
    start, end = (nbytes * (tile % parts + side) // parts for side in (0, 1))
    k.call("memcpy", I64, target + start, source + start, end - start)


def weigh_pairs(k: Kernel) -> None:
    live = BatchTable(k).live
    used, columns, add = k.words(3)
    weights, results, out = k.matrix(), k.matrix(), k.matrix()
    row = k.tile(live)
    with k.loop(0, columns * 4, 4 * LANES) as offset:
        total = Variable((add > 0).choose((out[row] + offset).load(vec(F32)), 0.0))
        with k.loop(0, used) as rank:
            result = (results[row * used + rank] + offset).load(vec(F32))
            total.value = k.fma(result, (weights[row] + rank * 4).load(F32), total.value)
        (out[row] + offset).store(total.value)
