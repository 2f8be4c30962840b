"""The model file is replaced or removed while longdraft has it loaded."""

import json
import re
import shutil

import pytest

from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.errors import RunFailure
from tests.support import tiny
from tests.support.lines import NOISY, TEXT


@pytest.fixture
def files(tmp_path):
    """A model, a copy of it, and other weights of the same shapes."""
    model, other = tiny.write_llama(tmp_path / "m.gguf"), tiny.write_llama(tmp_path / "other.gguf", seed=1)
    return model, shutil.copy(model, tmp_path / "copy.gguf"), other


def at_step(monkeypatch, number, action):
    step, steps = ModelRunner.step, iter(range(1, 10**9))

    def watched(runner, rows):
        if next(steps) == number:
            action()
        return step(runner, rows)

    monkeypatch.setattr(ModelRunner, "step", watched)


@pytest.mark.parametrize("event", ["replaced", "removed", "replaced by a copy"])
def test_a_fresh_worker_goes_on_only_with_the_same_weights(result, files, event, monkeypatch, tmp_path):
    model, copy, other = files
    line = "-m", model, "--backend", "cpu", "-p", "hi", "-s", 3, "-n", 30, "--spec-type", "none", *NOISY
    whole = result(*line)

    def change_the_file_and_fail():
        model.unlink()
        if event != "removed":
            shutil.copy(other if event == "replaced" else copy, model)
        raise RunFailure("illegal address")

    at_step(monkeypatch, 11, change_the_file_and_fail)
    if event == "replaced by a copy":
        assert result(*line)["tokens"] == whole["tokens"]
        return
    failed = result(*line, code=1)
    assert failed["tokens"] == whole["tokens"][:10] and failed["stderr"].count("takes over") == 1
    assert f"{model} {'holds other weights' if event == 'replaced' else 'cannot be read'}" in failed["error"]
    saved = re.search(r"longdraft resume (.*)", failed["stderr"])[1]
    assert result("resume", saved, "-m", copy)["tokens"] == whole["tokens"]


def test_a_prompt_cache_bears_the_identity_of_the_weights_that_were_loaded(result, files, monkeypatch, tmp_path):
    model, copy, other = files
    line = "--backend", "cpu", "-p", TEXT, "-s", 3, "-n", 9, "--spec-type", "none", *NOISY
    cached = *line, "--prompt-cache", tmp_path / "cache"
    with monkeypatch.context() as patch:
        at_step(patch, 1, lambda: other.replace(model))
        result("-m", model, *cached)
    assert "written to, moved or copied" in result("-m", copy, *cached, "--prompt-cache-ro")["stderr"]
    later = result("-m", model, *cached)
    assert "made with another model" in later["stderr"] and later["tokens"] == result("-m", model, *line)["tokens"]


def test_weights_that_are_swapped_during_a_load_are_refused(longdraft, files, monkeypatch):
    model, _, other = files
    initialize = ModelRunner.__init__
    monkeypatch.setattr(ModelRunner, "__init__", lambda *arguments: (other.replace(model), initialize(*arguments))[1])
    code, out, err = longdraft("-m", model, "--backend", "cpu", "-p", "hi", "-n", 3, "--json")
    assert code == 1 and "holds other weights" in err and json.loads(out)["tokens"] == []


def test_a_drafter_that_is_removed_is_left_out_after_a_fault(result, files, monkeypatch):
    model, copy, _ = files
    line = "-m", model, "-md", copy, "--backend", "cpu", "-p", "hi", "-s", 3, "-n", 30, *NOISY
    whole = result(*line)

    def remove_the_drafter_and_fail():
        copy.unlink()
        raise RunFailure("illegal address")

    at_step(monkeypatch, 2, remove_the_drafter_and_fail)
    recovered = result(*line)
    assert recovered["tokens"] == whole["tokens"] and "without graphs or drafts" in recovered["stderr"]
