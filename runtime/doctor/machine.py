"""Checks the machine itself: its software, its devices, and each device's kernels and speed."""

import platform
from collections.abc import Container
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from longdraft.gguf_loader.progress import say
from longdraft.runtime.doctor import benchmark
from longdraft.runtime.doctor.cases import CARD_CASES, EVERY_CASE
from longdraft.runtime.doctor.findings import Findings
from longdraft.runtime.doctor.verdicts import Verdicts
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.machines import this_machine
from longdraft.runtime.progress_bars import progress_bar
from longdraft.runtime.wording import mebibytes
from longdraft.runtime.worker.executor import Executor


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    for name in ("longdraft", "torch", "triton", "llvmlite", "numpy", "gguf"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def describe_devices(findings: Findings, devices: list[Device]) -> None:
    """A device that has been described already is left out."""
    from longdraft.runtime.backends.cpu.isa import best_isa

    for device in devices:
        if any(each["name"] == device.name for each in findings.devices):
            continue
        what = best_isa().name if device.backend == "cpu" else f"{device.description or 'plain torch'}, {device.kind}"
        findings.devices.append({"name": device.name, "description": f"{what}, {mebibytes(device.free)} MiB free"})
        if device.driver:
            findings.versions["driver"] = device.driver


def note_failed_checks(findings: Findings, cards: list[Device], repeated: Container[str] = ()) -> None:
    """Add the kept failures of these cards to the findings, apart from the checks that `doctor` runs again."""
    for card in cards:
        for name, fault in Verdicts(card).failures().items():
            if name not in repeated:
                findings.blame(
                    f"kernel on {card.name}",
                    f"on {card.name}, in an earlier check of {name}: {fault}.",
                    f"At an earlier start, the kernel check '{name}' failed on {card.name}: {fault}.",
                )


def check_machine(
    findings: Findings, backend: str, names: str | None, threads: int | None, patience: float
) -> list[Device]:
    """Return the devices that were checked. A card's results replace those that were kept for it."""
    from longdraft.runtime.doctor.kernels import check_kernels  # it imports torch

    with closing(Executor(recovers=False, patience=patience)) as executor:
        unused: list[str] = []
        machine = this_machine(backend, unused.append, names, executor.probe)
        for text in unused:
            sentence = f"{text[0].upper()}{text[1:]}."
            if backend == "auto" and names is None:
                findings.blame("torch", f"{text}.", sentence)
            else:
                findings.warn(f"{text}.", sentence)
        devices = list(dict.fromkeys(machine.named("-dev", names) if names else ()))
        describe_devices(findings, devices := devices or [*machine.gpus, machine.cpu])
        cards = [device for device in devices if device.capability]
        note_failed_checks(findings, cards, repeated=EVERY_CASE | CARD_CASES)
        for card in cards:
            Verdicts(card).forget()
        checks = [(device, name, case) for device in devices for name, case in EVERY_CASE.items()]
        if machine.cpu.kind == "cpu":
            checks += [(card, name, case) for card in cards for name, case in CARD_CASES.items()]
        with progress_bar("checking kernels", len(checks), "check") as bar:
            for device, name, case in checks:
                try:
                    fault = executor.apply(check_kernels, device, threads, case)
                    if device in cards:
                        Verdicts(device).add(name, fault)
                except RunFailure as error:
                    fault = str(error)
                findings.kernels.append({"device": device.name, "check": name, "fault": fault})
                if fault:
                    findings.blame(
                        f"kernel on {device.name}",
                        f"on {device.name}, in the check of {name}: {fault}.",
                        f"The kernel check '{name}' failed on {device.name}: {fault}.",
                    )
                bar.update()
    return devices


def time_devices(devices: list[Device], threads: int | None, patience: float) -> list[dict[str, Any]]:
    """Each has a worker of its own, so that a crash on one leaves the others' figures."""

    def figures(path: Path, device: Device) -> dict[str, Any]:
        say(f"timing {device.name}")
        try:
            with closing(Executor(recovers=False, patience=patience)) as executor:
                return executor.apply(benchmark.time_device, path, device, threads)
        except RunFailure as error:
            return {"fault": str(error)}

    try:
        with benchmark.temporary_model() as path:
            return [{"device": device.name} | figures(path, device) for device in devices]
    except OSError as error:
        return [{"device": device.name, "fault": f"the model could not be written: {error}"} for device in devices]
