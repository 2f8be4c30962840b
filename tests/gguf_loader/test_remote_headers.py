"""What is known before a download, and which revision a download takes."""

import json
import mmap
import shutil

import pytest

from longdraft.gguf_loader.hub import hub, remote_header, repository
from longdraft.gguf_loader.sparse_file import write_sparse_gguf
from tests.gguf_loader.test_hub import REPO, SHARDS, serve, server  # noqa: F401
from tests.support import published, sidecars, tiny


@pytest.fixture
def offer(server, tmp_path):  # noqa: F811
    """Puts a sparse file with a published header, and a vocabulary of real size, on the hub."""

    def put(name, changes=None):
        metadata, tensors = published.parts_of(name)
        tokens = [f"token number {index}" for index in range(150_000)]
        metadata |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [1] * len(tokens)}
        metadata |= {"tokenizer.ggml.merges": [f"token {text}" for text in tokens]} | (changes or {})
        with write_sparse_gguf(tmp_path / "offered", metadata, tensors).open("rb") as file:
            server.files = {"m-Q4_K_M.gguf": mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)}
        return server

    return put


def test_inspect_plans_a_large_file_from_its_header_alone(offer, longdraft, tmp_path):
    hosted = offer("qwen3.6-35b-a3b-mtp-ud-q4_k_s")
    flags = "--assume-devices", "48G", "--json"
    code, out, err = longdraft("inspect", "-hf", REPO, *flags)
    assert code == 0 and sum(hosted.sent) < 20e6 and len(hosted.files["m-Q4_K_M.gguf"]) > 20e9, err
    remote, local = json.loads(out), json.loads(longdraft("inspect", "-m", tmp_path / "offered", *flags)[1])
    assert (remote["path"], remote["on_disk"], local["on_disk"]) == (f"{REPO}/m-Q4_K_M.gguf", False, True)
    assert (remote["plan"], remote["types"]) == (local["plan"], local["types"])
    assert not list((tmp_path / "hub").rglob("*.gguf"))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3-coder-30b-a3b-q4_k_m", {"general.architecture": "gemma2"}, "has the architecture 'gemma2'"),
        ("qwen3-coder-30b-a3b-q4_k_m", {"tokenizer.ggml.pre": "new"}, "uses the pre-tokenizer 'new'"),
        ("kimi-k2-q4_k_m", {}, "The limits are RAM and the disk"),
    ],
)
def test_a_run_is_refused_before_the_download(name, changes, message, offer, longdraft):
    hosted = offer(name, changes)
    code, _, err = longdraft("-hf", REPO, "-p", "hi", "--backend", "cpu", "--mmap-limit", 1)
    assert code == 2 and message in err and "No weights were downloaded" in err and sum(hosted.sent) < 20e6
    assert "/tmp" not in err.partition("The limits")[0]


def test_a_download_that_the_disk_has_no_room_for_is_refused(server, longdraft, small_path, monkeypatch):  # noqa: F811
    server.files, usage = {"m-Q8_0.gguf": small_path.read_bytes()}, shutil.disk_usage(small_path)
    monkeypatch.setattr(repository.shutil, "disk_usage", lambda _: usage._replace(free=1000))
    code, _, err = longdraft("-hf", REPO, "-p", "hi", "--backend", "cpu")
    assert code == 2 and "The limit is the disk" in err and len(server.files["m-Q8_0.gguf"]) not in server.sent


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("first_bytes", [3, 30, 111, 1000])
def test_shards_and_a_sidecar_are_inspected_wherever_a_range_ends(
    server,  # noqa: F811
    takes_ranges,
    first_bytes,
    longdraft,
    tmp_path,
    monkeypatch,
):
    monkeypatch.setattr(remote_header, "_FIRST_BYTES", first_bytes)
    monkeypatch.setattr(remote_header, "_LEAST_STEP", 997)
    (folder := tmp_path / "files").mkdir()
    tiny.write_gguf(folder / "m.gguf", *tiny.parts_of("qwen3"), split_max_tensors=15)
    sidecars.write_block_drafter(folder / "dflash2-m.gguf", tiny.sizes_of("qwen3"), [1], head=sidecars.dflash2)
    server.files, server.takes_ranges = {path.name: path.read_bytes() for path in folder.iterdir()}, takes_ranges
    code, out, err = longdraft("inspect", "-hf", REPO, "--backend", "cpu", "--json")
    assert code == 0 and json.loads(out)["shards"] == 2 and json.loads(out)["plan"]["drafter_stages"], err
    assert not list((tmp_path / "hub").rglob("*.gguf"))


def test_all_shards_come_from_one_commit_though_the_branch_moves(server):  # noqa: F811
    serve(server, SHARDS)

    def commit():
        server.older.setdefault("a" * 40, server.files)
        server.files, server.commit = dict.fromkeys(SHARDS, b"newer"), "b" * 40

    server.on_download = commit
    for exact_file in (None, SHARDS[0]):
        first = hub.fetch_model(REPO, exact_file)
        assert [path.read_text() for path in sorted(first.parent.iterdir())] == SHARDS


@pytest.mark.parametrize("spec", [f"{REPO}@v1", f"hf.co/{REPO}@{'c' * 40}:q8_0", f"https://huggingface.co/{REPO}@v1"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_revision_can_be_named_and_does_not_replace_the_newest(server, spec, order):  # noqa: F811
    server.files, server.tags = {"m-Q8_0.gguf": b"newest"}, {"v1": "c" * 40}
    server.older = {"c" * 40: {"m-Q8_0.gguf": b"older"}}
    assert [hub.fetch_model(each).read_text() for each in (REPO, spec)[::order]] == ["newest", "older"][::order]
    assert [hub.fetch_model(each, offline=True).read_text() for each in (REPO, spec)] == ["newest", "older"]


def test_inspect_plans_for_synthetic_shapes(longdraft):
    code, out, err = longdraft("inspect", "--synthetic", "qwen3.6-35b-a3b", "--assume-devices", "24G,24G", "--json")
    assert code == 0 and 34e9 < json.loads(out)["parameters"] < 37e9, err
    assert longdraft("inspect", "--synthetic", "none")[0] == 2


@pytest.mark.parametrize(
    ("name", "flags", "limit"),
    [
        ("qwen3.8-27b-ud-q2_k_xl", "--assume-devices 4G -ngl 99", "The limit is the memory of CUDA0."),
        ("kimi-k2-q4_k_m", "--assume-devices 24G --mmap-limit 1", "The limits are RAM and the disk"),
        ("qwen3.8-27b-ud-q2_k_xl", "--assume-hosts 2G+2G", "The limit is RAM"),
    ],
)
def test_the_advice_names_the_real_limit(name, flags, limit, longdraft, tmp_path):
    code, _, err = longdraft("inspect", "-m", published.write_header(tmp_path, name), *flags.split())
    assert code == 2 and limit in err


def test_a_drafter_that_moves_to_the_cpu_gets_a_note(longdraft, tmp_path):
    line = "inspect", "-m", published.write_header(tmp_path, "qwen3.8-27b-ud-q2_k_xl"), "-c", 4096, "--assume-devices"
    assert ["of the drafter" in longdraft(*line, size)[2] for size in ("11G", "24G")] == [True, False]
