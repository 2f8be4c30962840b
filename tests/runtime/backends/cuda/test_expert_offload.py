"""Whole runs give the same logits wherever their experts are computed."""

from collections import Counter

import numpy as np
import pytest

from benchmarks.speed.expert_offload import measure
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.cuda import device
from longdraft.runtime.backends.cuda.expert_choice import ExpertChoice
from longdraft.runtime.backends.cuda.expert_offload import ExpertOffload
from longdraft.runtime.doctor.cases import Case, portable_cases
from longdraft.runtime.doctor.kernels import check_kernels
from longdraft.runtime.models.model import ARCHITECTURES, Model
from longdraft.runtime.models.synthetic.synthetic import write_model
from longdraft.runtime.planning.devices import Device
from tests.support import tiny
from tests.support.backends import HAS_CARD, make_backend
from tests.support.runs import SAMPLED, WatchedRunner, drafted, generate, random_prompt
from tests.support.traffic import Client, Traffic

pytestmark = pytest.mark.gpu

PROMPT, COUNT = random_prompt(40), 14
CACHED, STREAMED, BOTH = (3, False), (0, True), (3, True)
only_in_the_executor = pytest.mark.skipif(HAS_CARD, reason="only the PTX executor sees every early copy")


def model(folder, architecture="qwen35moe"):
    """The other weights are F32, so that no later rounding hides a wrong bit."""
    expert_type = {"qwen35moe": "Q8_0", "deepseek4": "Q4_0", "gpt-oss": "MXFP4"}[architecture]
    case = Case(tiny.sizes_of(architecture, used=2, mtp=False), expert_type, moves_experts=True)
    return ModelFile.open(write_model(folder / "model.gguf", case.sizes, case.type_of))


def runner_of(file, offload=None, backend=None, **settings):
    where = {} if offload is None else {"host": make_backend("cpu"), "offload": offload}
    return WatchedRunner(file, backend or make_backend("cuda"), chunk=32, least_streamed_rows=0, **where, **settings)


@pytest.fixture
def events(monkeypatch):
    """The cache changes at random between steps. This counts its swaps, and the layers that were streamed."""
    counts, rng, evict, stream = Counter(), np.random.default_rng(0), ExpertChoice.evict, ExpertOffload.stream

    def evict_at_random(choice, most):
        choice._scores[:], choice._unspent_misses = rng.random(choice._scores.shape) * 50, 1000
        swaps = evict(choice, most)
        counts["swaps"] += len(swaps)
        return swaps

    def counted_stream(offload, *arguments):
        counts["streamed"] += 1
        stream(offload, *arguments)

    monkeypatch.setattr(ExpertChoice, "evict", evict_at_random)
    monkeypatch.setattr(ExpertOffload, "stream", counted_stream)
    return counts


@pytest.mark.parametrize("architecture", ["qwen35moe", "deepseek4", "gpt-oss"])
def test_experts_on_the_card_on_the_cpu_streamed_and_cached_give_the_same_logits(architecture, events, tmp_path):
    file = model(tmp_path, architecture)
    resident = generate(runner_of(file), PROMPT, SAMPLED, COUNT)
    assert resident.finished.stats.expert_cache_hit_rate is None
    for offload in ((), STREAMED, BOTH):
        events.clear()
        run = generate(runner_of(file, offload), PROMPT, SAMPLED, COUNT)
        run.assert_same_as(resident)
        assert bool(events["streamed"]) == bool(offload)
    assert events["swaps"] >= 3 and 0 < run.finished.stats.expert_cache_hit_rate < 1


def test_drafts_and_two_cards_change_nothing(events, tmp_path):
    from longdraft.runtime.backends.cuda.backend import CudaBackend

    file = model(tmp_path)
    resident = generate(runner_of(file), PROMPT, SAMPLED, COUNT)
    cards = [CudaBackend(device.Card(0)), CudaBackend(device.Card(0 if HAS_CARD else 1))]
    runner = runner_of(file, CACHED, cards, cuts=[1])
    drafted(runner, PROMPT, SAMPLED, resident, [(4, 1), (2, 2), (3, 0)])
    assert events["swaps"] and not events["streamed"] and all(stage.offload for stage in runner.stages)


def test_many_sequences_and_steps_without_graphs_change_nothing(events, tmp_path):
    file = model(tmp_path)
    alone, prompts = runner_of(file), [random_prompt(length, length) for length in (5, 24, 9, 40)]
    clients = [Client(prompt, SAMPLED, generate(alone, prompt, SAMPLED, 8)) for prompt in prompts]
    for settings in ({"slots": 3, "spare_pages": 4}, {"slots": 2, "spare_pages": 2, "graphs": False}):
        for client in clients:
            client.tokens, client.finished = [], None
        traffic = Traffic(runner_of(file, BOTH, **settings), None, np.random.default_rng(1))
        traffic.serve(clients, arrival=0.9)
        for client in clients:
            client.assert_as_alone()
        assert traffic.most_decoding > 1 and events["swaps"]


def test_the_width_at_which_streaming_gains_is_measured_at_start_up(tmp_path):
    runner = WatchedRunner(model(tmp_path), make_backend("cuda"), chunk=32, host=make_backend("cpu"), offload=BOTH)
    offload = runner.stages[0].offload
    assert offload.least_streamed_rows > 0
    generate(runner, PROMPT, SAMPLED, 3).assert_same_as(generate(runner_of(model(tmp_path)), PROMPT, SAMPLED, 3))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_family_passes_the_cards_check_of_equal_bits(architecture, tmp_path):
    case = Case(tiny.sizes_of(architecture, mtp=False), "Q8_0", moves_experts=True)
    own = Model.read(ModelFile.open(write_model(tmp_path / "model.gguf", case.sizes, case.type_of)))
    cases = portable_cases(own)
    assert len(cases) == 2 * bool(own.layers_with_experts)
    assert not any(check_kernels(Device("CUDA0", "cuda", 0), None, each) for each in cases.values())


def test_the_benchmark_gives_its_figures(tmp_path):
    figures = measure(model(tmp_path).path, chunk=32, steps=4)
    assert figures["bytes_copied_per_prompt_token"] > 0 and 0 < figures["hit_rate"] < 1
    assert figures.keys() >= {"prefill_share_of_upload_limit", "decoding_gain", "least_streamed_rows"}


@only_in_the_executor
@pytest.mark.parametrize("offload", [CACHED, STREAMED])
def test_the_mock_card_catches_a_copy_into_memory_that_a_queued_kernel_reads(offload, events, tmp_path, monkeypatch):
    runner = runner_of(model(tmp_path), offload)
    monkeypatch.setattr(device.CopyStream, "wait_for", lambda stream, event: None)
    with pytest.raises(AssertionError, match="a copy overwrites memory that a queued matmul_experts"):
        generate(runner, PROMPT, SAMPLED, COUNT)


@only_in_the_executor
def test_the_mock_card_spoils_a_kernel_that_does_not_wait_for_its_copy(tmp_path, monkeypatch):
    runner = runner_of(model(tmp_path), STREAMED)
    monkeypatch.setattr(device.Card, "wait_for", lambda card, event: None)
    with pytest.raises(Exception, match="got NaN or infinity"):
        generate(runner, PROMPT, SAMPLED, COUNT)
