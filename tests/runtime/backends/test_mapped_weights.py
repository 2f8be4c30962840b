"""Repacked weights in the cache folder: written once, never stale, bounded, and able to exceed memory."""

import errno
import json
import os
import subprocess
import sys

import psutil
import pytest

from longdraft.gguf_loader.cache import lock_of
from longdraft.runtime.backends.cpu import repacker, weight_file, weight_folder
from longdraft.runtime.backends.cpu.ops import CpuOps
from tests.support import tiny
from tests.support.lines import NOISY


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Even a tiny model is mapped, into a folder of the test's own."""
    monkeypatch.setattr(weight_folder, "SMALLEST_MAPPED", 1)
    monkeypatch.setattr(weight_folder, "private_folder", lambda name: tmp_path / "cache" / name)
    return tmp_path / "cache" / "weights"


@pytest.fixture
def model(tmp_path):
    return tiny.model(tmp_path, "qwen35moe", ("Q8_0", "Q4_0", "F16"), mtp=False).path


@pytest.fixture
def tokens(result):
    def run(path, *flags):
        return result("-m", path, "--backend", "cpu", "-p", "hi", "-s", 1, "-n", 12, *NOISY, *flags)["tokens"]

    return run


def files_in(folder):
    return sorted(folder.glob("*.panels"))


def test_a_second_start_repacks_nothing_and_no_mmap_writes_nothing(folder, model, tokens, monkeypatch):
    plain = tokens(model, "--no-mmap")
    assert not folder.exists()
    assert tokens(model) == plain and len(files_in(folder)) == 1
    monkeypatch.setattr(repacker, "pack_panels", None)
    monkeypatch.chdir(model.parent)
    assert tokens(model.name, "-dev", "CPU,CPU") == plain


def test_the_file_is_mapped_so_that_processes_share_it(folder, model, tokens, monkeypatch):
    record, mappings = CpuOps.record, []

    def watched(ops, step):
        mappings.extend(psutil.Process().memory_maps(grouped=False))
        return record(ops, step)

    monkeypatch.setattr(CpuOps, "record", watched)
    tokens(model)
    assert {each.perms for each in mappings if each.path == str(files_in(folder)[0])} == {"r--s"}


def test_an_edit_that_keeps_the_size_the_time_and_the_identity_is_seen(folder, tmp_path, tokens):
    file = tiny.model(tmp_path, "qwen3")
    before, status, output = tokens(file.path), file.path.stat(), file.tensors["output.weight"]
    with file.path.open("r+b") as stored:
        stored.seek(output.offset + 20 * output.row_bytes)
        stored.write(output.read_rows(150, 100).tobytes())
    os.utime(file.path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file.identity == type(file).open(file.path).identity
    assert tokens(file.path) == tokens(file.path, "--no-mmap") != before
    assert len(files_in(folder)) == 1


def test_a_cut_file_is_written_again(folder, model, tokens):
    plain, (path,) = tokens(model), files_in(folder)
    whole = path.read_bytes()
    os.truncate(path, len(whole) // 2)
    assert tokens(model) == plain and path.read_bytes() == whole


def fill_the_disk(monkeypatch):
    def flush(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(weight_file._AlignedWriter, "flush", flush)


def test_a_full_disk_costs_only_time(folder, model, tokens, monkeypatch):
    fill_the_disk(monkeypatch)
    assert tokens(model) == tokens(model, "--no-mmap")
    assert not [path for path in folder.iterdir() if path.stat().st_size]


def test_a_source_that_changes_while_it_is_read_is_an_error(folder, model, longdraft, monkeypatch):
    make_room = weight_file.make_room
    monkeypatch.setattr(weight_file, "make_room", lambda *given: (make_room(*given), os.utime(model, (1, 1))))
    code, _, err = longdraft("-m", model, "--backend", "cpu", "-p", "hi")
    assert code == 1 and "changed while it was loading" in err and not files_in(folder)


def test_a_file_that_another_process_is_writing_makes_no_room(folder):
    folder.mkdir(parents=True)
    busy, abandoned = (folder / f"{name}.1.1.panels.partial" for name in "ab")
    for path in (busy, abandoned):
        path.write_bytes(bytes(100))
    with lock_of(busy.with_suffix("")):
        weight_folder.make_room(folder / "c.1.1.panels", 100, 100)
    assert busy.exists() and not abandoned.exists()


def test_the_file_used_least_recently_makes_room(folder, tmp_path, tokens, monkeypatch):
    paths = [tiny.write_llama(tmp_path / f"{name}.gguf") for name in "abc"]
    tokens(paths[0])
    size = files_in(folder)[0].stat().st_size
    monkeypatch.setattr(weight_folder, "room", lambda limit: 2 * size)
    for path in (paths[1], paths[0], paths[2]):
        tokens(path)
    assert [path.name[0] for path in files_in(folder)] == ["a", "c"]


def test_the_limit_is_half_of_the_free_disk_and_never_all_of_it(folder, monkeypatch):
    usage = type("Usage", (), {"free": 11 << 30})
    monkeypatch.setattr(weight_folder.shutil, "disk_usage", lambda _: usage)
    assert [weight_folder.room(limit) >> 30 for limit in (None, 0, 7 << 30, 99 << 30)] == [5, 0, 7, 10]


@pytest.fixture
def too_large(tmp_path, longdraft, monkeypatch):
    """A model, on a machine that lacks the memory for a third of its experts."""
    path = tiny.model(tmp_path, "qwen3moe", ("Q8_0",), experts=64, expert_hidden=256, context=256).path
    (whole,) = json.loads(longdraft("inspect", "-m", path, "--backend", "cpu", "--json")[1])["plan"]["devices"]
    assert whole["mapped"] == 0
    monkeypatch.setattr("longdraft.runtime.planning.plan.PROGRAM_BYTES", {"cpu": 0})
    free = whole["weights"] * 2 // 3 + 2 * (whole["total"] - whole["weights"] - whole["program"])
    monkeypatch.setattr("longdraft.runtime.planning.machines.free_host_memory", lambda: min(free, whole["weights"] - 1))
    return path


def test_experts_that_exceed_memory_stay_on_disk(folder, too_large, longdraft, result, monkeypatch):
    line = "-m", too_large, "--backend", "cpu", "-ub", 16
    asked, launch = [], CpuOps._launch
    monkeypatch.setattr(
        CpuOps, "_launch", lambda ops, kernel, *rest: (asked.append(kernel[0].__name__), launch(ops, kernel, *rest))
    )
    on_disk = result(*line, "-p", "hi", "-s", 1, "-n", 12, *NOISY)
    assert "MiB of experts do not fit in memory" in on_disk["stderr"] and "read_ahead" in asked
    (device,) = json.loads(longdraft("inspect", *line, "--json")[1])["plan"]["devices"]
    assert device["mapped"] > 0 and device["total"] <= device["free"] < device["weights"] + device["mapped"]
    code, _, err = longdraft(*line, "-p", "hi", "--no-mmap")
    assert code == 2 and "--mmap-limit" in err
    monkeypatch.setattr("longdraft.runtime.planning.machines.free_host_memory", lambda: 1 << 33)
    assert result(*line, "-p", "hi", "-s", 1, "-n", 12, *NOISY, "--no-mmap")["tokens"] == on_disk["tokens"]


def test_a_full_disk_is_an_error_if_the_experts_exceed_memory(folder, too_large, longdraft, monkeypatch):
    fill_the_disk(monkeypatch)
    code, _, err = longdraft("-m", too_large, "--backend", "cpu", "-ub", 16, "-p", "hi")
    assert code == 1 and "No space left" in err and "LONGDRAFT_CACHE" in err


def test_a_run_on_the_cpu_imports_no_torch(model, tokens, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('torch is slow to import')")
    line = "-m", model, "--backend", "cpu", "-p", "hi", "-s", 1, "-n", 12, *NOISY, "--json", "--save", tmp_path / "run"
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.getcwd()}"}
    done = subprocess.run([sys.executable, "-m", "longdraft", *map(str, line)], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tokens"] == tokens(model) and (tmp_path / "run.state").exists()
