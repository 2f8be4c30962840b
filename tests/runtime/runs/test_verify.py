"""`longdraft verify`, and `doctor` with a run file."""

import json
import shutil

import pytest

from longdraft.runtime.doctor import numbers
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.storage import arithmetic
from tests.runtime.runs.conftest import edit_line
from tests.runtime.storage.test_stored_damage import rewrite
from tests.support.lines import NOISY


@pytest.mark.parametrize("at", [0, 31, 59])
@pytest.mark.parametrize("check", [{}, {"check": None}], ids=["stale checksum", "no checksum"])
def test_one_changed_token_is_found_at_its_index(saved, result, at, check):
    (path, reply), other = saved, saved[1]["tokens"][at] ^ 1
    edit_line(path, at, tokens=[other], **check)
    before, found = path.read_bytes(), result("verify", path, "--logprobs", 2, code=1)
    assert [found[name] for name in ("first_difference", "recorded", "expected")] == [at, other, reply["tokens"][at]]
    assert path.read_bytes() == before


@pytest.mark.parametrize("tokens", [[10**6], [-1], ["x"], [], None])
def test_a_token_that_is_no_id_of_the_model_is_a_difference(saved, result, tokens):
    edit_line(saved[0], 20, tokens=tokens)
    assert result("verify", saved[0], code=1)["first_difference"] == 20


def test_a_missing_line_a_changed_text_and_an_added_token_are_differences(saved, result, reciter, tmp_path):
    path, reply = saved
    whole = path.read_bytes()
    rewrite(path, lambda lines: lines.pop(60))
    assert result("verify", path, code=1)["first_difference"] == 59
    path.write_bytes(whole)
    once = next(at for at, token in enumerate(reply["tokens"]) if at > 9 and reply["tokens"].count(token) == 1)
    edit_line(path, once, pieces={str(reply["tokens"][once]): "forged"}, check=None)
    assert result("verify", path, code=1)["first_difference"] == once

    count = len(result(*reciter, "--save", ended := tmp_path / "ended")["tokens"])
    rewrite(ended, lambda lines: lines.append({"at": count, "tokens": [50], "check": None}))
    assert result("verify", ended, code=1) | {"stderr": ""} == {
        "first_difference": count,
        "tokens": count + 1,
        "recorded": 50,
        "expected": None,
        "stderr": "",
    }


def test_a_sound_run_is_checked_in_steps_of_16_tokens_and_so_is_one_that_resume_has_mended(
    saved, longdraft, result, monkeypatch
):
    edit_line(saved[0], 7, tokens=[saved[1]["tokens"][7] ^ 1])
    assert result("resume", saved[0])["tokens"] == saved[1]["tokens"]
    step, steps = ModelRunner.step, []
    monkeypatch.setattr(ModelRunner, "step", lambda runner, rows: (steps.append(rows), step(runner, rows))[1])
    code, out, _ = longdraft("verify", saved[0])
    assert (code, out, len(steps)) == (0, "The run is sound: the model gives its 60 tokens.\n", 5)


def test_added_logprobs_are_those_of_a_run_that_asked_for_them(saved, result, small_path):
    path, _ = saved
    asked = result("-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 1, *NOISY, "-n", 70, "--logprobs", 3)
    assert result("verify", path, "--logprobs", 3)["first_difference"] is None
    shown = result("show", path)
    assert shown["logprobs"] == asked["logprobs"][:60] and shown["stop_reason"] == "length"
    assert result("resume", path, "-n", 70)["logprobs"] == asked["logprobs"]


def test_a_run_from_other_arithmetic_is_refused_and_so_is_all_that_goes_on_from_it(
    saved, longdraft, result, tmp_path, monkeypatch
):
    path, _ = saved
    monkeypatch.setattr(arithmetic, "ARITHMETIC", arithmetic.ARITHMETIC + 1)
    code, out, err = longdraft("verify", path)
    assert (code, out) == (2, "") and "another version of the arithmetic" in err
    result("fork", path, "--at", 9, "--save", tmp_path / "fork")
    result("fork", path, "--at", 0, "--save", tmp_path / "anew")
    result("resume", path, "-n", 70)
    for mixed, count in ((path, 60), (tmp_path / "fork", 9)):
        code, _, err = longdraft("verify", mixed)
        assert code == 2 and f"The first {count} tokens" in err and "other arithmetic" in err
    assert longdraft("verify", tmp_path / "anew")[0] == 0


def test_a_colleagues_run_names_the_model_that_it_needs(saved, longdraft, small_path, reciter, tmp_path):
    path, _ = saved
    rewrite(path, lambda lines: lines[0].update(check=None, flags=lines[0]["flags"] | {"-m": "/elsewhere/small.gguf"}))
    code, _, err = longdraft("verify", path)
    assert code == 2 and "/elsewhere/small.gguf, is not on this machine" in err and "with -m" in err
    code, _, err = longdraft("verify", path, "-m", reciter[1])
    assert code == 2 and "Its model was small.gguf" in err
    assert longdraft("verify", path, "-m", shutil.copy(small_path, tmp_path / "copy.gguf"))[0] == 0


def test_doctor_finds_a_changed_token_and_names_settings_that_are_not_the_models(saved, longdraft, monkeypatch):
    monkeypatch.setattr(numbers, "compare_numbers", lambda *_: None)
    edit_line(saved[0], 40, tokens=[saved[1]["tokens"][40] ^ 1], check=None)
    code, out, _ = longdraft("doctor", saved[0], "-n", 4, "--json")
    report = json.loads(out)
    assert (code, report["verification"]["first_difference"]) == (1, 40)
    assert report["faults"] == ["The run differs at token 40."] and "--temp 4" in report["departures"]


def test_the_start_line_names_settings_that_are_not_the_models_and_where_they_came_from(run_small, monkeypatch):
    assert "unlike" not in run_small("-p", "hi", "-n", 1, "--temp", 0.8)[2]
    monkeypatch.setenv("LLAMA_ARG_ROPE_FREQ_BASE", "100")
    start = run_small("-p", "hi", "-n", 1, "--top-k", 0, "--chat-template", "chatml")[2].splitlines()[0]
    assert start.endswith("--rope-freq-base 100 (from LLAMA_ARG_ROPE_FREQ_BASE), --top-k 0, --chat-template chatml")


def test_the_tokens_after_a_damaged_line_no_longer_count_once_a_resume_has_gone_another_way(result, reciter, tmp_path):
    result(*reciter, "-n", 9, "--save", path := tmp_path / "run")
    edit_line(path, 2, check=0)
    assert result("resume", path, "--answer-now", "-n", 20)["reasoning"] == "a"
    assert result("verify", path)["first_difference"] is None and "damaged" not in result("show", path)["stderr"]
