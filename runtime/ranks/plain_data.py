"""Plans, machines and steps, as the JSON that crosses the network."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.models.model import Model, Taps
from longdraft.runtime.planning.devices import Device, Machine
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage

Fields = dict[str, Any]


def machine_fields(machine: Machine) -> list[Fields]:
    return [asdict(device) for device in (machine.cpu, *machine.gpus)]


def read_machine(devices: list[Fields]) -> Machine:
    cpu, *gpus = (Device(**device) for device in devices)
    return Machine(cpu, tuple(gpus))


def plan_fields(placed: ModelPlan) -> Fields:
    cache_types = [[kind.name, kind.tail] for kind in placed.settings.cache_types]
    stages = [
        {
            "device": asdict(stage.device),
            "units": [stage.units.start, stage.units.stop],
            "host": asdict(stage.host) if stage.host else None,
            "hosted": sorted(stage.hosted),
            "cache_slots": stage.cache_slots,
            "streams_experts": stage.streams_experts,
        }
        for stage in placed.stages
    ]
    settings = asdict(placed.settings) | {"cache_types": cache_types}
    return {"settings": settings, "stages": stages, "taps": asdict(placed.model.taps)}


def read_plan(fields: Fields, model: Model) -> ModelPlan:
    cache_types = tuple(replace(CACHE_TYPES[name], tail=tail) for name, tail in fields["settings"]["cache_types"])
    settings = EngineSettings(**fields["settings"] | {"cache_types": cache_types})
    taps = Taps(tuple(fields["taps"]["units"]), fields["taps"]["averaged"])
    return ModelPlan(replace(model, taps=taps), settings, tuple(map(_read_stage, fields["stages"])))


def _read_stage(fields: Fields) -> Stage:
    host = Device(**fields["host"]) if fields["host"] else None
    device, units, hosted = Device(**fields["device"]), range(*fields["units"]), frozenset(fields["hosted"])
    return Stage(device, units, host, hosted, fields["cache_slots"], fields["streams_experts"])


def step_fields(step: Sequence[Rows], lookback: int) -> list[list[Any]]:
    """Of each sequence's history, only the last `lookback` tokens are sent. The sampling filter is not sent."""
    spans = []
    for slot, pages, position, ids, scored, state_at, state_until, _, history in step:
        recent = list(history[max(position - lookback, 0) : position])
        spans.append([slot, list(pages), position, list(ids), scored, state_at, state_until, recent])
    return spans


def read_step(spans: list[list[Any]]) -> list[Rows]:
    step = []
    for slot, pages, position, ids, scored, state_at, state_until, recent in spans:
        history = [0] * (position - len(recent)) + recent if recent else []
        step.append(Rows(slot, pages, position, ids, scored, state_at, state_until, None, history))
    return step
