"""The memory plan: where everything goes, and what that takes on each device."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runtime.execution.devices import Device
from runtime.execution.footprint import PROGRAM_BYTES, Footprint, footprint
from runtime.execution.settings import EngineSettings
from runtime.execution.stage import Placement
from runtime.models.dry_run import Requirements
from runtime.models.model import Model


@dataclass(frozen=True)
class ModelPlan:
    model: Model
    settings: EngineSettings
    stages: Placement
    offloaded: int = 0

    @property
    def devices(self) -> list[Device]:
        hosts = [stage.host for stage in self.stages if stage.host]
        return list(dict.fromkeys([*(stage.device for stage in self.stages), *hosts]))

    @property
    def hosted(self) -> frozenset[int]:
        return frozenset().union(*(stage.hosted for stage in self.stages))

    def needs(self, device: Device) -> list[Requirements]:
        """Of each stage on the device, and of each stage whose experts it hosts."""
        found = []
        for stage in self.stages:
            units = self.model.units[stage.units.start : stage.units.stop]
            if stage.device == device:
                found.append(Requirements.of(needs for unit in units for needs in unit.at_home(stage.hosted)))
            if stage.host == device:
                found.append(Requirements.of(n for unit in units for i, n in unit.experts.items() if i in stage.hosted))
        return found


@dataclass(frozen=True)
class Use:
    """Of one device, in bytes."""

    device: Device
    target: Footprint
    drafter: int
    program: int

    @property
    def total(self) -> int:
        return self.target.total + self.drafter + self.program


@dataclass(frozen=True)
class Plan:
    target: ModelPlan
    drafter: ModelPlan | None = None

    @cached_property
    def uses(self) -> list[Use]:
        uses = []
        for device in dict.fromkeys(self.target.devices + (self.drafter.devices if self.drafter else [])):
            needs, backend, drafter = self.target.needs(device), device.backend, 0
            if self.drafter:
                target = Requirements.of(needs), self.target.settings
                drafter = footprint(self.drafter.needs(device), self.drafter.settings, backend, target).total
            uses.append(Use(device, footprint(needs, self.target.settings, backend), drafter, PROGRAM_BYTES[backend]))
        return uses

    def with_settings(self, **changes: Any) -> "Plan":
        """For the target and the drafter. Nothing moves."""

        def changed(placed: ModelPlan) -> ModelPlan:
            return replace(placed, settings=replace(placed.settings, **changes))

        return Plan(changed(self.target), changed(self.drafter) if self.drafter else None)

    def fits(self, margin: int = 0) -> bool:
        return all(use.total + margin <= use.device.free for use in self.uses)
