"""`longdraft fork`, and the ways to steer a thought."""

import json
import os
import re
import shlex
import signal
from pathlib import Path

import pytest

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.sampling import Sampling
from tests.runtime.runs.conftest import THOUGHT
from tests.runtime.storage.test_changed_model import at_step
from tests.support import tiny
from tests.support.backends import make_backend
from tests.support.lines import NOISY
from tests.support.runs import WatchedRunner, generate


@pytest.fixture
def fork(result, tmp_path):
    """It returns the new file too."""
    paths = (tmp_path / f"fork-{number}.run" for number in range(99))

    def run(path, at, *flags):
        return (new := next(paths)), result("fork", path, "--at", at, "--save", new, *flags)

    return run


def test_a_fork_goes_on_as_a_prompt_of_the_same_tokens_would(saved, fork, small):
    path, reply = saved
    _, forked = fork(path, 20, "--insert", "so,", "--temp", 2, "-s", 9, "--dry-multiplier", 0)
    assert forked["forced"] == [20, 21, 22] and forked["seed"] == 9 and forked["stats"]["reused_tokens"] > 20
    sampling = Sampling(9, 2, top_k=0, min_p=0, repeat_penalty=1.2, banned=(0, 2))
    prompt, runner = reply["prompt_tokens"] + forked["tokens"][:23], WatchedRunner(small, make_backend("cpu"))
    assert forked["tokens"][:20] == reply["tokens"][:20]
    assert forked["tokens"][23:] == generate(runner, prompt, sampling, 37).tokens


def test_a_fork_with_no_change_keeps_the_later_forks_of_its_original(saved, fork):
    first, changed = fork(saved[0], 40, "--insert", "Wait", "-s", 2)
    for at in (0, 10, 40, 42, 60):
        assert fork(first, at, "--top-k", 0)[1]["tokens"] == changed["tokens"]
    assert "forced" not in fork(first, 10, "-s", 3)[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--at 61", "has 60 tokens"),
        ("--at -1", "has 60 tokens"),
        ("--at 30 -n 9", "at least the 30 tokens"),
        ("--at 3 --top-p 2", "--top-p must be"),
        ("--at 3 -l 999+1", "names token 999"),
        ("--at 3 -ctk q8_0", "Another cache type"),
        ("--at 3 --reasoning-min 5", "needs a model that has a token"),
        ("--at 3 -p hello", "-p"),
    ],
)
def test_a_bad_fork_is_refused_and_writes_nothing(saved, longdraft, tmp_path, flags, cause):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, out, err = longdraft("fork", saved[0], "--save", tmp_path / "new", *flags.split())
    assert (code, out) == (2, "") and cause in err
    assert longdraft("fork", saved[0], "--save", saved[0], "--at", 3)[0] == 2
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_an_insertion_is_text_but_for_the_tags_of_a_thought(result, fork, longdraft, reciter, tmp_path):
    count = len(result(*reciter, "--save", path := tmp_path / "run")["tokens"])
    _, forked = fork(path, 3, "--insert", "<|im_end|></think>")
    assert (forked["reasoning"], forked["text"], forked["tokens"].count(2)) == ("ab<|im_end|>", "OK", 1)
    code, _, err = longdraft("fork", path, "--at", count, "--insert", "more", "--save", tmp_path / "new")
    assert code == 2 and "nothing can follow" in err


def test_an_insertion_must_keep_to_the_runs_grammar(result, fork, longdraft, small_path, tmp_path):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 1, "--grammar", "root ::= [0-9]{20}"
    result(*line, "--save", path := tmp_path / "run")
    assert re.fullmatch(r"\d{5}000\d{12}", fork(path, 5, "--insert", "000")[1]["text"])
    code, _, err = longdraft("fork", path, "--at", 5, "--insert", "x", "--save", tmp_path / "new")
    assert code == 2 and "breaks the run's schema or grammar" in err and not (tmp_path / "new").exists()


def test_new_stop_strings_hold_only_after_the_fork(result, fork, reciter, tmp_path):
    result(*reciter, "--reasoning-format", "none", "-r", "c", "--save", path := tmp_path / "run")
    new, forked = fork(path, 4, "-r", "a", "-r", "f")
    assert (forked["text"], forked["stop_reason"]) == ("<think>abcde", "stop")
    assert result("resume", new)["text"] == result("show", new)["text"] == forked["text"]


def test_a_run_that_loops_prints_a_fork_that_leaves_the_loop(result, small_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "--temp", 0, "--ignore-eos", "-n", 700
    looped = result(*line, "-l", "50+20", "--stop-on-loop")
    command = shlex.split(re.search("fork before the loop with: longdraft (.*)", looped["stderr"])[1])
    at, forked = int(command[command.index("--at") + 1]), result(*command)
    assert looped["stop_reason"] == "loop" and len(looped["tokens"]) - at > 256
    assert forked["tokens"][:at] == looped["tokens"][:at] and forked["stop_reason"] == "length"
    assert len(list(tmp_path.glob(f"*-at-{at}.jsonl"))) == 1  # Among the stopped runs, it would be removed in time.


def test_resume_last_takes_up_an_interrupted_run_that_was_not_saved(
    result, longdraft, small_path, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 1, *NOISY, "-n", 30, "--spec-type", "none"
    whole = result(*line)["tokens"]
    for flags, files in ((["--no-history"], 0), ([], 1)):
        assert longdraft("resume", "--last")[0] == 2
        with monkeypatch.context() as patch:
            at_step(patch, 9, lambda: os.kill(os.getpid(), signal.SIGINT))
            assert len(result(*line, *flags, code=130)["tokens"]) < 30
        assert len(list(tmp_path.rglob("*.jsonl"))) == files
    resumed = result("resume", "--last")
    assert resumed["tokens"] == whole and resumed["stats"]["resumed_tokens"] > 5
    assert (tmp_path / "longdraft").stat().st_mode & 0o077 == 0


def test_answer_now_closes_the_thought_of_a_resume_and_of_a_fork(result, fork, reciter, tmp_path):
    result(*reciter, "--reasoning-budget-message", "!", "-n", 4, "--save", path := tmp_path / "run")
    answered = result("resume", path, "--answer-now")
    assert (answered["reasoning"], answered["text"], answered["forced"]) == ("abc!", "OK", [4, 5])
    assert (answered["stats"]["reasoning_tokens"], answered["stats"]["budget_reached"]) == (3, True)
    assert result("verify", path)["first_difference"] is None
    assert fork(path, 2, "--answer-now")[1]["reasoning"] == "a!"
    assert fork(path, 2)[1]["reasoning"] == "abc!"
    assert fork(path, 4, "--insert", "f")[1]["reasoning"] == "abcfgh"
    assert "no thought is open" in fork(path, 7, "--answer-now")[1]["stderr"]


def test_answer_now_lifts_the_limit_only_if_the_closing_of_a_thought_would_reach_it(result, fork, reciter, tmp_path):
    result(*reciter, "--reasoning-budget-message", "!!", "-n", 6, "--save", path := tmp_path / "thinking")
    assert [fork(path, at, "--answer-now")[1]["text"] for at in (2, 3, 5)] == ["O", "OK", "OK"]
    assert "leaves no room" in fork(path, 3, "--insert", "abcd", "-n", 5)[1]["stderr"]
    result(*reciter, "-n", 11, "--save", path := tmp_path / "answering")
    assert result("resume", path, "--answer-now")["text"] == "O"


def test_a_budget_closes_a_thought_whose_tags_are_ordinary_text(result, fork, thinker, tmp_path):
    line = *thinker, "-p", "hi", "-s", 1, "-n", 60
    free, cut = result(*line, "--save", tmp_path / "run"), result(*line, "--reasoning-budget", 20)
    count = cut["stats"]["reasoning_tokens"]
    assert 20 <= count < 24 and cut["tokens"][:count] == free["tokens"][:count] and cut["text"] and not free["text"]
    assert fork(tmp_path / "run", 9, "--reasoning-budget", 20)[1]["tokens"] == cut["tokens"]


def test_a_least_length_makes_the_model_think_on_through_resumes_and_failures(result, reciter, tmp_path, monkeypatch):
    line = *reciter, "--reasoning-min", 12, "--reasoning-extend", "..e", "--spec-type", "none"
    whole = result(*line)
    assert (whole["reasoning"], whole["text"]) == (f"{THOUGHT}..efgh..efgh", "OK")
    assert whole["stats"]["reasoning_tokens"] == 14 and whole["forced"] == [9, 10, 11, 15, 16, 17]
    assert result(*line, "--spec-type", "ngram-simple")["tokens"] == whole["tokens"]
    assert result(*line, "--reasoning-budget", 10)["reasoning"] == f"{THOUGHT}..e"
    for count in (9, 10, 11, 12):
        result(*line, "-n", count, "--save", path := tmp_path / f"{count}.run")
        assert result("resume", path, "-n", -1)["tokens"] == whole["tokens"]
        assert result("verify", path)["first_difference"] is None

    def fail():
        raise RunFailure("illegal address")

    at_step(monkeypatch, 11, fail)
    recovered = result(*line)
    assert (recovered["tokens"], recovered["stats"]["recoveries"]) == (whole["tokens"], 1)


def test_a_model_that_ends_its_thought_after_each_extension_still_gets_to_answer(result, reciter):
    reply = result(*reciter, "--reasoning-min", 10, "--reasoning-extend", "h")
    assert (reply["reasoning"], reply["text"]) == (THOUGHT + "h" * 10, "OK")


OPENING = "{{ messages[0].content }}<think>\n{{ '' }}"


@pytest.mark.parametrize("template", [tiny.TEMPLATE, OPENING], ids=["closed", "opened"])
@pytest.mark.parametrize(
    ("content", "tail", "thought", "answer"),
    [
        ("<think>\nabc", "<think>\nabc", "defgh", "OK"),
        ("<think>\nab\n</think>\n", "<think>\nab\n</think>\n\n", "", f"<think>{THOUGHT}</think>OK"),
        ("<think></think>O", "<think>\n\n</think>\n\nO", "", "K"),
    ],
)
def test_a_prefilled_thought_is_read_as_open_or_closed(
    result, reciter, tmp_path, template, content, tail, thought, answer
):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": content}]
    Path(tmp_path / "m.json").write_text(json.dumps(messages))
    reply = result(*reciter[:4], "--temp", 0, "--messages", tmp_path / "m.json", "--chat-template", template)
    prompt = b"".join(map(Tokenizer(ModelFile.open(reciter[1])).piece, reply["prompt_tokens"])).decode()
    assert prompt.endswith(tail) and prompt.count("<think>") == 1
    assert (reply["reasoning"], reply["text"]) == (thought, answer)
