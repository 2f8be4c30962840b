"""A fresh worker takes over after a fault. The faults are planted here."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from longdraft.runtime.backends.cpu.pool import Pool
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.worker import executor as executor
from longdraft.runtime.worker import transport as worker
from longdraft.runtime.worker.job_state import JobState
from longdraft.runtime.worker.protocol import Apply
from tests.support import tiny
from tests.support.lines import NOISY, TEXT, batch_file, records


@pytest.fixture
def plant(monkeypatch):
    """Has the back end fail in the decoding steps for which the rule holds, once it has done their work."""

    def planted(fails):
        step, run, steps = ModelRunner.step, Pool.run, itertools.count(1)

        def broken(pool, table):
            run(pool, table)
            raise RuntimeError("CUDA error: an illegal memory access")

        def watched(runner, spans):
            decoding = [rows for rows in spans if rows.scored == len(rows.ids)]
            with monkeypatch.context() as patch:
                if decoding and fails(next(steps), runner, decoding):
                    patch.setattr(Pool, "run", broken)
                return step(runner, spans)

        monkeypatch.setattr(ModelRunner, "step", watched)

    return planted


@pytest.mark.parametrize(
    ("fails", "recoveries", "said"),
    [
        (lambda step, *_: step == 7, 1, "with the same settings."),
        (lambda step, runner, _: step > 7 and runner.captures, 2, "without graphs."),
        (lambda step, _, spans: step > 7 and len(spans[0].ids) > 1, 3, "without graphs or drafts."),
    ],
    ids=["once", "with graphs", "with drafts"],
)
def test_a_device_fault_leaves_no_gap_or_repeat(family, longdraft, result, plant, fails, recoveries, said):
    model, drafter = family
    line = *model, *drafter, "-p", TEXT[:60], "-s", 3, "-n", 70, *NOISY
    whole = result(*line)
    plant(fails)
    code, out, err = longdraft(*line, "--jsonl")
    *events, summary = map(json.loads, out.splitlines())
    assert (code, summary["tokens"], summary["stats"]["recoveries"]) == (0, whole["tokens"], recoveries)
    assert "".join(event["text"] for event in events) == whole["text"]
    assert err.count("illegal memory access") == recoveries and said in err


@pytest.mark.parametrize(("flags", "takeovers"), [([], 3), (["--no-recover"], 0)])
def test_a_fault_that_stays_ends_the_run_saved(result, plant, small_path, flags, takeovers):
    line, is_broken = ("-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 3, "-n", 30, *NOISY), True
    line += "--spec-type", "none"
    whole = result(*line)
    plant(lambda step, *_: is_broken and step > 9)
    failed, is_broken = result(*line, *flags, code=1), False
    assert failed["tokens"] == whole["tokens"][: 10 + takeovers] and failed["stderr"].count("takes over") == takeovers
    assert result("resume", re.search(r"longdraft resume (.*)", failed["stderr"])[1])["tokens"] == whole["tokens"]


def test_failures_are_forgotten_after_a_thousand_good_tokens(result, plant, small_path):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 3, "-n", 5600, "-c", 8192, "--spec-type", "none"
    whole = result(*line, *NOISY)
    plant(lambda step, *_: step % 1100 == 0)
    recovered = result(*line, *NOISY)
    assert recovered["tokens"] == whole["tokens"] and recovered["stats"]["recoveries"] == 5
    assert "fallback" not in recovered["stats"]


def test_runs_that_fail_in_the_same_second_are_saved_apart(result, plant, small_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "20261226-120000")
    plant(lambda _, __, spans: spans[0].position > 50)
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 3, "-n", 99, "--no-recover", *NOISY
    saved = {re.search(r"go on with: longdraft resume (.*)", result(*line, code=1)["stderr"])[1] for _ in range(2)}
    assert len(saved) == 2


@pytest.mark.parametrize("slots", [1, 3])
def test_a_batch_survives_faults_and_records_an_item_that_cannot(
    family, longdraft, plant, tmp_path, monkeypatch, slots
):
    healthy = ModelRunner.step
    items = batch_file(tmp_path / "in", *({"id": i, "prompt": "x" * 40 * i} for i in (1, 3, 2)))
    line = "batch", items, *family[0], "-np", slots, "-s", 1, "-n", 20, *NOISY, "-o"
    longdraft(*line, tmp_path / "whole")
    plant(lambda step, _, spans: step == 5 or any(rows.position >= 140 for rows in spans))
    assert longdraft(*line, tmp_path / "out")[0] == 1
    (first, second, third), whole = records(tmp_path / "out"), records(tmp_path / "whole")
    assert [first["tokens"], third["tokens"]] == [record["tokens"] for record in whole[::2]]
    assert first["stats"]["recoveries"] == (1 if slots == 1 else 2) and "illegal memory access" in second["error"]
    monkeypatch.setattr(ModelRunner, "step", healthy)
    assert longdraft(*line, tmp_path / "out")[0] == 0
    retried = records(tmp_path / "out")[-1]
    assert retried["tokens"] == whole[1]["tokens"] and retried["stats"]["resumed_tokens"] > 3


def test_a_killed_worker_is_replaced_and_none_outlives_its_parent(result, small_path, tmp_path):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 3, "-c", 500_000, *NOISY
    command = [sys.executable, "-m", "longdraft", *map(str, line), "--jsonl", "--save", tmp_path / "run"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    parent, lines = psutil.Process(process.pid), [process.stdout.readline() for _ in range(20)]
    (first,) = parent.children()
    first.send_signal(signal.SIGSEGV)
    while parent.children() in ([], [first]):
        lines.append(process.stdout.readline())
    lines += [process.stdout.readline() for _ in range(5000)]  # more than the pipe held
    (second,) = parent.children()
    process.kill()
    assert "the worker process died (signal 11" in process.communicate()[1]  # the worker shares this pipe
    assert second != first
    text = "".join(json.loads(each)["text"] for each in lines)
    tokens = [token for record in records(tmp_path / "run") for token in record.get("tokens", [])]
    whole = result(*line, "-n", len(tokens))
    assert whole["tokens"] == tokens and whole["text"].startswith(text)


def test_every_open_request_goes_on_in_the_fresh_worker(family, longdraft, plant, tmp_path):
    items = batch_file(tmp_path / "in", *({"id": i, "prompt": f"{i}{TEXT[:40]}"} for i in range(6)))
    line = "batch", items, *family[0], "--spec-type", "none", "-s", 1, "-n", 20, *NOISY, "-o"
    longdraft(*line, tmp_path / "whole", "-np", 1)
    plant(lambda step, *_: step == 9)
    code, _, err = longdraft(*line, tmp_path / "out", "-np", 4)
    recovered, whole = records(tmp_path / "out"), records(tmp_path / "whole")
    assert code == 0 and "takes over 6 requests" in err
    assert [record["tokens"] for record in recovered] == [record["tokens"] for record in whole]
    assert [record["stats"]["recoveries"] for record in recovered] == [1, 1, 1, 1, 0, 0]


def test_a_request_that_kills_the_worker_as_it_joins_fails_alone(longdraft, small_path, tmp_path, monkeypatch):
    def deadly(request):
        if request.generation.request.max_tokens == 7:
            raise RunFailure("out of memory")
        return join(request)

    join, limits = JobState.before_admission, (400, 3, 7, 9)
    items = batch_file(tmp_path / "in", *({"id": i, "prompt": "x", "n_predict": n} for i, n in enumerate(limits)))
    monkeypatch.setattr(JobState, "before_admission", deadly)
    line = "batch", items, "-o", tmp_path / "out", "-m", small_path, "--backend", "cpu", "-np", 2, *NOISY
    assert longdraft(*line)[0] == 1
    assert [len(record.get("tokens", [])) for record in records(tmp_path / "out")] == [400, 3, 0, 9]


def test_without_recovery_a_fault_ends_only_the_items_that_were_running(longdraft, plant, small_path, tmp_path):
    items = batch_file(tmp_path / "in", *({"id": i, "prompt": "x"} for i in range(5)))
    plant(lambda step, *_: step == 3)
    line = "batch", items, "-o", tmp_path / "out", "-m", small_path, "--backend", "cpu", "-np", 2, "-n", 40, *NOISY
    assert longdraft(*line, "--no-recover")[0] == 1
    assert ["error" in record for record in records(tmp_path / "out")] == [True, True, False, False, False]


def test_after_one_more_try_later_replies_say_that_they_keep_the_safer_settings(longdraft, plant, small_path, tmp_path):
    items = batch_file(tmp_path / "in", *({"id": i, "prompt": "ab" * 9} for i in range(9)))
    line = "batch", items, "-m", small_path, "--backend", "cpu", "-np", 1, "-s", 1, "-n", 20, *NOISY, "-o"
    longdraft(*line, tmp_path / "whole")
    plant(lambda step, runner, _: step > 3 and runner.captures)
    code, _, err = longdraft(*line, tmp_path / "out")
    first, *_, last = (record["stats"] for record in records(tmp_path / "out"))
    assert (code, first["recoveries"], last["recoveries"], last["graph_captures"]) == (0, 2, 0, 0)
    assert first["fallback"] == last["fallback"] == "without graphs"
    assert "since an earlier failure, the model runs without graphs" in err
    assert err.count("tries the first settings again") == 1 and err.count("takes over") == 4
    for recovered, whole in zip(records(tmp_path / "out"), records(tmp_path / "whole"), strict=True):
        assert recovered["tokens"] == whole["tokens"] and "fallback" not in whole["stats"]


@pytest.mark.parametrize(("last_fault", "tries", "fallback"), [(8, 1, None), (10**9, 3, "without graphs")])
def test_a_long_reply_gets_its_graphs_back_and_tries_less_often_if_they_keep_failing(
    result, plant, small_path, last_fault, tries, fallback
):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 3, "-n", 7000, "-c", 8192, "--spec-type", "none"
    whole = result(*line, *NOISY)
    plant(lambda step, runner, _: 7 <= step <= last_fault and runner.captures)
    recovered = result(*line, *NOISY)
    assert recovered["tokens"] == whole["tokens"] and recovered["stats"].get("fallback") == fallback
    assert recovered["stderr"].count("tries the first settings again") == tries


_IN_THE_TENTH_STEP = (
    "step = ModelRunner.step; n = []; ModelRunner.step = lambda *a: (n.append(1), len(n) == 10 and {}, step(*a))[-1]"
)
_STOP = "os.kill(os.getpid(), signal.SIGSTOP)"
_HALF_A_MESSAGE = f"(os.write(int(sys.argv[1]), bytes([0, 0, 9, 9, 9])), {_STOP})"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (_IN_THE_TENTH_STEP.format(_STOP), "was stopped by a signal"),
        (_IN_THE_TENTH_STEP.format("time.sleep(600)"), "was silent for"),
        (_IN_THE_TENTH_STEP.format(_HALF_A_MESSAGE), "in the middle of a message"),
        ("ModelRunner.__init__ = lambda *_: time.sleep(600)", "was silent for"),
    ],
    ids=["stopped", "hung", "stopped while it sends", "hung while it loads"],
)
def test_a_stopped_or_hung_worker_is_replaced(result, small_path, tmp_path, monkeypatch, fault, said):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 3, "-n", 30, "--spec-type", "none", *NOISY
    whole, real = result(*line), worker.RemoteWorker

    def faulty(patience):
        """The first worker gets the fault."""
        monkeypatch.setattr(executor, "RemoteWorker", real)
        code = f"import os, signal, sys, time; from longdraft.runtime.engine.model_runner import ModelRunner; {fault}"
        (made := real(patience)).send(Apply(exec, (code, {})))
        made.receive()
        return made

    monkeypatch.setattr(executor, "RemoteWorker", faulty)
    monkeypatch.setattr(worker, "_STOPPED_SECONDS", 1)
    monkeypatch.setattr("longdraft.runtime.worker.job._SILENT_SECONDS", 4)
    recovered = result(*line)
    assert recovered["tokens"] == whole["tokens"] and said in recovered["stderr"]


def test_two_threads_that_close_a_worker_close_its_socket_once(monkeypatch):
    """The engine thread closes a worker that it finds dead, also when another thread is closing it."""
    remote, closed = worker.RemoteWorker(), []

    def slow_close():
        closed.append(remote._connection.fileno())
        time.sleep(0.3)

    monkeypatch.setattr(remote._connection, "_close", slow_close)
    other = threading.Thread(target=remote.close)
    other.start()
    remote.close()
    other.join()
    os.close(closed[0])
    assert len(closed) == 1


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35moe", "deepseek4"])
def test_an_item_with_nans_fails_alone_and_costs_no_reload(longdraft, tmp_path, architecture):
    metadata, tensors = tiny.parts_of(architecture, ("F32",))
    tensors["token_embd.weight"][1].view(np.float32)[tiny.TOKENS.index("Q")] = np.nan
    prompts = {"before": TEXT[:70], "poisoned": f"{TEXT[:50]}Q{TEXT[:300]}", "after": TEXT[:60]}
    line = "-m", tiny.write_gguf(tmp_path / "nan.gguf", metadata, tensors), "--backend", "cpu", "-no-cnv", "-s", 1
    line += "-n", 20, "-l", f"{tiny.TOKENS.index('Q')}-inf", *NOISY
    alone = batch_file(tmp_path / "alone", {"id": "after", "prompt": prompts["after"]})
    assert longdraft("batch", alone, "-o", tmp_path / "expected", *line)[0] == 0
    items = batch_file(tmp_path / "in", *({"id": name, "prompt": text} for name, text in prompts.items()))
    code, _, err = longdraft("batch", items, "-o", tmp_path / "out", *line)
    _, poisoned, after = records(tmp_path / "out")
    assert code == 1 and "logits that are finite" in poisoned["error"]
    assert after["tokens"] == records(tmp_path / "expected")[0]["tokens"]
    assert err.count(", context 4096, 3 slots, seed 1") == 1  # each load says this
