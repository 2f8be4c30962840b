"""Where the parts of a model are: a placement is a list of stages, each on one device."""

from dataclasses import dataclass

from longdraft.runtime.planning.devices import Device


@dataclass(frozen=True)
class Stage:
    """A run of units on one device. The experts of the `hosted` layers are on `host`."""

    device: Device
    units: range
    host: Device | None = None
    hosted: frozenset[int] = frozenset()
    cache_slots: int = 0  # the experts that the device caches, for each hosted layer whose experts are portable
    streams_experts: bool = False  # whether a wide step copies those layers' other experts to the device


Placement = tuple[Stage, ...]
