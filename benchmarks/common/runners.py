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
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.planning.planner import PlanInputs, make_plan
from longdraft.runtime.planning.settings import EngineSettings


def plan_for(path: Path, settings: EngineSettings, backend: str = "auto", maps: bool = True) -> Plan:
    settings = replace(settings, map_limit=weight_folder.room(None if maps else 0))
    machine = this_machine(backend, print)
    return make_plan(PlanInputs(machine.cpu, PlacementInputs(Model.read(ModelFile.open(path)), settings, machine.gpus)))


def load(
    path: Path, settings: EngineSettings, backend: str = "auto", threads: int | None = None, maps: bool = True
) -> ModelRunner:
    plan = plan_for(path, settings, backend, maps)
    return ModelRunner(plan.target, open_backends(plan, threads))
