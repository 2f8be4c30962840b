"""`longdraft doctor` names each fault that is planted here."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from longdraft.runtime.backends.cpu.ops import CpuOps
from longdraft.runtime.backends.ops import AttentionMask, Ops, Rescale
from longdraft.runtime.bench.prompts import PROMPTS
from longdraft.runtime.doctor import kernels
from longdraft.runtime.doctor.cases import EVERY_CASE
from longdraft.runtime.doctor.trace import Trace
from longdraft.runtime.engine import open_backends
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.planning.devices import Device, Machine
from longdraft.runtime.worker.executor import Executor
from longdraft.runtime.worker.transport import Hang
from tests.support import tiny
from tests.support.backends import FAST, make_backend
from tests.support.lines import TEXT, batch_file
from tests.support.runs import WatchedRunner

SECRET = "my secret " + TEXT[:30]


@pytest.fixture
def line(tmp_path):
    flags = "--spec-type", "draft-mtp", "-p", SECRET, "-n", 24, "-s", 10, "--ignore-eos"
    return "-m", tiny.model(tmp_path, "qwen35").path, "--backend", "cpu", *flags


@pytest.fixture
def doctor(longdraft):
    def run(*flags):
        code, out, err = longdraft("doctor", *flags, "--json")
        report = json.loads(out or pytest.fail(err))
        assert code == (not report["clean"]) == bool(report["faults"])
        return report

    return run


def wrap(monkeypatch, owner, name, change):
    """`change` gets the original, and then its arguments."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **named: change(original, *arguments, **named))


def only_cases(monkeypatch, *names):
    monkeypatch.setattr("longdraft.runtime.doctor.machine.EVERY_CASE", {name: EVERY_CASE[name] for name in names})
    monkeypatch.setattr("longdraft.runtime.doctor.machine.CARD_CASES", {})


def shortsighted(monkeypatch, when):
    def attend(original, ops, batch, q, k, v, how, out):
        original(ops, batch, q, k, v, replace(how, mask=AttentionMask(3)) if when(ops, batch) else how, out)

    wrap(monkeypatch, CpuOps, "attend", attend)


def test_a_healthy_run_is_clean_and_the_report_keeps_the_prompt_private(family, doctor, longdraft):
    line = *family[0], *family[1], "-p", SECRET, "-n", 24, "-dev", "CPU,CPU", "-hft", "hf_token"
    report = doctor(*line, "--repeat", 2)
    assert report["clean"] and not report["warnings"] and report["numbers"][0]["baseline"] == "the reference"
    assert [(trial["name"], trial["drafted"] > 0) for trial in report["trials"]] == [
        ("plain", False),
        ("as given", True),
    ]
    assert "secret" not in json.dumps(report) and "hf_token" not in json.dumps(report)


@pytest.fixture
def unprompted(small_path):
    return "-m", small_path, "--backend", "cpu", "-n", 4, "-s", 1, "--ignore-eos"


def test_the_text_report_explains_its_terms_and_says_that_the_texts_were_equal(longdraft, unprompted):
    code, out, err = longdraft("doctor", *unprompted, "-p", "hi")
    words = " ".join(out.split())
    assert code == 0 and "Your flags produced the same text as the baseline, token for token.\n" in out
    assert "device description" in words and "The baseline turns off drafts" in words
    assert "0 means identical, and a median over the tokens above 0.05 is a fault." in words
    assert "plain" not in out + err and "built-in" not in err


def test_texts_are_not_called_equal_when_the_baseline_crashed(longdraft, unprompted, monkeypatch):
    def crash_without_graphs(original, executor, setup, job):
        if not setup.plan.target.settings.graphs:
            raise RunFailure("illegal address")
        return original(executor, setup, job)

    wrap(monkeypatch, Executor, "events", crash_without_graphs)
    code, out, _ = longdraft("doctor", *unprompted, "-p", "hi")
    assert code == 1 and "Fault: Even the baseline crashed: illegal address" in out
    assert re.search(r"your flags +finished", out) and "same text" not in out


@pytest.mark.parametrize("piped", [None, "", "hi"], ids=["terminal", "empty pipe", "piped prompt"])
def test_with_no_prompt_it_uses_a_built_in_one_and_says_so(longdraft, unprompted, tmp_path, monkeypatch, piped):
    (tmp_path / "stdin").write_text(piped or "")
    with open(tmp_path / "stdin") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(stdin, "isatty", lambda: piped is None)
        code, out, err = longdraft("doctor", *unprompted, "--json")
    report, is_built_in = json.loads(out), not piped
    assert code == 0 and ("so doctor uses its built-in prompt" in err) == is_built_in
    assert (PROMPTS["prose"] in shlex.split(report["clean_command"])) == is_built_in
    assert (report["model"]["prompt_length"] > len(PROMPTS["prose"])) == is_built_in


def test_state_that_is_not_rolled_back(doctor, longdraft, result, line, monkeypatch):
    def keeping_every_row(step, runner, spans):
        return step(runner, [rows._replace(state_at=rows.position, state_until=rows.end) for rows in spans])

    wrap(monkeypatch, ModelRunner, "step", keeping_every_row)
    report = doctor(*line, "-dev", "CPU,CPU", "--include-prompt")
    found = report["first_difference"]
    assert report["at_fault"] == ["drafter"] and (found["op"], found["layer"]) == ("delta_rule", "blk.0")
    broken, mended = result(*line), result(*shlex.split(report["clean_command"])[1:])
    assert broken["tokens"][: found["index"]] == mended["tokens"][: found["index"]]
    assert broken["tokens"][found["index"]] != mended["tokens"][found["index"]] and found["plain"] != found["given"]
    text = longdraft("doctor", *line)[1]
    assert "Fault: With your flags, the run produced different text from the baseline.\n" in text
    assert "The fault went away in the trial 'no drafts'.\n" in text and "--spec-type none" in text
    assert "The first op whose output differs is delta_rule (blk.0)" in text
    assert re.search(r"your flags +produced different text", text) and "Your flags produced the same" not in text
    assert report["faults"] == [
        "as given, 1 of 1 runs failed. The first changed the text",
        "the drafter is involved: the trial 'no drafts' is clean.",
    ]


def test_a_length_that_is_frozen_in_a_graph(doctor, line, monkeypatch):
    shortsighted(monkeypatch, lambda ops, _: ops._recording is not None)
    report = doctor(*line)
    assert report["at_fault"] == ["graphs"] and "--disable-graphs" in report["clean_command"]
    assert "look to the graphs" in report["first_difference"]["cause"] and not report["first_difference"]["before"]


def test_a_kernel_that_is_wrong_only_in_wide_steps_and_a_spoiled_prompt_cache(
    doctor, result, line, tmp_path, monkeypatch
):
    line = *line, "-s", 1  # with some seeds, the changed logits change no token
    with monkeypatch.context() as patch:
        shortsighted(patch, lambda _, batch: batch.width > 16)
        report = doctor(*line)
        assert report["at_fault"] == ["-ub"] and report["first_difference"]["op"] == "attend"
        result(*line, "--prompt-cache", tmp_path / "cache")
    assert doctor(*line, "--prompt-cache", tmp_path / "cache")["at_fault"] == ["prompt cache"]


@pytest.mark.parametrize(("error", "verdict"), [(RuntimeError("illegal address"), "crashed"), (Hang("silent"), "hung")])
@pytest.mark.parametrize("broken", ["CUDA0", "CUDA2"])
def test_a_crash_or_a_hang_on_one_device(doctor, line, monkeypatch, error, verdict, broken):
    cards = tuple(Device(f"CUDA{i}", "cpu", 1 << 33) for i in range(3))
    monkeypatch.setattr(
        "longdraft.runtime.config.prepare.this_machine", lambda *_: Machine(Device("CPU", "cpu", 1 << 33), cards)
    )

    def opened(original, device, *rest):
        if device.name == broken:
            raise error if verdict == "hung" else RunFailure(str(error))
        return original(device, *rest)

    wrap(monkeypatch, open_backends, "open_backend", opened)
    report = doctor(*line, "-ts", "2,1,1")
    assert f"device {broken}" in report["at_fault"] and not any("CUDA1" in x for x in report["at_fault"])
    assert report["trials"][1][verdict] == 1 and broken not in report["clean_command"]


def test_a_fault_in_one_run_of_five(doctor, line, monkeypatch):
    def append(original, generation, pick, is_forced):
        is_due = generation.request.sampling.seed % 5 == 3 and len(generation.tokens) == 70
        return original(generation, pick + (is_due and bool(generation.stats.graph_captures)), is_forced)

    wrap(monkeypatch, Generation, "_append", append)
    assert doctor(*line)["clean"]
    report = doctor(*line, "--repeat", 10)
    assert report["at_fault"] == ["graphs"] and (report["trials"][1]["differs"], report["trials"][1]["runs"]) == (2, 10)
    assert "Raise --repeat" in report["warnings"][0]


def test_a_kernel_that_is_always_wrong_shows_with_a_model_and_without(doctor, line, monkeypatch):
    only_cases(monkeypatch, "attention", "Q8_0 weights", "draft chain")
    assert [check["fault"] for check in doctor("--backend", "cpu")["kernels"]] == [None] * 3
    shortsighted(monkeypatch, lambda *_: True)
    report = doctor(*line)
    assert report["at_fault"] == ["back end"] and "far off is attend (blk.1)" in report["faults"][0]
    assert report["clean_command"] is None and "attend (blk.0) is off by" in doctor("--backend", "cpu")["faults"][0]


@pytest.mark.parametrize("name", FAST)
def test_the_kernel_checks_pass_and_use_every_op(name, monkeypatch):
    ops, used = type(make_backend(name).ops), set()
    names = {op for op in vars(Ops) if not op.startswith("_")} - {"store"}  # which is the first half of attend
    for op in names:
        wrap(monkeypatch, ops, op, lambda original, *rest, op=op, **named: (used.add(op), original(*rest, **named))[1])
    device = Device("CUDA0" if name == "cuda" else "CPU", name, 0)
    quick = [case for case in EVERY_CASE if name == "cuda" or "weights" not in case or case.startswith("Q4_K")]
    faults = {case: kernels.check_kernels(device, 2, EVERY_CASE[case]) for case in quick}
    assert faults == dict.fromkeys(quick) and used == names


@pytest.mark.parametrize(
    ("when", "fault"),
    [
        (lambda _, batch: batch.width > 16, "attend (blk.0) gives other bits in a narrow step than in a wide one"),
        (lambda ops, _: ops._recording is not None, "a captured step gives other results than an uncaptured one"),
    ],
)
def test_the_kernel_checks_see_an_error_that_is_too_small_for_the_reference(doctor, monkeypatch, when, fault):
    def attend(original, ops, batch, q, k, v, how, out):
        original(ops, batch, q, k, v, how, out)
        if when(ops, batch):
            ops.rescale(batch, out, Rescale(factor=1 + 2**-20), out)

    wrap(monkeypatch, CpuOps, "attend", attend)
    only_cases(monkeypatch, "attention")
    assert doctor("--backend", "cpu")["kernels"][0]["fault"].startswith(fault)


def test_a_trace_tells_the_two_uses_of_a_tied_embedding_apart(tmp_path):
    """Gemma rescales both the embedding and the logits."""
    trace = Trace(4, exact=True)
    runner = WatchedRunner(tiny.model(tmp_path, "gemma3"), make_backend("cpu"), watch=trace.watch, graphs=False)
    for position in range(4):
        runner.feed(position, [5], 1)
    assert not any(np.isnan(records).any() for records in trace.records.values())


def test_a_card_that_torch_cannot_use_is_a_fault(doctor, monkeypatch):
    only_cases(monkeypatch)
    monkeypatch.setattr("longdraft.runtime.planning.machines.gpu_present", lambda: True)
    monkeypatch.setattr("torch.version.cuda", None)
    assert "built without CUDA" in doctor()["faults"][0]


def test_a_poor_cache_is_told_from_a_good_one(doctor, tmp_path):
    metadata, tensors = tiny.parts_of("qwen3")
    for layer in range(2):
        tensors[f"blk.{layer}.attn_q_norm.weight"][1][:] *= 6  # sharp attention, which rounding upsets
    line = "-m", tiny.write_gguf(tmp_path / "m.gguf", metadata, tensors), "-p", TEXT, "-n", 9, "--backend", "cpu"
    poor = doctor(*line, "-ctk", "q4_0", "-ctv", "q4_0")
    assert poor["at_fault"] == ["cache type"] and "-ctk" not in poor["clean_command"]
    assert doctor(*line, "-ctk", "q8_0")["clean"]


def test_a_saved_run_is_examined_and_a_trial_with_no_draft_is_flagged(doctor, result, line, tmp_path, monkeypatch):
    result(*line, "--save", run := tmp_path / "run")
    assert "drafted nothing" in doctor(run, "-n", 9, "--spec-draft-p-min", 1)["warnings"][0]
    shortsighted(monkeypatch, lambda ops, _: ops._recording is not None)
    command = doctor(run, "-n", 24)["clean_command"]  # which of the clean ones is fastest depends on the clock
    assert command.startswith(f"longdraft resume {run} ") and "--disable-graphs" in command


def test_faulty_tool_calls_of_the_plain_run_lead_to_the_setting_that_mends_them(doctor, tmp_path):
    pieces = ["<tool_call>", '{"name":"f","arguments":{}}', "</tool_call>"]
    model = tiny.reciting(tmp_path / "m.gguf", pieces, "{{ tools | length }}")
    line = "-m", model.path, "-p", "hi", "--tools", batch_file(tmp_path / "tools", [{"name": "f"}]), "--backend", "cpu"
    assert doctor(*line, "--temp", 0)["trials"][0]["tool_call_errors"] == {
        "malformed": 0,
        "unknown_name": 0,
        "schema": 0,
    }
    # This template shows the model a call, so that a penalty on what it has seen spoils its own.
    shown = "{{ tools | length }}" + pieces[1] + "."
    report = doctor(
        *line, "--temp", 0, "--chat-template", shown, "--presence-penalty", 999, "--repeat-last-n", 4, "-n", 400
    )
    assert report["trials"][0]["tool_call_errors"]["malformed"]
    assert report["at_fault"] == ["no penalties", "the file's own template"]


def test_a_worker_that_dies_or_hangs_is_noticed():
    with closing(Executor(recovers=False, patience=1)) as executor, pytest.raises(Hang):
        executor.apply(time.sleep, 600)
    with closing(Executor(recovers=False, patience=600)) as executor, pytest.raises(RunFailure, match="exit code 7"):
        assert executor.apply(print) is None
        executor.apply(os._exit, 7)


@pytest.mark.slow
def test_a_crash_of_the_process_ends_only_its_trial(line, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'longdraft.runtime.worker.transport' in sys.orig_argv:\n"
        "    from longdraft.runtime.drafters.head import HeadDrafter\n"
        "    HeadDrafter.propose = lambda *_: os.abort()\n"
    )
    command = [sys.executable, "-m", "longdraft", "doctor", *map(str, line), "--json"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["at_fault"]) == (1, ["drafter"]) and "signal 6" in report["faults"][0]
