"""What longdraft names itself is for its owner only, since it holds a model's weights or the user's text."""

import os
import stat

import pytest

from longdraft.runtime.batch.unfinished import Unfinished
from tests.support import tiny
from tests.support.lines import NOISY, TEXT, batch_file


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_only_the_owner_can_enter_the_folders_of_the_cache_and_old_ones_are_closed(result, tmp_path, monkeypatch):
    (cache := tmp_path / "shared").mkdir()
    (cache / "weights").mkdir()  # as an earlier release left it
    (cache / "mine").mkdir()
    monkeypatch.setenv("LONGDRAFT_CACHE", str(cache))
    (checkpoint := tmp_path / "checkpoint").mkdir()
    tiny.write_checkpoint(checkpoint)
    result("-m", checkpoint, "--backend", "cpu", "-p", "hi", "-n", 1)
    modes = {folder.name: mode(folder) for folder in cache.iterdir()}
    assert modes.pop("mine") == mode(cache) == 0o755  # the user's own folders stay as they are
    assert {"weights", "checkpoints"} <= modes.keys() and set(modes.values()) == {0o700}


def test_only_the_owner_can_read_a_state_file(result, small_path, tmp_path):
    run, state, cache = tmp_path / "my.run", tmp_path / "my.run.state", tmp_path / "prompt.cache"
    result("-m", small_path, "--backend", "cpu", "-p", TEXT, "-n", 3, *NOISY, "--save", run, "--prompt-cache", cache)
    assert (mode(run), mode(state), mode(cache)) == (0o644, 0o600, 0o600)
    state.chmod(0o644)
    result("resume", run, "-n", 6)
    assert mode(state) == 0o600


def test_only_the_owner_can_read_the_unfinished_replies_of_a_batch(longdraft, small_path, tmp_path, monkeypatch):
    modes, path_of = [], Unfinished._path

    def noted(unfinished, *key):
        path = path_of(unfinished, *key)
        modes.append(mode(path.parent))
        return path

    monkeypatch.setattr(Unfinished, "_path", noted)
    items = batch_file(tmp_path / "in", {"id": 1, "prompt": "hi"})
    assert longdraft("batch", items, "-m", small_path, "--backend", "cpu", "-n", 3, "-o", tmp_path / "out")[0] == 0
    assert set(modes) == {0o700}
