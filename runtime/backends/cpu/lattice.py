"""The kernels of DFlash2 and LiLiCorr: a convolution within a block, and the scoring of each row's candidates."""

from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, I32, I64, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import exp, inverse_root, lanes_below, log
from longdraft.runtime.backends.ops import FEATURE_EPS, FEATURES
from longdraft.runtime.backends.sampling_rule import LARGEST_LOGIT

_LINE = 4 * LANES


def span_convolution(k: Kernel, taps: int, group_size: int) -> None:
    batch = BatchTable(k)
    columns, base = k.words(2)
    x, coefficients, out = k.matrix(), k.matrix(), k.matrix()
    row = k.tile(batch.live)
    earlier_rows = row - batch.span_of(batch.row(row)).first_row
    with k.loop(0, columns, LANES) as column:
        total = k.constant(vec(F32))
        for tap in range(taps):
            at = columns * tap + column
            own = (coefficients[row] + at // group_size * 4).load(vec(F32, max(LANES // group_size, 1)))
            weights = (base + at * 4).load(vec(F32)) + own.pick([lane // group_size for lane in range(LANES)])
            values = (x[row - earlier_rows.at_most(tap)] + column * 4).load(vec(F32))
            total = k.fma(weights, (earlier_rows >= tap).choose(values, 0.0), total)
        (out[row] + column * 4).store(total)


def top_candidates(k: Kernel, count: int, has_features: bool) -> None:
    batch = BatchTable(k)
    (vocabulary,) = k.words(1)
    logits, ids, values, slots = (k.matrix() for _ in range(4))
    row = k.tile(batch.live)
    slots[row].store((row - batch.span_of(batch.row(row)).first_row - 1).at_least(0).to(I32))
    with k.loop(0, 4 * count, 4) as offset:
        (ids[row] + offset).store(k.constant(I32))
        (values[row] + offset).store(k.constant(F32, -LARGEST_LOGIT))

    def logits_at(token: Value) -> Value:
        return lanes_below(k, vocabulary - token).choose((logits[row] + token * 4).load(vec(F32)), -LARGEST_LOGIT)

    with k.loop(0, vocabulary, LANES) as first:
        some = logits_at(first)
        with k.when(some.fold(Value.at_least) > (values[row] + 4 * (count - 1)).load(F32)), k.loop(0, LANES) as lane:
            _insert(k, some[lane], first + lane, values[row], ids[row], count)
    if has_features:
        peak, mass = values[row].load(F32), k.variable(vec(F32))
        with k.loop(0, vocabulary, LANES) as first:
            mass.value += exp(k, logits_at(first) - peak)
        _write_features(k, row, values[row], log(k, mass.value.sum().spread())[0], count)


def _insert(k: Kernel, value: Value, token: Value, values: Value, ids: Value, count: int) -> None:
    """Into a list that is sorted from the largest down. Its last entry drops out."""
    offset = k.variable(I64, 4 * (count - 1))
    with k.when(value > (values + offset.value).load(F32)):
        with k.repeat_while(lambda: (offset.value > 0) & (value > (values + (offset.value - 4).at_least(0)).load(F32))):
            for each in (values, ids):
                (each + offset.value).store((each + offset.value - 4).load(I32))
            offset.value -= 4
        (values + offset.value).store(value)
        (ids + offset.value).store(token.to(I32))


def _write_features(k: Kernel, row: Value, values: Value, log_mass: Value, count: int) -> None:
    (scale, bias), out = k.words(2), k.matrix()
    is_feature, padded = lanes_below(k, k.constant(I64, FEATURES)), range(LANES)
    with k.loop(0, count) as rank:
        below_best = (values + rank * 4).load(F32) - values.load(F32)
        logprob, is_best = below_best - log_mass, rank.equals(0).choose(k.constant(F32, 1), 0.0)
        raw = k.vector([logprob, exp(k, logprob), below_best, rank.to(F32) / float(max(count - 1, 1)), is_best])
        raw, scales, biases = (
            each.pick([min(lane, FEATURES) for lane in padded])
            for each in (raw, scale.load(vec(F32, FEATURES)), bias.load(vec(F32, FEATURES)))
        )
        centered = is_feature.choose(raw - raw.sum() / float(FEATURES), 0.0)
        factor = inverse_root(k, (centered * centered).sum() / float(FEATURES) + FEATURE_EPS)
        (out[row] + rank * _LINE).store(k.fma(centered * factor, scales, biases))


def _dot(k: Kernel, a: Value, b: Value, size: int) -> Value:
    total = k.variable(vec(F32))
    with k.loop(0, 4 * size, _LINE) as offset:
        total.value = k.fma((a + offset).load(vec(F32)), (b + offset).load(vec(F32)), total.value)
    return total.value.sum()


def attend_candidates(k: Kernel, count: int, heads: int, head_size: int) -> None:
    batch = BatchTable(k)
    bias, most_nodes = k.words(2)
    qkv, out = k.matrix(), k.matrix()
    tile = k.tile(batch.live * heads)
    row, head = tile // heads, tile % heads
    span, width = batch.span_of(batch.row(row)), heads * head_size
    nodes, scores = (span.rows - 1) * count, k.scratch

    def part(node: Value, which: int) -> Value:
        """This head's query, key or value."""
        return qkv[span.first_row + 1 + node // count] + ((node % count * 3 + which) * width + head * head_size) * 4

    with k.when(row > span.first_row), k.loop(0, count) as rank:
        own, peak = (row - span.first_row - 1) * count + rank, k.variable(F32, -LARGEST_LOGIT)
        biases = bias + (head * most_nodes + own) * most_nodes * 4
        with k.loop(0, nodes) as node:
            score = _dot(k, part(own, 0), part(node, 1), head_size) * head_size**-0.5 + (biases + node * 4).load(F32)
            (scores + node * 4).store(score)
            peak.value = peak.value.at_least(score)
        mass = k.variable(vec(F32))
        with k.loop(0, nodes, LANES) as node:
            weights = lanes_below(k, nodes - node).choose(exp(k, (scores + node * 4).load(vec(F32)) - peak.value), 0.0)
            (scores + node * 4).store(weights)
            mass.value += weights
        with k.loop(0, 4 * head_size, _LINE) as offset:
            total = k.variable(vec(F32))
            with k.loop(0, nodes) as node:
                total.value = k.fma((part(node, 2) + offset).load(vec(F32)), (scores + node * 4).load(F32), total.value)
            (out[row] + (rank * width + head * head_size) * 4 + offset).store(total.value / mass.value.sum())


def score_candidates(k: Kernel, count: int, rank: int, adds_logits: bool) -> None:
    batch = BatchTable(k)
    (vocabulary,) = k.words(1)
    out, ids, logits, slots, first, outgoing, incoming, gate = (k.matrix() for _ in range(8))
    index = k.tile(batch.live)
    row, token, query = batch.row(index).source, batch.row(index).token.to(I32), k.scratch
    with k.loop(0, vocabulary, LANES) as column:
        (out[index] + column * 4).store(
            lanes_below(k, vocabulary - column).choose(k.constant(F32, -LARGEST_LOGIT), 0.0)
        )
    chosen = Variable(outgoing[row - 1])
    with k.loop(0, count) as earlier, k.when((ids[row - 1] + earlier * 4).load(I32).equals(token)):
        chosen.value = outgoing[row - 1] + earlier * (4 * rank)
    before = (slots[row].load(I32) > 0).choose(chosen.value, first[row - 1])
    with k.loop(0, 4 * rank, _LINE) as offset:
        (query + offset).store((before + offset).load(vec(F32)))
        with k.when(gate.address > 0):
            (query + offset).store((query + offset).load(vec(F32)) * (gate[row] + offset).load(vec(F32)))
    with k.loop(0, count) as candidate:
        score = _dot(k, query, incoming[row] + candidate * (4 * rank), rank)
        if adds_logits:
            score += (logits[row] + candidate * 4).load(F32)
        (out[index] + (ids[row] + candidate * 4).load(I32).to(I64) * 4).store(score)
