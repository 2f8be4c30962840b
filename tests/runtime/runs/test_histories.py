"""Forks, insertions, context shifts, kills and resumes, in any order."""

import os
import random
import shutil

import pytest

from longdraft.runtime.config.options import DraftOptions, LoadOptions, ModelSource
from longdraft.runtime.generation.events import Token
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler, run_alone
from longdraft.runtime.llm_engine import LLMEngine, Workload
from longdraft.runtime.request import ContextShift, Request
from longdraft.runtime.sampling import Sampling
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.worker.job import Job
from tests.runtime.storage.test_resume import kill
from tests.support import tiny
from tests.support.backends import make_backend
from tests.support.lines import FAMILIES, NOISY, TEXT
from tests.support.runs import GREEDY_PENALIZED, WatchedRunner, generate, random_prompt

CHANGES = [
    (),
    ("--insert", "Wait, é"),
    ("--insert", TEXT[:70]),
    ("-s", 77),
    ("--temp", 2, "--presence-penalty", 0.5, "--insert", "x"),
    ("--dry-multiplier", 0, "-l", "50+2"),
    ("--keep", 9),
]


def in_one_go(model, path):
    """The run's request, from its prompt on, with no drafts and nothing stored."""
    options = LoadOptions(ModelSource(model), DraftOptions(kinds=()), backend="cpu", context=256, chunk=16)
    with LLMEngine(options, recovers=False) as engine:
        engine.plan_memory(Workload())
        events = engine.events(Job(RunRecord.read(path).header.request))
        return [event.id for event in events if isinstance(event, Token)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_any_history_verifies_and_equals_the_same_one_made_in_one_go(family, result, tmp_path, seed):
    (model, drafter), rng, path = family, random.Random(f"{seed} {family[0][1].name}"), tmp_path / "0.run"
    start = (
        *model,
        "-p",
        TEXT[:150],
        "-s",
        seed,
        *NOISY,
        "-c",
        256,
        "--context-shift",
        "--keep",
        rng.choice([0, 20, -1]),
    )
    kill(rng, *start, *drafter, "-n", 200, "--save", path, after_tokens=rng.randint(5, 100))
    reply = result("resume", path)
    for number, change in enumerate(rng.sample(CHANGES, 4), 1):
        at, before, new = (
            rng.randint(len(reply["tokens"]) // 2, len(reply["tokens"])),
            reply,
            tmp_path / f"{number}.run",
        )
        speed = "-ub", rng.choice([7, 512]), *rng.choice([drafter, ["--spec-type", "ngram-simple"]])
        original = path.read_bytes()
        reply = result("fork", path, "--at", at, "--save", new, "-n", len(before["tokens"]) + 40, *change, *speed)
        assert reply["tokens"][:at] == before["tokens"][:at] and path.read_bytes() == original
        assert change or reply["tokens"][: len(before["tokens"])] == before["tokens"]
        path = new
        if rng.random() < 0.7:  # as a power cut leaves the file
            lines = path.read_bytes().splitlines(keepends=True)
            os.truncate(path, rng.randint(len(b"".join(lines[: at + 1])), len(b"".join(lines))))
            assert result("resume", path, "-ub", 16)["tokens"] == reply["tokens"]
    assert reply["stats"]["context_shifts"] > 1 and len(RunRecord.read(path).header.request.segments) > 1
    assert reply["tokens"] == in_one_go(model[1], path)
    alone = shutil.copy(path, tmp_path / "alone.run")
    assert result("verify", alone)["first_difference"] is None
    assert result("show", alone)["raw_text"] == reply["raw_text"]


@pytest.mark.parametrize("architecture", [*FAMILIES, "gemma4"])
def test_after_a_shift_the_model_goes_on_from_the_kept_tokens_and_the_later_half(architecture, tmp_path):
    file = tiny.model(tmp_path, architecture, ("Q8_0",), group_rank=32)
    runner, prompt = WatchedRunner(file, make_backend("cpu")), random_prompt(30)
    whole = generate_ids(runner, Request(prompt, GREEDY_PENALIZED, 120, shift=ContextShift(64, 5)))
    window, expected = prompt, []
    while len(expected) < len(whole):
        part = generate(runner, window, GREEDY_PENALIZED, 64 - len(window)).tokens
        expected, window = expected + part, window[:5] + (window + part)[5 + 29 :]
    assert whole == expected[:120]


def generate_ids(runner, request):
    events = run_alone(Scheduler(runner), RequestState(Generation(request, runner.context, b"<%d>".__mod__)))
    return [event.id for event in events if isinstance(event, Token)]


def test_a_shift_does_not_repeat_the_samplers_noise(small):
    """At this temperature the noise alone picks the tokens, so they are those of a run that never shifts."""
    runner, sampling = (
        WatchedRunner(small, make_backend("cpu")),
        Sampling(3, temperature=1e6, top_k=0, top_p=1, min_p=0),
    )
    shifted = generate_ids(runner, Request([5, 6], sampling, 200, shift=ContextShift(32, 0)))
    assert shifted == generate_ids(runner, Request([5, 6], sampling, 200))


def test_a_draft_model_keeps_the_targets_noise_after_a_shift(result, small_path):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 1, "--temp", 4, "--ignore-eos", "-c", 256
    stats = result(*line, "--context-shift", "-n", 700, "-md", small_path, "--spec-type", "draft-simple")["stats"]
    assert stats["context_shifts"] == 4 and stats["accepted"] == stats["drafted"] > 400


def test_the_context_of_a_run_that_shifts_stays_as_it_began(result, longdraft, small_path, tmp_path):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 1, *NOISY, "--context-shift"
    result(*line, "-c", 512, "-n", 100, "--save", tmp_path / "run")
    code, _, err = longdraft("resume", tmp_path / "run", "-c", 256, "-n", 600)
    assert code == 2 and "shifts a context of 512 tokens" in err
    resumed = result("resume", tmp_path / "run", "-c", 1024, "-n", 600)
    assert resumed["tokens"] == result(*line, "-c", 512, "-n", 600)["tokens"]


def test_a_fork_takes_a_run_past_its_full_context(result, small_path, tmp_path):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 1, *NOISY, "-c", 256, "-n", 400
    full = result(*line, "--save", tmp_path / "a")
    forked = result("fork", tmp_path / "a", "--at", len(full["tokens"]), "--context-shift", "--save", tmp_path / "b")
    assert full["stop_reason"] == "context" and forked["tokens"] == result(*line, "--context-shift")["tokens"]


def test_keeping_nearly_the_whole_context_is_refused(run_small):
    code, _, err = run_small("-no-cnv", "-p", "x" * 254, "-c", 256, "--context-shift", "--keep", -1)
    assert code == 2 and "Lower --keep" in err
