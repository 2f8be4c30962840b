"""Layers of real sizes, which keep a whole card busy. A race between programs needs that load to show.

On the CPU the same tests run on small layers, which checks the tests themselves. The PTX executor finds races by rule,
so it needs only a few replays. It runs the products at their real sizes, and the layers at the small ones.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import Experts, Normed, Routing
from longdraft.runtime.models.synthetic import synthetic
from tests.support import tiny
from tests.support.backends import FAST, HAS_CARD, batch_of, make_backend, rows_of, same_bits
from tests.support.by_hand import Driver
from tests.support.runs import SAMPLED, WatchedRunner, all_logits, drafted, generate, random_prompt

STEP_SIZES = (64, 64), (16, 16), (1, 16)  # live rows, and the captured width
_SMALL = {"width": 256, "hidden": 256, "expert_hidden": 256, "heads": 8, "vocabulary": 300, "q_rank": 256}
_SMALL |= {"kv_heads": 1, "group_rank": 32, "index_heads": 2, "key_heads": 1, "value_heads": 2}
_CUT_DOWN = {
    "llama-2-7b": {"layers": 2},
    "qwen3.6-35b-a3b": {"layers": 2, "interval": 2, "experts": 32, "mtp": False},
    "deepseek-v4-flash": {"layers": 2, "ratios": (4, 128), "experts": 8, "hashed": 1, "vocabulary": 32000},
    "gemma-4-26b-a4b": {"layers": 2, "interval": 2, "experts": 16, "vocabulary": 32000},
    "gpt-oss-20b": {"layers": 2, "experts": 8, "vocabulary": 32000},
    "glm-4.7-flash": {"layers": 2, "experts": 8, "vocabulary": 32000},
}


@pytest.fixture(params=FAST)
def device(request):
    return make_backend(request.param)


def replays(device):
    return 2 if device.name == "cuda" and not HAS_CARD else 1000


def replayed(device, live, width, columns, op):
    """Capture `op(batch, source, out)` for two inputs in a row, and check that every replay gives the same bits.

    The two share their scratch buffers. So a program that reads one too early finds the other input's numbers, or NaN.
    Return the first input and its result.
    """
    inputs = torch.from_numpy(np.random.default_rng(1).standard_normal((2, 64, columns[0]), np.float32))
    scale, batch = device.constant(torch.ones(columns[0])), batch_of(device, 0, live, width)
    calls = [(Normed(rows_of(device, x, 64), scale, 0.1), device.rows(64, columns[1])) for x in inputs]

    def step():
        for source, out in calls:
            op(batch, source, out)

    def results():
        for buffer in (*device.workspace.buffers.values(), *(out for _, out in calls)):
            if buffer.is_floating_point():
                buffer.fill_(torch.nan)
        replay()
        return torch.stack([out[:live] for _, out in calls])

    replay, differing = device.capture(step), device.zeros(1, dtype=torch.int64)
    first = results()
    for _ in range(replays(device)):
        differing += (results().view(torch.int32) != first.view(torch.int32)).any()
    assert differing.item() == 0, f"of {replays(device)} replays of {live} rows"
    assert first.isfinite().all()
    return inputs[0], first[0].cpu()


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K", "MXFP4"])
def test_a_product_replayed_a_thousand_times_has_the_same_bits(device, type_name, tmp_path):
    rng, (rows, columns) = np.random.default_rng(0), (11008, 4096) if device.name == "cuda" else (48, 256)
    stored = tiny.stored_matrix(tmp_path, type_name, tiny.random_matrix(rng, type_name, rows, columns))
    weight = device.load(stored)

    def product(batch, source, out):
        device.ops.linear(batch, source, [(weight, out)])

    (x, wide), *steps = (replayed(device, *size, (columns, rows), product) for size in STEP_SIZES)
    exact = torch.nn.functional.rms_norm(x, [columns], eps=0.1) @ torch.from_numpy(stored.read_floats()).T
    assert (wide - exact).norm() / exact.norm() < 0.015
    assert all(same_bits(result, wide[: len(result)]) for _, result in steps)


def test_experts_replayed_a_thousand_times_have_the_same_bits(device, tmp_path):
    rng, (width, hidden) = np.random.default_rng(0), (2048, 512) if device.name == "cuda" else (256, 256)
    shapes = {"gate": ("Q4_K", hidden, width), "up": ("Q4_K", hidden, width), "down": ("Q6_K", width, hidden)}
    stacks = {
        name: (kind, tiny.random_matrix(rng, kind, 24 * rows, columns).reshape(24, rows, -1))
        for name, (kind, rows, columns) in shapes.items()
    }
    experts = Experts(*map(device.load, tiny.saved(tmp_path / "experts.gguf", {}, stacks).tensors.values()))
    used = 8 if device.name == "cuda" else 1
    routing = Routing(device.rows(64, used).view(torch.int32), rows_of(device, rng.random((64, used)), 64))
    routing.experts.copy_(torch.from_numpy(rng.random((64, 24)).argsort(1)[:, :used]))

    def mixture(batch, source, out):
        device.ops.experts(batch, source, routing, experts, out, False)

    (_, wide), *steps = (replayed(device, *size, (width, width), mixture) for size in STEP_SIZES)
    assert all(same_bits(result, wide[: len(result)]) for _, result in steps)


@pytest.mark.parametrize("name", _CUT_DOWN)
def test_a_few_real_layers_are_right_keep_the_promise_and_repeat_exactly(device, name, tmp_path):
    sizes, matrix_type = synthetic.REAL[name]
    is_real = device.name == "cuda" and HAS_CARD
    sizes = replace(sizes, **_CUT_DOWN[name] | ({} if is_real else _SMALL))
    file = ModelFile.open(synthetic.write_model(tmp_path / "m.gguf", sizes, matrix_type))
    runner, prompt = WatchedRunner(file, device, 4096), random_prompt(2600 if is_real else 300)

    got, exact = (all_logits(each, prompt[:32]) for each in (runner, WatchedRunner(file, make_backend("reference"))))
    assert ((got - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.05  # a near tie may choose another expert

    plain = generate(WatchedRunner(file, device, 4096, chunk=16, graphs=False), prompt, SAMPLED, 40)
    drafted(runner, prompt, SAMPLED, plain, [(15, 15), (7, 2), (0, 0), (3, 0), (1, 1)])

    first = None
    for _ in range(max(replays(device) // 20, 2)):
        driver = Driver(runner)
        driver.read(prompt[:40])
        driver.verify(prompt[40:48], 1)
        first = runner.seen[47] if first is None else first
        assert same_bits(runner.seen[47], first)
