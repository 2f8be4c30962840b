"""The promise on models whose state cannot simply be cut back: the same logits, and the same state."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from runtime.drafters.drafter import Chain
from runtime.drafters.ngram import NgramDrafter
from runtime.drafters.settings import DraftSettings
from runtime.drafters.small_model import SmallModelDrafter
from runtime.execution.checks import GuardError
from runtime.execution.devices import Device
from runtime.execution.loaded_stage import Rows
from runtime.execution.plan import ModelPlan, Plan
from runtime.execution.sequence import Sequence
from runtime.execution.settings import EngineSettings
from runtime.execution.snapshots import Snapshots
from runtime.execution.stage import Stage
from runtime.generation.events import Token
from runtime.generation.generation import Generation
from runtime.generation.scheduler import Scheduler, run_alone
from runtime.generation.slot import Slot
from runtime.models.model import Model
from runtime.request import Request
from runtime.runs.job import Job, PromptCache, Setup
from runtime.runs.loaded_models import LoadedModels
from tests import tiny
from tests.backends import make_backend, same_bits
from tests.runs import GREEDY, PENALIZED, SAMPLED, WatchedEngine, drafted, generate, random_prompt, sequence_on

TYPES = ("Q8_0", "Q4_0", "F16", "MXFP4", "F32")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return make_backend(request.param)


@pytest.fixture(scope="module", params=["qwen35moe", "deepseek4"])
def model(request, tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("recurrent"), request.param, TYPES, group_rank=32)


def state_of(engine, length):
    """All that later tokens can read of the first `length`, besides keys and values."""
    parts = []
    for kind, tensor in engine.memories:
        if kind.is_ring:
            tensor = tensor[torch.arange(max(length - kind.rows + 16, 0), length) % len(tensor)]
        parts.append(tensor[: length // kind.positions_per_row] if kind.positions_per_row else tensor)
    return torch.cat([part.float().flatten() for part in parts])


def test_every_accepted_count_leaves_the_state_of_plain_decoding(device, model):
    engines = [WatchedEngine(model, device, 1536) for _ in range(2)]
    plain, fast = (sequence_on(engine) for engine in engines)
    for length in range(16):
        for right in range(length + 1):
            text = random_prompt(right + 2, seed=plain.length)
            for token in text:
                plain.verify([token])
                plain.commit(1)
            fast.verify(text[:-1] + random_prompt(length - right))
            fast.commit(right + 1)
            fast.verify(text[-1:])
            fast.commit(1)
            states = [state_of(engine, plain.length) for engine in engines]
            assert states[0].any() and same_bits(*states), (length, right)
            assert same_bits(*(engine.seen[plain.length - 1] for engine in engines))


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_speed_settings_gives_the_plain_run_and_its_state(device, model, seed):
    rng = np.random.default_rng(seed)
    prompt, sampling = random_prompt(int(rng.integers(1, 260)), seed), [GREEDY, SAMPLED, PENALIZED][seed % 3]
    cache = ["f16", "f32", "q8_0", "q4_0"][seed % (2 if model.architecture == "deepseek4" else 4)]
    first = WatchedEngine(model, device, cache=cache, graphs=False)
    plain = generate(first, prompt, sampling, 100)
    for chunk, cuts in zip([1, 7, 17, 64, 200], [[], [1], [2, 3], [1, 2], []], strict=True):
        backend, host = (make_backend(device.name, int(rng.integers(1, 6))) for _ in range(2))
        settings = {"context": int(rng.choice([512, 4096])), "graphs": chunk == 1 or bool(rng.integers(2))}
        engine = WatchedEngine(
            model, backend, cache=cache, chunk=chunk, cuts=cuts, host=chunk > 10 and host, **settings
        )
        script = [(length, int(rng.integers(length + 1))) for length in rng.integers(0, 16, 6).tolist()]
        drafted(engine, prompt, sampling, plain, script)
        assert same_bits(*(state_of(each, len(prompt) + 99) for each in (engine, first)))


def test_the_comparison_sees_rejected_rows_left_in_the_recurrence(tmp_path, monkeypatch):
    engine, prompt = WatchedEngine(tiny.model(tmp_path, "qwen35"), make_backend("cpu")), random_prompt(9)
    plain, run = generate(engine, prompt, SAMPLED, 12), engine.run
    monkeypatch.setattr(engine, "run", lambda steps: run([Rows.committed(*rows[:3]) for rows in steps]))
    drafted(engine, prompt, SAMPLED, plain, [(3, 3)])
    with pytest.raises(AssertionError, match=r"the (tokens|logits) differ"):
        drafted(engine, prompt, SAMPLED, plain, [(3, 1)])


def test_a_recurrent_model_can_draft_for_another(device, model):
    engine, prompt = WatchedEngine(model, device), random_prompt(40)
    plain, twin = generate(engine, prompt, SAMPLED, 200), WatchedEngine(model, device, chunk=16)
    run = generate(engine, prompt, SAMPLED, 200, Chain([(SmallModelDrafter(sequence_on(twin), SAMPLED, 10**6), 15)]))
    run.assert_same_as(plain)
    assert run.finished.stats.accepted == run.finished.stats.drafted > 150

    drafter, rng, tokens = SmallModelDrafter(sequence_on(twin), SAMPLED, 10**6), np.random.default_rng(0), prompt
    for _ in range(15):
        draft = drafter.propose(tokens, int(rng.integers(1, 16)))
        assert draft == generate(engine, tokens, SAMPLED, len(draft)).tokens
        tokens = tokens + draft[: rng.integers(16)] + random_prompt(int(rng.choice([0, 1, 20])), len(tokens))


def test_repetitive_text_with_short_ngram_matches_changes_nothing(device, model):
    engine, prompt, few = WatchedEngine(model, device), [5, 6, 7, 5, 6, 8] * 9, replace(SAMPLED, banned=(), top_k=2)
    few = replace(few, presence_penalty=-9, repeat_last_n=500)
    plain, run = (generate(engine, prompt, few, 200, Chain([(NgramDrafter(2), n)])) for n in (0, 5))
    run.assert_same_as(plain)
    assert 20 < run.finished.stats.accepted < run.finished.stats.drafted - 20


def test_rows_that_the_ring_cannot_hold_are_stopped(model):
    engine = WatchedEngine(model, make_backend("cpu"))
    for state_at, state_until, got in [(3, 21, "17 and then 19"), (20, 23, "0 and then 17"), (21, 40, "-1 and then 0")]:
        with pytest.raises(GuardError, match=f"rows past the recurrent state from 0 to 16, got {got}"):
            engine.step(Rows(20, [5] * 20, 1, state_at, state_until))


def test_the_promise_holds_in_the_triton_interpreter(tmp_path):
    sizes = {"layers": 1, "width": 32, "hidden": 32, "key_heads": 1, "value_heads": 2, "experts": 3, "used": 2}
    file = tiny.model(tmp_path, "qwen35moe", ("Q8_0",), **sizes)
    backend, prompt = make_backend("cuda-interpreted"), random_prompt(4)
    engines = WatchedEngine(file, backend, chunk=3, graphs=False), WatchedEngine(file, backend, chunk=20)
    drafted(engines[1], prompt, GREEDY, generate(engines[0], prompt, GREEDY, 5), [(3, 1), (0, 0)])
    assert same_bits(*(state_of(engine, 8) for engine in engines))


def test_any_walk_through_edits_snapshots_and_state_files_gives_fresh_runs(model, tmp_path):
    backend, rng, history, reused = make_backend("cpu"), np.random.default_rng(0), random_prompt(150), 0
    fresh, device = WatchedEngine(model, backend, 4096), Device("CPU", "cpu", 0)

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
        count, branch = int(rng.choice([1, 2, 20])), int(rng.integers(len(prompt)))
        *events, finished = loaded.generate(
            Job(Request(prompt, PENALIZED, count), DraftSettings(9, 1), (), branch, False, cache)
        )
        tokens = [event.id for event in events if isinstance(event, Token)]
        assert tokens == generate(fresh, prompt, PENALIZED, count).tokens
        history, reused = prompt + tokens, reused + (finished.stats.reused_tokens > 0)
    assert reused > 40


@pytest.mark.parametrize("within_a_step", [True, False])
@pytest.mark.parametrize("cuts", [[], [1, 2]])
def test_a_cancelled_prefill_leaves_no_half_done_state(model, cuts, within_a_step):
    engine, prompt = WatchedEngine(model, make_backend("cpu"), chunk=16, cuts=cuts, snapshots=2), random_prompt(120)
    plain = generate(engine, prompt, SAMPLED, 9)
    sequence = Sequence(engine, Snapshots([each.loader for each in engine.stages]))

    def slot(length):
        return Slot(sequence, Generation(Request(prompt[:length], SAMPLED, 9), engine.context, lambda _: b""))

    list(run_alone(slot(30)))
    scheduler, reports = Scheduler(lambda _: within_a_step and sequence.length > 70), []
    scheduler.submit(0, lambda: slot(120))
    while scheduler.has_work:
        reports += scheduler.step()
        if not within_a_step and sequence.length > 70:
            scheduler.cancel(0)
    *progress, finished = (event for _, event in reports)
    assert finished.reason == "interrupt" and progress[-1].tokens_read == 78
    *events, finished = run_alone(slot(120))
    assert [e.id for e in events if isinstance(e, Token)] == plain.tokens and finished.stats.reused_tokens == 30
