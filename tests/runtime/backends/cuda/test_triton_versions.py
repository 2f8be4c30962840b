"""Two versions of Triton give other bits. So the version is recorded and compared, and each accepted one is tested."""

import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.batch.ray import driver
from longdraft.runtime.batch.ray.replica import Loaded
from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.config.options import LoadOptions, ModelSource
from longdraft.runtime.config.prepare import PreparedModel
from longdraft.runtime.planning.devices import Device, Machine
from longdraft.runtime.storage.provenance import Provenance
from tests.support.lines import TEXT, records

triton = pytest.importorskip("triton")

from tests.support import tritons


@pytest.mark.gpu
def test_a_resumed_run_names_another_triton_and_does_not_use_the_old_state(result, small_path, tmp_path, monkeypatch):
    monkeypatch.setattr("longdraft.runtime.llm_engine.with_checked_cards", lambda machine, *_: machine)
    run, first = tmp_path / "my.run", triton.__version__
    line = "-m", small_path, "-dev", "CUDA0", "-p", TEXT[:40], "--ignore-eos", "--spec-type", "none"
    result(*line, "-n", 2, "--save", run)
    same = result("resume", run, "-n", 3)
    assert same["stats"]["reused_tokens"] > 40 and "another" not in same["stderr"]

    monkeypatch.setattr(triton, "__version__", "9.9.9")
    other = result("resume", run, "-n", 4)
    assert f"made with another version of Triton ({first}, and now 9.9.9)" in other["stderr"]
    assert other["stats"]["reused_tokens"] == 0 and other["tokens"][:3] == same["tokens"]
    (changes,) = (record["resumed"] for record in records(run) if "resumed" in record)
    assert records(run)[0]["triton"] == first and changes.keys() == {"triton", "reported_provenance"}
    assert changes["triton"] == changes["reported_provenance"]["triton"] == "9.9.9"
    assert "another" not in result("resume", run, "-n", 5)["stderr"]


def test_a_run_on_the_cpu_does_not_depend_on_triton(result, small_path, tmp_path, monkeypatch):
    result("-m", small_path, "--backend", "cpu", "-p", TEXT, "--ignore-eos", "-n", 2, "--save", tmp_path / "my.run")
    monkeypatch.setattr(triton, "__version__", "9.9.9")
    resumed = result("resume", tmp_path / "my.run", "-n", 3)
    assert resumed["stats"]["reused_tokens"] > 100 and "another" not in resumed["stderr"]


def test_ranks_whose_cards_have_two_tritons_are_refused(small_path):
    def machine(other_triton):
        card = Device("CUDA0", "cuda", 1 << 33, "a card", 90, triton="3.8.0")
        host = Machine(Device("CPU", "cpu", 1 << 33), (card,))
        return replace(host, others=(replace(host, gpus=(replace(card, triton=other_triton),)).on_rank(1),))

    prepared = PreparedModel(LoadOptions(ModelSource(small_path)), COMMAND_LINE)
    assert len(prepared.plan_inputs_on(machine("3.8.0")).target.devices) == 2
    with pytest.raises(BadInput, match="CUDA0 has Triton 3.8.0 and CUDA0@1 has Triton 3.6.0"):
        prepared.plan_inputs_on(machine("3.6.0"))


def test_replicas_with_two_tritons_count_as_a_mixed_cluster():
    first, same, other = (
        SimpleNamespace(host=host, loaded=Loaded(Provenance("model", [], ["sm_90"], 1, version), 4096, 1))
        for host, version in [("a", "3.8.0"), ("b", "3.8.0"), ("c", "3.6.0")]
    )
    assert driver._mixture(same, first) is None
    note = driver._mixture(other, first)
    assert note.startswith("the cluster is mixed") and note.endswith("Triton 3.8.0 on a, and 3.6.0 on c")


def test_the_list_of_versions_starts_at_the_oldest_that_is_accepted(request):
    oldest = re.search(r"triton>=([\d.]+)", (request.config.rootpath / "pyproject.toml").read_text())[1]
    assert tritons.ACCEPTED[0] == f"{oldest}.0"


@pytest.mark.slow
@pytest.mark.parametrize("version", tritons.OTHERS)
def test_the_quick_gpu_tests_pass_with_each_other_triton(version, request):
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "-m", "gpu and not slow"]
    environment = tritons.environment_with(version)
    done = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
