"""The devices that a model can be placed on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from longdraft.gguf_loader.errors import BadInput


@dataclass(frozen=True)
class Device:
    name: str
    backend: Literal["cpu", "cuda", "reference"]
    free: int  # bytes
    description: str = ""
    capability: int = 0  # of a card: 90 for sm_90
    has_fma: bool = True  # the CPU's portable kernels lack fused multiply-add, and so round differently
    rank: int = 0  # of its host, if the model is split over several. The other ranks' names end as in "CUDA0@1".
    driver: str = ""  # the version of a card's NVIDIA driver
    triton: str = ""  # the version that compiles a card's kernels
    has_portable_experts: bool = True  # false for a card that has failed its check of equal bits with the CPU

    def shares_experts_with(self, host: "Device") -> bool:
        """Whether portable experts give the same bits on this card and on that CPU."""
        return self.backend == "cuda" and self.has_portable_experts and host.kind == "cpu"

    @property
    def kind(self) -> str:
        """Devices of one kind give the same bits. Cards also need the same version of Triton."""
        if self.capability:
            return f"sm_{self.capability}"
        return self.backend if self.has_fma else f"{self.backend} without FMA"


@dataclass(frozen=True)
class Machine:
    cpu: Device
    gpus: tuple[Device, ...] = ()
    others: tuple["Machine", ...] = ()  # ranks 1, 2 and so on, if the model is split over hosts

    def on_rank(self, rank: int) -> "Machine":
        cpu, *gpus = (replace(each, name=f"{each.name}@{rank}", rank=rank) for each in (self.cpu, *self.gpus))
        return Machine(cpu, tuple(gpus))

    def with_free(self, free: Mapping[str, int]) -> "Machine":
        """`free` has bytes by the names of some devices."""
        cpu, *gpus = (replace(each, free=free.get(each.name, each.free)) for each in (self.cpu, *self.gpus))
        return replace(self, cpu=cpu, gpus=tuple(gpus))

    def named(self, flag: str, names: str) -> tuple[Device, ...]:
        if names.strip().lower() == "none":
            return ()
        known = {device.name: device for host in (self, *self.others) for device in (*host.gpus, host.cpu)}
        wanted = [name.strip().upper() for name in names.split(",")]
        for name in wanted:
            if name not in known:
                raise BadInput(f"{flag} names {name!r}, which is not a usable device. See --list-devices.")
        return tuple(known[name] for name in wanted)
