"""Shares a model's units among devices, each getting one run of them."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate

from longdraft.runtime.models.dry_run import Requirements
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.footprint import PROGRAM_BYTES, footprint, state_bytes, weight_bytes
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Placement, Stage


@dataclass(frozen=True)
class PlacementInputs:
    """What was asked for one model."""

    model: Model
    settings: EngineSettings
    devices: tuple[Device, ...] = ()  # none leaves everything to the CPU
    shares: tuple[float, ...] = ()  # one for each device; none goes by free memory
    offloaded: int | None = None  # how many of the last units go to the devices; None is as many as fit
    hosted: frozenset[int] | None = None  # the layers whose experts stay on the CPU; None is as few as can be
    # The CPU of each rank, if the model is split over hosts. Then all units go to `devices`, and rank 0's come last.
    cpus: tuple[Device, ...] = ()

    def choices(self) -> list["PlacementInputs"]:
        """The ways to settle what is open, best first. Experts leave the devices before layers: most are idle."""
        most = len(self.model.units) if self.devices else 0
        movable = self.model.layers_with_experts
        if self.offloaded is not None or not most:
            return [replace(self, offloaded=self.offloaded or 0, hosted=self.hosted or frozenset())]
        hosts = [frozenset(movable[:n]) for n in range(len(movable) + 1)] if self.hosted is None else [self.hosted]
        choices = [replace(self, offloaded=most, hosted=hosted) for hosted in hosts]
        if self.cpus:
            return choices
        return choices + [replace(choices[-1], offloaded=count) for count in reversed(range(most))]

    def place(self, cpu: Device, margin: int) -> Placement:
        count = len(self.model.units)
        first = max(count - (self.offloaded or 0), 0) if self.devices else count
        lengths = _in_proportion(count - first, self.shares) if self.shares else self._by_free_memory(first, margin)
        if self.cpus:
            self._give_rank_0_the_output(lengths)
        ends = list(accumulate(lengths, initial=first))
        runs = [(cpu, range(first)), *zip(self.devices, map(range, ends, ends[1:]), strict=False)]
        return tuple(self._stage(device, units, cpu) for device, units in runs if units)

    def _give_rank_0_the_output(self, lengths: list[int]) -> None:
        last_used = max(index for index, length in enumerate(lengths) if length)
        if self.devices[last_used].rank:
            lengths[last_used] -= 1
            lengths[-1] += 1

    def _stage(self, device: Device, units: range, cpu: Device) -> Stage:
        if device.rank:
            cpu = self.cpus[device.rank]
        hosted = (self.hosted or frozenset()) & {index for unit in units for index in self.model.units[unit].experts}
        return Stage(device, units, cpu, hosted) if hosted and device != cpu else Stage(device, units)

    def _by_free_memory(self, first: int, margin: int) -> list[int]:
        """Make the fullest device as empty as it can be."""
        units = self.model.units[first:]
        if len(self.devices) < 2 or not units:
            return [len(units)]
        backend = self.devices[0].backend
        needs = [Requirements.of(unit.at_home(self.hosted or frozenset())) for unit in units]
        costs = [
            sum(weight_bytes(tensor, backend) for tensor in need.tensors) + state_bytes(need, self.settings, backend)
            for need in needs
        ]
        totals = list(accumulate(costs, initial=0))
        overhead = margin + footprint([Requirements.of(needs)], self.settings, backend).buffers
        rooms = [max(d.free - PROGRAM_BYTES[d.backend] - overhead, 1) / self.devices.count(d) for d in self.devices]

        def filled_to(fraction: float) -> list[int]:
            lengths: list[int] = []
            for room in rooms:
                done = sum(lengths)
                lengths.append(bisect_right(totals, totals[done] + room * fraction) - 1 - done)
            return lengths

        low, high = 0.0, 2 * totals[-1] / max(rooms)
        for _ in range(30):
            middle = (low + high) / 2
            if sum(filled_to(middle)) == len(units):
                high = middle
            else:
                low = middle
        return filled_to(high)


def _in_proportion(count: int, shares: tuple[float, ...]) -> list[int]:
    """As llama.cpp does: unit i goes to the device whose stretch of the shares holds i / count."""
    ends = list(accumulate(shares))
    owners = [bisect_right([end * count for end in ends], unit * ends[-1]) for unit in range(count)]
    return [owners.count(device) for device in range(len(shares))]
