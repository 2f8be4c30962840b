"""Finds this machine's devices, or makes up those of another."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.cpu.isa import best_isa
from longdraft.runtime.planning.devices import Device, Machine
from longdraft.runtime.planning.limits import free_host_memory


def gpu_present() -> bool:
    """Cheap signs of an NVIDIA driver, on Linux and in WSL. Asking torch takes seconds."""
    return Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists() or bool(shutil.which("nvidia-smi"))


Probe = Callable[[set[int] | None], tuple[tuple[Device, ...], list[str]]]


def probe_here(wanted: set[int] | None) -> tuple[tuple[Device, ...], list[str]]:
    from longdraft.runtime.planning.cuda_probe import usable_gpus  # it imports torch

    return usable_gpus(wanted)


def this_machine(
    backend: str, note: Callable[[str], None], only: str | None = None, probe: Probe = probe_here
) -> Machine:
    """Opening a card takes some of its memory, so if `only` lists names, the others are left alone."""
    gpus: tuple[Device, ...] = ()
    wanted = None if only is None else {int(number) for number in re.findall(r"CUDA([0-9]{1,4})", only.upper())}
    if backend == "cuda" or (backend == "auto" and wanted != set() and gpu_present()):
        gpus, obstacles = probe(wanted)
        if backend == "cuda" and not gpus:
            cause = "; ".join(obstacles) or "-dev names no GPU that is here"
            raise BadInput(f"--backend cuda cannot run: {cause}. Or use --backend cpu.")
        for obstacle in obstacles:
            note(f"a GPU goes unused: {obstacle}")
    elif gpu_present():
        note(f"a GPU goes unused: {'-dev names none' if backend == 'auto' else f'--backend {backend} was given'}")
    if backend == "reference":
        return Machine(Device("CPU", "reference", free_host_memory()), gpus)
    return Machine(Device("CPU", "cpu", free_host_memory(), has_fma=best_isa().fuses), gpus)


def share_of_host(machine: Machine) -> Machine:
    """The ranks that torchrun starts on one host share its memory equally, and take its cards in turn."""
    own, count = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Machine(replace(machine.cpu, free=machine.cpu.free // count), machine.gpus[own::count])


def assumed_machine(sizes: str) -> Machine:
    """This machine's CPU, and cards with the free memory in a list such as `48G,48G,32G`."""
    example = "--assume-devices has {!r}. Write sizes such as 48G,24G,8192M."
    return _with_cards(free_host_memory(), [_size(size, example) for size in sizes.split(",")])


def assumed_hosts(sizes: str) -> Machine:
    """Hosts with the free memory in a list such as `128G+24G+24G,64G`: each one's RAM, and then its cards."""
    example = "--assume-hosts has {!r}. Write each host's RAM and then its cards, such as 128G+24G+24G,64G."
    hosts = [[_size(size, example) for size in host.split("+")] for host in sizes.split(",")]
    first, *others = (_with_cards(ram, cards) for ram, *cards in hosts)
    return replace(first, others=tuple(machine.on_rank(rank) for rank, machine in enumerate(others, 1)))


def _size(text: str, refusal: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MG])(?:i?B)?", text.strip(), re.I)
    if not match:
        raise BadInput(refusal.format(text))
    return int(float(match[1]) * (1 << 20 if match[2] in "Mm" else 1 << 30))


def _with_cards(ram: int, cards: list[int]) -> Machine:
    gpus = (Device(f"CUDA{index}", "cuda", free, "assumed") for index, free in enumerate(cards))
    return Machine(Device("CPU", "cpu", ram), tuple(gpus))
