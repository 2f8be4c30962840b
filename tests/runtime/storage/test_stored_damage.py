"""Whatever longdraft stores and reads back may be damaged. The result is the right text or a clear error."""

import json
import os
import random
import shutil
from pathlib import Path

import psutil
import pytest

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.cpu import compiler
from longdraft.runtime.errors import RunFailure
from tests.runtime.backends.test_mapped_weights import files_in, folder, model, tokens  # noqa: F401
from tests.runtime.storage.test_changed_model import at_step
from tests.support import tiny
from tests.support.lines import NOISY, TEXT


def overwrite(path, start, data):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(data)


def damage(path, rng):
    """As disks, crashes and editors do it. The ends of a file hold its structure, so they get more than their share."""
    data = path.read_bytes()
    near_an_end = min(rng.randrange(400), len(data) - 1)
    start = rng.choice([rng.randrange(len(data))] * 2 + [near_an_end, len(data) - 1 - near_an_end])
    count = min(rng.choice([1, 16, 4096]), len(data) - start)
    digit = next((at for at in range(start, len(data)) if chr(data[at]) in "0123456789"), start)
    match rng.choice(["bit", "digit", "zeros", "noise", "cut"]):
        case "bit":
            overwrite(path, start, bytes([data[start] ^ 1 << rng.randrange(8)]))
        case "digit":
            overwrite(path, digit, b"2" if data[digit] == ord("1") else b"1")
        case "zeros":
            overwrite(path, start, bytes(count))
        case "noise":
            overwrite(path, start, rng.randbytes(count))
        case "cut":
            os.truncate(path, start)


@pytest.mark.parametrize("rounds", [12, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("victim", ["weights", "checksum", "kernel", "state", "prompt cache", "run"])
def test_random_damage_gives_the_right_text_or_a_clear_error(
    folder,
    model,
    longdraft,
    result,
    tmp_path,
    monkeypatch,
    victim,
    rounds,
):
    line = "-m", model, "--backend", "cpu", "-p", TEXT, "-s", 1, "-c", 512, "-t", 1, "--spec-type", "none", *NOISY
    run, cache = tmp_path / "run", tmp_path / "prompt.cache"
    whole = result(*line, "-n", 40, "--prompt-cache", cache)["tokens"]
    result(*line, "-n", 20, "--save", run)
    if victim == "kernel":
        kernels = tmp_path / "kernels"
        shutil.copytree(compiler.private_folder("kernels"), kernels)
        monkeypatch.setattr(compiler, "private_folder", lambda _: kernels)
        used = set()
        cached = compiler._cached
        monkeypatch.setattr(compiler, "_cached", lambda path, build: (used.add(path), cached(path, build))[1])
        compiler.compiled.cache_clear()
        result(*line, "-n", 2)
    paths = {
        "weights": lambda: files_in(folder),
        "checksum": lambda: sorted(folder.glob("*.check*")),
        "kernel": lambda: sorted(used, key=lambda path: (path.stat().st_size, path.name))[:8],  # quick to compile
        "state": lambda: [tmp_path / "run.state"],
        "prompt cache": lambda: [cache],
        "run": lambda: [run],
    }[victim]
    saved = {path: path.read_bytes() for path in (run, tmp_path / "run.state", cache)}
    noticed = 0
    for seed in range(rounds):
        rng = random.Random(seed)
        for path, data in saved.items():
            path.write_bytes(data)
        path = rng.choice(paths())
        before = path.read_bytes()
        damage(path, rng)
        if victim == "kernel":
            compiler.compiled.cache_clear()
        command = ("resume", run) if victim in ("state", "run") else (*line, "--prompt-cache", cache)
        code, out, err = longdraft(*command, "-n", 40, "--json")
        if code:
            assert (victim, code) == ("run", 2) and str(run) in err and "longdraft. Please" not in err, (seed, err)
        else:
            assert json.loads(out)["tokens"] == whole, (seed, err)
        noticed += "damaged" in err or path.read_bytes() == before
    assert noticed >= rounds // 3


def test_damaged_weights_are_made_again(folder, model, tokens, result):
    plain, (path,) = tokens(model), files_in(folder)
    whole, status = path.read_bytes(), path.stat()
    overwrite(path, len(whole) // 3, bytes(len(whole) // 3))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    again = result("-m", model, "--backend", "cpu", "-p", "hi", "-s", 1, "-n", 12, *NOISY)
    assert again["tokens"] == plain and path.read_bytes() == whole and f"{path} is damaged" in again["stderr"]


def test_weights_are_read_in_full_once_after_a_boot_and_for_the_doctor(folder, model, tokens, longdraft, monkeypatch):
    from longdraft.gguf_loader import checksums

    tokens(model)
    reads, checksum = [], checksums.CheckedFile.checksum
    monkeypatch.setattr(checksums.CheckedFile, "checksum", lambda file: (reads.append(file), checksum(file))[1])
    tokens(model)
    assert not reads
    monkeypatch.setattr(psutil, "boot_time", lambda: 1.0)
    tokens(model), tokens(model)
    assert len(reads) == 1
    monkeypatch.setattr(checksums, "cache_folder", lambda: folder.parent)
    longdraft("doctor", "-m", model.with_name("missing.gguf"))
    tokens(model)
    assert len(reads) == 2


def test_weights_that_are_damaged_during_a_reply_never_reach_its_text(folder, model, tokens, monkeypatch):
    plain, (path,) = tokens(model, "--spec-type", "none"), files_in(folder)
    size = path.stat().st_size
    at_step(monkeypatch, 4, lambda: overwrite(path, size // 3, bytes(size // 3)))
    assert tokens(model, "--spec-type", "none") == plain


def test_weights_that_are_removed_during_a_reply_still_serve_it(folder, model, result, monkeypatch):
    at_step(monkeypatch, 4, lambda: shutil.rmtree(folder))
    line = "-m", model, "--backend", "cpu", "-p", "hi", "-n", 12, "--spec-type", "none", *NOISY
    assert result(*line)["stats"]["recoveries"] == 0 and not folder.exists()


def test_nans_from_weights_that_rotted_unseen_lead_to_a_repacking(folder, model, tokens, monkeypatch):
    from longdraft.gguf_loader import checksums
    from longdraft.gguf_loader.identity import FileTimes

    monkeypatch.setattr(checksums.CheckedFile, "_current_stamp", lambda x: FileTimes(0, x.path.stat().st_size, 0, 0))
    plain, (path,) = tokens(model), files_in(folder)
    overwrite(path, 0, b"\xff" * path.stat().st_size)
    assert tokens(model) == plain


def test_the_first_start_says_where_the_second_copy_of_the_weights_is(folder, model, longdraft):
    first, second = (longdraft("-m", model, "--backend", "cpu", "-p", "hi", "-n", 1)[2] for _ in range(2))
    assert f"MiB of repacked weights are kept in {folder}" in first and "repacked" not in second


def edit_unhashed_rows(path):
    """The size, the modification time and the identity all stay."""
    file, status = ModelFile.open(path), path.stat()
    identity = file.identity
    for name, tensor in file.tensors.items():
        if "ffn_down" in name:
            overwrite(path, tensor.offset + 4096, bytes(tensor.nbytes // 2 - 8192))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert ModelFile.open(path).identity == identity


def test_an_edited_model_never_uses_the_state_of_the_old_one(result, longdraft, tmp_path):
    path = tiny.write_llama(tmp_path / "m.gguf")
    line = "-m", path, "--backend", "cpu", "-p", TEXT, "-s", 1, "--temp", 0, "--ignore-eos"
    before = result(*line, "-n", 20, "--prompt-cache", tmp_path / "cache")
    result(*line, "-n", 1, "--save", tmp_path / "run")
    edit_unhashed_rows(path)
    fresh, cached = result(*line, "-n", 20), result(*line, "-n", 20, "--prompt-cache", tmp_path / "cache")
    assert cached["stats"]["reused_tokens"] == 0 and cached["tokens"] == fresh["tokens"] != before["tokens"]
    resumed = result("resume", tmp_path / "run", "-n", 20)
    assert resumed["stats"]["reused_tokens"] == 0 and "the model's file has been written to" in resumed["stderr"]
    assert "written to" not in result("resume", tmp_path / "run", "-n", 30)["stderr"]


def test_a_fresh_worker_names_a_model_that_was_edited_during_the_run(result, tmp_path, monkeypatch):
    path = tiny.write_llama(tmp_path / "m.gguf")

    def edit_and_fail():
        edit_unhashed_rows(path)
        raise RunFailure("illegal address")

    at_step(monkeypatch, 3, edit_and_fail)
    assert (
        f"{path} has been written to" in result("-m", path, "--backend", "cpu", "-p", "hi", "-n", 9, *NOISY)["stderr"]
    )


@pytest.fixture
def saved(result, small_path, tmp_path):
    """A run file of 20 tokens with no state file, and the 30 tokens of the whole run."""
    line = "-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 1, *NOISY
    result(*line, "-n", 20, "--save", tmp_path / "run")
    (tmp_path / "run.state").unlink()
    return tmp_path / "run", result(*line, "-n", 30)["tokens"]


def rewrite(path, change):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    change(lines)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_changed_token_in_a_run_file_is_generated_again(saved, result):
    path, whole = saved
    rewrite(path, lambda lines: lines[6].update(tokens=[lines[6]["tokens"][0] ^ 1]))
    resumed = result("resume", path, "-n", 30)
    assert resumed["tokens"] == whole and f"line 7 of {path} is damaged" in resumed["stderr"]
    assert result("resume", path, "-n", 30)["tokens"] == whole


def test_a_changed_seed_in_a_run_file_is_refused_unless_it_is_meant(saved, longdraft, result):
    path, whole = saved
    rewrite(path, lambda lines: lines[0]["request"]["sampling"].update(seed=2))
    code, _, err = longdraft("resume", path, "-n", 30)
    assert code == 2 and f"The first line of {path} is damaged" in err
    rewrite(path, lambda lines: lines[0].update(check=None))
    edited = result("resume", path, "-n", 30)["tokens"]
    assert edited[:20] == whole[:20] and edited != whole


def test_a_run_file_with_no_checksums_goes_on_and_opens_again(saved, result):
    path, whole = saved

    def as_version_1(lines):
        for line in lines:
            for name in ("check", "release", "stamp"):
                line.pop(name, None)

    rewrite(path, as_version_1)
    for count in (25, 30):
        resumed = result("resume", path, "-n", count)
        assert resumed["tokens"] == whole[:count] and "damaged" not in resumed["stderr"]
    assert resumed["stats"]["resumed_tokens"] == 25


def test_a_preview_opens_its_run_file_only_for_reading(saved, result, monkeypatch):
    path, whole = saved
    real = os.open

    def read_only_disk(name, flags, *rest, **options):
        if Path(name) == path and flags & (os.O_RDWR | os.O_WRONLY):
            raise OSError(30, "Read-only file system")
        return real(name, flags, *rest, **options)

    monkeypatch.setattr(os, "open", read_only_disk)
    assert result("resume", path, "-n", 10)["tokens"] == whole[:10]


def test_a_prompt_cache_whose_start_is_zeroed_is_replaced(result, small_path, tmp_path):
    line = "-m", small_path, "--backend", "cpu", "-p", TEXT, "-n", 2, "--prompt-cache", tmp_path / "cache"
    result(*line)
    overwrite(tmp_path / "cache", 0, bytes(4096))
    assert "was not written" not in result(*line)["stderr"]
    assert result(*line)["stats"]["reused_tokens"] > 300


def test_a_damaged_conversion_is_made_again_or_named(result, longdraft, tmp_path, monkeypatch):
    from longdraft.gguf_loader.hub import checkpoints

    monkeypatch.setattr(checkpoints, "private_folder", lambda name: tmp_path / "cache" / name)
    monkeypatch.setattr(checkpoints, "cache_folder", lambda: tmp_path / "cache", raising=False)
    tiny.write_checkpoint(tmp_path / "source")
    line = "--backend", "cpu", "-p", "hi", "-s", 1, "-n", 12, "--temp", 0, "--ignore-eos"
    plain, (path,) = result("-m", tmp_path / "source", *line)["tokens"], tmp_path.glob("cache/checkpoints/*/*.gguf")
    size = path.stat().st_size
    overwrite(path, size // 2, bytes(size // 3))
    assert result("-m", tmp_path / "source", *line)["tokens"] == plain
    overwrite(path, size // 2, bytes(size // 3))
    assert result("-m", path, *line)["tokens"] == plain
    overwrite(path, size // 2, bytes(size // 3))
    shutil.rmtree(tmp_path / "source")
    code, _, err = longdraft("-m", path, *line)
    assert code == 2 and f"{path} is damaged" in err and path.exists()
