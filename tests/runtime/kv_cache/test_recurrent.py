"""The promise on models whose state cannot simply be cut back: the same logits, and the same state."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from longdraft.runtime.backends.backend import StepAborted
from longdraft.runtime.backends.cpu.pool import Pool
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.drafters.small_model import SmallModelDrafter
from longdraft.runtime.engine.checks import GuardError
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.generation.events import Token
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler, run_alone
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage
from longdraft.runtime.request import Request
from longdraft.runtime.worker.job import Job, PromptCache, Setup
from longdraft.runtime.worker.loaded_models import LoadedModels
from tests.support import tiny
from tests.support.backends import FAST, make_backend, same_bits
from tests.support.by_hand import Driver, Guesser
from tests.support.runs import (
    GREEDY,
    PENALIZED,
    SAMPLED,
    WatchedRunner,
    by_ngrams,
    by_small_model,
    drafted,
    generate,
    random_prompt,
)

TYPES = ("Q8_0", "Q4_0", "F16", "MXFP4", "F32")


@pytest.fixture(params=FAST)
def device(request):
    return make_backend(request.param)


@pytest.fixture(scope="module", params=["qwen35moe", "deepseek4"])
def model(request, tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("recurrent"), request.param, TYPES, group_rank=32)


def state_of(runner, length):
    """All that later tokens can read of the first `length`, besides keys and values."""
    parts = []
    for kind, tensor in runner.memories:
        if kind.is_ring:
            tensor = tensor[0, torch.arange(max(length - kind.rows + 16, 0), length) % tensor.shape[1]]
        parts.append(tensor[: length // kind.positions_per_row] if kind.positions_per_row else tensor)
    return torch.cat([part.float().flatten() for part in parts])


def test_every_accepted_count_leaves_the_state_of_plain_decoding(device, model):
    runners = [WatchedRunner(model, device, 1536) for _ in range(2)]
    plain, fast = map(Driver, runners)
    for length in range(16):
        for right in range(length + 1):
            text = random_prompt(right + 2, seed=plain.sequence.length)
            for token in text:
                plain.verify([token], kept=1)
            fast.verify(text[:-1] + random_prompt(length - right), kept=right + 1)
            fast.verify(text[-1:], kept=1)
            states = [state_of(runner, plain.sequence.length) for runner in runners]
            assert states[0].any() and same_bits(*states), (length, right)
            assert same_bits(*(runner.seen[plain.sequence.length - 1] for runner in runners))


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_speed_settings_gives_the_plain_run_and_its_state(device, model, seed):
    rng = np.random.default_rng(seed)
    prompt, sampling = random_prompt(int(rng.integers(1, 260)), seed), [GREEDY, SAMPLED, PENALIZED][seed % 3]
    cache = ["f16", "f32", "q8_0", "q4_0"][seed % (2 if model.architecture == "deepseek4" else 4)]
    first = WatchedRunner(model, device, cache=cache, graphs=False)
    plain = generate(first, prompt, sampling, 100)
    for chunk, cuts in zip([1, 7, 17, 64, 200], [[], [1], [2, 3], [1, 2], []], strict=True):
        backend, host = (make_backend(device.name, int(rng.integers(1, 6))) for _ in range(2))
        settings = {"context": int(rng.choice([512, 4096])), "graphs": chunk == 1 or bool(rng.integers(2))}
        runner = WatchedRunner(
            model, backend, cache=cache, chunk=chunk, cuts=cuts, host=chunk > 10 and host, **settings
        )
        script = [(length, int(rng.integers(length + 1))) for length in rng.integers(0, 16, 6).tolist()]
        drafted(runner, prompt, sampling, plain, script)
        assert same_bits(*(state_of(each, len(prompt) + 99) for each in (runner, first)))


def test_the_comparison_sees_rejected_rows_left_in_the_recurrence(tmp_path, monkeypatch):
    runner, prompt = WatchedRunner(tiny.model(tmp_path, "qwen35"), make_backend("cpu")), random_prompt(9)
    plain, run = generate(runner, prompt, SAMPLED, 12), runner.step
    monkeypatch.setattr(runner, "step", lambda step: run([Rows.committed(*rows[2:5]) for rows in step]))
    drafted(runner, prompt, SAMPLED, plain, [(3, 3)])
    with pytest.raises(AssertionError, match=r"the (tokens|logits) differ"):
        drafted(runner, prompt, SAMPLED, plain, [(3, 1)])


def test_a_recurrent_model_can_draft_for_another(device, model):
    runner, prompt = WatchedRunner(model, device), random_prompt(40)
    plain, twin = generate(runner, prompt, SAMPLED, 200), WatchedRunner(model, device, chunk=16)
    run = generate(runner, prompt, SAMPLED, 200, by_small_model(twin, runner, 15))
    run.assert_same_as(plain)
    assert run.finished.stats.accepted == run.finished.stats.drafted > 150

    guesser, rng, tokens = Guesser(SmallModelDrafter(twin, 10**6), SAMPLED), np.random.default_rng(0), prompt
    for _ in range(15):
        draft = guesser.draft(tokens, int(rng.integers(1, 16)))
        assert draft == generate(runner, tokens, SAMPLED, len(draft)).tokens
        tokens = tokens + draft[: rng.integers(16)] + random_prompt(int(rng.choice([0, 1, 20])), len(tokens))


def test_repetitive_text_with_short_ngram_matches_changes_nothing(device, model):
    runner, prompt, few = WatchedRunner(model, device), [5, 6, 7, 5, 6, 8] * 9, replace(SAMPLED, banned=(), top_k=2)
    few = replace(few, presence_penalty=-9, repeat_last_n=500)
    plain, run = (generate(runner, prompt, few, 200, by_ngrams(2, n)) for n in (0, 5))
    run.assert_same_as(plain)
    assert 20 < run.finished.stats.accepted < run.finished.stats.drafted - 20


def test_rows_that_the_ring_cannot_hold_are_stopped(model):
    runner = WatchedRunner(model, make_backend("cpu"))
    for state_at, state_until, got in [(3, 21, "17 and then 19"), (20, 23, "0 and then 17"), (21, 40, "-1 and then 0")]:
        with pytest.raises(GuardError, match=f"rows past the recurrent state from 0 to 16, got {got}"):
            runner.step_alone(Rows(0, [0], 20, [5] * 20, 1, state_at, state_until))


def test_any_walk_through_edits_snapshots_and_state_files_gives_fresh_runs(model, tmp_path):
    backend, rng, history, reused = make_backend("cpu"), np.random.default_rng(0), random_prompt(150), 0
    fresh, device = WatchedRunner(model, backend, 4096), Device("CPU", "cpu", 0)

    def opened():
        settings = EngineSettings(4096, int(rng.choice([5, 16, 64])), snapshots=int(rng.integers(1, 5)))
        stages = (Stage(device, range(len(Model.read(model).units))),)
        list((loaded := LoadedModels()).load(Setup(Plan(ModelPlan(Model.read(model), settings, stages)), 1)))
        return loaded

    loaded, cache = opened(), PromptCache(tmp_path / "cache", keeps_reply=True)
    for turn in range(80):
        loaded = opened() if rng.random() < 0.2 else loaded
        kept = len(history) - int(rng.choice([0, 1, 7, 15, 16, 17, 30, 60]))
        prompt = history[: max(kept, 1)] + random_prompt(int(rng.choice([0, 1, 7, 16, 45])), turn)
        count = int(rng.choice([1, 2, 20]))
        *events, finished = loaded.generate(
            Job(Request(prompt, PENALIZED, count), DraftSettings(9, 1), prompt_cache=cache)
        )
        tokens = [event.id for event in events if isinstance(event, Token)]
        assert tokens == generate(fresh, prompt, PENALIZED, count).tokens
        history, reused = prompt + tokens, reused + (finished.stats.reused_tokens > 0)
    assert reused > 40


@pytest.mark.parametrize("within_a_step", [True, False])
@pytest.mark.parametrize("cuts", [[], [1, 2]])
def test_a_cancelled_prefill_leaves_no_half_done_state(model, cuts, within_a_step, monkeypatch):
    runner, prompt = WatchedRunner(model, make_backend("cpu"), chunk=16, cuts=cuts, snapshots=2), random_prompt(120)
    plain = generate(runner, prompt, SAMPLED, 9)

    def request(length):
        return RequestState(Generation(Request(prompt[:length], SAMPLED, 9), runner.context, lambda _: b""))

    def is_far():
        return cancelled.is_running and cancelled.needs_prefill and cancelled.sequence.length > 70

    def aborted_at_its_end(pool, table):
        """A tiny model's step is over before the pool asks."""
        run(pool, table)
        if pool.should_abort and pool.should_abort():
            raise StepAborted

    cancelled, reports, run = request(120), [], Pool.run
    monkeypatch.setattr(Pool, "run", aborted_at_its_end)
    scheduler = Scheduler(runner, is_cancel_on_its_way=lambda _: within_a_step and is_far())
    list(run_alone(scheduler, request(30)))
    scheduler.submit(0, cancelled)
    while scheduler.has_work:
        reports += scheduler.step()
        if not within_a_step and is_far():
            scheduler.cancel(0)
    *progress, finished = (event for _, event in reports)
    assert finished.reason == "interrupt" and progress[-1].tokens_read == 78
    *events, finished = run_alone(scheduler, request(120))
    assert [event.id for event in events if isinstance(event, Token)] == plain.tokens
    is_intact = not within_a_step and not cuts  # a pipeline's first stages are ahead of its last
    assert finished.stats.reused_tokens == (78 if is_intact else 30)
