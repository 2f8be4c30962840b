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


Placement = tuple[Stage, ...]
