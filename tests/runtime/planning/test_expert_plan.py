"""How the plan shares a card's memory between resident, streamed and cached experts."""

import json
import random

import pytest

from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.config.options import DraftOptions, LoadOptions, ModelSource, Placing
from longdraft.runtime.config.prepare import PreparedModel
from longdraft.runtime.doctor import variations
from longdraft.runtime.doctor.trials import Trial
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.planning import plan_report
from longdraft.runtime.planning.devices import Device, Machine
from longdraft.runtime.planning.planner import make_plan
from longdraft.runtime.ranks.plain_data import plan_fields, read_plan
from longdraft.runtime.request import Request
from longdraft.runtime.sampling import Sampling
from longdraft.runtime.storage.arithmetic import device_kinds
from longdraft.runtime.worker.job import Job, Setup
from tests.support import sidecars, tiny

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(autouse=True)
def large_disk(monkeypatch):
    """A plan keeps the experts in RAM few enough to be mapped, so it would depend on this machine's free disk."""
    monkeypatch.setattr("longdraft.runtime.backends.cpu.weight_folder.room", lambda limit: 1 << 40)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return sidecars.real_model(tmp_path_factory.mktemp("qwen"), "qwen3.6-35b-a3b", mtp=False)


def planned(file, *cards, ram=64, slots=1, is_sound=True, **options):
    gpus = [
        Device(f"CUDA{index}", "cuda", int(size * GIB), capability=86, has_portable_experts=is_sound)
        for index, size in enumerate(cards)
    ]
    options = LoadOptions(ModelSource(), DraftOptions(kinds=()), **options)
    prepared = PreparedModel(options, COMMAND_LINE.without_notes(), file)
    return prepared.plan(prepared.plan_inputs_on(Machine(Device("CPU", "cpu", ram * GIB), tuple(gpus))), slots)


def room(plan, index=0):
    return plan.uses[index].device.free - plan.uses[index].total


def test_by_default_a_small_card_streams_wide_steps_and_caches_with_all_but_the_margin(qwen):
    plan, _ = planned(qwen, 12)
    (stage,) = plan.target.stages
    assert stage.streams_experts and plan.target.settings.chunk == 4096
    assert len(stage.hosted) == 40 and 64 < stage.cache_slots < 128
    assert 0 <= room(plan) - GIB < plan.uses[0].target.expert_cache / stage.cache_slots


def test_a_card_that_nearly_holds_the_model_keeps_most_layers_whole(qwen):
    (stage,) = planned(qwen, 20)[0].target.stages
    assert 0 < len(stage.hosted) < 20 and 128 <= stage.cache_slots < 200
    assert planned(qwen, 32)[0].target.stages[0].hosted == frozenset()


def test_wide_steps_leave_the_second_card_its_margin(qwen):
    plan, _ = planned(qwen, 12, 8)
    assert plan.target.settings.chunk == 4096 and min(room(plan, 0), room(plan, 1)) >= GIB // 2


def test_a_draft_head_goes_to_the_card_before_the_cache_does(longdraft):
    flags = "--synthetic", "qwen3.6-35b-a3b", "--assume-devices", "20G", "--json"
    plan = json.loads(longdraft("inspect", *flags)[1])["plan"]
    assert [(stage["device"], stage["experts_on_cpu"]) for stage in plan["drafter_stages"]] == [("CUDA0", [])]
    assert plan["devices"][0]["expert_cache"] > 0


def test_no_more_layers_go_to_ram_than_it_holds(qwen):
    plan, _ = planned(qwen, 12, ram=15)
    assert plan.fits(GIB // 2) and len(plan.target.hosted) < 40 and plan.target.stages[0].cache_slots


@pytest.mark.parametrize("placing", [Placing(all_experts_on_cpu=True), Placing(first_experts_on_cpu=35)])
def test_flags_pin_the_layers_and_the_cache_takes_what_the_margin_leaves(qwen, placing):
    for margin in (GIB, 3 * GIB):
        plan, _ = planned(qwen, 12, placing=placing, context=8192, margin=margin)
        assert len(plan.target.hosted) == (placing.first_experts_on_cpu or 40)
        assert plan.uses[0].target.expert_cache > GIB and 0 <= room(plan) - margin < 100 * MIB


def test_the_cards_share_a_cache_size_that_is_given(qwen):
    plan, _ = planned(qwen, 12, 12, placing=Placing(all_experts_on_cpu=True), context=8192, expert_cache=3000 * MIB)
    caches = [use.target.expert_cache for use in plan.uses[:2]]
    assert 2900 * MIB < sum(caches) <= 3000 * MIB and min(caches) > GIB


def test_each_feature_can_be_turned_off(qwen):
    (no_cache,) = planned(qwen, 12, expert_cache=0)[0].target.stages
    assert (no_cache.cache_slots, no_cache.streams_experts) == (0, True) and len(no_cache.hosted) < 30
    no_streaming = planned(qwen, 12, streams_experts=False)[0].target
    assert no_streaming.stages[0].cache_slots and not no_streaming.stages[0].streams_experts
    assert no_streaming.settings.chunk == 512
    neither, inputs = planned(qwen, 12, expert_cache=0, streams_experts=False)
    assert neither == make_plan(inputs)


@pytest.mark.parametrize(
    ("options", "chunk"), [({"chunk": 256}, 256), ({"chunk_limit": 2048}, 2048), ({"chunk": 8}, 8)]
)
def test_the_width_of_a_step_is_chosen_only_within_the_flags(qwen, options, chunk):
    target = planned(qwen, 12, **options)[0].target
    assert (target.settings.chunk, target.stages[0].streams_experts) == (chunk, chunk > 16)


def test_a_servers_spare_pages_leave_room_for_the_cache(qwen):
    plan, _ = planned(qwen, 16, slots=None, placing=Placing(all_experts_on_cpu=True), context=32768)
    assert plan.target.settings.spare_pages > 0 and plan.uses[0].target.expert_cache > 3 * GIB


@pytest.mark.parametrize("seed", range(6))
def test_no_setting_of_the_experts_decides_the_text_or_cuts_the_context(qwen, seed):
    rng = random.Random(seed)
    cards = [rng.uniform(6, 16) for _ in range(rng.choice([1, 2]))]
    options = {
        "placing": Placing(first_experts_on_cpu=rng.choice([None, None, 38, 40])),
        "expert_cache": rng.choice([None, 0, GIB, 99 * GIB]),
        "streams_experts": rng.random() < 0.7,
    }
    plan, inputs = planned(qwen, *cards, slots=rng.choice([1, None]), **options)
    assert plan.fits() and device_kinds(plan.target) == ["sm_86"] * 41
    assert options["expert_cache"] or all(room(plan, index) >= GIB // 2 for index in range(len(plan.uses)))
    assert plan.target.settings.context == make_plan(inputs).target.settings.context
    assert read_plan(json.loads(json.dumps(plan_fields(plan.target))), plan.target.model).stages == plan.target.stages


def test_a_card_without_the_cpus_bits_leaves_the_experts_where_the_plan_put_them(qwen, monkeypatch):
    monkeypatch.setattr(plan_report, "note", (notes := []).append)
    plan, inputs = planned(qwen, 12, is_sound=False)
    assert plan == make_plan(inputs) and "sm_86 and cpu" in device_kinds(plan.target)
    plan_report.accept(plan, inputs)
    assert "the text depends on it" in " ".join(notes)
    notes.clear()
    plan_report.accept(*planned(qwen, 12))
    assert "stay in RAM" in notes[0] and "the text depends on it" not in " ".join(notes)


def test_the_doctor_varies_each_setting_of_the_experts_and_its_baseline_has_them_all_on_the_cpu(qwen):
    plan, _ = planned(qwen, 20)
    job = Job(Request([1] * 20, Sampling(0), 4), DraftSettings())
    given = Trial("as given", Setup(plan, None), job, None)
    varied = {trial.setting: trial for vary in variations.SPEED if (trial := vary(given))}
    assert varied["expert cache"].flags == {"--moe-cache-mib": 0}
    assert varied["streamed experts"].flags == {"--no-op-offload": True}
    plain = variations.plainest(given).setup.plan.target
    assert [(len(x.hosted), x.cache_slots, x.streams_experts) for x in plain.stages] == [(40, 0, False)]
    assert all(device_kinds(each.setup.plan.target) == device_kinds(plain) for each in varied.values())


def test_inspect_shows_the_cache_and_says_which_types_get_none(longdraft, tmp_path):
    def inspect(type_name, *flags):
        path = tiny.model(tmp_path, "qwen3moe", (type_name,), expert_hidden=32).path
        return longdraft("inspect", "-m", path, "--assume-devices", "8G", "-cmoe", *flags)

    plan = json.loads(inspect("Q8_0", "--json")[1])["plan"]
    assert [device["expert_cache"] > 0 for device in plan["devices"]] == [True, False]
    assert "expert_cache" in inspect("Q8_0")[1] and "expert_cache" not in inspect("Q8_0", "--moe-cache-mib", 0)[1]
    assert not json.loads(inspect("Q8_0", "--no-op-offload", "--json")[1])["plan"]["stages"][0]["streams_experts"]
    assert "F16 experts give other bits on a GPU" in " ".join(inspect("F16")[1].split())
