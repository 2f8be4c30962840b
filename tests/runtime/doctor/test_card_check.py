"""A card runs a model only after it has passed the kernel checks that the model needs."""

import json
import os
import re
import shutil
import signal
import time
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version

import pytest

from longdraft.cli.flags import ranks
from longdraft.runtime.backends.cache_types import CACHE_TYPES, with_tail
from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.config.options import Frontend, LoadOptions, ModelSource
from longdraft.runtime.config.prepare import PreparedModel
from longdraft.runtime.doctor import card_check, verdicts
from longdraft.runtime.doctor.cases import EVERY_CASE, cases_for
from longdraft.runtime.doctor.kernels import check_kernels
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.models.heads.mtp import Mtp
from longdraft.runtime.models.model import ARCHITECTURES, Model
from longdraft.runtime.planning.devices import Device, Machine
from longdraft.runtime.worker.executor import Executor
from tests.runtime.doctor.test_doctor import only_cases
from tests.support import tiny
from tests.support.backends import HAS_CARD, cache_types

PROMPT = "-p", "hi", "-n", 6, "-s", 1, "--ignore-eos", "--spec-type", "none"
CARD = Device("CUDA0", "cuda", 1 << 33, "a card", 90, driver="580.1", triton="3.8.0")


@pytest.fixture(autouse=True)
def no_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "private_folder", lambda name: tmp_path / name)


class MadeUpCards:
    """The CPU's back end stands in for each card that passes, and `faults` decides the checks by the card's name."""

    def __init__(self, monkeypatch):
        self.cards, self.faults, self.checked = [CARD], {}, []
        monkeypatch.setattr("longdraft.runtime.planning.machines.gpu_present", lambda: True)
        monkeypatch.setattr("longdraft.runtime.planning.cuda_probe.usable_gpus", self._probe)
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
    """Returns stderr."""

    def run(*flags, model=small_path):
        machine.checked.clear()
        return result("-m", model, *PROMPT, *flags)["stderr"]

    return run


def test_a_kind_of_card_is_checked_once_and_again_only_for_what_is_new(run, machine, tmp_path):
    machine.cards = [CARD, replace(CARD, name="CUDA1")]
    assert "checking the kernels on CUDA0 (a card, sm_90)" in run() and machine.checked == ["CUDA0"] * 3
    assert "checking" not in run() and not machine.checked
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


@pytest.mark.parametrize("flags", [(), ("-dev", "CUDA0,CUDA1"), ("-ts", "1,1")])
def test_only_the_card_that_fails_is_left_out(run, machine, result, small_path, flags):
    machine.cards = [CARD, replace(CARD, name="CUDA1", capability=89)]
    machine.faults["CUDA0"] = "linear is wrong"
    assert "CUDA0 (a card, sm_90) failed its check of llama layers: linear is wrong." in run(*flags)
    assert "has failed its check of llama layers: linear is wrong." in run(*flags) and not machine.checked
    devices = {stage["device"] for stage in result("inspect", "-m", small_path, *flags)["plan"]["stages"]}
    assert devices == {"CUDA1"}


def test_the_other_cards_keep_their_numbers_and_shares(run, machine, result, small_path):
    machine.cards = [CARD, *(replace(CARD, name=f"CUDA{index}", capability=89) for index in (1, 2))]
    machine.faults["CUDA0"] = "linear is wrong"
    run("-sm", "none", "-mg", 1, "--backend", "cuda")
    assert set(machine.checked) == {"CUDA1"}
    run()
    for flags, device in [
        (("-sm", "none", "-mg", 1), "CUDA1"),
        (("-ts", "1,0,1"), "CUDA2"),
        (("-dev", "CUDA0"), "CPU"),
    ]:
        assert [stage["device"] for stage in result("inspect", "-m", small_path, *flags)["plan"]["stages"]] == [device]


@pytest.mark.parametrize("flags", [(), ("-ngl", 99, "-cmoe"), ("-dev", "CUDA0", "-devd", "CUDA0")])
def test_a_drafter_follows_the_model_to_the_cpu(machine, result, tmp_path, flags):
    machine.faults["CUDA0"] = "linear is wrong"
    line = "-m", tiny.model(tmp_path, "qwen35moe").path, *PROMPT[:-2], "--spec-type", "draft-mtp"
    fallen_back, plan = result(*line, *flags), result("inspect", *line, *flags)["plan"]
    assert [device["name"] for device in plan["devices"]] == ["CPU"] and fallen_back["stats"]["drafted"]
    assert fallen_back["tokens"] == result(*line, "--backend", "cpu")["tokens"]


def test_a_resumed_run_that_asked_for_cuda_stops_too(run, machine, longdraft, tmp_path):
    run("--backend", "cuda", "--save", saved := tmp_path / "my.run")
    machine.cards, machine.faults["CUDA0"] = [replace(CARD, driver="newer")], "linear is wrong"
    code, _, err = longdraft("resume", saved, "-n", 9)
    assert code == 2 and "failed its check" in err


def test_doctor_names_a_kept_failure_that_it_does_not_repeat(run, machine, longdraft, small_path, monkeypatch):
    machine.faults["CUDA0"] = "linear is wrong"
    run()
    only_cases(monkeypatch)
    for flags in [("-m", small_path, *PROMPT, "--backend", "cuda"), ()]:
        code, out, _ = longdraft("doctor", *flags)
        assert code == 1 and "the kernel check 'llama layers' failed on CUDA0: linear is wrong" in out
    machine.faults.clear()
    assert "failed" not in run() and len(machine.checked) == 3


def test_each_rank_leaves_out_its_own_failed_card(machine, small_path, monkeypatch):
    machine.faults["CUDA0"] = "linear is wrong"
    monkeypatch.setattr(ranks, "check_here", card_check.check_here)
    prepared = PreparedModel(LoadOptions(ModelSource(small_path)), COMMAND_LINE)
    host = Machine(Device("CPU", "cpu", 1 << 33), (CARD,))
    follower = ranks._check_cards(host, prepared.target, prepared.options).on_rank(1)
    request = prepared.plan_inputs_on(replace(host, others=(follower,)))
    checked = card_check.with_checked_cards(request, "auto", COMMAND_LINE, None)
    assert [device.name for device in checked.target.devices] == ["CPU@1", "CPU"]


def crash(card, case):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(card, case):
    time.sleep(600)


@pytest.mark.parametrize(("check", "cause"), [(crash, "process died"), (hang, "process was silent")])
def test_a_check_that_crashes_or_hangs_ends_only_its_worker(check, cause, monkeypatch):
    monkeypatch.setattr(card_check, "check_here", check)
    monkeypatch.setattr(card_check, "_LONGEST_SILENCE", 1 if check is hang else 600)
    notes = []
    with closing(Executor(recovers=True)) as executor:
        in_worker = card_check.in_worker_of(executor)
        assert card_check.failing_cards([CARD], {"x": None}, "auto", Frontend(notes.append, str), in_worker) == [CARD]
        assert cause in notes[-1] and executor.apply(abs, -1) == 1


def test_a_checkout_that_is_not_installed_keeps_its_verdicts(monkeypatch):
    monkeypatch.setattr("longdraft.runtime.storage.arithmetic.version", lambda _: version("no-such-package"))
    verdicts.Verdicts(CARD).add("x", "wrong")
    verdicts.Verdicts(replace(CARD, name="CUDA1")).add("x", None)
    assert verdicts.Verdicts(CARD).read() == {"x": "wrong"}


def test_a_check_that_cannot_finish_leaves_the_card_out_but_is_not_kept(run, machine):
    machine.faults["CUDA0"] = RunFailure("the worker process died")
    assert "could not finish its check of llama layers: the worker process died" in run()
    machine.faults.clear()
    assert "could not" not in run() and len(machine.checked) == 3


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


@pytest.mark.cuda_offline  # without a card, the CPU takes the check in its place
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
    from tests.support.ptx.cards import driver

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
    from tests.support.ptx.cards import card_index

    assert check_kernels(Device(f"CUDA{card_index(75)}", "cuda", 0, capability=75), None, EVERY_CASE[case]) is None


def with_fast_division(ptx):
    """The experts' activation is then as close to the reference as before, but has other bits."""
    return ptx.replace("div.rn.f32", "div.full.f32") if ".entry activate(" in ptx or ".entry stage(" in ptx else ptx


@pytest.mark.gpu
@pytest.mark.skipif(HAS_CARD, reason="only the PTX executor can change a compiled kernel")
def test_a_card_that_rounds_otherwise_than_the_cpu_neither_caches_nor_streams(result, tmp_path, monkeypatch):
    from tests.support.ptx.cards import driver

    monkeypatch.setattr(card_check, "cases_for", lambda *_: {})
    line = "-m", tiny.model(tmp_path, "qwen3moe", ("Q8_0",), expert_hidden=32).path, *PROMPT, "-dev", "CUDA0"
    resident, cached = result(*line), result(*line, "-cmoe")
    assert (
        cached["tokens"] == resident["tokens"] and cached["provenance"]["devices"] == resident["provenance"]["devices"]
    )
    assert cached["stats"]["expert_cache_hit_rate"] == 1 and "expert_cache_hit_rate" not in resident["stats"]

    shutil.rmtree(tmp_path / "cards")
    driver.edit = with_fast_division
    fixed = result(*line, "-cmoe")
    assert "failed its check of Q8_0 experts against the CPU's bits" in fixed["stderr"]
    assert fixed["stats"]["backend"] == "cpu+cuda" and "expert_cache_hit_rate" not in fixed["stats"]
    assert fixed["provenance"]["devices"] != resident["provenance"]["devices"]
