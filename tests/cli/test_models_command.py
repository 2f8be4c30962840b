"""`longdraft models`, and names after -m, in a home folder of the test's own."""

import json
import os
import sys
from pathlib import Path

import gguf
import pytest
from filelock import FileLock
from huggingface_hub import HfApi, constants, scan_cache_dir

from longdraft.cli import main as entry_point
from longdraft.cli.commands.models.listing import size_text
from longdraft.gguf_loader.hub import deleting
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.random_weights import write_gguf
from longdraft.runtime.backends.cpu.weight_file import WeightFile
from longdraft.runtime.config.options import DraftOptions, Frontend, LoadOptions, ModelSource
from longdraft.runtime.config.prepare import PreparedModel
from longdraft.runtime.library.catalog import Catalog
from tests.gguf_loader.test_hub import REPO, checkpoint, partial, server  # noqa: F401
from tests.support import sidecars, tiny

STUDIO = ".lmstudio/models"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / ".cache"))
    monkeypatch.setenv("LONGDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(home / ".ollama/models"))
    monkeypatch.setenv("HF_TOKEN", "unused")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / ".cache/huggingface/hub"))
    return home


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """The bytes of each kind of file."""
    folder = tmp_path_factory.mktemp("contents")
    metadata, tensors = tiny.parts_of("qwen3")
    changes = {
        "model": {},
        "q4": {"general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M)},
        "projector": {"general.architecture": "clip"},
        "adapter": {"general.type": "adapter"},
        "escapes": {"general.architecture": "\x1b[2J\x9b"},
    }
    for name, changed in changes.items():
        write_gguf(folder / f"{name}.gguf", metadata | changed, tensors)
    write_gguf(folder / "split.gguf", metadata, tensors, split_max_tensors=len(tensors) - 1)
    sidecars.write_block_drafter(folder / "dspark.gguf", tiny.sizes_of("qwen3"), [1], rank=16)
    return {path.stem.removeprefix("split-").removesuffix("-of-00002"): path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def put(home, contents):
    def write(name, content="model"):
        path = home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.get(content, content))
        return path

    return write


@pytest.fixture
def listed(longdraft):
    def by_name(part="models"):
        code, out, err = longdraft("models", "list", "--json")
        assert code == 0, err
        return {each["name"]: each for each in json.loads(out)[part]}

    return by_name


@pytest.fixture
def hub(server, contents):  # noqa: F811
    server.files = {
        "m-Q4_K_M.gguf": contents["q4"],
        "m-F32-00001-of-00002.gguf": contents["00001"],
        "m-F32-00002-of-00002.gguf": contents["00002"],
        "dspark-m.gguf": contents["dspark"],
    }
    return server


def download_as_another_program(name):
    api = HfApi(os.environ["MODEL_ENDPOINT"])
    return api.hf_hub_download(REPO, name, cache_dir=os.environ["LLAMA_CACHE"])


def repack(path):
    """Stands in for a run, with the name that a run gives its file."""
    repacked = WeightFile([ModelFile.open(path).tensors["blk.0.ffn_up.weight"]]).path
    repacked.parent.mkdir(parents=True, exist_ok=True)
    repacked.write_bytes(bytes(5000))
    return repacked


def prepared(model, drafter=None):
    return PreparedModel(LoadOptions(ModelSource(model), DraftOptions(path=drafter)), Frontend(print, str))


def test_an_empty_list_says_how_to_get_a_model(longdraft, listed):
    code, out, err = longdraft("models")
    assert (code, out, listed()) == (0, "", {}) and "models pull" in err


def test_the_list_finds_the_models_of_each_program(put, home, listed, longdraft, contents):
    snapshot = ".cache/huggingface/hub/models--a--hub/snapshots/1"
    for number in ("00001", "00002"):
        put(f"{snapshot}/F32/m-F32-{number}-of-00002.gguf", number)
    put(f"{snapshot}/dspark-m.gguf", "dspark")
    put(f"{snapshot}/vision.gguf", "projector")
    put(".cache/llama.cpp/manifest=b_c=old=latest.json", b"{}")
    put(".cache/llama.cpp/b_c_old_m-Q4_K_M.gguf", "q4")
    put(".cache/llama.cpp/b_c_old_mmproj-F16.gguf", b"GGUF")
    put(".cache/llama.cpp/from-a-url.gguf")
    put(f"{STUDIO}/d/studio/m-F32.gguf")
    put(f"{STUDIO}/d/studio/lora.gguf", "adapter")
    put(".lmstudio-home-pointer", bytes(home / "moved") + b"\n")
    put("moved/settings.json", json.dumps({"downloadsFolder": str(home / "disk")}).encode())
    put("disk/e/far/m-F32.gguf")
    models = listed()
    assert {name: (each["location"], each["type"], each["sidecars"]) for name, each in models.items()} == {
        "a/hub:F32": ("hub", "F32", ["a/hub:dspark-m"]),
        "b_c/old:Q4_K_M": ("llama.cpp", "Q4_K_M", []),
        "from-a-url": ("llama.cpp", "F32", []),
        "d/studio:F32": ("lm-studio", "F32", []),
        "e/far:F32": ("lm-studio", "F32", []),
    }
    assert models["a/hub:F32"]["bytes"] == len(contents["00001"] + contents["00002"])
    assert not any(each["removable"] or each["problem"] for each in models.values())
    name, _, *cells = longdraft("models")[1].splitlines()[1].split()
    assert (name, cells) == ("a/hub:F32", ["F32", "dspark", "hub"])


def test_damaged_files_are_listed_with_their_problem(put, listed, contents):
    put(f"{STUDIO}/a/cut/m-F32.gguf", contents["model"][:-100])
    put(f"{STUDIO}/a/empty/m-F32.gguf", b"")
    put(f"{STUDIO}/a/header/m-F32.gguf", contents["model"][:1500])
    put(f"{STUDIO}/a/split/m-F32-00002-of-00002.gguf", "00002")
    put(f"{STUDIO}/a/whole/m-F32.gguf").with_name("m-Q8_0.gguf").symlink_to("gone")
    put(".lmstudio/settings.json", b"[")
    assert {name: each["problem"] for name, each in listed().items()} == {
        "a/cut:F32": "cut short",
        "a/empty:F32": "damaged header",
        "a/header:F32": "damaged header",
        "a/split:F32": "1 of 2 shards missing",
        "a/whole:F32": None,
        "a/whole:Q8_0": "file missing",
    }


def test_text_from_files_reaches_no_terminal_as_a_command(put, longdraft):
    put(f"{STUDIO}/a/b\x1b[2J\r\nc/m-F32.gguf", "escapes")
    for arguments in (["list"], ["list", "--json"], ["rm", "a/b_[2J__c:F32"]):
        _, out, err = longdraft("models", *arguments)
        assert "a/b_[2J__c:F32" in out + err
        assert not {"\x1b", "\x9b", "\r"} & set(out + err)


def test_every_name_in_the_list_opens_its_own_file(put, listed):
    put(".cache/huggingface/hub/models--a--m/snapshots/1/m-F32.gguf")
    for folder in (STUDIO, ".cache/lm-studio/models"):
        put(f"{folder}/a/m/m-F32.gguf")
    put(f"{STUDIO}/b/m/big-F32.gguf")
    put(f"{STUDIO}/b/m/small-F32.gguf")
    models = listed()
    assert len(models) == 5 and {"a/m:F32@hub", "b/m:big-F32"} <= set(models)
    for name, each in models.items():
        assert str(prepared(Path(name)).target.file.path) == each["path"]


def test_a_short_name_works_until_it_is_ambiguous_and_a_path_always_wins(put, longdraft):
    def opened(name):
        code, out, err = longdraft("inspect", "-m", name, "--backend", "cpu", "--json")
        return json.loads(out)["path"] if code == 0 else (code, err)

    path = put(f"{STUDIO}/a/Tiny/m-F32.gguf")
    put(f"{STUDIO}/a/Tiny/dspark-m.gguf", "dspark")
    assert {opened(name) for name in ("a/Tiny:F32", "a/tiny", "tiny:f32", "tiny")} == {str(path)}
    put(f"{STUDIO}/a/Tiny/m-Q4_K_M.gguf", "q4")
    assert opened("a/Tiny") == (
        2,
        "error: a/Tiny is ambiguous. Use one of these names:\n  a/Tiny:F32\n  a/Tiny:Q4_K_M\n",
    )
    put("a/Tiny")
    assert opened("a/Tiny") == "a/Tiny"


def test_an_unknown_repository_points_to_the_flag_that_downloads_it(put, longdraft):
    code, _, err = longdraft("inspect", "-m", "user/model:Q8_0")
    assert code == 2 and "use -hf user/model:Q8_0" in err
    code, _, err = longdraft("inspect", "-m", put("m.gguf"), "-md", "user/model", "--backend", "cpu")
    assert code == 2 and "use -hfd user/model" in err
    code, _, err = longdraft("inspect", "-m", "folder/absent.gguf")
    assert code == 2 and "Check the path" in err and "-hf" not in err


def test_pull_prints_names_that_run_without_the_hub(hub, longdraft, listed):
    code, out, err = longdraft("models", "pull", REPO)
    assert (code, out) == (0, f"{REPO}:Q4_K_M\n") and f"-m {REPO}:Q4_K_M\n" in err
    hub.requests.clear()
    assert prepared(Path(f"{REPO}:Q4_K_M"), Path(f"{REPO}:dspark-m")).drafts.kind == "draft-dspark"
    assert prepared(Path(f"{REPO}:Q4_K_M")).drafts.kind == "draft-dspark"
    assert listed()[f"{REPO}:Q4_K_M"]["removable"] and not hub.requests


def test_rm_takes_the_sidecar_with_the_last_model_and_leaves_a_valid_cache(hub, longdraft, listed, tmp_path):
    assert longdraft("models", "pull", REPO, f"{REPO}:F32")[0] == 0
    repacked = repack(Path(listed()[f"{REPO}:F32"]["path"]))
    assert longdraft("models", "rm", f"{REPO}:F32", "absent")[0] == 2 and len(listed()) == 2
    code, out, _ = longdraft("models", "rm", f"{REPO}:F32")
    freed = 5000 + sum(len(data) for name, data in hub.files.items() if "F32" in name)
    assert code == 0 and out.endswith(f"freed {size_text(freed)}\n") and not repacked.exists()
    cache = scan_cache_dir(tmp_path / "hub")
    assert (cache.warnings, [repo.nb_files for repo in cache.repos]) == ([], [2])
    assert f"removed {REPO}:dspark-m" in longdraft("models", "rm", REPO)[1]
    assert not [*tmp_path.glob("hub/models--*"), *tmp_path.glob("cache/downloads/*")]


@pytest.mark.parametrize("event", ["it was there first", "it was fetched again"])
def test_rm_keeps_what_another_program_put_in_the_hub_cache(hub, longdraft, listed, event):
    if "again" in event:
        longdraft("models", "pull", REPO)
        Path(listed()[f"{REPO}:Q4_K_M"]["path"]).resolve().unlink()
    path = download_as_another_program("m-Q4_K_M.gguf")
    assert longdraft("models", "pull", REPO)[0] == 0
    code, out, err = longdraft("models", "rm", REPO)
    assert (code, out) == (2, "") and "Hugging Face hub cache" in err
    assert Path(path).read_bytes() == hub.files["m-Q4_K_M.gguf"] and listed("sidecars")


def test_rm_keeps_a_blob_that_another_file_links_to(hub, longdraft):
    hub.files["copy-Q8_0.gguf"] = hub.files["m-Q4_K_M.gguf"]
    longdraft("models", "pull", REPO)
    copy = download_as_another_program("copy-Q8_0.gguf")
    assert longdraft("models", "rm", f"{REPO}:Q4_K_M")[:2] == (0, f"removed {REPO}:Q4_K_M: 0B\nfreed 0B\n")
    assert Path(copy).read_bytes() == hub.files["copy-Q8_0.gguf"]


def test_a_blob_in_the_shared_store_goes_with_its_last_repository(put, home):
    stored = put("hub/blobs/ab/abcd", bytes(100))
    links = [home / f"hub/models--a--{name}/snapshots/1/m.gguf" for name in "bc"]
    for link in links:
        blob = link.parents[2] / "blobs/etag"
        for source, target in ((blob, stored), (link, blob)):
            source.parent.mkdir(parents=True)
            source.symlink_to(target)
    assert deleting.delete_downloads(links[0].parents[2], links[:1]) == 0 and links[1].exists()
    assert deleting.delete_downloads(links[1].parents[2], links[1:]) == 100 and not stored.exists()


@pytest.mark.parametrize(
    ("file", "name", "owner"),
    [
        (f"{STUDIO}/a/b/m-F32.gguf", "a/b", "LM Studio"),
        (".cache/llama.cpp/m-F32.gguf", "m-F32", "llama.cpp"),
        ("own/m-F32.gguf", "own/m-F32.gguf", "did not download"),
    ],
)
def test_rm_of_a_foreign_model_removes_only_its_repacked_weights(put, longdraft, file, name, owner):
    path, namesake = put(file), repack(put("elsewhere/m-F32.gguf"))
    repacked = repack(path)
    code, out, err = longdraft("models", "rm", name)
    assert code == 2 and owner in err and "freed 5.00kB" in out
    assert (path.exists(), repacked.exists(), namesake.exists()) == (True, False, True)


def test_a_checkpoint_goes_with_its_last_conversion(checkpoint, longdraft, listed, tmp_path):  # noqa: F811
    theirs = download_as_another_program("config.json")
    assert longdraft("models", "pull", REPO, f"{REPO}:F16")[1] == f"{REPO}:Q8_0\n{REPO}:F16\n"
    assert [each["type"] for each in listed().values()] == ["F16", "Q8_0"] and not listed("unfinished")
    assert "checkpoint" not in longdraft("models", "rm", f"{REPO}:F16")[1]
    assert f"the checkpoint of {REPO}" in longdraft("models", "rm", REPO)[1]
    assert not listed() and list(tmp_path.glob("hub/models--*/blobs/*")) == [Path(theirs).resolve()]


def test_a_model_that_the_user_put_in_the_cache_folder_is_not_removed(longdraft, small_path, tmp_path, monkeypatch):
    monkeypatch.setenv("LONGDRAFT_CACHE", str(tmp_path / "data"))
    (own := tmp_path / "data/models/maker/mine-Q4_K_M.gguf").parent.mkdir(parents=True)
    own.write_bytes(small_path.read_bytes())
    for _ in range(2):  # the first try must leave nothing that makes the file look like ours
        code, _, err = longdraft("models", "rm", "maker/mine")
        assert code == 2 and "no record of making it" in err and own.exists()


def test_a_running_download_is_not_removed(partial, longdraft):  # noqa: F811
    repository = partial.parent.parent
    with FileLock(repository.parent / ".locks" / repository.name / "blob.lock"):
        code, _, err = longdraft("models", "rm", f"{REPO}:unfinished")
    assert code == 2 and "Another process is downloading" in err and partial.exists()


def test_an_unfinished_download_is_listed_and_can_be_removed(partial, longdraft, listed):  # noqa: F811
    theirs = partial.with_name("other.1a2b3c4d.incomplete")
    theirs.write_bytes(b"x")
    assert listed("unfinished")[f"{REPO}:unfinished"]["bytes"] == 768
    assert "freed 768B" in longdraft("models", "rm", f"{REPO}:unfinished")[1]
    assert list(partial.parent.iterdir()) == [theirs]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("get", "Choose from: list, pull, rm"),
        ("list x", "takes no name"),
        ("pull", "Name a repository"),
        ("pull model", "not a repository name"),
        ("rm", "Name the models"),
        ("rm x", "No model is named x"),
        ("rm x --json", "--json is only for"),
        ("-hff x", "only for `longdraft models pull`"),
    ],
)
def test_a_wrong_line_is_refused_with_its_cause(longdraft, line, message):
    code, _, err = longdraft("models", *line.split())
    assert code == 2 and message in err


@pytest.mark.parametrize(("line", "workers"), [("models", 0), ("-m m.gguf -p models", 1)])
def test_only_the_command_itself_goes_without_a_worker(monkeypatch, line, workers):
    started = []
    monkeypatch.setattr(entry_point.worker_process, "start_early", lambda: started.append(True))
    for name in (
        "longdraft.cli.app.main",
        "longdraft.cli.process.guard_streams",
        "longdraft.cli.process.end_on_signals",
        "gc.set_threshold",
    ):
        monkeypatch.setattr(name, lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["longdraft", *line.split()])
    entry_point.main()
    assert len(started) == workers


@pytest.fixture
def put_in_ollama(put):
    def write(name, digit):
        layers = [{"mediaType": "application/vnd.ollama.image.license", "digest": f"sha256:{'0' * 64}"}]
        layers += [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digit * 64}"}]
        put(f".ollama/models/manifests/host/{name}", json.dumps({"layers": layers}).encode())
        return put(f".ollama/models/blobs/sha256-{digit * 64}")

    return write


def test_ollamas_models_are_listed_and_run_by_name_but_never_removed(put, put_in_ollama, listed, longdraft):
    blob = put_in_ollama("library/qwen3.6/35b", "a")
    put_in_ollama("maker/tuned/latest", "b")
    for name, content in ("cloud", b'{"layers": null}'), ("damaged", b"{"):
        put(f".ollama/models/manifests/host/library/{name}/latest", content)
    models = listed()
    assert models.keys() == {"qwen3.6:35b", "maker/tuned:latest"}
    assert (models["qwen3.6:35b"]["location"], models["qwen3.6:35b"]["path"]) == ("ollama", str(blob))
    code, out, err = longdraft("inspect", "-m", "qwen3.6:35b")
    assert code == 0 and blob.name in out, err
    code, _, err = longdraft("models", "rm", "qwen3.6:35b")
    assert code == 2 and "Ollama" in err and blob.exists()


def test_a_model_of_ollamas_takes_no_name_from_another(put, put_in_ollama, listed):
    own, blob = put(f"{STUDIO}/maker/Small/Small-Q8_0.gguf"), put_in_ollama("library/small/q8_0", "a")
    assert listed().keys() == {"maker/Small:Q8_0", "small:q8_0@ollama"}
    assert [Catalog().find(name).path for name in ("small", "small:q8_0", "small:q8_0@ollama")] == [own, own, blob]


def test_a_name_takes_no_sidecar_that_another_program_downloaded(put):
    put(f"{STUDIO}/maker/Small/Small-Q8_0.gguf"), put(f"{STUDIO}/maker/Small/dspark-Small.gguf", "dspark")
    assert prepared(Path("small")).drafts.kind is None


def test_the_folders_of_models_dir_are_listed_and_take_no_name_from_others(put, home, listed, longdraft, monkeypatch):
    studio = put(f"{STUDIO}/maker/Small/Small-Q8_0.gguf")
    flat, nested = put("mine/Tuned-Q4_0.gguf"), put("more/small/x-Q8_0.gguf")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "settings"))
    put("settings/longdraft/config.toml", b'models-dir = ["~/mine", "../../more", "/absent"]')
    models = listed()
    assert models.keys() == {"maker/Small:Q8_0", "Tuned-Q4_0", "small:Q8_0@models-dir"}
    assert (models["Tuned-Q4_0"]["location"], models["Tuned-Q4_0"]["removable"]) == ("models-dir", False)
    for name, path in ("tuned-q4_0", flat), ("small", studio), ("small:Q8_0@models-dir", nested):
        assert Path(json.loads(longdraft("inspect", "-m", name, "--json")[1])["path"]).samefile(path)
    code, _, err = longdraft("models", "rm", "tuned-q4_0")
    assert code == 2 and "models-dir" in err and flat.exists()
