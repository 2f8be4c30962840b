"""Routing and expert products on every form of the kernels, against the reference."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from longdraft.runtime.backends.ops import Experts, Normed, Routing, RoutingRule
from tests.support import tiny
from tests.support.backends import QUICK_KERNELS, batch_of, make_backend, rows_of, same_bits

pytestmark = [pytest.mark.parametrize("kernels", QUICK_KERNELS), pytest.mark.filterwarnings("ignore:overflow")]


def route(backend, logits, used, rule=RoutingRule(), ids=None):  # noqa: B008
    out = Routing(backend.rows(16, used).view(torch.int32), backend.rows(16, used))
    backend.ops.route(batch_of(backend, 1, len(logits), ids=ids), rows_of(backend, logits), rule, out)
    return out.experts[: len(logits)].tolist(), out.weights[: len(logits)].cpu()


def expected_routing(logits, used, softmax, normalized, bias, table):
    """The definition in `RoutingRule`, in float64, with a scale of 1.5."""
    logits = logits.double()
    scores = logits.softmax(1) if softmax else torch.nn.functional.softplus(logits, threshold=99).sqrt()
    ranks = scores if bias is None else scores + bias
    chosen = ranks.argsort(dim=1, descending=True, stable=True)[:, :used] if table is None else table
    weights = scores.gather(1, chosen)
    return chosen.tolist(), (1.5 * weights / (weights.sum(1, keepdim=True) if normalized else 1)).float()


@pytest.mark.parametrize("choice", ["by score", "with a bias", "by a table"])
def test_every_routing_rule_means_the_same_on_every_back_end(kernels, choice):
    logits = torch.randn(4, 37, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [9], [2], [1]])
    logits[2], logits[3] = logits[2].round(), logits[3] - 12  # ties, and scores near zero
    logits[1, 3] = 120  # the table names it second, where a softmax that starts from the first would overflow
    table, tokens = torch.arange(15) * 7 % 37 // 2, [2, 0, 1, 2]
    bias = torch.arange(37) % 5 / 16 + torch.arange(37) / 2**12 if choice == "with a bias" else None
    listed = table.view(3, 5)[tokens] if choice == "by a table" else None
    for backend, softmax, normalized in itertools.product(
        map(make_backend, (kernels, "reference")), (True, False), (True, False)
    ):
        rule = RoutingRule(
            "softmax" if softmax else "sqrt_softplus", normalized, 1.5, None if bias is None else backend.constant(bias)
        )
        if listed is not None:
            rule = replace(rule, table=backend.constant(table.int()))
        chosen, weights = route(backend, logits, 5, rule, tokens)
        expected, exact = expected_routing(logits, 5, softmax, normalized, bias, listed)
        assert chosen == expected, rule
        torch.testing.assert_close(weights, exact, rtol=1e-3, atol=1e-7)


def test_ties_go_to_the_lower_expert_and_a_nan_stays_in_range(kernels):
    logits = torch.zeros(2, 40)
    logits[0, [35, 3, 19]], logits[1] = 1, math.nan
    chosen, weights = route(make_backend(kernels), logits, 4)
    assert chosen == [[3, 19, 35, 0], [0, 1, 2, 3]] and weights[1].isnan().all()


@pytest.mark.parametrize(
    ("types", "width", "hidden", "biased"),
    [
        ("F32 F16 F32", 40, 21, False),
        ("Q4_K Q8_0 MXFP4", 256, 96, False),
        ("F16 F16 F32", 40, 70, True),
        ("Q4_0 Q4_0 Q8_0", 1280, 32, True),  # a card splits the sums of gate and up
        ("Q8_0 Q8_0 Q4_0", 32, 2304, True),  # a card splits the sum of down, and gives the SwiGLU its own launch
    ],
)
def test_experts_are_right_at_any_width_and_the_unchosen_are_not_read(kernels, types, width, hidden, biased, tmp_path):
    rng, stacks = np.random.default_rng(0), []
    for index, (name, shape) in enumerate(zip(types.split(), [(hidden, width)] * 2 + [(width, hidden)], strict=True)):
        data = tiny.random_matrix(rng, name, 4 * shape[0], shape[1]).reshape(4, shape[0], -1)
        data[1] = 0xFF  # NaN
        stacks.append(tiny.saved(tmp_path / f"{index}.gguf", {}, {"w": (name, data)}).tensors["w"])
    count = 70
    x, weights = (torch.from_numpy(rng.normal(0, 1, (count, n))).float() for n in (width, 2))
    chosen = torch.from_numpy(np.stack([np.full(count, 3), rng.choice([0, 2, 3], count)], 1)).int()

    biases = [torch.from_numpy(rng.normal(0, 1, stack.shape[:2])).float() for stack in stacks]

    def on(backend, biased=biased):
        loaded = list(map(backend.load, stacks))
        if biased:
            loaded = [
                replace(stack, bias=rows_of(backend, bias, 4)) for stack, bias in zip(loaded, biases, strict=True)
            ]
        experts = Experts(*loaded, limit=1.5)

        def mixed(rows, span_width):
            batch, out = batch_of(backend, 0, len(x[rows]), span_width), rows_of(backend, x[rows], span_width)
            routing = Routing(
                backend.rows(span_width, 2).view(torch.int32), rows_of(backend, weights[rows], span_width)
            )
            routing.experts[: len(x[rows])] = chosen[rows]
            backend.ops.experts(
                batch, Normed(out, backend.constant(torch.ones(width)), 0.1), routing, experts, out, True
            )
            assert not out[len(x[rows]) :].any(), "a padding row was written"
            return out[: len(x[rows])].cpu()

        return mixed

    mixed = on(make_backend(kernels))
    wide, exact = mixed(slice(None), 80), on(make_backend("reference"))(slice(None), 80)
    assert (wide - exact).norm() / (exact - x).norm() < (0.03 if "Q" in types else 1e-3)
    for rows in (slice(0, 1), slice(5, 12)):
        assert same_bits(mixed(rows, 16), wide[rows])
    if biased:
        assert (on(make_backend("reference"), False)(slice(None), 80) - exact).norm() > 0.3 * (exact - x).norm()


def test_each_matrix_of_a_grouped_product_has_its_own_input_and_bias(kernels, tmp_path):
    rng, count, rows, columns = np.random.default_rng(1), 3, 80, 1280
    data = tiny.random_matrix(rng, "Q8_0", count * rows, columns).reshape(count, rows, -1)
    stored = tiny.saved(tmp_path / "stack.gguf", {}, {"w": ("Q8_0", data)}).tensors["w"]
    x, bias = (torch.from_numpy(rng.normal(0, 1, shape)).float() for shape in [(18, count * columns), (count, rows)])
    exact = torch.einsum("tgc,grc->tgr", x.view(-1, count, columns), torch.from_numpy(stored.read_floats())) + bias

    def product(backend, live, width):
        stack, out = (
            replace(backend.load(stored), bias=rows_of(backend, bias, count)),
            backend.rows(width, count * rows),
        )
        backend.ops.linear_groups(batch_of(backend, 0, live, width), rows_of(backend, x[:live], width), stack, out)
        return out[:live].cpu()

    backend = make_backend(kernels)
    wide = product(backend, 18, 32)
    torch.testing.assert_close(product(make_backend("reference"), 18, 32), exact.flatten(1), rtol=0, atol=1e-4)
    torch.testing.assert_close(wide, exact.flatten(1), rtol=0, atol=0.05)
    assert same_bits(product(backend, 2, 16), wide[:2])
