"""`--logprobs`: the values, and that the promise covers them."""

import json
import re

import numpy as np
import pytest

from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation.logprobs import logprobs_of
from tests.support import tiny
from tests.support.backends import make_backend
from tests.support.lines import NOISY, TEXT
from tests.support.runs import WatchedRunner


def test_they_are_the_log_softmax_of_the_raw_logits(result, small, small_path):
    got = result("-m", small_path, "--backend", "cpu", "-p", "hi", "-n", 9, "-l", "50+3", "--logprobs", 4, *NOISY)
    runner, prompt = WatchedRunner(small, make_backend("cpu")), got["prompt_tokens"]
    runner.feed(0, prompt + got["tokens"][:-1], 9)
    assert [entry["id"] for entry in got["logprobs"]] == got["tokens"]
    for index, entry in enumerate(got["logprobs"]):
        expected = runner.seen[len(prompt) - 1 + index].double().log_softmax(0)
        values, ids = expected.topk(4)
        assert entry["logprob"] == pytest.approx(expected[entry["id"]].item(), abs=1e-5)
        assert [each["id"] for each in entry["top"]] == ids.tolist()
        assert [each["logprob"] for each in entry["top"]] == pytest.approx(values.tolist(), abs=1e-5)


def test_ties_go_to_the_lower_id_and_the_count_is_clipped():
    logits = np.log(np.array([0.1, 0.3, 0.3, 0.3], np.float32))
    own, top = logprobs_of(logits, 0, 2)
    assert own == pytest.approx(np.log(0.1)) and [token for token, _ in top] == [1, 2]
    assert logprobs_of(logits, 0, 0).top == [] and len(logprobs_of(logits, 0, 9).top) == 4


def test_each_entry_has_its_text_and_the_field_is_absent_unless_asked_for(result, tmp_path):
    line = (
        "-m",
        tiny.reciting(tmp_path / "m.gguf", ["Hello", " there"]).path,
        "--backend",
        "cpu",
        "-p",
        "x",
        "--temp",
        0,
    )
    assert [entry["text"] for entry in result(*line, "--logprobs", 0)["logprobs"]] == ["Hello", " there", ""]
    assert "logprobs" not in result(*line)


def test_drafts_chunks_and_resuming_change_no_bit_of_them(family, result, tmp_path):
    model, drafter = family
    line = *model, "-p", TEXT[:80], "-s", 3, "--logprobs", 3, *NOISY
    plain = result(*line, "-n", 40, "--spec-type", "none")
    drafted = result(*line, "-n", 40, *drafter, "-ub", 17, "--disable-graphs")
    assert drafted["logprobs"] == plain["logprobs"] and drafted["stats"]["drafted"] > 20
    result(*line, "-n", 15, "--save", run := tmp_path / "run")
    assert result("resume", run, "-n", 40)["logprobs"] == plain["logprobs"]
    lines = run.read_text().splitlines()
    lines[9] = json.dumps(json.loads(lines[9]) | {"logprobs": [[0.5]]})
    run.write_text("\n".join(lines) + "\n")
    mended = result("resume", run)
    assert (mended["logprobs"], mended["stats"]["resumed_tokens"]) == (plain["logprobs"], 8)


def test_they_survive_a_recovery_and_a_rescue(result, small_path, monkeypatch):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 3, "-n", 30, "--logprobs", 2, *NOISY
    line += "--spec-type", "none"
    whole, step, steps = result(*line), ModelRunner.step, []

    def faulty(runner, rows):
        steps.append(rows)
        if len(steps) in (10, 40):
            raise RunFailure("planted")
        return step(runner, rows)

    monkeypatch.setattr(ModelRunner, "step", faulty)
    recovered = result(*line)
    assert (recovered["logprobs"], recovered["stats"]["recoveries"]) == (whole["logprobs"], 1)
    saved = re.search(r"longdraft resume (.*)", result(*line, "--no-recover", code=1)["stderr"])[1]
    assert result("resume", saved)["logprobs"] == whole["logprobs"]
