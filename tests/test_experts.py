"""Routing and expert products on every form of the kernels, against the reference."""

import math

import numpy as np
import pytest
import torch

from runtime.backends.ops import Experts, Normed, Routing, RoutingRule
from tests import tiny
from tests.backends import QUICK_KERNELS, make_backend, rows_of, same_bits, span_of

pytestmark = [pytest.mark.parametrize("kernels", QUICK_KERNELS), pytest.mark.filterwarnings("ignore:overflow")]


def route(backend, logits, used, rule=RoutingRule()):  # noqa: B008
    out = Routing(backend.rows(16, used).view(torch.int32), backend.rows(16, used))
    backend.ops.route(span_of(backend, 1, len(logits)), rows_of(backend, logits), rule, out)
    return out.experts[: len(logits)].tolist(), out.weights[: len(logits)].cpu()


@pytest.mark.parametrize("kind", ["softmax", "biased", "hashed"])
def test_routing_agrees_with_the_reference(kernels, kind):
    logits = torch.randn(4, 37, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [9], [2], [1]])
    logits[2], logits[3] = logits[2].round(), logits[3] - 12  # ties, and scores near zero

    def routed(backend):
        table = [backend.constant(np.int32(x)) for x in (np.arange(15) * 7 % 37 // 2, [9, 2, 0, 1, 2])]
        rules = {
            "softmax": RoutingRule(),
            "biased": RoutingRule(False, True, 1.5, bias=backend.constant(torch.arange(37) % 3 / 4)),
            "hashed": RoutingRule(False, False, 2, table=tuple(table)),
        }
        return route(backend, logits, 5, rules[kind])

    (chosen, weights), (expected, exact) = routed(make_backend(kernels)), routed(make_backend("reference"))
    assert chosen == expected
    torch.testing.assert_close(weights, exact, rtol=1e-3, atol=1e-7)


def test_ties_go_to_the_lower_expert_and_a_nan_stays_in_range(kernels):
    logits = torch.zeros(2, 40)
    logits[0, [35, 3, 19]], logits[1] = 1, math.nan
    chosen, weights = route(make_backend(kernels), logits, 4)
    assert chosen == [[3, 19, 35, 0], [0, 1, 2, 3]] and weights[1].isnan().all()


@pytest.mark.parametrize(("types", "width", "hidden"), [("F32 F16 F32", 40, 21), ("Q4_K Q8_0 MXFP4", 256, 96)])
def test_experts_are_right_at_any_width_and_the_unchosen_are_not_read(kernels, types, width, hidden, tmp_path):
    rng, stacks = np.random.default_rng(0), []
    for index, (name, shape) in enumerate(zip(types.split(), [(hidden, width)] * 2 + [(width, hidden)], strict=True)):
        data = tiny.random_matrix(rng, name, 4 * shape[0], shape[1]).reshape(4, shape[0], -1)
        data[1] = 0xFF  # NaN
        stacks.append(tiny.saved(tmp_path / f"{index}.gguf", {}, {"w": (name, data)}).tensors["w"])
    count = 18 if "interpreted" in kernels else 70
    x, weights = (torch.from_numpy(rng.normal(0, 1, (count, n))).float() for n in (width, 2))
    chosen = torch.from_numpy(np.stack([np.full(count, 3), rng.choice([0, 2, 3], count)], 1)).int()

    def on(backend):
        experts = Experts(*map(backend.load, stacks), limit=1.5)

        def mixed(rows, span_width):
            span, out = span_of(backend, 0, len(x[rows]), span_width), rows_of(backend, x[rows], span_width)
            routing = Routing(
                backend.rows(span_width, 2).view(torch.int32), rows_of(backend, weights[rows], span_width)
            )
            routing.experts[: len(x[rows])] = chosen[rows]
            backend.ops.experts(
                span, Normed(out, backend.constant(torch.ones(width)), 0.1), routing, experts, out, True
            )
            assert not out[len(x[rows]) :].any(), "a padding row was written"
            return out[: len(x[rows])].cpu()

        return mixed

    mixed = on(make_backend(kernels))
    wide, exact = mixed(slice(None), 80), on(make_backend("reference"))(slice(None), 80)
    assert (wide - exact).norm() / (exact - x).norm() < (0.03 if "Q" in types else 1e-3)
    for rows in (slice(0, 1), slice(5, 12)):
        assert same_bits(mixed(rows, 16), wide[rows])
