"""The sampling rule without a sort: each filter keeps a prefix of the ranking, so it is a threshold on a rank key."""

import math
import operator
from collections.abc import Callable

from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, I16, I32, I64, LANES, Value, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import exp, is_finite, lanes_below, log
from longdraft.runtime.backends.sampling_rule import (
    ID_BITS,
    LARGEST_LOGIT,
    MIX_FIRST,
    MIX_SECOND,
    NOT_FINITE,
    STRIDE,
    WORD_OF,
)

_ID_MASK = (1 << ID_BITS) - 1


class _Row:
    """One row's settings and work space."""

    def __init__(self, k: Kernel, settings: Value, work: Value, vocabulary: Value) -> None:
        self.k, self._settings, self.vocabulary = k, settings, vocabulary
        size = (vocabulary.ceil_div(LANES) + 1) * (4 * LANES)
        self.logits, self.weights, self.keys = work, work + size, work + 2 * size

    def integer(self, name: str, index: Value | int = 0) -> Value:
        return (self._settings + (index + WORD_OF[name]) * 4).load(I32).to(I64, unsigned=True)

    def number(self, name: str) -> Value:
        return (self._settings + WORD_OF[name] * 4).load(F32)

    def logit(self, token: Value) -> Value:
        return self.logits + token * 4


def sample(k: Kernel) -> None:
    batch = BatchTable(k)
    settings, history, masks, logit_offsets = (k.matrix() for _ in range(4))
    (vocabulary,) = k.words(1)
    logits, work, picks = (k.matrix() for _ in range(3))
    index = k.tile(batch.live)
    slot, position = batch.row(index).slot, batch.row(index).position
    row = _Row(k, settings[slot], work[index], vocabulary)
    with k.when(~_copy_if_finite(row, logits[index])):
        picks[index].store(k.constant(I32, NOT_FINITE))
        k.finish()
    _penalize(row, logits[index], history[slot], position + 1)
    with k.when(row.integer("has_offsets") > 0), k.loop(0, logit_offsets[index].load(I32).to(I64) * 8, 8) as pair:
        logit = row.logit((logit_offsets[index] + pair + 4).load(I32).to(I64))
        logit.store(logit.load(F32) + (logit_offsets[index] + pair + 8).load(F32))
    with k.when(row.integer("masked") > 0), k.loop(0, vocabulary, LANES) as start:
        bits = (masks[index] + start // 8).load(I16).to(I32).spread() & [1 << lane for lane in range(LANES)]
        row.logit(start).store(bits.equals(0).choose(-math.inf, row.logit(start).load(vec(F32))))
    best, count = _list_candidates(row)
    top_k = row.integer("top_k")
    cut = k.variable(I64)
    with k.when(top_k < count):
        cut.value = _threshold(row, count, top_k.to(F32), lambda _: k.constant(vec(F32), 1))
    total = _mass(row, count, cut.value, lambda start: (row.weights + start * 4).load(vec(F32)))
    with k.when(row.number("top_p") < 1.0):
        wanted = (row.number("top_p") * total).at_least(0.5)  # the best token weighs 1, and always stays
        cut.value = _threshold(row, count, wanted, lambda start: (row.weights + start * 4).load(vec(F32)))
    token = _draw(row, count, cut.value, best, position)
    picks[index].store(token.to(I32))
    (picks[index] + 4).store(exp(k, row.logit(token).load(F32) - best) / total)


def _copy_if_finite(row: _Row, source: Value) -> Value:
    k = row.k
    faults = k.variable(vec(I32))
    with k.loop(0, row.vocabulary, LANES) as start:
        values = (source + start * 4).load(vec(F32))
        inside = lanes_below(k, row.vocabulary - start)
        faults.value |= (inside & ~is_finite(values)).to(I32)
        row.logit(start).store(inside.choose(values, -math.inf))
    return faults.value.fold(operator.or_).equals(0)


def _penalize(row: _Row, source: Value, tokens: Value, end: Value) -> None:
    k = row.k

    def over_window(act: Callable[[Value, Value], None]) -> None:
        with k.loop((end - row.integer("last_n")).at_least(0), end) as position:
            token = (tokens + position * 4).load(I32).to(I64)
            act(token, row.weights + token * 4)  # the weights are not needed yet, so they hold the counts

    def apply(token: Value, count: Value) -> None:
        logit = (source + token * 4).load(F32)
        scaled = (logit > 0.0).choose(logit / row.number("repeat"), logit * row.number("repeat"))
        penalty = count.load(F32) * row.number("frequency") + row.number("presence")
        row.logit(token).store((scaled - penalty).at_least(-LARGEST_LOGIT).at_most(LARGEST_LOGIT))

    over_window(lambda _, count: count.store(k.constant(F32)))
    over_window(lambda _, count: count.store(count.load(F32) + 1.0))
    over_window(apply)
    with k.loop(0, row.integer("banned_count")) as index:
        row.logit(row.integer("banned", index)).store(k.constant(F32, -math.inf))


def _list_candidates(row: _Row) -> tuple[Value, Value]:
    """List the keys and weights of the tokens near the best, enough to hold the first top_k. Return best and count."""
    k = row.k
    peaks = k.variable(vec(F32), -math.inf)
    with k.loop(0, row.vocabulary, LANES) as start:
        peaks.value = peaks.value.at_least(row.logit(start).load(vec(F32)))
    best = peaks.value.fold(Value.at_least)

    gap, found = k.variable(F32, 2), k.variable(I64)
    with k.repeat_while(lambda: (found.value < row.integer("top_k")) & (gap.value < 32.0)):
        gap.value *= 1.5
        near = k.variable(vec(I32))
        with k.loop(0, row.vocabulary, LANES) as start:
            near.value -= (row.logit(start).load(vec(F32)) >= best - gap.value).to(I32)
        found.value = near.value.sum().to(I64)
    floor = (found.value < row.integer("top_k")).choose(-3e38, best - gap.value)

    count = k.variable(I64)
    with k.loop(0, row.vocabulary, LANES) as start:
        any_near = (row.logit(start).load(vec(F32)) >= floor).fold(operator.or_)
        with k.when(any_near), k.loop(start, start + LANES) as token:
            logit = row.logit(token).load(F32) + 0.0  # turns -0 into 0
            bits = logit.view(I32)
            ordered = (bits ^ (bits.shift_signed(31) | -(2**31))).to(I64, unsigned=True)
            (row.keys + count.value * 8).store(ordered << ID_BITS | token ^ _ID_MASK)
            (row.weights + count.value * 4).store(logit)
            count.value += (logit >= floor).to(I64, unsigned=True)
    (row.keys + count.value * 8).store(k.constant(vec(I64), -1))  # fills the last vector with keys that no cut keeps
    with k.loop(0, count.value * 4, 4 * LANES) as offset:
        (row.weights + offset).store(exp(k, (row.weights + offset).load(vec(F32)) - best))
    return best, count.value


def _mass(row: _Row, count: Value, cut: Value, weights: Callable[[Value], Value]) -> Value:
    total = row.k.variable(vec(F32))
    with row.k.loop(0, count, LANES) as start:
        total.value += ((row.keys + start * 8).load(vec(I64)) >= cut).choose(weights(start), 0.0)
    return total.value.sum()


def _threshold(row: _Row, count: Value, wanted: Value, weights: Callable[[Value], Value]) -> Value:
    """The highest key that still leaves the wanted mass, found bit by bit."""
    cut, bit = row.k.variable(I64), row.k.variable(I64, 1 << 31 + ID_BITS)
    with row.k.repeat_while(lambda: bit.value > 0):
        trial = cut.value | bit.value
        cut.value = (_mass(row, count, trial, weights) >= wanted).choose(trial, cut.value)
        bit.value >>= 1
    return cut.value


def _mix(x: Value) -> Value:
    x = (x ^ x >> 30) * MIX_FIRST
    x = (x ^ x >> 27) * MIX_SECOND
    return x ^ x >> 31


def _draw(row: _Row, count: Value, cut: Value, best: Value, position: Value) -> Value:
    k, temperature = row.k, row.number("temperature")
    stream = _mix((row.integer("seed") << 32 | position + row.integer("noise_offset")) + STRIDE)
    winner, highest = k.variable(I64), k.variable(F32, -math.inf)
    with k.loop(0, count) as index:  # in order of id, so a tie stays with the lower one
        key = (row.keys + index * 8).load(I64)
        with k.when((key >= cut) & ((row.weights + index * 4).load(F32) >= row.number("min_p"))):
            token = key & _ID_MASK ^ _ID_MASK
            uniform = ((_mix(stream + (token + 1) * STRIDE) >> 41).to(F32) + 0.5) * 2.0**-23
            below_best = row.logit(token).load(F32) - best
            score = (temperature > 0.0).choose(below_best / temperature - log(k, 0.0 - log(k, uniform)), below_best)
            winner.value = (score > highest.value).choose(token, winner.value)
            highest.value = highest.value.at_least(score)
    return winner.value
