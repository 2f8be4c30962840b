"""What a user does first with a card: a drafted run, a split, and a draft head in a process that goes on allocating."""

import gc
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from longdraft.runtime.models.synthetic import synthetic
from tests.support import sidecars, tiny
from tests.support.backends import FAST, HAS_CARD, make_backend
from tests.support.runs import NOISY, generate, random_prompt, with_head

pytestmark = pytest.mark.parametrize("name", FAST)


def test_the_command_gives_one_text_with_a_drafter_a_split_or_no_graphs(name, tmp_path, request):
    """Each run has its own worker process. On a real card the model has four of Llama-2-7B's layers."""
    make_backend(name)
    sizes, matrix_type = synthetic.REAL["llama-2-7b"]
    small = {"width": 256, "hidden": 256, "heads": 2, "kv_heads": 2, "vocabulary": 300}
    if name == "cuda" and HAS_CARD:
        small = {}
    model = synthetic.write_model(tmp_path / "m.gguf", replace(sizes, layers=4, **small), matrix_type)
    device = "CUDA0" if name == "cuda" else "CPU"

    def run(*flags):
        line = [
            sys.executable,
            "-m",
            "longdraft",
            "run",
            "-m",
            model,
            "-p",
            "Why is the sky blue?",
            "-n",
            "80",
            "-s",
            "1",
        ]
        line += ["--ignore-eos", "-c", "1024", "--backend", name, "--no-recover", "--json", *flags]
        done = subprocess.run(line, cwd=request.config.rootpath, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    plain = run("-dev", device, "--spec-type", "none", "--disable-graphs")
    drafted = run("-dev", device, "-md", model, "--spec-type", "draft-simple")
    split = run("-dev", f"{device},{device}", "--spec-type", "none")
    assert len(plain["tokens"]) == 80 and plain["tokens"] == drafted["tokens"] == split["tokens"]
    assert {each["stats"]["backend"] for each in (plain, drafted, split)} == {name}
    assert drafted["stats"]["accepted"] == drafted["stats"]["drafted"] > 50  # the drafter is the model's twin
    assert (plain["stats"]["graph_captures"], split["stats"]["graph_captures"]) == (0, 4)


@pytest.mark.parametrize("drafter", ["mtp", "reduced dspark"])
def test_a_draft_head_is_accepted_as_often_after_all_free_memory_has_been_overwritten(name, drafter, tmp_path):
    backend = make_backend(name)
    file = head = tiny.model(tmp_path, "qwen35moe" if drafter == "mtp" else "deepseek4", ("Q8_0",))
    if drafter != "mtp":
        own = sidecars.backbone_of(tiny.sizes_of("deepseek4"))
        head = sidecars.write_block_drafter(tmp_path / "d.gguf", own, [1, 2], rank=16, reduced=200)
    target, drafts = with_head(file, head, backend, 4)
    before = generate(target, random_prompt(30), NOISY, 150, drafts)

    gc.collect()
    # torch's allocator hands out freed blocks first, so these take the place of any tensor that has been dropped.
    litter = [torch.full((size,), torch.nan, device=backend.device) for size in (128, 256, 512, 4096) * 2000]
    after = generate(target, random_prompt(30), NOISY, 150, drafts)
    after.assert_same_as(before)
    assert after.finished.stats.accepted == before.finished.stats.accepted > 20
    assert torch.cat(litter).isnan().all()  # no graph wrote to them either
