"""`--save`, `resume` and `--prompt-cache`."""

import json
import multiprocessing
import os
import random
import re
import signal
import sys
import threading
import zipfile

import pytest

from longdraft.runtime.generation.scheduler import Scheduler
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.storage import files
from longdraft.runtime.storage.state_file import StateFiles, Unusable
from tests.support import tiny
from tests.support.backends import make_backend
from tests.support.lines import NOISY, TEXT, batch_file, records
from tests.support.paths import DATA
from tests.support.runs import GREEDY, WatchedRunner, generate, placed, random_prompt


def run_until_killed(arguments, environment, after_tokens, steps, delay):
    """In a process of its own. It dies within three steps of the given one, at a moment that the delay decides.

    Steps count once the process has saved `after_tokens` new tokens. Prefill and a draft model take steps too.
    """
    from longdraft.cli.app import main
    from longdraft.runtime.engine.model_runner import ModelRunner
    from longdraft.runtime.storage.run_file import RunFile
    from longdraft.runtime.worker import job_state

    os.environ.update(environment)
    job_state.STATE_SECONDS, job_state._WRITING_SHARE = 0.002, 0.5
    step, counter = ModelRunner.step, iter(range(steps, -9, -1))
    add, saved = RunFile._add_token, []

    def counted(run, token, piece):
        add(run, token, piece)
        saved.append(token)

    def doomed(runner, rows):
        if len(saved) < after_tokens:
            return step(runner, rows)
        if (left := next(counter)) == 0:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        elif left == -3:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(runner, rows)

    ModelRunner.step, RunFile._add_token = doomed, counted
    sys.argv = ["longdraft", *map(str, arguments), "--no-recover"]
    main()


def kill(rng, *arguments, after_tokens=0):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "longdraft.cli.app",
            "longdraft.runtime.worker.loaded_models",
            "longdraft.runtime.backends.cpu.backend",
            "pytest",
        ]
    )
    moment = after_tokens, rng.randint(4, 14), rng.random() * 0.003
    process = context.Process(target=run_until_killed, args=(arguments, dict(os.environ), *moment))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


KILLS = pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.slow)])


@KILLS
def test_a_run_that_is_killed_and_resumed_equals_an_unbroken_one(family, result, kills, tmp_path):
    (model, drafter), run, rng = family, tmp_path / "run", random.Random(kills)
    line = *model, "-p", TEXT, "-s", 5, "-n", 60 * kills + 20, *NOISY
    kill(rng, *line, *drafter, "--save", run, after_tokens=5)
    for done in range(1, kills):
        after_tokens = 0 if done % 2 else 5  # odd runs may die in prefill, and even runs decode first
        kill(rng, "resume", run, "-ub", rng.choice([16, 99]), "-t", rng.randint(1, 3), after_tokens=after_tokens)
    resumed, whole = result("resume", run), result(*line)
    assert (resumed["tokens"], resumed["text"]) == (whole["tokens"], whole["text"])
    assert resumed["stats"]["resumed_tokens"] > 2 * kills


@KILLS
def test_a_batch_that_is_killed_and_run_again_equals_an_unbroken_one(family, longdraft, kills, tmp_path):
    (model, drafter), rng, outputs = family, random.Random(kills), [tmp_path / name for name in ("killed", "whole")]
    items = batch_file(tmp_path / "in", *({"id": i, "prompt": f"{TEXT[:99]} {i}"} for i in range(16 * kills)))
    line = "batch", items, *model, "-n", 22, *NOISY
    for done in range(kills):
        kill(rng, *line, *drafter, "-np", 8, "-o", outputs[0], *([] if done else ["-s", 9]))
    assert longdraft(*line, "-np", 8, "-o", outputs[0])[0] == 0
    assert longdraft(*line, "-np", 1, "-o", outputs[1], "-s", 9)[0] == 0
    killed, whole = ([(record["id"], record["tokens"]) for record in records(path)] for path in outputs)
    assert killed == whole and any(record["stats"]["resumed_tokens"] for record in records(outputs[0]))
    assert not list(tmp_path.glob("killed.runs/*.run"))


def test_a_reached_limit_and_a_full_context_are_resumed_from_the_state_or_without_it(family, result, tmp_path):
    (model, drafter), run, state = family, tmp_path / "run", tmp_path / "run.state"
    line = *model, "-p", TEXT[:150], "-s", 5, *NOISY
    whole, first = result(*line, "-n", 400), result(*line, *drafter, "-n", 30, "-c", 256, "--save", run)
    length = len(first["prompt_tokens"])
    assert f"longdraft resume {run} -n 1000" in first["stderr"] and result("resume", run)["tokens"] == first["tokens"]

    full = result("resume", run, "-n", -1, "-ub", 7, "-dev", "CPU,CPU")
    assert (full["stop_reason"], full["stats"]["reused_tokens"]) == ("context", length + 29)
    longer = result("resume", run, "-c", 1024, "-n", 300, "--spec-type", "ngram-simple", "--disable-graphs")
    assert (longer["tokens"], longer["stats"]["reused_tokens"]) == (whole["tokens"][:300], 255)
    assert result("resume", run, "-n", 9)["tokens"] == whole["tokens"][:9]
    state.unlink()
    alone = result("resume", run, "-n", 400)
    assert (alone["tokens"], alone["text"], alone["stats"]["reused_tokens"]) == (whole["tokens"], whole["text"], 0)


@pytest.fixture
def line(small_path):
    return "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 1, *NOISY


@pytest.mark.parametrize("damage", ["torn line", "no newline", "zeros at the end", "hole", "windows"])
def test_a_run_file_as_a_power_cut_or_an_editor_leaves_it_is_resumed(result, line, damage, tmp_path):
    whole, run = result(*line, "-n", 60), tmp_path / "run"
    result(*line, "-n", 40, "--save", run)
    data = run.read_bytes()
    run.write_bytes(
        {
            "torn line": data[:-100],
            "no newline": data[:-1],
            "zeros at the end": data[:-300] + bytes(300),
            "hole": data[:-600] + bytes(200) + data[-400:],
            "windows": b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        }[damage]
    )
    assert result("resume", run, "-n", 50)["tokens"] == whole["tokens"][:50]
    again = result("resume", run, "-n", 60)
    assert (again["tokens"], again["stats"]["resumed_tokens"]) == (whole["tokens"], 50)


def test_a_full_disk_ends_the_run_with_its_text_and_it_is_resumed(result, line, tmp_path, monkeypatch):
    run, opened = tmp_path / "run", files.Journal.__init__
    lines = iter(range(21, -9, -1))

    def as_line(record, whole=files.as_line):
        if next(lines) == 0:
            journals[0]._file.write(b'{"at": 2')
            journals[0]._file = open("/dev/full", "wb", buffering=0)  # noqa: SIM115
        return whole(record)

    with monkeypatch.context() as patch:
        journals = []
        patch.setattr(files.Journal, "__init__", lambda own, *rest: (journals.append(own), opened(own, *rest))[1])
        patch.setattr(files, "as_line", as_line)
        failed = result(*line, "-n", 40, "--save", run, code=1)
    assert len(failed["tokens"]) == 20 and "No space left" in failed["error"] and "longdraft resume" in failed["stderr"]
    assert result("resume", run)["tokens"] == result(*line, "-n", 40)["tokens"] and records(run)


def test_what_would_lose_or_change_a_run_is_refused(longdraft, result, line, tmp_path):
    result(*line, "-n", 300, "--save", run := tmp_path / "run")
    before, other = run.read_bytes(), tiny.write_llama(tmp_path / "other.gguf", seed=1)
    (newer := tmp_path / "newer").write_bytes(before.replace(b'"version": 2', b'"version": 3'))
    unchecked = re.sub(rb'"check": "\w+"', b'"check": null', before)
    (stray := tmp_path / "stray").write_bytes(unchecked.replace(b'"at": 3, "tokens": [', b'"at": 3, "tokens": [999'))
    (odd := tmp_path / "odd").write_bytes(unchecked.replace(b'"max_tokens": 300', b'"max_tokens": []'))
    for words, message in [
        (["resume", stray], "a token id that the model does not have"),
        (["resume", odd], "first line that cannot be used"),
        (["resume", "/dev/null"], "not a regular file"),
        ([*line, "--save", run], "exists already"),
        (["resume", run, "-m", other], "another model"),
        (["resume", run, "--override-kv", "llama.rope.freq_base=float:9"], "another model"),
        (["resume", run, "-ctk", "f32"], "made with -ctk f16 -ctv f16"),
        (["resume", run, "-c", 256], "tokens already"),
        (["resume", run, "--temp", 0], "--temp"),
        (["resume", other], "not a run file"),
        (["resume", newer], "format version 3"),
        (["resume", tmp_path / "absent"], "Cannot open"),
    ]:
        code, out, err = longdraft(*words)
        assert (code, out) == (2, "") and message in err
    held = files.Journal(run)
    assert "Another longdraft is writing" in longdraft("resume", run)[2] and run.read_bytes() == before
    held.close()


def test_a_run_from_other_devices_keeps_its_text_and_says_that_the_rest_may_differ(result, line, tmp_path):
    first = result(*line, "-n", 9, "--save", run := tmp_path / "run")
    header, *rest = (record | {"check": None} for record in records(run))
    header["placement"]["kinds"], header["flags"]["-dev"] = ["sm_90"] * 3, "CUDA7"
    resumed = result("resume", batch_file(run, header, *rest), "-n", 12)
    assert resumed["tokens"][:9] == first["tokens"] and "the rest may differ" in resumed["stderr"]
    assert "may differ" not in result("resume", run, "-n", 14)["stderr"]


def test_a_stored_run_of_format_1_opens_whole(result, small_path, tmp_path):
    (run := tmp_path / "run").write_bytes((DATA / "run-1.jsonl").read_bytes())
    stored = [token for record in records(run) for token in record.get("tokens", [])]
    resumed = result("resume", run, "-m", small_path, "-n", 12)
    assert (resumed["tokens"][:6], len(resumed["tokens"]), resumed["seed"]) == (stored, 12, 1)
    # The flags that the run was stored with. An unbroken run with them gives the six new tokens too.
    flags = "-s", 1, "-l", "5+1", "--dry-multiplier", 1, "-r", "zz", "--ignore-eos", "--stop-on-loop"
    unbroken = result("-m", small_path, "--backend", "cpu", "-p", "hi", "-n", 12, *flags)
    assert (resumed["prompt_tokens"], resumed["tokens"]) == (unbroken["prompt_tokens"], unbroken["tokens"])


def test_a_prompt_cache_is_used_as_far_as_it_matches(family, result, tmp_path):
    (model, drafter), cache = family, tmp_path / "cache"

    def reused(prompt, *flags):
        line = *model, "-no-cnv", "-p", prompt, "-s", 2, "-n", 40, *NOISY, *drafter
        got, plain = result(*line, "--prompt-cache", cache, *flags), result(*line)
        assert (got["tokens"], got["stats"]["accepted"]) == (plain["tokens"], plain["stats"]["accepted"])
        return got["stats"]["reused_tokens"]

    result(*model, *drafter, "-no-cnv", "-p", TEXT, "-n", 0, "--prompt-cache", cache)
    assert reused(TEXT, "-ub", 33, "-c", 2048) == len(TEXT) - 1
    assert reused(TEXT[:200] + "?" * 40) == (200 if "qwen3.gguf" in str(model) else 0)
    before = cache.read_bytes()
    assert reused(TEXT[:200] + "!" * 40, "--prompt-cache-ro") == 200 and cache.read_bytes() == before
    assert [reused(TEXT[:100]) for _ in range(2)][1] == 99


def test_a_cache_of_the_whole_run_serves_a_prompt_that_goes_on_from_it(result, small_path, tmp_path):
    biases = [word for letter in "xyz" for word in ("-l", f"{tiny.TOKENS.index(letter)}+99")]
    line = "-m", small_path, "--backend", "cpu", "-no-cnv", "-n", 30, *biases, "--prompt-cache", tmp_path / "cache"
    text = result(*line, "-p", "0", "--prompt-cache-all")["text"]
    assert result(*line, "-p", f"0{text}!")["stats"]["reused_tokens"] == 30


def test_a_stale_or_damaged_prompt_cache_is_ignored_and_a_strangers_file_is_kept(result, line, tmp_path):
    line, cache = (*line, "-n", 9, "-p", TEXT), tmp_path / "cache"
    plain, rng = result(*line, "--prompt-cache", cache), random.Random(0)
    good, other = cache.read_bytes(), tiny.write_llama(tmp_path / "other.gguf", seed=1)
    flipped = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in rng.sample(range(9000, len(good) - 900), 4)]
    for data in [b"", good[: len(good) // 2], *flipped]:
        cache.write_bytes(data)
        got = result(*line, "--prompt-cache", cache)
        assert got["tokens"] == plain["tokens"] and "is ignored: it is damaged" in got["stderr"]
        assert result(*line, "--prompt-cache", cache)["stats"]["reused_tokens"] > 300
    for flags, cause in [(["-m", other], "model"), (["-ctv", "f32"], "cache type")]:
        assert (
            f"made with another {cause}"
            in result(*line, *flags, "--prompt-cache", cache, "--prompt-cache-ro")["stderr"]
        )
    cache.write_text("my notes")
    assert "was not written" in result(*line, "--prompt-cache", cache)["stderr"] and cache.read_text() == "my notes"


def test_damage_behind_the_pages_that_the_pool_has_already_is_noticed(small, tmp_path, monkeypatch):
    """From Python 3.12, a seek in a zip file's member turns off its checksum. Here it does so in any version."""
    seek = zipfile.ZipExtFile.seek
    monkeypatch.setattr(
        zipfile.ZipExtFile, "seek", lambda member, to: setattr(member, "_expected_crc", None) or seek(member, to)
    )
    prompt, path = random_prompt(600), tmp_path / "state"

    def state_files_after(ids):
        runner = WatchedRunner(small, backend := make_backend("cpu"), 1024, spare_pages=4)
        generate(runner, ids, GREEDY, 1, scheduler=(scheduler := Scheduler(runner)))
        return StateFiles(Plan(placed(Model.read(small), runner.settings, [backend])[0]), scheduler.pool, []), scheduler

    files, scheduler = state_files_after(prompt)
    files.write(path, scheduler.pool.open([*prompt, 5], scheduler.pool.find([*prompt, 5])))
    with zipfile.ZipFile(path) as archive:
        member = archive.infolist()[1]
    data = bytearray(path.read_bytes())
    data[member.header_offset + member.file_size * 7 // 10] ^= 1  # in the third page
    path.write_bytes(data)
    with pytest.raises(Unusable, match="damaged"):
        state_files_after(prompt[:300])[0].read(path, [*prompt, 5])


def test_events_stream_as_json_lines(longdraft, tmp_path):
    call = ["<tool_call>", '{"name":"f","arguments":{}}', "</tool_call>"]
    template = "{{ tools | length }}"
    model = tiny.reciting(tmp_path / "m.gguf", ["<think>", "h", "m", "</think>", "O", "K", *call], template)
    tools = batch_file(tmp_path / "tools", [{"name": "f"}])
    out = longdraft("-m", model.path, "-p", "hi", "--tools", tools, "--jsonl", "--temp", 0, "--backend", "cpu")[1]
    *events, summary = map(json.loads, out.splitlines())
    texts = [{"type": kind, "text": x} for kind, text in [("reasoning", "hm"), ("text", "OK")] for x in text]
    assert events == [*texts, {"type": "tool_call", "name": "f", "arguments": {}}]
    assert (summary["type"], summary["text"], summary["stop_reason"]) == ("summary", "OK", "eos")


def test_a_limit_below_the_saved_tokens_only_shows_fewer_and_changes_nothing(result, small_path, tmp_path):
    run = tmp_path / "my.run"
    first = result("run", "-m", small_path, "-p", "a", "-n", 30, *NOISY, "--save", run)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(files) == 2
    for count in (0, 7):
        assert result("resume", run, "-n", count)["tokens"] == first["tokens"][:count]
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}
    with run.open("a") as file:
        file.write('{"max_tokens": 0}\n')  # some run files hold such a line
    assert result("resume", run)["tokens"] == first["tokens"]
