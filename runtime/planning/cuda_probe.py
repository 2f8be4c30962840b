"""Finds the GPUs that the CUDA back end can use, and says why others cannot be."""

import importlib.util
import os
import shutil
import sysconfig
from dataclasses import replace
from pathlib import Path

import torch

from longdraft.runtime.backends.cuda.device import driver_description
from longdraft.runtime.planning.devices import Device


def _software_obstacle() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    if not torch.cuda.is_available():
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"torch finds no GPU with CUDA_VISIBLE_DEVICES={visible!r}"
        return f"torch finds no GPU; it needs an NVIDIA driver for CUDA {torch.version.cuda}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; the CUDA back end needs it, and Linux"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers; install them (python3-dev on Debian and Ubuntu)"
    return None


def _run_one_op(index: int) -> None:
    """A build of torch can open a card that is too new for its kernels. Only a launch shows that."""
    torch.ones(1, device=torch.device("cuda", index)).item()


def usable_gpus(wanted: set[int] | None = None) -> tuple[tuple[Device, ...], list[str]]:
    """Return the usable cards, and the obstacles to the rest."""
    if obstacle := _software_obstacle():
        return (), [obstacle]
    import triton

    built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    oldest, gpus, obstacles = max(min(built_for, default=0), 70), [], []
    for index in range(torch.cuda.device_count()):
        if wanted is not None and index not in wanted:
            continue
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor < oldest:
            cause = f"CUDA{index} is sm_{major}{minor}, and with this torch build the oldest is sm_{oldest}"
            obstacles.append(cause + "; it needs torch 2.14 or older, built for CUDA 12.6" * (major == 7))
            continue
        try:
            torch.cuda.mem_get_info(index)
        except RuntimeError as error:  # a card that is full cannot even be opened
            obstacles.append(f"CUDA{index} cannot be opened: {str(error).splitlines()[0]}")
            continue
        try:
            _run_one_op(index)
            free = torch.cuda.mem_get_info(index)[0]  # torch has loaded its kernels now, which takes some memory
        except RuntimeError as error:
            cause = (
                f"CUDA{index} (sm_{major}{minor}) cannot run torch {torch.__version__}: {str(error).splitlines()[0]}"
            )
            if "no kernel image" in str(error):
                cause += f"; install a build of torch that includes sm_{major}{minor}"
            obstacles.append(cause)
            continue
        card = Device(f"CUDA{index}", "cuda", free, torch.cuda.get_device_name(index), 10 * major + minor)
        gpus.append(replace(card, driver=driver_description(), triton=triton.__version__))
    return tuple(gpus), obstacles
