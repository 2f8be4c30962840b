"""Quantized experts give the same bits on the CPU and on a card."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from longdraft.gguf_loader.blocks import BLOCK_TYPES
from longdraft.runtime.backends.ops import Experts, Normed, Plain, Routing
from tests.support import tiny
from tests.support.backends import batch_of, make_backend, rows_of, same_bits

pytestmark = pytest.mark.gpu

COUNT, USED = 3, 2
GPT_OSS = {"activation": "swiglu_oai", "limit": 7, "biased": True}
STEPS = {1: 16, 4: 16, 16: 16, 300: 320}  # the width of the step, by its live rows


def assert_equal_bits(folder, types, width, hidden, rows, activation="silu", limit=np.inf, biased=False, normed=True):
    rng, stacks = np.random.default_rng(0), []
    for index, (name, shape) in enumerate(zip(types, [(hidden, width)] * 2 + [(width, hidden)], strict=True)):
        data = tiny.random_matrix(rng, name, COUNT * shape[0], shape[1], 2 * shape[1] ** -0.5)
        saved = tiny.saved(folder / f"{index}.gguf", {}, {"w": (name, data.reshape(COUNT, shape[0], -1))})
        stacks.append(saved.tensors["w"])
    x = rng.normal(0, 1, (max(rows), width)) * rng.lognormal(0, 1.5, (max(rows), 1))
    x[:, 7] *= 40  # real activations have outliers
    x[-1, :256] = 0 if width > 256 else x[-1, :256]
    x, weights, scale = (torch.tensor(each).float() for each in (x, rng.random((len(x), USED)), rng.random(width)))
    chosen = torch.tensor(np.array([rng.permutation(COUNT)[:USED] for _ in x])).int()
    biases = [torch.tensor(rng.normal(0, 1, stack.shape[:2])).float() for stack in stacks]

    def results(backend):
        loaded = list(map(backend.load, stacks))
        if biased:
            loaded = [replace(x, bias=rows_of(backend, bias, COUNT)) for x, bias in zip(loaded, biases, strict=True)]
        gate, up, down = loaded
        experts = Experts(up if activation == "relu" else gate, up, down, limit=limit, activation=activation)
        for live in rows:
            step = STEPS[live]
            source, out = (rows_of(backend, x[-live:], step) for _ in range(2))
            routing = Routing(backend.rows(step, USED).view(torch.int32), rows_of(backend, weights[-live:], step))
            routing.experts[:live] = chosen[-live:]
            source = Normed(source, backend.constant(scale), 1e-6) if normed else Plain(source)
            backend.ops.experts(batch_of(backend, 0, live, step), source, routing, experts, out, normed)
            yield out[:live].cpu()

    for on_cpu, on_card in zip(results(make_backend("cpu")), results(make_backend("cuda")), strict=True):
        assert on_cpu.isfinite().all() and (on_cpu != x[-len(on_cpu) :]).any(1).all()
        assert same_bits(on_card, on_cpu), f"{len(on_cpu)} rows differ by up to {(on_card - on_cpu).abs().max()}"


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_each_type_at_the_widths_of_qwen3_6(name, tmp_path):
    assert_equal_bits(tmp_path, [name] * 3, 2048, 512, STEPS)


@pytest.mark.parametrize(
    ("types", "width", "hidden", "options"),
    [
        pytest.param("MXFP4 MXFP4 MXFP4", 2880, 2880, GPT_OSS, id="gpt-oss"),
        pytest.param("IQ2_XXS IQ2_XXS Q2_K", 4096, 2048, {"limit": 10}, id="deepseek-v4"),
        pytest.param("Q4_K Q4_K Q5_1", 2816, 704, {"activation": "gelu"}, id="gemma-4"),
        pytest.param("Q5_0 Q5_0 Q8_0", 2688, 1856, {"activation": "relu", "normed": False}, id="nemotron"),
    ],
)
def test_the_widths_and_activations_of_other_models(types, width, hidden, options, tmp_path):
    assert_equal_bits(tmp_path, types.split(), width, hidden, STEPS, **options)


@pytest.mark.parametrize(
    ("types", "hidden", "options"),
    [
        ("Q4_K Q4_K Q6_K", 256, {}),
        ("MXFP4 MXFP4 MXFP4", 96, {"activation": "swiglu_oai", "limit": 1.5, "biased": True}),
        ("IQ2_XXS IQ3_S Q5_1", 160, {"activation": "gelu"}),
        ("Q8_0 Q8_0 Q2_K", 256, {"activation": "relu", "normed": False}),
    ],
)
def test_small_mixtures(types, hidden, options, tmp_path):
    assert_equal_bits(tmp_path, types.split(), 512, hidden, STEPS, **options)
