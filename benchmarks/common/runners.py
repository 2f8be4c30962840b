"""Loads a model for a benchmark, placed as `longdraft run` would place it."""

from dataclasses import replace
from pathlib import Path

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.cpu import weight_folder
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.open_backends import open_backends
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.machines import this_machine
from longdraft.runtime.planning.placement import PlacementInputs
from longdraft.runtime.planning.planner import PlanInputs, make_plan
from longdraft.runtime.planning.settings import EngineSettings


def load(
    path: Path, settings: EngineSettings, backend: str = "auto", threads: int | None = None, maps: bool = True
) -> ModelRunner:
    settings = replace(settings, map_limit=weight_folder.room(None if maps else 0))
    machine = this_machine(backend, print)
    plan = make_plan(PlanInputs(machine.cpu, PlacementInputs(Model.read(ModelFile.open(path)), settings, machine.gpus)))
    return ModelRunner(plan.target, open_backends(plan, threads))
