"""Starts a back end for each device of a plan."""

from runtime.backends.backend import Backend
from runtime.execution.devices import Device
from runtime.execution.limits import default_threads
from runtime.execution.plan import Plan


def open_backends(plan: Plan, threads: int | None) -> dict[Device, Backend]:
    """A plan that has only the CPU's back end does without torch."""
    with_torch = any(use.device.backend != "cpu" for use in plan.uses)
    map_limit, on_disk = plan.target.settings.map_limit if plan.can_map else 0, plan.target.settings.experts_on_disk
    return {use.device: open_backend(use.device, threads, with_torch, map_limit, on_disk) for use in plan.uses}


def open_backend(
    device: Device, threads: int | None, with_torch: bool = True, map_limit: int = 0, experts_on_disk: bool = False
) -> Backend:
    """Each is imported only if it is needed: Triton is slow to import, and may be absent.

    The last three arguments are for `CpuBackend`.
    """
    if device.backend == "cuda":
        from runtime.backends.cuda.backend import CudaBackend
        from runtime.backends.cuda.device import Card

        return CudaBackend(Card(int(device.name.removeprefix("CUDA").partition("@")[0])))
    if device.backend == "reference":
        from runtime.backends.reference.backend import ReferenceBackend

        return ReferenceBackend(threads)
    from runtime.backends.cpu.backend import CpuBackend

    if with_torch:
        import torch

        torch.set_num_threads(1)  # its own threads would spin beside ours after each copy between stages
    return CpuBackend(
        threads or default_threads(), with_torch=with_torch, map_limit=map_limit, experts_on_disk=experts_on_disk
    )
