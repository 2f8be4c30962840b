import functools
import gc
import os
import shutil
import sys

import pytest

from longdraft.gguf_loader.cache import private_folder
from longdraft.gguf_loader.model_file import ModelFile
from tests.support import tiny
from tests.support.backends import ALL, FAST, HAS_CARD, make_backend
from tests.support.hosts import Hosts, can_make_hosts
from tests.support.lines import family, result  # noqa: F401
from tests.support.ptx import selection

pytest_plugins = ["tests.support.skips"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "hosts" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
        if item.get_closest_marker("gpu") and not HAS_CARD:
            selection.mark_for_the_executor(item)


def pytest_configure():
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Every core has a test process already.
    gc.set_threshold(50_000)  # as the command does


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):  # The workers of xdist have ended.
        shutil.rmtree(session.config.cache.mkdir("longdraft") / "prefixes", ignore_errors=True)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection would walk all of torch and transformers.


@pytest.fixture(autouse=True)
def card_for_gpu_tests(request):
    if HAS_CARD or not request.node.get_closest_marker("gpu"):
        yield
        return
    pytest.importorskip("triton")
    from tests.support.ptx.cards import executed_cards

    with executed_cards():
        yield


@pytest.fixture(scope="session", autouse=True)
def clean_environment(request, tmp_path_factory):
    """Tests keep their compiled kernels apart from the user's, and ignore the user's settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("LLAMA_", "GGML_", "LONGDRAFT_"))]:
            patch.delenv(name)
        patch.setenv("LONGDRAFT_CACHE", str(request.config.cache.mkdir("longdraft")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(params=FAST)
def fast(request):
    """A back end that keeps the promise."""
    return make_backend(request.param)


@pytest.fixture(params=ALL)
def backend(request):
    return make_backend(request.param)


@pytest.fixture(scope="session")
def small_path(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("models") / "small.gguf")


@pytest.fixture(scope="session")
def small(small_path):
    """Float32 weights, and no size that is a multiple of 16."""
    return ModelFile.open(small_path)


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """Every weight type in one model."""
    return ModelFile.open(tiny.write_mixed_llama(tmp_path_factory.mktemp("models") / "mixed.gguf"))


@pytest.fixture(scope="session")
def no_input():
    with open(os.devnull) as file:
        yield file


@pytest.fixture
def disk_cache(tmp_path, monkeypatch):
    """An empty prefix cache for this test. Returns its folder."""
    kernels, own = private_folder("kernels"), tmp_path / "own cache"
    own.mkdir()
    (own / "kernels").symlink_to(kernels)
    monkeypatch.setenv("LONGDRAFT_CACHE", str(own))
    return own / "prefixes"


@pytest.fixture
def longdraft(request, monkeypatch, capfd, no_input):
    """Runs the command in this process, its workers too. Returns its exit code, stdout and stderr.

    It has a disk cache only if the test asks for `disk_cache`. Otherwise that could stand in for a state file.
    """
    from longdraft.cli.app import main
    from longdraft.runtime.worker import executor as executor

    monkeypatch.setattr(executor, "RemoteWorker", lambda patience: executor.LocalWorker())
    if "disk_cache" not in request.fixturenames:
        monkeypatch.setattr("longdraft.runtime.worker.loaded_models.PrefixCache", lambda *_: None)

    def run(*arguments):
        if type(sys.stdin).__name__ == "DontReadFromInput" or sys.stdin.closed:  # these have no descriptor
            monkeypatch.setattr(sys, "stdin", no_input)
        monkeypatch.setattr(sys, "argv", ["longdraft", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return (stopped.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def run_small(longdraft, small_path):
    return functools.partial(longdraft, "run", "-m", small_path, "--backend", "cpu")


@pytest.fixture
def hosts():
    """Three hosts, with a network of their own and no route out."""
    if not can_make_hosts():
        pytest.skip("network namespaces cannot be made here; they need unshare and ip")
    with Hosts(3) as made:
        yield made
