"""The planner on made-up machines, and its figures against real allocations."""

import json
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.models.dry_run import Requirements
from longdraft.runtime.models.heads.mtp import Mtp
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.footprint import scratch_buffers
from longdraft.runtime.planning.placement import PlacementInputs
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.planning.planner import PlanInputs, make_plan
from longdraft.runtime.planning.remedies import remedies
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.slot_planner import with_slots
from tests.support import sidecars, tiny
from tests.support.backends import make_backend
from tests.support.runs import WatchedRunner, placed, with_head

GIB = 1 << 30


def headers(layers, width, hidden, heads, kv_heads, vocabulary=128256, context=131072):
    """A Q4_K model that exists only as its header."""
    shared = kv_heads * width // heads
    shapes = {"token_embd": (vocabulary, width), "output": (vocabulary, width), "output_norm": (width,)}
    for i in range(layers):
        rows = {
            "attn_q": width,
            "attn_k": shared,
            "attn_v": shared,
            "attn_output": width,
            "ffn_gate": hidden,
            "ffn_up": hidden,
        }
        shapes |= {f"blk.{i}.{name}": (count, width) for name, count in rows.items()}
        shapes |= {f"blk.{i}.ffn_down": (width, hidden), f"blk.{i}.attn_norm": (width,), f"blk.{i}.ffn_norm": (width,)}
    tensors = [
        StoredTensor(f"{name}.weight", "Q4_K", shape, Path(), 0, shape[-1] * 9 // 16) for name, shape in shapes.items()
    ]
    sizes = {"block_count": layers, "embedding_length": width, "feed_forward_length": hidden, "context_length": context}
    sizes |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "attention.layer_norm_rms_epsilon": 0}
    metadata = {f"llama.{key}": value for key, value in sizes.items()} | {"general.architecture": "llama"}
    return Model.read(ModelFile(Path("made-up.gguf"), metadata, {tensor.name: tensor for tensor in tensors}))


LLAMA_405B, LLAMA_70B = headers(126, 16384, 53248, 128, 8), headers(80, 8192, 28672, 64, 8)
LLAMA_8B, LLAMA_1B = headers(32, 4096, 14336, 32, 8), headers(16, 2048, 8192, 32, 8)


def plan_inputs(model, cards, host=64, context=None, drafter=None, **split):
    gpus = tuple(Device(f"CUDA{i}", "cuda", int(size * GIB)) for i, size in enumerate(cards))
    settings = EngineSettings(context or model.architecture.shape.context)
    return PlanInputs(
        Device("CPU", "cpu", int(host * GIB)),
        PlacementInputs(model, settings, gpus, **split),
        drafter and PlacementInputs(drafter, settings, gpus),
        fit_context=None if context else 4096,
        margin=GIB,
    )


def counts(placed):
    return {stage.device.name: len(stage.units) for stage in placed.stages}


def test_two_48_and_three_32_gigabyte_cards_share_by_free_memory():
    plan = make_plan(plan_inputs(LLAMA_70B, [48, 48, 32, 32, 32], drafter=LLAMA_1B))
    assert (plan.fits(GIB), plan.target.settings.context) == (True, 131072)
    assert list(counts(plan.target)) == [f"CUDA{i}" for i in range(5)]
    fullness = [use.target.total / use.device.free for use in plan.uses]
    assert max(fullness) - min(fullness) < 0.12
    assert list(counts(plan.drafter)) in (["CUDA0"], ["CUDA1"])
    assert sum(use.target.caches for use in plan.uses) == 80 * 131072 * 8 * 128 * 2 * 2


def test_what_the_cards_cannot_hold_goes_to_the_cpu_first_layers_first():
    asked = plan_inputs(LLAMA_405B, [48, 48, 32, 32, 32], host=128)
    plan = make_plan(asked)
    assert plan.fits(GIB) and plan.target.stages[0].device.name == "CPU" and plan.target.settings.context >= 4096
    one_more = replace(asked, target=replace(asked.target, offloaded=plan.target.offloaded + 1))
    assert not make_plan(one_more).fits(GIB)


def test_shares_and_a_layer_count_are_read_as_llama_cpp_reads_them():
    plan = make_plan(plan_inputs(LLAMA_70B, [48, 48, 32, 32, 32], shares=(12, 12, 8, 8, 4)))
    assert list(counts(plan.target).values()) == [23, 22, 14, 15, 7]
    plan = make_plan(plan_inputs(LLAMA_8B, [24, 24, 24], shares=(1, 0, 1), offloaded=10))
    assert [(stage.device.name, stage.units) for stage in plan.target.stages] == [
        ("CPU", range(23)),
        ("CUDA0", range(23, 28)),
        ("CUDA2", range(28, 33)),
    ]


def test_a_card_with_no_free_memory_is_skipped():
    assert list(counts(make_plan(plan_inputs(LLAMA_8B, [0, 24, 0.2])).target)) == ["CUDA1"]
    assert list(counts(make_plan(plan_inputs(LLAMA_8B, [0, 0])).target)) == ["CPU"]


@pytest.mark.parametrize("cards", [[], [12], [8, 6]])
def test_the_context_is_the_longest_that_fits(cards):
    plan = make_plan(plan_inputs(LLAMA_8B, cards, host=12))
    context, offloaded = plan.target.settings.context, plan.target.offloaded
    assert plan.fits(GIB) and 4096 < context < 131072 and offloaded == 33 * bool(cards)
    assert not make_plan(plan_inputs(LLAMA_8B, cards, host=12, context=context + 256, offloaded=offloaded)).fits(GIB)


def test_any_plan_covers_the_model_once_and_a_drafter_moves_no_layer_to_the_cpu():
    rng, fitted = random.Random(0), 0
    for _ in range(25):
        cards = [rng.choice([0, 1.5, 3, 6, 8, 24]) for _ in range(rng.randint(0, 3))]
        asked = plan_inputs(LLAMA_8B, cards, rng.choice([2, 6, 32]), rng.choice([None, 8192]), LLAMA_1B)
        plan, alone = make_plan(asked), make_plan(replace(asked, drafter=None))
        for each in (plan.target, plan.drafter):
            assert [unit for stage in each.stages for unit in stage.units] == list(each.model.all_units)
        assert plan.target.offloaded == alone.target.offloaded
        assert plan.target.settings.context == plan.drafter.settings.context
        fitted += plan.fits()
    assert 10 < fitted < 25


def test_a_plan_that_does_not_fit_comes_with_flags_that_make_it():
    asked = plan_inputs(LLAMA_8B, [8], context=32768, offloaded=99)
    assert not make_plan(asked).fits()
    shorter, *others = remedies(asked)
    assert others == ["-ngl auto", "-ctk q8_0 -ctv q8_0", "-ctk turbo4 -ctv turbo4"]
    context = int(shorter.removeprefix("-c "))
    assert [
        make_plan(plan_inputs(LLAMA_8B, [8], context=n, offloaded=99)).fits() for n in (context, context + 256)
    ] == [
        True,
        False,
    ]

    pinned = replace(plan_inputs(LLAMA_8B, [6], context=4096, drafter=LLAMA_1B, offloaded=99), drafter_is_pinned=True)
    assert not make_plan(pinned).fits() and {"--spec-type none", "-devd none"} <= set(remedies(pinned))
    assert list(counts(make_plan(replace(pinned, drafter_is_pinned=False)).drafter))[0] == "CPU"


def test_experts_leave_a_small_card_before_any_layer_does_and_no_more_than_must(tmp_path):
    model = Model.read(sidecars.real_model(tmp_path, "qwen3.6-35b-a3b"))
    asked = plan_inputs(model, [12], context=8192)
    plan = make_plan(asked)
    hosted = len(plan.target.hosted)
    assert plan.fits(GIB) and counts(plan.target) == {"CUDA0": 41} and 15 < hosted < 30
    assert not make_plan(
        plan_inputs(model, [12], context=8192, offloaded=99, hosted=frozenset(range(hosted - 1)))
    ).fits(GIB)
    assert "-cmoe" in remedies(plan_inputs(model, [12], context=8192, offloaded=99))
    drafted = make_plan(replace(asked, drafter=replace(asked.target, model=Mtp.attach(model.file, model))))
    assert drafted.fits() and drafted.target.hosted == plan.target.hosted


def watched_allocations(backend):
    taken = {}

    def counted(make, parts):
        def call(*arguments, **named):
            made = make(*arguments, **named)
            taken.update({part.data_ptr(): part for part in parts(made)})
            return made

        return call

    backend.load = counted(backend.load, lambda weight: weight.data)
    backend.new_cache = counted(backend.new_cache, lambda cache: (*cache.keys.data, *cache.values.data))
    backend.zeros = backend.workspace._zeros = counted(backend.zeros, lambda tensor: [tensor])
    return lambda: sum(tensor.nbytes for tensor in taken.values())


@pytest.mark.parametrize("name", ["cpu", "cuda-idle"])
@pytest.mark.parametrize(("cache", "cuts"), [("f16", []), ("q8_0 q4_0", [1])])
def test_the_footprint_is_what_a_back_end_allocates(name, cache, cuts, tmp_path):
    sizes = {"width": 1024, "hidden": 2048, "heads": 8, "head_size": 128, "padding": 3000}
    file = ModelFile.open(
        tiny.write_llama(tmp_path / "m.gguf", types=("Q4_K", "Q8_0", "F16", "IQ1_S", "TQ1_0", "NVFP4"), **sizes)
    )
    allocated = watched_allocations(backend := make_backend(name))
    runner = WatchedRunner(file, backend, 4096, cache, cuts)
    (use,) = Plan(placed(Model.read(file), runner.settings, [backend] * len(runner.stages), cuts)[0]).uses
    assert 1 <= replace(use.target, graphs=0).total / allocated() < 1.02


@pytest.mark.parametrize("name", ["cpu", "cuda-idle"])
@pytest.mark.parametrize("architecture", ["qwen35moe", "deepseek4"])
def test_the_footprint_covers_experts_recurrent_state_and_a_draft_head(name, architecture, tmp_path):
    sizes = {"width": 512, "hidden": 256, "expert_hidden": 256, "state_size": 64, "vocabulary": 3000}
    file = tiny.model(tmp_path, architecture, ("Q4_0", "Q8_0", "F16"), mtp=True, **sizes)
    allocated = watched_allocations(backend := make_backend(name))
    target, drafter = with_head(file, file, backend, context=4096)
    head, settings = drafter.model.runner.head, replace(target.settings, graphs=False)
    models = replace(head.target, taps=head.taps), head
    (use,) = Plan(*(placed(model, settings, [backend])[0] for model in models)).uses
    assert 1 <= (use.total - use.program) / allocated() < 1.02


@pytest.mark.parametrize("offload", [(3, False), (0, True), (3, True)])
@pytest.mark.parametrize("architecture", ["qwen35moe", "gpt-oss"])
def test_the_footprint_covers_the_cache_and_the_stream_of_experts(architecture, offload, tmp_path):
    file = tiny.model(tmp_path, architecture, ("Q4_0", "Q8_0"), width=512, expert_hidden=256, mtp=False)
    allocated, host = watched_allocations(card := make_backend("cuda-idle")), make_backend("cpu")
    runner = WatchedRunner(file, card, host=host, offload=offload, least_streamed_rows=0)
    use, _ = Plan(placed(Model.read(file), runner.settings, [card], host=host, offload=offload)[0]).uses
    slots = sum(slots.data[0].nbytes for layer in runner.stages[0].offload._layers for _, slots in layer.stacks)
    assert use.target.expert_cache == slots and bool(slots) == bool(offload[0])
    # The plan counts the experts' buffers for wide steps too, which a card that does not stream never takes.
    assert 1 <= replace(use.target, graphs=0).total / (allocated() + slots) < (1.02 if offload[1] else 1.3)


@pytest.mark.parametrize("name", ["cpu", "cuda-idle"])
@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen35moe", "deepseek4"])
def test_the_plan_lists_every_scratch_buffer_that_the_ops_take(name, architecture, tmp_path):
    file = tiny.model(tmp_path, architecture, ("Q8_0", "F16", "F32"), width=1280)
    runner = WatchedRunner(file, backend := make_backend(name), chunk=40)
    target, _ = placed(Model.read(file), runner.settings, [backend])
    planned = scratch_buffers(Requirements.of(target.needs(target.devices[0])), runner.settings, backend.name)
    assert set(backend.workspace.buffers) <= planned
    assert all("staged" in spare.purpose for spare in planned - set(backend.workspace.buffers))  # for the embedding


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_planned_peak_is_within_a_tenth_of_the_measured_one_and_unused_cache_is_free(longdraft, tmp_path, request):
    sizes = {"width": 256, "hidden": 256, "heads": 64, "kv_heads": 64, "head_size": 128, "layers": 4}
    flags = ["-m", tiny.write_llama(tmp_path / "m.gguf", types=("Q4_K",), **sizes), "--backend", "cpu", "-ctv", "f32"]

    def peak(*more):
        command = [sys.executable, "-m", "benchmarks.speed.peak_memory", *flags, "-no-cnv", "-n", "1", *more]
        done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, check=True)
        return 1e6 * int(re.search(r"peak ([\d,]+) MB", done.stderr)[1].replace(",", ""))

    assert peak("-c", "8192", "-p", "x") < 250e6  # the cache alone is 1,600 MB. This run also compiles the kernels.
    (cpu,) = json.loads(longdraft("inspect", *flags, "-c", 2048, "--json")[1])["plan"]["devices"]
    assert peak("-c", "2048", "-p", "x" * 2047) == pytest.approx(cpu["total"], rel=0.1)


@pytest.mark.parametrize("seed", range(12))
def test_slots_take_what_is_left_and_never_move_a_layer_or_cut_the_context(seed):
    rng = random.Random(seed)
    cards = [rng.choice([6, 8, 12, 24]) for _ in range(rng.randint(0, 2))]
    alone = make_plan(plan_inputs(LLAMA_8B, cards, host=rng.choice([8, 24, 64]), context=rng.choice([None, 4096])))
    plan = with_slots(alone, 16, GIB // 2, GIB)
    settings = plan.target.settings
    assert (plan.target.stages, settings.context) == (alone.target.stages, alone.target.settings.context)
    assert settings.pages * PAGE >= settings.context and plan.fits(GIB // 2)
    assert settings.pages <= settings.slots * settings.context_pages
    assert settings.slots == 16 or not plan.with_settings(slots=settings.slots + 1, spare_pages=0).fits(GIB // 2)
    is_whole = settings.pages == settings.slots * settings.context_pages
    assert is_whole or not plan.with_settings(spare_pages=settings.spare_pages + 1).fits(GIB)
