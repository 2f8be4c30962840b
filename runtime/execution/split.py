"""Shares a model's units among devices, each getting one run of them."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from runtime.execution.devices import Device
from runtime.execution.footprint import (
    PROGRAM_BYTES,
    EngineSettings,
    Placement,
    Stage,
    cache_bytes,
    footprint,
    weight_bytes,
)
from runtime.models.model import Model


@dataclass(frozen=True)
class Split:
    """What was asked for one model."""

    model: Model
    settings: EngineSettings
    devices: tuple[Device, ...] = ()  # none leaves everything to the CPU
    shares: tuple[float, ...] = ()  # one for each device; none goes by free memory
    offloaded: int | None = None  # how many of the last units go to the devices; None is as many as fit

    def place(self, cpu: Device, offloaded: int, margin: int) -> Placement:
        count = len(self.model.units)
        first = max(count - offloaded, 0) if self.devices else count
        lengths = _in_proportion(count - first, self.shares) if self.shares else self._by_free_memory(first, margin)
        ends = list(accumulate(lengths, initial=first))
        stages = [Stage(cpu, range(first)), *map(Stage, self.devices, map(range, ends, ends[1:]))]
        return tuple(stage for stage in stages if stage.units)

    def _by_free_memory(self, first: int, margin: int) -> list[int]:
        """Make the fullest device as empty as it can be."""
        model, units = self.model, self.model.all_units[first:]
        if len(self.devices) < 2 or not units:
            return [len(units)]
        backend = self.devices[0].backend
        cache = cache_bytes(model, self.settings, backend)
        costs = [sum(weight_bytes(t, backend) for t in model.tensors(range(i, i + 1))) + cache for i in units]
        costs[-1] -= cache
        totals = list(accumulate(costs, initial=0))
        overhead = margin + footprint(model, self.settings, backend, [units]).buffers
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
            low, high = (low, middle) if sum(filled_to(middle)) == len(units) else (middle, high)
        return filled_to(high)


def _in_proportion(count: int, shares: tuple[float, ...]) -> list[int]:
    """As llama.cpp does: unit i goes to the device whose stretch of the shares holds i / count."""
    ends = list(accumulate(shares))
    owners = [bisect_right([end * count for end in ends], unit * ends[-1]) for unit in range(count)]
    return [owners.count(device) for device in range(len(shares))]
