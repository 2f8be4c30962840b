"""The reference workload: DeepSeek-V4 in five shards, with its DSpark sidecar, on five devices."""

import json

import psutil
import pytest

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.cpu.backend import CpuBackend
from longdraft.runtime.engine.program import Program
from longdraft.runtime.worker.executor import Executor
from tests.support import sidecars, tiny
from tests.support.backends import FAST, make_backend

LINE = ["--spec-type", "draft-dspark", "--spec-draft-n-max", 5, "-c", 137728, "-ctk", "f16", "-ctv", "f16"]
LINE += ["--flash-attn", "on", "-sm", "layer", "--tensor-split", "12,12,8,8,4"]
TYPES = "Q8_0", "MXFP4", "BF16"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, changes = tmp_path_factory.mktemp("line"), {"layers": 10, "ratios": (0, 0, 4, 128), "context": 1 << 20}
    metadata, tensors = tiny.parts_of("deepseek4", TYPES, **changes)
    tiny.write_gguf(folder / "m.gguf", metadata, tensors, split_max_tensors=len(tensors) // 4 + 1, small_first_shard=1)
    own = sidecars.backbone_of(tiny.sizes_of("deepseek4", **changes), 3)
    head = sidecars.write_block_drafter(folder / "dspark.gguf", own, [8, 9, 10], types=TYPES[::2], rank=32)
    return folder / "m-00001-of-00005.gguf", head.path


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(
    ("prompt_tokens", "count"),
    [(700, 300), *(pytest.param(*sizes, marks=pytest.mark.slow) for sizes in [(60, 100_000), (26_695, 3000)])],
)
def test_it_gives_a_plain_runs_ids_and_takes_nothing_after_start_up(
    longdraft, files, name, prompt_tokens, count, tmp_path, monkeypatch
):
    make_backend(name)
    (problem := tmp_path / "problem.txt").write_text("x" * (prompt_tokens - 17))
    device, common = name.upper().replace("CUDA", "CUDA0"), ["-m", files[0], "-f", problem, "--ignore-eos", "-n", count]
    line = [*common, "-md", files[1], *LINE, "--device", ",".join([device] * 5), "--device-draft", device, "--json"]
    plan, events, grown = json.loads(longdraft("inspect", *line)[1])["plan"], Executor.events, []

    def sealed(executor, setup, job):
        executor.load(setup)
        with monkeypatch.context() as patch:
            for owner, taker in [(Program, "__init__"), (CpuBackend, "zeros"), (Backend, "zeros")]:
                patch.setattr(owner, taker, lambda *_, **__: pytest.fail("captured or allocated after start-up"))
            before = psutil.Process().memory_info().rss
            yield from events(executor, setup, job)
            grown.append(psutil.Process().memory_info().rss - before)

    monkeypatch.setattr(Executor, "events", sealed)
    run = json.loads(longdraft(*line)[1])
    plain = json.loads(
        longdraft(*common, "-s", run["seed"], "--spec-type", "none", "--device", device, "-c", 137728, "--json")[1]
    )
    assert (len(plan["stages"]), len(run["prompt_tokens"]), len(run["tokens"])) == (5, prompt_tokens, count)
    assert run["tokens"] == plain["tokens"]
    assert run["stats"]["graph_replays"] == run["stats"]["steps"] and run["stats"]["drafted"] > 3 * count
    assert grown[0] < sum(each["total"] - each["weights"] for each in plan["devices"])


def test_the_real_shapes_are_planned_on_two_48_and_three_32_gigabyte_cards(longdraft, tmp_path):
    model, head = sidecars.real_model(tmp_path, "deepseek-v4-flash"), sidecars.real_dspark(tmp_path)
    line = "inspect", "-m", model.path, "-md", head.path, "--assume-devices", "48G,48G,32G,32G,32G", "--json"
    assert len(head.tensors) == 81 and 10.8e9 < sum(tensor.nbytes for tensor in head.tensors.values()) < 11e9
    for flags in ([*LINE, "--device-draft", "CUDA4"], ["-c", 137728]):
        code, out, _ = longdraft(*line, *flags)
        plan = json.loads(out)["plan"]
        assert (code, plan["fits"], plan["context"]) == (0, True, 137728)
        assert [(stage["device"], stage["experts_on_cpu"]) for stage in plan["stages"]] == [
            (f"CUDA{i}", []) for i in range(5)
        ]
        assert sum(device["caches"] for device in plan["devices"]) < 1.1e9  # uncompressed, they would take 6.1 GB
