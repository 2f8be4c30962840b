"""What longdraft keeps on the disk can be seen, is replaced when it is outdated, and can be removed."""

import json
import os
import shutil
from pathlib import Path

import pytest

from longdraft.gguf_loader.hub import hub
from longdraft.gguf_loader.hub.folders import hub_cache
from longdraft.runtime.backends.cpu import compiler, isa, rows, weight_folder
from tests.cli.test_models_command import contents, home, listed  # noqa: F401
from tests.gguf_loader.test_hub import REPO, checkpoint, server  # noqa: F401
from tests.support import tiny
from tests.support.lines import TEXT
from tests.support.servers import Server
from tests.support.terminal import Terminal


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "longdraft"


def publish(hub_server, files):
    hub_server.files = hub_server.files | files
    hub_server.commit = os.urandom(20).hex()


def test_models_shows_the_cache_and_prune_frees_what_can_be_made_again(longdraft, result, tmp_path, state, monkeypatch):
    monkeypatch.setattr(weight_folder, "SMALLEST_MAPPED", 1)
    for name in ("source", "gone"):
        tiny.write_checkpoint(tmp_path / name)
        longdraft("inspect", "-m", tmp_path / name)
    shutil.rmtree(tmp_path / "gone")
    line = "-m", tmp_path / "source", "--backend", "cpu", "-p", "hi", "-s", 1, "-n", 5
    before = result(*line, "--save", tmp_path / "run")["tokens"]
    compiler.Compiled(isa.best_isa(), rows.take_rows)
    (state / "chats").mkdir(parents=True)
    for name in ("last.state", "a.json"):
        (state / "chats" / name).write_text("{}")

    def sizes():
        return {use["what"]: use["bytes"] for use in json.loads(longdraft("models", "--json")[1])["disk"]}

    assert sizes()["repacked weights"] >= sum(x.stat().st_size for x in tmp_path.glob("cache/weights/*.panels")) > 0
    assert len(sizes()) == 4 and "repacked weights" in longdraft("models")[2]
    code, out, _ = longdraft("models", "prune")
    assert (code, out.count("removed")) == (0, 4)
    assert sizes().keys() == {"conversions of local checkpoints", "kept chats and failed runs"}
    assert [path.name for path in tmp_path.glob("cache/checkpoints/*/*.gguf")] == ["gone-Q8_0.gguf"]
    assert os.listdir(state / "chats") == ["a.json"] and "nothing to free" in longdraft("models", "prune")[2]
    assert result("resume", tmp_path / "run")["tokens"] == before


def test_prune_leaves_a_conversion_that_a_server_uses(longdraft, tmp_path):
    tiny.write_checkpoint(tmp_path / "source")
    with Server("-m", tmp_path / "source"):
        assert "conversions" not in longdraft("models", "prune")[1]
    assert "conversions" in longdraft("models", "prune")[1]


def test_removing_a_file_never_makes_its_revision_the_newest(server, contents, longdraft):
    publish(server, {"m-Q4_K_M.gguf": contents["model"], "m-Q8_0.gguf": contents["escapes"]})
    longdraft("models", "pull", REPO, f"{REPO}:Q8_0")
    other = hub.fetch_model(f"{REPO}:Q8_0")
    publish(server, {"m-Q4_K_M.gguf": contents["q4"]})
    longdraft("models", "pull", REPO)
    assert longdraft("models", "rm", other)[0] == 0 and longdraft("models", "prune")[0] == 0
    assert hub.fetch_model(REPO, offline=True).read_bytes() == contents["q4"]


def test_a_new_conversion_replaces_the_one_of_an_edited_checkpoint(longdraft, tmp_path):
    for name in ("edited", "other"):
        tiny.write_checkpoint(tmp_path / name)
        longdraft("inspect", "-m", tmp_path / name)
    os.utime(tmp_path / "edited" / "config.json", (1, 1))
    assert "is converted once" in longdraft("inspect", "-m", tmp_path / "edited")[2]
    assert sorted(x.name for x in tmp_path.glob("cache/checkpoints/*/*.gguf")) == [
        "edited-Q8_0.gguf",
        "other-Q8_0.gguf",
    ]


def test_the_kernels_of_another_release_go_and_the_users_files_stay(tmp_path):
    outdated, own = (tmp_path / "cache" / "kernels" / name for name in ("0123456789abcdef", "notes"))
    for folder in (outdated, own):
        folder.mkdir(parents=True)
    compiler.Compiled(isa.best_isa(), rows.take_rows)
    assert own.exists() and not outdated.exists()


def test_pull_fetches_a_newer_revision_and_prune_removes_the_older(server, contents, longdraft, listed):
    publish(server, {"m-Q4_K_M.gguf": contents["model"]})
    longdraft("models", "pull", REPO)
    older = hub.fetch_model(REPO)
    server.sent.clear()
    assert longdraft("models", "pull", REPO)[0] == 0 and not server.sent
    publish(server, {"m-Q4_K_M.gguf": contents["q4"]})
    assert hub.fetch_model(REPO) == older
    assert longdraft("models", "pull", REPO)[0] == 0
    (entry,) = listed().values()
    assert hub.fetch_model(REPO).read_bytes() == Path(entry["path"]).read_bytes() == contents["q4"]
    assert "older revisions" in longdraft("models", "prune")[1] and not older.exists()
    assert hub.fetch_model(REPO).read_bytes() == contents["q4"]


def test_pull_converts_again_only_if_the_checkpoint_has_changed(checkpoint, longdraft):
    longdraft("models", "pull", REPO)
    path = hub.fetch_model(REPO)
    made = path.stat().st_mtime_ns
    publish(checkpoint, {"README.md": b"new"})
    assert longdraft("models", "pull", REPO)[0] == 0 and path.stat().st_mtime_ns == made
    settings = json.loads(checkpoint.files["tokenizer_config.json"]) | {"chat_template": "a mended template"}
    publish(checkpoint, {"tokenizer_config.json": json.dumps(settings).encode()})
    assert longdraft("models", "pull", REPO)[0] == 0 and b"a mended template" in path.read_bytes()
    assert "older revisions" in longdraft("models", "prune")[1]
    assert len(list(hub_cache().glob("*/snapshots/*/tokenizer_config.json"))) == 1
    checkpoint.files = {}
    checkpoint.busy = 99
    code, _, err = longdraft("models", "pull", REPO)
    assert code == 0 and "uses the cached" in err


@pytest.mark.parametrize(("flags", "answer", "is_kept"), [([], "\n", True), ([], "y\n", False), (["-y"], "", False)])
def test_on_a_terminal_rm_lists_the_files_and_asks(server, contents, longdraft, flags, answer, is_kept):
    publish(server, {"m-Q4_K_M.gguf": contents["model"], "dspark-m-Q8_0.gguf": contents["dspark"]})
    longdraft("models", "pull", REPO)
    path = hub.fetch_model(REPO)
    with Terminal("models", "rm", "model", *flags) as terminal:
        if answer:
            shown = terminal.until("Delete them?").decode()
            assert str(path) in shown and "dspark-m-Q8_0.gguf" in shown and path.exists()
            terminal.press(answer)
        assert terminal.wait() == int(is_kept)
    assert path.exists() == is_kept


def test_kept_chats_can_be_listed_and_removed(longdraft, small_path, state, disk_cache):
    def chats():
        return {chat["start"]: chat for chat in json.loads(longdraft("chats", "--json")[1])["chats"]}

    for text in ("first", "second\x1b[2J"):
        assert longdraft("chat", "-m", small_path, "--backend", "cpu", "-n", 2, "-st", "-sys", TEXT, "-p", text)[0] == 0
    (state / "chats" / "broken.json").write_text("{")
    (state / "history").write_text("typed")
    assert {start: chat["turns"] for start, chat in chats().items()} == {"first": 1, "second\x1b[2J": 1, None: None}
    assert "second\\x1b[2J" in longdraft("chats")[1] and any(disk_cache.rglob("*.page"))
    name = chats()["second\x1b[2J"]["name"]
    for refused in (["rm"], ["rm", name, "../history"], ["rm", name, "--all"], ["list", name], ["show"]):
        assert longdraft("chats", *refused)[0] == 2 and len(chats()) == 3
    assert longdraft("chats", "rm", name)[:2] == (0, "removed 1 chat\n")
    assert chats().keys() == {"first", None} and not any(disk_cache.iterdir())
    assert longdraft("chats", "rm", "--all")[0] == 0 and not chats() and not (state / "history").exists()
