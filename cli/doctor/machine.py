"""Checks the machine itself: its software, its devices, and their kernels."""

import platform
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version

from cli.bars import progress_bar
from cli.doctor.findings import Findings
from cli.flags import DeviceFlags
from cli.plan_report import mebibytes
from runtime.errors import RunFailure
from runtime.execution.devices import Device, this_machine
from runtime.runs.runner import Runner


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    for name in ("longdraft", "torch", "triton", "llvmlite", "numpy", "gguf"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def describe_devices(findings: Findings, devices: list[Device]) -> None:
    from runtime.backends.cpu.isa import best_isa

    for device in devices:
        what = best_isa().name if device.backend == "cpu" else f"{device.description or 'plain torch'}, {device.kind}"
        findings.devices.append({"name": device.name, "description": f"{what}, {mebibytes(device.free)} MiB free"})


def check_machine(findings: Findings, flags: DeviceFlags, patience: float) -> None:
    from runtime.diagnosis.kernels import CASES, DRAFTING, check_kernels  # it imports torch

    with closing(Runner(recovers=False, patience=patience)) as runner:
        unused: list[str] = []
        machine = this_machine(flags.backend, unused.append, flags.devices, runner.probe)
        for text in unused:
            sentence = f"{text[0].upper()}{text[1:]}."
            if flags.backend == "auto" and flags.devices is None:
                findings.blame("torch", f"{text}.", sentence)
            else:
                findings.warn(f"{text}.", sentence)
        devices = list(dict.fromkeys(machine.named("-dev", flags.devices) if flags.devices else ()))
        describe_devices(findings, devices := devices or [*machine.gpus, machine.cpu])
        checks = [(device, name) for device in devices for name in (*CASES, DRAFTING)]
        with progress_bar("checking kernels", len(checks), "check") as bar:
            for device, name in checks:
                try:
                    fault = runner.apply(check_kernels, device, flags.threads if flags.threads > 0 else None, name)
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
