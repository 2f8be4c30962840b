"""Limits, signals, broken streams and damaged caches."""

import json
import os
import signal
import subprocess
import sys
import tracemalloc

import pytest

from longdraft.gguf_loader.tokenizers.byte_bpe import ByteBpe
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.planning import limits
from tests.support import sidecars
from tests.support.lines import NOISY, TEXT, batch_file, records

MIB = 1 << 20
GROUPS = {
    "version 2, nested": {
        "proc/self/cgroup": "0::/user.slice/run.scope\n",
        "sys/fs/cgroup/user.slice/memory.max": "9000",
        "sys/fs/cgroup/user.slice/memory.current": "7000",
        "sys/fs/cgroup/user.slice/memory.stat": "anon 1\nactive_file 500\ninactive_file 1500\n",
        "sys/fs/cgroup/user.slice/cpu.max": "max 100000",
        "sys/fs/cgroup/user.slice/run.scope/memory.max": "max",
        "sys/fs/cgroup/user.slice/run.scope/memory.current": "10",
        "sys/fs/cgroup/user.slice/run.scope/cpu.max": "350000 100000",
    },
    "version 1, in a container that sees only its own group": {
        "proc/self/cgroup": "5:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n1:name=systemd:/docker/1f\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "7000",
        "sys/fs/cgroup/memory/memory.stat": "active_file 1\ntotal_active_file 500\ntotal_inactive_file 1500\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("kind", GROUPS)
def test_a_control_groups_limits_count_and_its_cached_files_do_not(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert limits.free_host_memory(tmp_path) > MIB and limits.usable_cpus(tmp_path) == 64
    for name, text in GROUPS[kind].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (limits.free_host_memory(tmp_path), limits.usable_cpus(tmp_path)) == (4000, 3)


def test_more_threads_than_cpus_are_obeyed_with_a_note(run_small, monkeypatch):
    monkeypatch.setattr("longdraft.runtime.llm_engine.usable_cpus", lambda: 2)
    notes = [run_small("-p", "hi", "-n", 1, "-t", threads)[2] for threads in (2, 3)]
    assert "is more than" not in notes[0] and "-t 3 is more than the CPUs that this process may use (2)" in notes[1]


@pytest.fixture
def shell(request):
    """Runs the real command with a shell's prefix and redirections."""

    def run(*arguments, before="", after=""):
        script = f'{before} exec "$@" {after}'
        command = ["bash", "-c", script, "bash", sys.executable, "-m", "longdraft", *map(str, arguments)]
        return subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)

    return run


def test_the_plan_sees_a_limit_on_address_space(shell, tmp_path):
    code = "import psutil, torch; print(psutil.Process().memory_info().vms >> 10)"
    limit = f"ulimit -v {int(subprocess.check_output([sys.executable, '-c', code])) + 2048 * 1024};"
    line = "--backend", "cpu", "-no-cnv", "-p", "hi", "-n", 2, "--spec-type", "none", "--json"
    refused = shell("-m", sidecars.real_model(tmp_path, "qwen3-8b").path, *line, before=limit)
    assert refused.returncode == 2 and "takes over" not in refused.stderr
    fitted = shell(
        "-m",
        sidecars.real_model(tmp_path, "qwen3-8b", layers=2, vocabulary=300, context=1 << 20).path,
        *line,
        before=limit,
    )
    assert fitted.returncode == 0 and json.loads(fitted.stdout)["stats"]["recoveries"] == 0, fitted.stderr


def test_closed_or_full_streams_leave_stdout_clean_and_whole(shell, result, small_path, tmp_path):
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 3, "-n", 9, *NOISY
    whole = result(*line)["tokens"]
    for index, redirection in enumerate(["2>&-", "2>/dev/full"]):
        done = shell(*line, "--json", "--save", run := tmp_path / str(index), after=redirection)
        assert (done.returncode, json.loads(done.stdout)["tokens"]) == (0, whole)
        assert records(run)[-1]["stop_reason"] == "length"
    for redirection in (">&-", ">/dev/full"):
        done = shell(*line, after=redirection)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        assert done.stderr.splitlines()[-1].startswith("error: Cannot write to standard output")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_whole_group_ends_a_run_as_ctrl_c_does(number, small_path, tmp_path, request):
    line = (
        "-m",
        small_path,
        "--backend",
        "cpu",
        "-p",
        "hi",
        "-c",
        500_000,
        *NOISY,
        "--jsonl",
        "--save",
        tmp_path / "run",
    )
    process = subprocess.Popen(
        [sys.executable, "-m", "longdraft", *map(str, line)],
        cwd=request.config.rootpath,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    process.stdout.readline()
    os.killpg(process.pid, number)
    out, err = process.communicate()
    summary = json.loads(out.splitlines()[-1])
    assert (process.returncode, summary["stop_reason"], summary["stats"]["recoveries"]) == (130, "interrupt", 0)
    assert b"go on with: longdraft resume" in err


def test_a_damaged_kernel_in_the_cache_is_compiled_again(tmp_path, monkeypatch):
    from longdraft.runtime.backends.cpu import compiler, isa, rows

    monkeypatch.setenv("LONGDRAFT_CACHE", str(tmp_path))
    compiler.Compiled(isa.best_isa(), rows.take_rows)
    (path,) = tmp_path.glob("**/*.o")
    good = path.read_bytes()
    for damaged in (b"", good[: len(good) // 2], good[:99] + bytes([good[99] ^ 1]) + good[100:]):
        path.write_bytes(damaged)
        assert compiler.Compiled(isa.best_isa(), rows.take_rows).address and path.read_bytes() == good


def test_a_run_that_moves_to_the_portable_kernels_says_that_the_rest_may_differ(
    result, small_path, tmp_path, monkeypatch
):
    from longdraft.runtime.backends.cpu.isa import best_isa

    if not best_isa().fuses:
        pytest.skip("this processor has only the portable kernels")
    line = "-m", small_path, "--backend", "cpu", "-p", TEXT, "-n", 3, "--ignore-eos"
    result(*line, "--save", tmp_path / "run", "--prompt-cache", tmp_path / "cache")
    monkeypatch.setenv("LONGDRAFT_CPU_ISA", "portable")
    assert "another kind of device" in result("resume", tmp_path / "run", "-n", 5)["stderr"]
    assert "made with another kind of device" in result(*line, "--prompt-cache", tmp_path / "cache")["stderr"]


def test_rerunning_a_finished_batch_does_not_hold_its_results_in_memory(longdraft, small_path, tmp_path):
    items = batch_file(tmp_path / "in", *({"id": i, "prompt": "x"} for i in range(2)))
    out = tmp_path / "out"
    line = "batch", items, "-m", small_path, "--backend", "cpu", "-n", 2, "-o", out
    longdraft(*line)
    first, second = records(out)

    def peak_with(old_results):
        old = (first | {"id": f"old {i}", "tokens": list(range(9000))} for i in range(old_results))
        batch_file(out, first, second, *old)
        tracemalloc.start()
        code, _, err = longdraft(*line)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert code == 0 and "2 done before" in err
        return peak

    parsing_flags = peak_with(0)
    assert peak_with(200) - parsing_flags < out.stat().st_size / 6


@pytest.mark.parametrize("flags", [[], ["-no-cnv"]])
def test_a_prompt_that_is_far_too_long_is_refused_before_most_of_it_is_encoded(run_small, flags, tmp_path, monkeypatch):
    encode, lengths = ByteBpe.encode, []
    monkeypatch.setattr(ByteBpe, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    (tmp_path / "long").write_text("1 2 3 4 " * 200_000)
    code, _, err = run_small("-f", tmp_path / "long", "-c", 131072, *flags)
    assert code == 2 and "more tokens than a context of 131,072" in err and sum(lengths) < 200_000


def test_a_long_prompt_that_just_fits_is_not_refused(small):
    tokenizer, text = Tokenizer(small), "<|endoftext|>" * 30_000
    assert len(tokenizer.encode(text)) == 30_000
    assert not tokenizer.clearly_exceeds(text, 30_000) and tokenizer.clearly_exceeds(text, 25_000)
