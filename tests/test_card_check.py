"""A card runs a model only after it has passed the kernel checks that the model needs."""

import json
import re
from dataclasses import replace

import pytest

from runtime.backends.cache_types import CACHE_TYPES, with_tail
from runtime.diagnosis import card_check, verdicts
from runtime.diagnosis.cases import EVERY_CASE, cases_for
from runtime.diagnosis.kernels import check_kernels
from runtime.errors import RunFailure
from runtime.execution.devices import Device
from runtime.models.model import ARCHITECTURES, Model
from runtime.models.mtp import Mtp
from tests import tiny
from tests.backends import HAS_CARD, cache_types
from tests.test_doctor import only_cases

PROMPT = "-p", "hi", "-n", 6, "-s", 1, "--ignore-eos", "--spec-type", "none"
CARD = Device("CUDA0", "cuda", 1 << 33, "a card", 90, driver="580.1", triton="3.8.0")


@pytest.fixture(autouse=True)
def no_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)


class MadeUpCards:
    """The CPU's back end stands in for each card that passes, and `faults` decides the checks by the card's name."""

    def __init__(self, monkeypatch):
        self.cards, self.faults, self.checked = [CARD], {}, []
        monkeypatch.setattr("runtime.execution.devices.gpu_present", lambda: True)
        monkeypatch.setattr("runtime.execution.cuda_probe.usable_gpus", self._probe)
        monkeypatch.setattr(card_check, "check_here", self._check)

    def _probe(self, wanted):
        return tuple(replace(card, backend="cpu") for card in self.cards), []

    def _check(self, card, case):
        self.checked.append(card.name)
        if isinstance(fault := self.faults.get(card.name), Exception):
            raise fault
        return fault


@pytest.fixture
def machine(monkeypatch):
    return MadeUpCards(monkeypatch)


@pytest.fixture
def run(result, small_path, machine):
    """Returns the note on where the model runs, and all of stderr."""

    def run(*flags, model=small_path):
        machine.checked.clear()
        stderr = result("-m", model, *PROMPT, *flags)["stderr"]
        return re.search(r"gguf on (.*), context", stderr)[1], stderr

    return run


def test_a_kind_of_card_is_checked_once_and_again_only_for_what_is_new(run, machine, tmp_path):
    machine.cards = [CARD, replace(CARD, name="CUDA1")]
    assert "checking the kernels on CUDA0 (a card, sm_90)" in run()[1] and machine.checked == ["CUDA0"] * 3
    assert "checking" not in run()[1] and not machine.checked
    run(model=tiny.write_llama(tmp_path / "half.gguf", types=("F16",)))
    assert machine.checked == ["CUDA0"]


@pytest.mark.parametrize("change", ["description", "capability", "driver", "triton", "release", "_kernel_sources"])
def test_a_verdict_holds_only_for_its_card_driver_triton_and_release(run, machine, change, monkeypatch):
    run()
    if hasattr(CARD, change):
        machine.cards = [replace(CARD, **{change: 89 if change == "capability" else "another"})]
    else:
        monkeypatch.setattr(verdicts, change, lambda: "another")
    run()
    assert len(machine.checked) == 3


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"checks": {"llama layers": 5}}', b"\xff\x00"])
def test_a_damaged_verdict_is_made_again(run, machine, tmp_path, damage):
    run()
    (path,) = (tmp_path / "cards").iterdir()
    path.write_bytes(damage)
    run()
    assert len(machine.checked) == 3 and len(json.loads(path.read_text())["checks"]) == 3


def test_a_cache_that_cannot_be_written_costs_only_the_check(run, machine, tmp_path):
    (tmp_path / "cards").touch()
    for _ in range(2):
        run()
        assert len(machine.checked) == 3


@pytest.mark.parametrize("flags", [(), ("-dev", "CUDA0,CUDA1", "-ts", "1,1")])
def test_only_the_card_that_fails_is_left_out(run, machine, result, small_path, flags):
    machine.cards = [CARD, replace(CARD, name="CUDA1", capability=89)]
    machine.faults["CUDA0"] = "linear is wrong"
    assert "CUDA0 (a card, sm_90) failed its check of llama layers: linear is wrong." in run(*flags)[1]
    assert "llama layers at an earlier start: linear is wrong." in run(*flags)[1] and not machine.checked
    devices = {stage["device"] for stage in result("inspect", "-m", small_path, *flags)["plan"]["stages"]}
    assert devices == ({"CPU", "CUDA1"} if flags else {"CUDA1"})


def test_a_check_that_cannot_finish_leaves_the_card_out_but_is_not_kept(run, machine):
    machine.faults["CUDA0"] = RunFailure("the worker process died")
    assert "could not finish its check of llama layers: the worker process died" in run()[1]
    machine.faults.clear()
    assert "could not" not in run()[1] and len(machine.checked) == 3


def test_nothing_is_checked_for_a_plan_a_bad_flag_or_a_model_that_stays_on_the_cpu(run, machine, longdraft, small_path):
    assert longdraft("inspect", "-m", small_path)[0] == 0
    assert longdraft("-m", small_path, *PROMPT, "-ctk", "q4_0")[0] == 2  # its heads have no whole block
    assert not machine.checked
    run("-ngl", 0)
    assert not machine.checked


def test_the_checks_follow_the_model_its_cache_and_its_drafter(tmp_path):
    file = tiny.model(tmp_path, "qwen35moe", ("Q8_0", "Q4_0", "F32"), head_size=64)
    model, types = Model.read(file), with_tail((CACHE_TYPES["q8_0"], CACHE_TYPES["turbo3"]), 64)
    assert cases_for(model, types).keys() == {
        "qwen35moe layers",
        "qwen35moe layers with an f16 cache",
        "q8_0 keys and turbo3 values in heads of 64, with an exact tail of 64",
        *(f"{name} {kind}" for name in ("Q8_0", "Q4_0") for kind in ("weights", "experts")),
    }
    assert "draft chain" in cases_for(Mtp.attach(file, model), types)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_sound_device_passes_the_checks_of_every_family(fast, architecture, tmp_path):
    device = Device("CUDA0" if fast.name == "cuda" else "CPU", fast.name, 0)
    cases = cases_for(Model.read(tiny.model(tmp_path, architecture)), cache_types("f16"))
    assert {name: check_kernels(device, 2, case) for name, case in cases.items()} == dict.fromkeys(cases)


def with_swapped_operands(ptx):
    """The decoding product then computes `code * offset + scale`."""
    if ".entry matmul(" not in ptx:
        return ptx
    return re.sub(r"(fma\.rn\.f16x2 \S+ \S+) (\S+), (\S+);", r"\1 \3, \2;", ptx)


@pytest.mark.gpu
@pytest.mark.skipif(HAS_CARD, reason="only the PTX executor can change a compiled kernel")
def test_a_planted_wrong_kernel_fails_the_check_and_the_run_goes_on_with_the_cpus_text(
    result, longdraft, tmp_path, monkeypatch
):
    from tests.ptx.cards import driver

    line = "-m", tiny.model(tmp_path, "llama", ("Q8_0",)).path, *PROMPT
    driver.edit = with_swapped_operands
    fallen_back = result(*line)
    assert re.search(r"CUDA0 .* failed its check of Q8_0 weights: linear \(\S+\) is off by", fallen_back["stderr"])
    assert fallen_back["stats"]["backend"] == "cpu"
    assert fallen_back["tokens"] == result(*line, "--backend", "cpu")["tokens"]
    code, out, err = longdraft(*line, "--backend", "cuda")
    assert (code, out) == (2, "") and "failed its check of Q8_0 weights" in err

    driver.edit = None  # as if the fault had passed
    only_cases(monkeypatch, "Q8_0 weights")
    assert longdraft("doctor", "-dev", "CUDA0")[0] == 0
    assert result(*line)["stats"]["backend"] == "cuda"


@pytest.mark.gpu
@pytest.mark.skipif(HAS_CARD, reason="only the PTX executor can stand in for another card")
@pytest.mark.parametrize("case", ["Q4_K experts", "f16 cache"])
def test_a_card_without_tensor_cores_passes(case):
    from tests.ptx.cards import card_index

    assert check_kernels(Device(f"CUDA{card_index(75)}", "cuda", 0), None, EVERY_CASE[case]) is None
