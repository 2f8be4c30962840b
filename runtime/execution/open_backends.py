"""Starts a back end for each device of a plan."""

import torch

from runtime.backends.backend import Backend
from runtime.execution.devices import Device
from runtime.execution.limits import default_threads
from runtime.execution.plan import Plan


def open_backends(plan: Plan, threads: int | None) -> dict[Device, Backend]:
    return {use.device: open_backend(use.device, threads) for use in plan.uses}


def open_backend(device: Device, threads: int | None) -> Backend:
    """Each is imported only if it is needed: Triton is slow to import, and may be absent."""
    if device.backend == "cuda":
        from runtime.backends.cuda.backend import CudaBackend
        from runtime.backends.cuda.device import Card

        return CudaBackend(Card(int(device.name.removeprefix("CUDA"))))
    if device.backend == "reference":
        from runtime.backends.reference.backend import ReferenceBackend

        return ReferenceBackend(threads)
    from runtime.backends.cpu.backend import CpuBackend

    torch.set_num_threads(1)  # its own threads would spin beside ours after each copy between stages
    return CpuBackend(threads or default_threads())
