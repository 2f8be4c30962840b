"""Loads a model for a benchmark, placed as `longdraft run` would place it."""

from dataclasses import replace
from pathlib import Path

from gguf_loader.model_file import ModelFile
from runtime.backends.cpu import weight_folder
from runtime.execution.devices import this_machine
from runtime.execution.engine import Engine
from runtime.execution.open_backends import open_backends
from runtime.execution.placement import PlacementRequest
from runtime.execution.planner import PlanRequest, make_plan
from runtime.execution.settings import EngineSettings
from runtime.models.model import Model


def load(
    path: Path, settings: EngineSettings, backend: str = "auto", threads: int | None = None, maps: bool = True
) -> Engine:
    settings = replace(settings, map_limit=weight_folder.room(None if maps else 0))
    machine = this_machine(backend, print)
    plan = make_plan(
        PlanRequest(machine.cpu, PlacementRequest(Model.read(ModelFile.open(path)), settings, machine.gpus))
    )
    return Engine(plan.target, open_backends(plan, threads))
