"""The one list of what decides the logits, besides the tokens. A `Fingerprint` holds the user's choices.

State files, resumed runs and Ray replicas all compare these fields. The release is not among them.
"""

from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any

from longdraft.runtime.backends.cache_types import CacheTypes, tail_of
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.storage.arithmetic import arithmetic_version, device_kinds, release_number, triton_version

_NAMES = {
    "model": "model",
    "cache_types": "cache type",
    "devices": "kind of device",
    "arithmetic": "version of the arithmetic",
    "triton": "version of Triton",
}


def described_cache(types: CacheTypes) -> list[str | int]:
    """The types of keys and values. A quantized cache also has the length of its exact tail."""
    names: list[str | int] = [kind.name for kind in types]
    return [*names, tail_of(types)] if any(kind.quantized for kind in types) else names


@dataclass(frozen=True)
class Provenance:
    model: str  # its identity, which covers adapters and RoPE flags
    cache_types: list[str | int]
    devices: list[str]  # the kind of device of each layer, and then of the output layer
    arithmetic: int
    triton: str | None  # its version, if a card runs any layer

    @classmethod
    def of(cls, placed: ModelPlan) -> "Provenance":
        cache = described_cache(placed.settings.cache_types)
        return cls(
            placed.model.file.identity, cache, device_kinds(placed), arithmetic_version(placed), triton_version(placed)
        )

    def difference(self, earlier: "Provenance") -> str | None:
        """The first field that differs, in words that can follow "another"."""
        name = next((x.name for x in fields(self) if getattr(self, x.name) != getattr(earlier, x.name)), None)
        if name == "triton":
            return f"{_NAMES[name]} ({earlier.triton}, and now {self.triton})"
        return _NAMES[name] if name else None

    def report(self) -> dict[str, Any]:
        """For JSON output."""
        devices = [{"kind": kind, "layers": len(list(run))} for kind, run in groupby(self.devices)]
        return vars(self) | {"devices": devices, "release": release_number()}
