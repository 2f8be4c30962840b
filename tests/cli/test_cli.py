"""The command as scripts see it: flags, streams, JSON fields and exit codes."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from longdraft.runtime.planning import machines
from tests.support import tiny


@pytest.fixture
def reply(run_small):
    def run(*flags):
        code, out, err = run_small("--json", *flags)
        assert code == 0, err
        return json.loads(out) | {"stderr": err}

    return run


@pytest.fixture
def prompt_text(reply, small):
    from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer

    return lambda *flags: b"".join(map(Tokenizer(small).piece, reply("-n", 0, *flags)["prompt_tokens"])).decode()


def test_stdout_is_the_text_and_json_has_the_promised_fields(run_small, reply):
    flags = "-p", "hi", "-n", 20, "--seed", 3, "--ignore-eos", "--spec-type", "none"
    (code, out, err), result = run_small(*flags), reply(*flags)
    stats = result.pop("stats")
    assert (code, len(result["tokens"])) == (0, 20)
    assert out and result["text"] == result["raw_text"] == out
    expected = {"reasoning": "", "tool_calls": [], "tool_call_errors": [], "seed": 3, "stop_reason": "length"}
    assert result.items() >= expected.items()
    assert stats.pop("prompt_seconds") > 0 and stats.pop("generate_seconds") > 0
    counts = {"steps": 19, "drafted": 0, "accepted": 0, "graph_captures": 2, "graph_replays": 19}
    assert stats == {
        "backend": "cpu",
        "reused_tokens": 0,
        "resumed_tokens": 0,
        "preemptions": 0,
        "context_shifts": 0,
        "recoveries": 0,
        "reasoning_tokens": 0,
        "budget_reached": False,
        **counts,
    }
    start, summary = err.splitlines()
    assert "small.gguf on cpu (" in start and "20 generated at" in summary and summary.endswith("-n was reached")
    assert "\x1b" not in err and "\r" not in err


def test_a_random_seed_is_reported_and_repeats_the_run(reply):
    first, second = reply("-p", "hi", "-n", 30, "--ignore-eos"), reply("-p", "hi", "-n", 30, "--ignore-eos")
    assert first["tokens"] != second["tokens"] and f"seed {first['seed']}" in first["stderr"]
    assert reply("-p", "hi", "-n", 30, "--ignore-eos", "-s", first["seed"])["tokens"] == first["tokens"]


def test_speed_flags_change_no_token(reply, small_path, monkeypatch):
    flags = "-p", "abc abc abc abc", "-n", 150, "--temp", 0, "--ignore-eos"
    plain = reply(*flags, "--spec-type", "none")

    def stats(*more):
        result = reply(*flags, *more)
        assert result["tokens"] == plain["tokens"]
        return result["stats"] | {"stderr": result["stderr"]}

    assert "paused most of the time" in stats("-md", small_path)["stderr"]  # it is as large as the target
    with monkeypatch.context() as patch:
        patch.setattr("longdraft.runtime.worker.loaded_models.least_guess_cost", lambda *_: 0)
        assert stats("-md", small_path)["accepted"] > 0 and stats("--spec-draft-n-max", 0)["drafted"] == 0
    assert stats("-md", small_path, "--spec-type", "draft-simple")["steps"] == 38
    long = stats("--spec-type", "draft-simple", "-md", small_path, "--spec_draft_n_max", 99)
    assert (
        long["steps"] == 10 and "cut to 15" in long["stderr"] and "139 of 139 drafts accepted (100%)" in long["stderr"]
    )
    assert stats("-md", small_path, "--spec-type", "simple", "--spec-draft-p-min", 1)["drafted"] == 0
    assert stats("-md", small_path, "--spec-type", "simple", "--spec-draft-n-min", 4)["drafted"] == 0
    assert "draft model has no effect" in stats("-md", small_path, "--spec-type", "none")["stderr"]
    assert stats("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 2)["drafted"] > 0
    assert "3 threads" in stats("-t", 3, "-ub", 2, "-c", 300)["stderr"]
    assert stats("--disable-graphs")["graph_replays"] == 0
    monkeypatch.setenv("GGML_CUDA_DISABLE_GRAPHS", "")
    assert stats()["graph_captures"] == 0


def test_each_way_to_end_is_reported(reply):
    whole = reply("-p", "hi", "-s", 1, "-c", 1, "--ignore-eos", "--temp", 9, "--top-k", 0)
    assert (whole["stop_reason"], len(whole["prompt_tokens"] + whole["tokens"])) == ("context", 256)
    assert "raise -c" in whole["stderr"] and not {0, 2} & set(whole["tokens"])
    stop = next(a + b for a, b in zip(whole["text"][5:], whole["text"][6:], strict=False) if (a + b).isalnum())
    stopped = reply("-p", "hi", "-s", 1, "--ignore-eos", "--temp", 9, "--top-k", 0, "-r", "never seen", "-r", stop)
    assert (stopped["stop_reason"], stopped["text"]) == ("stop", whole["text"].partition(stop)[0])
    ended = reply("-p", "hi", "-s", 1, "--temp", 9, "--top-k", 0, "--min-p", 0, "--top-p", 1)
    assert ended["stop_reason"] == "eos" and ended["tokens"][-1] in (0, 2)


def test_the_files_sampling_values_apply_unless_a_flag_is_typed(reply, tmp_path):
    path = tiny.write_llama(tmp_path / "m.gguf", {"general.sampling.top_k": 1, "general.sampling.mirostat": 2})
    flags = "-p", "hi", "-n", 20, "-s", 1, "--ignore-eos"
    from_file = reply(*flags, "-m", path)
    assert from_file["tokens"] == reply(*flags, "--temp", 0)["tokens"] != reply(*flags)["tokens"]
    assert reply(*flags, "-m", path, "--top-k", 40)["tokens"] == reply(*flags)["tokens"]
    assert "general.sampling.mirostat in m.gguf has no effect" in from_file["stderr"]


def test_prompt_flags(prompt_text, tmp_path):
    assert prompt_text("-p", "a", "-sys", r"b\n") == "system\nb\\n\nuser\na\nassistant\n"
    assert prompt_text("-no-cnv", "-p", r"a\n\t\"\\n\q\xc3\xa9") == 'a\n\t"\\n\\qé'
    assert prompt_text("-no-cnv", "--no-escape", "-p", r"a\n") == r"a\n"
    assert prompt_text("-no-cnv", "-p", "-fa") == "-fa"
    (tmp_path / "f").write_text("file")
    assert prompt_text("-no-cnv", "-p", "flag", "-f", tmp_path / "f") == "file"
    assert prompt_text("-no-cnv", "-f", tmp_path / "f", "-p", "flag") == "flag"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_file_or_a_pipe_gives_its_text_however_it_was_saved(prompt_text, tmp_path, monkeypatch, encoding, newline):
    path = tmp_path / "prompt.txt"
    path.write_text("é\\n\nb\n\n", encoding, newline=newline)
    assert prompt_text("-no-cnv", "-f", path) == "é\\n\nb\n"
    with path.open() as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert prompt_text("-no-cnv", "-p", "only this") == "only this"
        assert prompt_text("-no-cnv") == "é\\n\nb\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *(("héllo".encode(code), "save it as UTF-8") for code in ("utf-16", "utf-16-le", "cp1252")),
        ("hello".encode("utf-16-le"), "UTF-16"),
        (b"\n", "empty"),
        (b"x " * 600, "1,217 tokens"),
        (b"x" * 100_000, "100,000 characters"),
        (b"x" * 17_000_000, "longer than the limit"),
    ],
    ids=range(8),
)
def test_an_unusable_prompt_file_is_refused(run_small, tmp_path, data, message):
    (tmp_path / "f").write_bytes(data)
    code, out, err = run_small("-f", tmp_path / "f")
    assert (code, out) == (2, "") and message in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-fx on -mx", "-fx: unknown flag\n  -mx: unknown flag"),
        ("-n5", "-n5: unknown flag"),
        ("--json=1", "takes no value"),
        ("stray", "'stray': unexpected"),
        ("-n", "-n needs a value"),
        ("-n many", "Invalid value for '-n'"),
        ("-ub 0", "-ub"),
        ("--top-p 1.5", "--top-p must be from 0 to 1"),
        ("--temp nan", "--temp must be"),
        ("--repeat-penalty 0", "--repeat-penalty must be"),
        ("--repeat-last-n -1", "--repeat-last-n must be"),
        ("--spec-type draft-medusa", "'draft-medusa' is not supported"),
        ("--spec-type draft-simple", "needs a draft model"),
        ("-m absent.gguf", "Cannot read absent.gguf"),
        ("-f absent.txt", "Cannot read absent.txt"),
        (r"-p \xff", "not valid UTF-8"),
    ],
)
def test_a_bad_flag_is_refused_by_name(run_small, flags, message):
    code, out, err = run_small("-p", "hi", *flags.split())
    assert (code, out) == (2, "") and message in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"tokenizer.ggml.pre": "new"}, "pre-tokenizer 'new'"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2"),
        ({"llama.block_count": 1}, "it has the tensor blk.1"),
        ({"llama.block_count": None}, "lacks the metadata key llama.block_count"),
        ({"llama.block_count": "two"}, "should be of type int"),
        ({"llama.feed_forward_length": 96}, "has shape (104, 72)"),
        ({"llama.expert_count": 8}, "lacks the metadata key llama.expert_used_count"),
    ],
)
def test_an_unusable_model_is_refused_with_the_cause(run_small, tmp_path, changes, message):
    code, out, err = run_small("-p", "hi", "-m", tiny.write_llama(tmp_path / "m.gguf", changes))
    assert (code, out) == (2, "") and message in err


@pytest.mark.parametrize(
    ("length", "message"), [(0, "seems to be empty"), (900, "not a usable GGUF"), (-500, "cut short")]
)
def test_a_cut_file_is_refused(run_small, small_path, tmp_path, length, message):
    (tmp_path / "m.gguf").write_bytes(small_path.read_bytes()[:length])
    code, _, err = run_small("-p", "hi", "-m", tmp_path / "m.gguf")
    assert code == 2 and message in err


def test_a_failed_run_exits_1_and_keeps_its_text(run_small, reply, tmp_path):
    flags = "-p", "hi", "--temp", 0, "-n", 9, "--ignore-eos"
    good = reply(*flags)
    fatal = next(
        i for i, token in enumerate(good["tokens"]) if i > 2 and token not in good["prompt_tokens"] + good["tokens"][:i]
    )
    metadata, tensors = tiny.llama_parts()
    tensors["token_embd.weight"][1].view(np.float32)[good["tokens"][fatal]] = np.nan
    flags += ("-m", tiny.write_gguf(tmp_path / "nan.gguf", metadata, tensors), "--json")
    code, out, err = run_small(*flags)
    assert (code, json.loads(out)["tokens"]) == (1, good["tokens"][: fatal + 1])
    assert "finite" in json.loads(out)["error"] and "finite" in err and "Traceback" not in err
    assert "Traceback" in run_small(*flags, "-v")[2]


def test_a_gpu_that_goes_unused_is_explained(run_small, monkeypatch):
    monkeypatch.setattr(machines, "gpu_present", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", None)
    code, _, err = run_small("-p", "hi", "-n", 1, "--backend", "auto")
    assert code == 0 and "a GPU goes unused: torch" in err and "built without CUDA" in err and " on cpu (" in err
    code, _, err = run_small("-p", "hi", "--backend", "cuda")
    assert code == 2 and "built without CUDA" in err


def start(small_path, *flags, before="pass", **streams):
    """A process of its own, with no command named."""
    command = [
        sys.executable,
        "-c",
        f"import sys; {before}; from longdraft.cli.app import main; main()",
        "-m",
        small_path,
    ]
    flags = ["--backend", "cpu", "--ignore-eos", "-c", "500000", *flags]
    return subprocess.Popen([*command, *flags], **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams)


def test_ctrl_c_ends_a_piped_run_with_its_summary_and_needs_no_triton(small_path):
    process = start(small_path, before="sys.modules['triton'] = None", stdin=subprocess.PIPE)
    process.stdin.write(b"hi")
    process.stdin.close()
    assert process.stdout.read(20)
    process.send_signal(signal.SIGINT)
    process.stdout.read()
    assert process.wait() == 130 and process.stderr.read().endswith(b"| interrupted\n")


def test_a_closed_pipe_ends_the_run_quietly(small_path):
    process = start(small_path, "-p", "hi")
    process.stdout.read(5)
    process.stdout.close()
    assert process.wait() == 1 and b"rror" not in process.stderr.read()


def test_a_terminal_gets_bars_and_no_control_characters_from_the_model(small_path, tmp_path):
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    flags = "-p", "hi", "-n", "2000", "--temp", "9", "--top-k", "0", "--min-p", "0", "-s", "1", "--no-recover"
    no_delay = "from longdraft.runtime import progress_bars; progress_bars._DELAY = 0"
    process = start(small_path, *flags, before=no_delay, stdout=terminal, stderr=terminal)
    shown = b""
    while b"-n was reached" not in shown:
        shown += os.read(screen, 4096)
    assert process.wait() == 0
    assert all(label in shown for label in (b"loading small.gguf", b"compiling kernels", b"reading the prompt"))
    assert rb"\x1b" in shown and b"\x1b" not in shown


def test_help_and_bad_flags_do_not_wait_for_torch(small_path):
    assert start(small_path, "-h", before="sys.modules['torch'] = None").wait() == 0
    assert (
        start(
            small_path,
            "-p",
            "hi",
            "-c",
            "16000000",
            "-ub",
            "32768",
            "-ctk",
            "q8_0",
            before="sys.modules['torch'] = None",
        ).wait()
        == 2
    )


def test_a_traceback_spells_out_terminal_escapes(longdraft):
    code, _, err = longdraft("run", "-v", "-m", "no\x1b[31m.gguf", "hi")
    assert code == 2 and "Traceback" in err and "\x1b" not in err
