"""Loads a model for a benchmark, placed as `longdraft run` would place it."""

from pathlib import Path

from gguf_loader.model_file import ModelFile
from runtime.execution.devices import this_machine
from runtime.execution.engine import Engine
from runtime.execution.footprint import EngineSettings
from runtime.execution.open_backends import open_backends
from runtime.execution.planner import Wishes, make_plan
from runtime.execution.split import Split
from runtime.models.model import Model


def load(path: Path, settings: EngineSettings, backend: str = "auto", threads: int | None = None) -> Engine:
    machine = this_machine(backend, print)
    plan = make_plan(Wishes(machine.cpu, Split(Model.read(ModelFile.open(path)), settings, machine.gpus)))
    return Engine(plan.target, open_backends(plan, threads))
