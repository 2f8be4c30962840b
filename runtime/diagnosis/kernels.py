"""Checks a device's kernels against the reference, on tiny models that between them use every op and weight type."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from gguf_loader.blocks import PACKED_TYPES
from gguf_loader.model_file import ModelFile
from runtime.backends.backend import Backend
from runtime.backends.batch_table import encode
from runtime.backends.cache_types import CACHE_TYPES
from runtime.backends.ops import Batch
from runtime.backends.sampling_rule import DRAFT_LIMIT, DRAFT_WORDS
from runtime.backends.sizes import BatchShape
from runtime.diagnosis.probes import scores
from runtime.execution.devices import Device
from runtime.execution.open_backends import open_backend
from runtime.execution.plan import ModelPlan
from runtime.execution.settings import EngineSettings
from runtime.execution.stage import Stage
from runtime.models.model import Model
from runtime.models.synthetic import Sizes, write_model

_REFERENCE = Device("CPU", "reference", 0)
_FLOAT, _ROUNDED = 2e-3, 0.12  # the errors allowed with float32 throughout, and once inputs or the cache are rounded
_WIDE = Sizes("llama", 1, width=256, hidden=256, heads=8)  # a row holds whole blocks of any type


class Case(NamedTuple):
    sizes: Sizes
    weights: str = "F32"
    cache: str = "f32"
    tokens: int = 36


CASES = {
    "attention": Case(Sizes("qwen2", 1), tokens=300),
    "experts and recurrence": Case(Sizes("qwen35moe", rope_dims=8)),
    "compressed attention": Case(Sizes("deepseek4", 3, rope_dims=16, kv_heads=1), tokens=150),
    "latent attention": Case(Sizes("deepseek2", head_size=64, experts=9, groups=3)),
    "windows and sinks": Case(Sizes("gpt-oss")),
    "post-norms and GELU": Case(Sizes("gemma4")),
    "Mamba-2": Case(Sizes("nemotron_h_moe")),
    "short convolution": Case(Sizes("lfm2", 1)),
    "sparse attention and n-grams": Case(Sizes("qwen4exp", rope_dims=8)),
    **{f"{name} cache": Case(Sizes("qwen3", 1), cache=name) for name in CACHE_TYPES if name != "f32"},
    **{f"{name} weights": Case(_WIDE, name) for name in PACKED_TYPES if name != "F32"},
}
DRAFTING = "draft chain"


def check_kernels(device: Device, threads: int | None, name: str) -> str | None:
    """What is wrong in one of the cases, or in `DRAFTING`."""
    if name == DRAFTING:
        results = (list(_draft_chain(open_backend(each, threads))) for each in (device, _REFERENCE))
        return next((f"{op} is wrong" for (op, got), (_, exact) in zip(*results, strict=True) if got != exact), None)
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        model = Model.read(ModelFile.open(write_model(Path(folder, "tiny.gguf"), case.sizes, lambda _: case.weights)))
        settings = EngineSettings(512, 64, cache_types=(CACHE_TYPES[case.cache],) * 2)
        placed = ModelPlan(model, settings, (Stage(device, model.all_units),))
        ids = np.random.default_rng(0).integers(case.sizes.vocabulary, size=case.tokens).tolist()
        got = scores(placed, threads, ids, 16)
        exact = scores(replace(placed, stages=(Stage(_REFERENCE, model.all_units),)), threads, ids, 16)
    allowed = _FLOAT if (case.weights, case.cache) == ("F32", "f32") else _ROUNDED
    for place, error in got.trace.errors(exact.trace).items():
        if error > allowed:
            return f"{place} is off by {error:.1%}"
    return "sample picks other tokens" if allowed == _FLOAT and got.picks != exact.picks else None


def _draft_chain(backend: Backend) -> Iterator[tuple[str, object]]:
    def words(*values: int) -> torch.Tensor:
        return backend.constant(np.array(values, np.int32))

    batch = Batch(words(*encode([(0, 1, [3], 1, 1, 0)])), words(0, 0).view(1, 2), BatchShape(1, 1, True))
    x, out = backend.rows(1, 3).fill_(2), backend.rows(1, 9)
    backend.ops.scatter(batch, x, words(7, 0, 4), out)
    yield "scatter", out.tolist()
    picks = words(5, np.float32(0.5).view(np.int32).item()).view(1, 2)
    history, drafts = words(0, 0, 0).view(1, 3), words(*[0] * DRAFT_WORDS).view(1, DRAFT_WORDS)
    drafts[0, DRAFT_LIMIT] = 2
    backend.ops.extend(batch, picks, None, history, drafts)
    yield "extend", [each.tolist() for each in (batch.table, history, drafts)]
