"""The first line of a run file: all that decides the run's text."""

import functools
from dataclasses import asdict, dataclass
from typing import Any, TypeVar, cast

from longdraft.runtime.config.cache_choice import recorded_cache
from longdraft.runtime.request import Request
from longdraft.runtime.storage.provenance import Provenance

FORMAT, VERSION = "longdraft run", 2

T = TypeVar("T")


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter  # slow to import, and only reading a run needs it

    return TypeAdapter(kind)


def validated(kind: type[T], stored: Any) -> T:
    """A dataclass, from what `asdict` made of it. Raises ValueError."""
    return cast(T, _adapter(cast(Any, kind)).validate_python(stored))


@dataclass(frozen=True)
class RecordedPlacement:
    kinds: list[str]  # of each unit's device
    offloaded: int
    shares: list[int]  # the units on each device that was offered
    experts_on_cpu: list[int]


@dataclass(frozen=True)
class Header:
    model: str  # its identity
    arithmetic: int
    placement: RecordedPlacement
    flags: dict[str, Any]  # on the files, the devices and the speed, by their spelling
    request: Request
    reading: dict[str, Any]  # the reasoning format and the tools
    batch: dict[str, Any] | None = None
    triton: str | None = None  # its version, if a card ran any layer
    stamp: str | None = None  # of the model's files
    release: str | None = None
    foreign_tokens: int = 0  # at the reply's start. They were made with other arithmetic, or on other devices.
    reported_provenance: dict[str, Any] | None = None  # as `--json` gives it

    @property
    def provenance(self) -> Provenance:
        """For comparing two headers."""
        cache_types: list[str | int] = [str(recorded_cache(self.flags))]
        return Provenance(self.model, cache_types, self.placement.kinds, self.arithmetic, self.triton)

    def stored(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["request"]["ends"] = sorted(self.request.ends)
        return {"format": FORMAT, "version": VERSION} | fields
