"""Starts a back end for each device of a plan."""

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.planning.plan import Plan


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
        from longdraft.runtime.backends.cuda.backend import CudaBackend
        from longdraft.runtime.backends.cuda.device import Card

        return CudaBackend(Card(int(device.name.removeprefix("CUDA").partition("@")[0])))
    if device.backend == "reference":
        from longdraft.runtime.backends.reference.backend import ReferenceBackend

        return ReferenceBackend(threads)
    from longdraft.runtime.backends.cpu.backend import CpuBackend

    if with_torch:
        import torch

        torch.set_num_threads(1)  # its own threads would spin beside ours after each copy between stages
    return CpuBackend(
        threads or default_threads(), with_torch=with_torch, map_limit=map_limit, experts_on_disk=experts_on_disk
    )
