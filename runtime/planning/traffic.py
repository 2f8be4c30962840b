"""The weights that a decoding step reads, which set its speed."""

from longdraft.runtime.models.dry_run import Requirements
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan


def bytes_per_token(placed: ModelPlan, device: Device) -> int:
    """Of the weights on the device that one token reads."""
    file, total = placed.model.file, 0
    used, count = (file.value(f"{file.architecture}.expert_{key}", int, 1) for key in ("used_count", "count"))
    has_output = device == placed.stages[-1].device and "output.weight" not in file.tensors
    for tensor in Requirements.of(placed.needs(device)).tensors:
        if "_exps" in tensor.name:
            total += tensor.nbytes * used // count
        elif has_output or not tensor.name.startswith("token_embd"):
            total += tensor.nbytes * ("tid2eid" not in tensor.name)
    return total


def least_guess_cost(drafter: ModelPlan, target: ModelPlan) -> float:
    """A draft model's step, as a share of the target's. It is 0, for unknown, unless one device runs both."""
    if len(devices := {*drafter.devices, *target.devices}) > 1:
        return 0
    (device,) = devices
    return bytes_per_token(drafter, device) / bytes_per_token(target, device)
