"""`longdraft show`."""

import json
import re
import shutil
import threading

import pytest

from longdraft import read_run
from longdraft.runtime.runs import reading
from longdraft.runtime.storage.files import Journal
from tests.runtime.runs.conftest import THOUGHT
from tests.runtime.storage.test_stored_damage import rewrite
from tests.support.lines import NOISY
from tests.support.paths import DATA


def test_a_run_is_read_with_no_model_and_has_the_fields_of_run(result, longdraft, small_path, tmp_path):
    model, path = shutil.copy(small_path, tmp_path / "m.gguf"), tmp_path / "run"
    line = "-m", model, "--backend", "cpu", "-p", "hi", "-s", 1, *NOISY, "-n", 200, "--logprobs", 3, "-r", "zzz"
    reply = result(*line, "--save", path)
    model.unlink()
    assert "\ufffd" in reply["text"], "some pieces are no whole characters"
    assert result("show", path) | {"stderr": ""} == reply | {"stderr": ""}
    assert longdraft("show", path)[1] == reply["text"] == read_run(path).text


def test_the_thought_comes_with_the_answer_and_a_stop_string_is_left_out(result, longdraft, reciter, tmp_path):
    result(*reciter, "-r", "K", "--save", tmp_path / "run")
    code, out, err = longdraft("show", tmp_path / "run")
    assert (code, out, err) == (0, f"<think>{THOUGHT}</think>O", "12 tokens | seed 1 | a stop string appeared\n")
    shown = result("show", tmp_path / "run")
    assert (shown["reasoning"], shown["text"], shown["stats"]["reasoning_tokens"]) == (THOUGHT, "O", 8)


def test_tokens_are_shown_by_range_and_with_their_indices(result, longdraft, reciter, tmp_path):
    path, reply = tmp_path / "run", result(*reciter, "--save", tmp_path / "run")
    assert longdraft("show", path, "--tokens", "2:5")[1] == "bcd"
    assert longdraft("show", path, "--tokens", "-3:")[1] == "OK"
    part = result("show", path, "--tokens", "10:11")
    assert (part["tokens"], part["text"], part["reasoning"]) == (reply["tokens"][10:11], "O", "")
    rows = [line.split() for line in longdraft("show", path, "--tokens", "9:11", "--indices")[1].splitlines()]
    assert rows[1:] == [["9", str(reply["tokens"][9]), "'</think>'"], ["10", str(reply["tokens"][10]), "'O'"]]
    result("fork", path, "--at", 3, "--insert", r"x\n", "-n", 8, "--save", tmp_path / "fork")
    assert longdraft("show", tmp_path / "fork", "--indices")[1] == "      0  <think>abx\n      5  <think>ab\n"


@pytest.mark.parametrize("span", ["5", "a:b", "9:3", "61:", "1:2:3"])
def test_a_bad_range_is_refused(saved, longdraft, span):
    code, out, err = longdraft("show", saved[0], "--tokens", span)
    assert (code, out) == (2, "") and "--tokens" in err


def test_the_least_likely_tokens_need_logprobs_and_leave_out_inserted_ones(saved, result, longdraft, tmp_path):
    result("fork", saved[0], "--at", 10, "--insert", "qqq", "--save", path := tmp_path / "fork")
    code, _, err = longdraft("show", path, "--least-likely", 3)
    assert code == 2 and f"longdraft verify {path} --logprobs 1" in err
    result("verify", path, "--logprobs", 1)
    shown = result("show", path, "--least-likely", 57)
    ranked = sorted(set(range(60)) - {10, 11, 12}, key=lambda at: (shown["logprobs"][at]["logprob"], at))
    assert [each["index"] for each in shown["least_likely"]] == ranked
    listed = longdraft("show", path, "--least-likely", 3)[1]
    assert list(map(int, re.findall(r"(?m)^\d+", listed))) == ranked[:3]


def test_a_live_run_is_shown_verified_and_followed_to_its_end(saved, result, longdraft, monkeypatch):
    path, reply = saved
    whole = path.read_bytes()
    torn = len(b"".join(whole.splitlines(keepends=True)[:21])) + 9
    path.write_bytes(whole[:torn])
    writer = Journal(path)
    live = result("show", path)
    assert (live["tokens"], live["stop_reason"]) == (reply["tokens"][:20], None) and "is going on" in live["stderr"]
    assert result("verify", path)["tokens"] == 20

    def finish(_):
        with path.open("ab") as file:
            file.write(whole[torn:])
        threading.Timer(0.01, writer.close).start()
        monkeypatch.setattr(reading.time, "sleep", lambda _: None)

    monkeypatch.setattr(reading, "time", type("Time", (), {"sleep": staticmethod(finish)}))
    code, out, err = longdraft("show", path, "--follow")
    assert (code, out) == (0, reply["text"]) and "60 tokens" in err and "damaged" not in err


def as_version_1(lines):
    for name in ("foreign_tokens", "reported_provenance", "release"):
        del lines[0][name]
    del lines[0]["reading"]["before_closing"], lines[0]["request"]["later_segments"], lines[0]["request"]["shift"]
    lines[0]["version"] = 1
    for line in lines:
        for name in ("check", "pieces", "stats", "forced"):
            line.pop(name, None)


def test_a_file_of_version_1_is_shown_with_its_model_and_forked(saved, result, longdraft, small_path, tmp_path):
    path, reply = saved
    rewrite(path, as_version_1)
    assert result("show", path)["text"] == read_run(path).text == reply["text"]
    assert result("fork", path, "--at", 30, "--save", tmp_path / "fork")["tokens"] == reply["tokens"]
    rewrite(path, lambda lines: lines[0]["flags"].update({"-m": "/elsewhere/small.gguf"}))
    code, _, err = longdraft("show", path)
    assert code == 2 and "holds only token ids" in err and "with -m" in err
    assert result("show", path, "-m", small_path)["text"] == result("show", tmp_path / "fork")["text"] == reply["text"]


def test_the_stored_run_of_version_2_is_shown(result):
    """It has a fork with an insertion, and then an "answer now"."""
    shown = result("show", DATA / "run-2.jsonl")
    assert (shown["reasoning"], shown["text"], shown["forced"]) == ("abe!", "OK", [3, 4, 5])
    assert json.loads((DATA / "run-2.jsonl").read_text().splitlines()[0])["version"] == 2


@pytest.mark.parametrize("command", ["show", "verify", "inspect", "fork --at 0 --save new"])
def test_a_file_that_does_not_suit_the_command_is_refused(saved, longdraft, small_path, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    for wrong in [saved[0]] if command == "inspect" else [small_path, tmp_path, "missing", "empty"]:
        code, out, err = longdraft(*command.split(), wrong)
        assert (code, out) == (2, "") and str(wrong) in err and not (tmp_path / "new").exists()
