"""Hyper-connections. The 4 × 4 matrix that mixes the streams is one vector."""

from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import exp, sigmoid, sqrt
from longdraft.runtime.backends.ops import SMALLEST_MATCH
from longdraft.runtime.backends.sizes import STREAMS

_LINE = 4 * LANES


def merge_streams(k: Kernel) -> None:
    live = BatchTable(k).live
    (width,), x, out = k.words(1), k.matrix(), k.matrix()
    mixes, (base, scale), eps = k.matrix(), k.words(2), k.number()
    row, shares = k.tile(live), k.variable(vec(F32), 1 / STREAMS)
    with k.when(base > 0):
        shares.value = sigmoid(k, mixes[row].load(vec(F32)) * scale.load(F32) + base.load(vec(F32))) + eps
    with k.loop(0, width * 4, _LINE) as offset:
        total = k.constant(vec(F32))
        for stream in range(STREAMS):
            total = k.fma((x[row] + width * (4 * stream) + offset).load(vec(F32)), shares.value[stream], total)
        (out[row] + offset).store(total)


def spread_streams(k: Kernel) -> None:
    live = BatchTable(k).live
    (width,), y, x = k.words(1), k.matrix(), k.matrix()
    mixes, (base, scale), eps, (rounds,) = k.matrix(), k.words(2), k.number(), k.words(1)
    row = k.tile(live)

    def scaled(part: int) -> Value:
        mix, bias = ((address + 4 * STREAMS * part).load(vec(F32)) for address in (mixes[row], base))
        return mix * (scale + 4 * part).load(F32) + bias

    post, matrix = sigmoid(k, scaled(1)) * 2.0, _balanced(k, scaled(2), eps, rounds)
    with k.loop(0, width * 4, _LINE) as offset:
        places = [x[row] + width * (4 * stream) + offset for stream in range(STREAMS)]
        old, result = [place.load(vec(F32)) for place in places], (y[row] + offset).load(vec(F32))
        for target, place in enumerate(places):
            total = result * post[target]
            for source, values in enumerate(old):
                total = k.fma(values, matrix[source * STREAMS + target], total)
            place.store(total)


def sum_gated_streams(k: Kernel) -> None:
    live = BatchTable(k).live
    (width,), x, gates, out = k.words(1), k.matrix(), k.matrix(), k.matrix()
    row = k.tile(live)
    with k.loop(0, width * 4, _LINE) as offset:
        total = k.constant(vec(F32))
        for stream in range(STREAMS):
            values, gate = ((each[row] + width * (4 * stream) + offset).load(vec(F32)) for each in (x, gates))
            total = k.fma(values, sigmoid(k, gate), total)
        (out[row] + offset).store(total)


def add_to_streams(k: Kernel) -> None:
    live = BatchTable(k).live
    (width,), y, weights, x = k.words(1), k.matrix(), k.matrix(), k.matrix()
    row = k.tile(live)
    shares = sigmoid(k, weights[row].load(vec(F32))) * 2.0
    with k.loop(0, width * 4, _LINE) as offset:
        result = (y[row] + offset).load(vec(F32))
        for stream in range(STREAMS):
            place = x[row] + width * (4 * stream) + offset
            place.store(k.fma(result, shares[stream], place.load(vec(F32))))


def gate_by_match(k: Kernel) -> None:
    live = BatchTable(k).live
    (width,) = k.words(1)
    keys, queries, y, out = (k.matrix() for _ in range(4))
    tile = k.tile(live * STREAMS)
    row, start = tile // STREAMS, tile % STREAMS * width * 4
    products = k.variable(vec(F32))
    with k.loop(start, start + width * 4, _LINE) as offset:
        key, query = ((each[row] + offset).load(vec(F32)) for each in (keys, queries))
        products.value = k.fma(key, query, products.value)
    match = products.value.sum() / sqrt(k, width.to(F32))
    root = sqrt(k, match.at_least(0.0 - match).at_least(SMALLEST_MATCH))
    gate = sigmoid(k, (match < 0.0).choose(0.0 - root, match.equals(0.0).choose(0.0, root)))
    with k.loop(0, width * 4, _LINE) as offset:
        (out[row] + start + offset).store((y[row] + offset).load(vec(F32)) * gate)


def _balanced(k: Kernel, logits: Value, eps: Value, rounds: Value) -> Value:
    """Sinkhorn's iteration, from a softmax of each row."""
    in_a_row, in_a_column = 1, STREAMS  # lanes between neighbours

    def sums(x: Value, step: int) -> Value:
        x += x.pick([lane ^ step for lane in range(LANES)])
        return x + x.pick([lane ^ 2 * step for lane in range(LANES)])

    peaks = logits.at_least(logits.pick([lane ^ 1 for lane in range(LANES)]))
    weights = exp(k, logits - peaks.at_least(peaks.pick([lane ^ 2 for lane in range(LANES)])))
    matrix = Variable(weights / sums(weights, in_a_row) + eps)
    with k.loop(0, rounds) as done:
        with k.when(done > 0):
            matrix.value /= sums(matrix.value, in_a_row) + eps
        matrix.value /= sums(matrix.value, in_a_column) + eps
    return matrix.value
