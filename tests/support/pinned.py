"""The runs whose results are pinned: each tiny family's logits, and one saved state.

    python -m tests.support.pinned

prints the hashes for `runtime/storage/arithmetic.py`, and writes the state file again. Run it only after raising
`ARITHMETIC` or the state file's `_LAYOUT`.
"""

import hashlib
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import torch

from longdraft.gguf_loader.blocks import FP8, PACKED_TYPES
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.models.model import Model
from longdraft.runtime.models.synthetic import families as synthetic_families
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage
from longdraft.runtime.request import Request
from longdraft.runtime.storage.arithmetic import ARITHMETIC
from longdraft.runtime.worker import loaded_models
from longdraft.runtime.worker.job import Job, PromptCache, Setup
from longdraft.runtime.worker.loaded_models import LoadedModels
from tests.support import tiny
from tests.support.backends import make_backend
from tests.support.paths import DATA
from tests.support.runs import PENALIZED, WatchedRunner, all_logits, random_prompt

STATE_FILE = DATA / "hybrid.state"
STATE_PROMPT = random_prompt(40)

_LOW_BITS = "IQ1_S", "IQ1_M", "Q1_0", "Q2_0", "TQ2_0", "NVFP4"
_MOST_TYPES = tuple(name for name in PACKED_TYPES if name not in (FP8, *_LOW_BITS))
_SMALL_BLOCKS = "Q8_0", "Q4_0", "F16", "MXFP4", "BF16", "F32"

# Each family's weight types, cache types and sizes.
FAMILIES = {
    "llama": (_MOST_TYPES, "f16", {"layers": 3, "width": 256, "hidden": 256, "heads": 8}),
    "qwen2": (("F32",), "f32", {}),
    "qwen3": (_SMALL_BLOCKS, "q8_0 q4_0", {}),
    "qwen3moe": (_SMALL_BLOCKS, "q4_0 q8_0", {}),
    "qwen35": (_SMALL_BLOCKS, "f16", {}),
    "qwen35moe": (_SMALL_BLOCKS, "f16", {}),
    "deepseek4": (_SMALL_BLOCKS, "f16", {"group_rank": 32}),
    **dict.fromkeys([*synthetic_families.FAMILIES, "qwen3next"], (("Q8_0",), "f16", {})),
}
# The cache types and the weight types that no family above has. Each is a Qwen3.
OTHER_TYPES = {
    "turbo": ((FP8,), "turbo3 turbo4", {"head_size": 64}),
    "low bits": (_LOW_BITS, "f16", {"width": 256, "hidden": 256, "heads": 8}),
    "floats": (("Q8_0",), "bf16 f8_e4m3", {}),
    "five bits": (("Q8_0",), "q5_0 q5_1", {}),
    "four bits": (("Q8_0",), "iq4_nl q4_1", {}),
}


def logits_hash(folder, name, backend):
    """The text is long enough to cross a part of the cache, and to close two of DeepSeek's long blocks."""
    types, cache, sizes = (FAMILIES | OTHER_TYPES)[name]
    architecture = name if name in FAMILIES else "qwen3"
    runner = WatchedRunner(tiny.model(folder, architecture, types, **sizes), backend, cache=cache)
    logits = all_logits(runner, random_prompt(280))
    assert logits.isfinite().all()
    return hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16]


def run_hybrid(folder, prompt, cache):
    """Return the events of a run on a model with a KV cache, a ring and a recurrence, and its last logits."""
    model = Model.read(tiny.model(folder, "qwen35", _SMALL_BLOCKS))
    stages = (Stage(Device("CPU", "cpu", 0), model.all_units),)
    loaded = LoadedModels()
    with mock.patch.object(loaded_models, "read_stamp", lambda *_: "the same in every folder"):
        list(loaded.load(Setup(Plan(ModelPlan(model, EngineSettings(256, snapshots=1), stages)), 1)))
    events = list(loaded.generate(Job(Request(prompt, PENALIZED, 8), DraftSettings(), prompt_cache=cache)))
    return events, torch.tensor(loaded.runner.sampler.logits[0].numpy())


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print({ARITHMETIC: {name: logits_hash(folder, name, make_backend("cpu")) for name in FAMILIES | OTHER_TYPES}})
        run_hybrid(folder, STATE_PROMPT, PromptCache(folder / "state"))
        with zipfile.ZipFile(folder / "state") as fresh, zipfile.ZipFile(STATE_FILE, "w", zipfile.ZIP_DEFLATED) as kept:
            for member in fresh.namelist():
                kept.writestr(member, fresh.read(member))


if __name__ == "__main__":
    main()
