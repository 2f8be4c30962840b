"""The memory plan: where everything goes, and what that takes on each device."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from longdraft.runtime.backends.cuda.layout import PINNED_PIECES, RING_PIECES, piece_bytes
from longdraft.runtime.backends.scratch import CachedExpertSizes
from longdraft.runtime.models.dry_run import OpCall, Requirements
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.footprint import PROGRAM_BYTES, Footprint, footprint, weight_bytes
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Placement, Stage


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

    def portable_hosted(self, stage: Stage) -> frozenset[int]:
        """The stage's hosted layers whose experts would give the same bits on its device."""
        if stage.host and stage.device.shares_experts_with(stage.host):
            return stage.hosted & self.model.portable_layers
        return frozenset()

    @property
    def portable_hosted_layers(self) -> frozenset[int]:
        return frozenset().union(*map(self.portable_hosted, self.stages))

    def assisted_layers(self, stage: Stage) -> frozenset[int]:
        """The hosted layers whose experts the stage's card caches or streams."""
        return self.portable_hosted(stage) if stage.cache_slots or stage.streams_experts else frozenset()

    def expert_bytes(self, layer: int) -> int:
        """Of one of its experts, in RAM or in a card's cache."""
        return sum(weight_bytes(stack, "cpu") // stack.shape[0] for stack in self.model.expert_needs[layer].stacks)

    def expert_cache_bytes(self, device: Device) -> int:
        own = (stage for stage in self.stages if stage.device == device and stage.cache_slots)
        return sum(stage.cache_slots * sum(map(self.expert_bytes, self.assisted_layers(stage))) for stage in own)

    def upload_bytes(self, device: Device) -> int:
        """Of the buffers that experts pass through on their way to a card: in RAM, or on that card."""
        total = 0
        for stage in self.stages:
            if layers := self.assisted_layers(stage):
                count = self.model.expert_needs[min(layers)].expert_sizes.count
                piece = piece_bytes(count, max(map(self.expert_bytes, layers)))
                total += piece * PINNED_PIECES * (stage.host == device)
                total += piece * RING_PIECES * (stage.device == device and stage.streams_experts)
        return total

    def on_rank(self, rank: int) -> "ModelPlan":
        return replace(self, stages=tuple(stage for stage in self.stages if stage.device.rank == rank))

    def needs(self, device: Device) -> list[Requirements]:
        """Of each stage on the device, and of each stage whose experts it hosts."""
        found = []
        for stage in self.stages:
            units = self.model.units_of(stage.units)
            if stage.device == device:
                own = [needs for unit in units for needs in unit.at_home(stage.hosted)]
                offloaded = [self._without_stacks(index, stage) for index in self.assisted_layers(stage)]
                found.append(Requirements.of(own + offloaded))
            if stage.host == device:
                found.append(Requirements.of(n for unit in units for i, n in unit.experts.items() if i in stage.hosted))
        return found

    def _without_stacks(self, layer: int, stage: Stage) -> Requirements:
        """What a card needs to work on a hosted layer's experts."""
        needs = self.model.expert_needs[layer]
        sizes = needs.expert_sizes
        cached = {OpCall(CachedExpertSizes(sizes.used, sizes.width), False)} if stage.cache_slots else set()
        return replace(needs, tensors=needs.tensors - needs.stacks, ops=needs.ops | cached)


@dataclass(frozen=True)
class Use:
    """Of one device, in bytes."""

    device: Device
    target: Footprint
    drafter: int
    program: int
    drafter_weights: int = 0  # a part of `drafter`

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
            needs, backend, drafter = self.target.needs(device), device.backend, Footprint()
            if self.drafter:
                target = Requirements.of(needs), self.target.settings
                drafter = footprint(self.drafter.needs(device), self.drafter.settings, backend, target)
            own = footprint(needs, self.target.settings, backend)
            buffers, expert_cache = (
                own.buffers + self.target.upload_bytes(device),
                self.target.expert_cache_bytes(device),
            )
            own = replace(own, buffers=buffers, expert_cache=expert_cache)
            if self.target.settings.experts_on_disk and backend == "cpu":
                own = self._with_experts_on_disk(own, device)
            uses.append(Use(device, own, drafter.total, PROGRAM_BYTES[backend], drafter.weights))
        return uses

    def _with_experts_on_disk(self, whole: Footprint, device: Device) -> Footprint:
        """Half of the memory that the dense weights leave is kept for the page cache, to hold the busiest experts."""
        experts = Requirements.of(needs for unit in self.target.model.units for needs in unit.experts.values()).tensors
        here = Requirements.of(self.target.needs(device)).tensors
        size = sum(weight_bytes(tensor, "cpu") for tensor in experts & here if len(tensor.shape) == 3)
        dense = whole.weights - size
        resident = min(size, max(device.free - dense, 0) // 2)
        return replace(whole, weights=dense + resident, mapped=size - resident)

    @property
    def repacked_bytes(self) -> int:
        """Of the weights that the CPU's back end reads, on the host that has the last stage."""
        own = (use for use in self.uses if use.device.backend == "cpu" and use.device.rank == self._last_rank)
        return sum(use.target.weights + use.target.mapped + use.drafter_weights for use in own)

    @property
    def _last_rank(self) -> int:
        return self.target.stages[-1].device.rank

    @property
    def can_map(self) -> bool:
        return self.repacked_bytes <= self.target.settings.map_limit

    def with_settings(self, **changes: Any) -> "Plan":
        """For the target and the drafter. Nothing moves."""

        def changed(placed: ModelPlan) -> ModelPlan:
            return replace(placed, settings=replace(placed.settings, **changes))

        return Plan(changed(self.target), changed(self.drafter) if self.drafter else None)

    def fits(self, margin: int = 0) -> bool:
        return all(use.total + margin <= use.device.free for use in self.uses)
