"""Each cache type on every form of the kernels, and the promise with exact first and latest tokens."""

import math
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from longdraft.runtime.backends.cache_types import CACHE_TYPES, FIRST_EXACT
from longdraft.runtime.backends.ops import AttentionMask
from longdraft.runtime.backends.reference.attention import rounded
from longdraft.runtime.generation.events import Finished, Token
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler
from longdraft.runtime.models.dry_run import Requirements
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.footprint import state_bytes
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.request import Request
from tests.runtime.backends.test_attention import NAMES, Layer, random_inputs
from tests.support import lines, tiny
from tests.support.backends import FAST, cache_types, make_backend, same_bits
from tests.support.runs import NOISY, SAMPLED, ScriptedDrafter, WatchedRunner, generate, random_prompt

# Each type that has no test in `test_attention.py` is the keys' once, and the values' once.
PAIRS = [
    "turbo3 turbo4",
    "turbo4 turbo3",
    "bf16 q5_1",
    "q5_1 f8_e4m3",
    "f8_e4m3 iq4_nl",
    "iq4_nl q5_0",
    "q5_0 q4_1",
    "q4_1 bf16",
]


@pytest.fixture(
    params=[name for name in NAMES if name != "portable"] + [pytest.param("portable", marks=pytest.mark.slow)]
)
def kernels(request):
    return request.param


def assert_near(got, exact):
    """A number that lies on a threshold may get another code, so a few outputs can be further off."""
    errors = (got - exact).abs()
    assert errors.quantile(0.9) < 3e-3 and errors.max() < 0.1


@pytest.mark.parametrize(
    ("types", "head_size"),
    [
        *((pair, 64) for pair in PAIRS),
        *(pytest.param(PAIRS[size // 32 % 2], size, marks=pytest.mark.slow) for size in (96, 128, 256, 512)),
    ],
)
def test_attention_agrees_with_the_reference(kernels, types, head_size):
    inputs = random_inputs(20, 2, 1, head_size)
    layer, reference = (Layer(make_backend(name), 1, head_size, types) for name in (kernels, "reference"))
    whole = layer(inputs, 0, 20)
    assert_near(whole, reference(inputs, 0, 20))
    assert same_bits(layer(inputs, 17, 19), whole[17:19])
    inputs[2][18, 5] = math.inf
    faulty = layer(inputs, 17, 19)
    assert same_bits(faulty[0], whole[17]) and faulty[1].isnan().all()


@pytest.mark.parametrize("name", ["bf16", "f8_e4m3"])
def test_a_float_type_rounds_as_torch_does(kernels, name):
    """All the values are within float16's range, since a card multiplies in that type."""
    ties = [1 + 2**-4, 1 + 3 * 2**-4, 1 + 2**-8, 1 + 3 * 2**-8, 2**-10, 3 * 2**-10, 2**-6 - 2**-11]
    values = torch.cat([torch.tensor([*ties, 0, -460, 1e4, -1e-4, 0.3]), torch.linspace(-3, 3, 52) ** 3])[None]
    types = next(pair for pair in PAIRS if pair.endswith(name))
    stored = Layer(make_backend(kernels), 1, 64, types)([values * 0, values * 0, values], 0, 1)
    assert torch.equal(stored, rounded(values, CACHE_TYPES[name]))


@pytest.mark.parametrize(("name", "error"), [("turbo3", 0.0345), ("turbo4", 0.0095)])
def test_a_turbo_type_has_lloyd_maxs_error_and_keeps_the_norm(name, error):
    heads = torch.randn(500, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 2, 500)[:, None]
    back = rounded(heads, CACHE_TYPES[name])
    assert ((back - heads).square().sum(1) / heads.square().sum(1)).mean() == pytest.approx(error, rel=0.06)
    torch.testing.assert_close(back.norm(dim=1), heads.norm(dim=1), rtol=1e-3, atol=0)


def test_a_constant_head_survives_the_rotation():
    ones = torch.ones(1, 64)
    assert (Layer(make_backend("reference"), 1, 64, "turbo3")([ones, ones, ones], 0, 1) - 1).norm() < 0.3 * 8


@pytest.mark.parametrize("mask", [AttentionMask(), pytest.param(AttentionMask(50), marks=pytest.mark.slow)], ids=str)
def test_exact_copies_are_chosen_by_the_two_positions_alone(kernels, mask):
    inputs, tail = random_inputs(270, 1, 1, 64), 24

    def layer(name, types=PAIRS[0], tail=tail):
        return Layer(make_backend(name), 1, 64, types, tail=tail, mask=mask)

    whole = layer(kernels)(inputs, 0, 270)
    assert_near(whole, layer("reference")(inputs, 0, 270))
    errors = (whole - layer("reference", "f32", 0)(inputs, 0, 270)).abs().amax(1)
    assert errors[: FIRST_EXACT + tail].max() < 5e-3 < errors[FIRST_EXACT + tail + 4 :].min()
    stepped, cuts = layer(kernels), [0, 3, 70, 71, 250, 258, 270]
    for first, end in zip(cuts, cuts[1:], strict=False):
        stepped([-x for x in inputs], first, min(first + 15, 270))  # a rejected draft
        assert same_bits(stepped(inputs, first, end), whole[first:end])


def model_of(folder, architecture):
    return tiny.model(folder, architecture, ("Q8_0",), head_size=64, heads=2, kv_heads=1)


@pytest.mark.parametrize("backend_name", FAST)
@pytest.mark.parametrize(
    ("architecture", "types"),
    [*((name, pair) for name in ("qwen3", "qwen35") for pair in PAIRS), ("gpt-oss", PAIRS[0]), ("gemma4", PAIRS[0])],
)
def test_no_speed_setting_or_reused_prefix_changes_a_bit(architecture, types, backend_name, tmp_path):
    """The runs are over four times as long as the exact tail."""
    file, backend, prompt = model_of(tmp_path, architecture), make_backend(backend_name), random_prompt(330)

    def fresh(ids, count):
        return generate(WatchedRunner(file, backend, 1024, types, chunk=16, graphs=False), ids, SAMPLED, count)

    plain = fresh(prompt, 200)
    runner = WatchedRunner(file, backend, 1024, types, cuts=[1], chunk=300, slots=2, snapshots=3, spare_pages=4)
    scheduler, drafter = Scheduler(runner), ScriptedDrafter(prompt + plain.tokens, [(15, 3), (7, 0), (9, 9)])
    drafted = generate(runner, prompt, SAMPLED, 200, drafter, scheduler=scheduler)
    drafted.assert_same_as(plain)
    assert 0 < drafted.finished.stats.accepted < drafted.finished.stats.drafted
    for later in ([*prompt, *plain.tokens[:-1], 7], [*prompt, 7, 8]):  # it goes on, and then it is rewound
        again = generate(runner, later, SAMPLED, 9, scheduler=scheduler)
        assert again.finished.stats.reused_tokens >= len(later) - 16
        again.assert_same_as(fresh(later, 9))


@pytest.mark.parametrize(("name", "bits"), [("turbo3", 3.5), ("turbo4", 4.5)])
def test_the_exact_copies_count_in_the_bits_of_a_value(name, bits, tmp_path):
    model = Model.read(tiny.model(tmp_path, "qwen3", layers=1, head_size=128, rope_dims=128, kv_heads=1))
    needs = Requirements.of(unit.needs for unit in model.units)
    total = state_bytes(needs, EngineSettings(8192, cache_types=cache_types(name)), "cpu")
    assert bits - 0.1 < total * 8 / (8192 * 2 * 128) < bits


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
@pytest.mark.parametrize("types", PAIRS)
def test_a_resumed_run_equals_an_unbroken_one(architecture, types, result, tmp_path):
    key_type, value_type = types.split()
    line = "-m", model_of(tmp_path, architecture).path, "--backend", "cpu", "-ctk", key_type, "-ctv", value_type
    line = *line, "-p", lines.TEXT, "-s", 1, *lines.NOISY
    result(*line, "-n", 150, "--save", tmp_path / "run")
    resumed = result("resume", tmp_path / "run", "-n", 200, "-ub", 7)
    assert resumed["stats"]["reused_tokens"] > 400
    assert resumed["tokens"] == result(*line, "-n", len(resumed["tokens"]), "--spec-type", "none")["tokens"]


def test_the_flags_choose_the_types_and_the_tail_and_a_saved_run_keeps_them(result, longdraft, tmp_path):
    line = "-m", model_of(tmp_path, "qwen3").path, "--backend", "cpu", "-p", lines.TEXT, "-s", 1, "-n", 60, *lines.NOISY
    named = result(*line, "--kv-cache-dtype", "turboquant_k3v4_nc", "--save", tmp_path / "run")
    own = "-ctk", "turbo3", "-ctv", "turbo4"
    assert "nearest types here: -ctk turbo3 -ctv turbo4" in named["stderr"]
    assert named["tokens"] == result(*line, *own)["tokens"] != result(*line, *own, "--kv-tail-tokens", 0)["tokens"]
    code, _, err = longdraft("resume", tmp_path / "run", "-n", 70, "--kv-tail-tokens", 64)
    assert code == 2 and "Another cache type would change its text" in err
    assert "no effect without a quantized" in result(*line, "--kv-tail-tokens", 64)["stderr"]


@pytest.mark.parametrize("backend_name", FAST)
@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
@pytest.mark.parametrize("types", PAIRS)
def test_forks_that_share_their_steps_equal_runs_alone(architecture, types, backend_name, tmp_path):
    file, backend, prompt = model_of(tmp_path, architecture), make_backend(backend_name), random_prompt(520)
    alone = WatchedRunner(file, backend, 1024, types)
    scheduler = Scheduler(WatchedRunner(file, backend, 1024, types, chunk=100, slots=3, snapshots=3, spare_pages=6))
    samplings, tokens, reused = [replace(NOISY, seed=seed) for seed in range(3)], defaultdict(list), []
    for number, sampling in enumerate(samplings):
        scheduler.submit(number, RequestState(Generation(Request(prompt, sampling, 20), 1024, b"<%d>".__mod__)))
    while len(reused) < len(samplings):
        for number, event in scheduler.step():
            if isinstance(event, Token):
                tokens[number].append(event.id)
            elif isinstance(event, Finished):
                reused.append(event.stats.reused_tokens)
    assert sorted(reused)[1] > 500
    assert [tokens[number] for number in range(3)] == [generate(alone, prompt, each, 20).tokens for each in samplings]
