"""The short benchmark of `doctor --report`: a few layers of Llama-2-7B in Q4_0, with random weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from longdraft.gguf_loader.cache import cache_folder
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.engine.open_backends import open_backends
from longdraft.runtime.models.model import Model
from longdraft.runtime.models.synthetic import synthetic
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage
from longdraft.runtime.worker.job import Setup

_SHAPES, _LAYERS, _ROUNDS = "llama-2-7b", 4, 3
DESCRIPTION = f"{_LAYERS} layers of {_SHAPES} in Q4_0, with random weights"


@contextmanager
def temporary_model() -> Iterator[Path]:
    sizes, matrix_type = synthetic.REAL[_SHAPES]
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="synthetic-", dir=cache_folder()) as folder:
        yield synthetic.write_model(Path(folder, "model.gguf"), replace(sizes, layers=_LAYERS), matrix_type)


def time_device(path: Path, device: Device, threads: int | None) -> dict[str, Any]:
    """Return the figures of `bench --json` for plain decoding and for a prompt."""
    from longdraft.runtime.bench.steps import PROMPT, measure_steps  # only a worker needs these imports
    from longdraft.runtime.engine.model_runner import ModelRunner

    model = Model.read(ModelFile.open(path))
    plan = Plan(ModelPlan(model, EngineSettings(PROMPT), (Stage(device, model.all_units),)))
    runner = ModelRunner(plan.target, open_backends(plan, threads))
    return measure_steps(runner, Setup(plan, threads), [0], _ROUNDS, None)
