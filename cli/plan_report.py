"""Shows devices and memory plans."""

from dataclasses import asdict
from typing import Any

from cli.messages import note
from gguf_loader.blocks import WIDENED_TYPES
from gguf_loader.errors import BadInput
from runtime.execution.devices import Device, Machine
from runtime.execution.plan import ModelPlan, Plan
from runtime.execution.planner import PlanRequest, remedies

_PARTS = ("weights", "caches", "buffers", "graphs", "drafter", "program", "total", "free")


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f}" if size >= 10 << 20 or not size else f"{size / 2**20:.1f}"


def device_list(machine: Machine) -> str:
    devices = (*machine.gpus, machine.cpu)
    return "\n".join(
        f"{d.name}: {d.description}{', ' * bool(d.description)}{mebibytes(d.free)} MiB free" for d in devices
    )


def _stages(placed: ModelPlan) -> list[dict[str, Any]]:
    layers = placed.model.layers
    return [
        {
            "device": stage.device.name,
            "layers": [i for i in stage.units if i < layers],
            "output": layers in stage.units,
            "experts_on_cpu": sorted(stage.hosted),
        }
        for stage in placed.stages
    ]


def plan_fields(plan: Plan) -> dict[str, Any]:
    """Sizes are in bytes."""
    return {
        "fits": plan.fits(),
        "context": plan.target.settings.context,
        "stages": _stages(plan.target),
        "drafter_stages": _stages(plan.drafter) if plan.drafter else [],
        "devices": [
            {"name": use.device.name, **asdict(use.target), "drafter": use.drafter, "program": use.program}
            | {"total": use.total, "free": use.device.free}
            for use in plan.uses
        ],
    }


def plan_table(plan: Plan) -> str:
    rows = [["MiB", *_PARTS]]
    rows += [[device["name"], *(mebibytes(device[part]) for part in _PARTS)] for device in plan_fields(plan)["devices"]]
    return "\n".join(f"{row[0]:<7}" + "".join(f"{cell:>10}" for cell in row[1:]) for row in rows)


def placement(placed: ModelPlan, names: dict[Device, str] | None = None) -> str:
    def described(stage: dict[str, Any], device: Device) -> str:
        layers = stage["layers"]
        held = [f"layers {layers[0]}-{layers[-1]}"] if layers else []
        name = (names or {}).get(device, device.name)
        return name if len(placed.stages) == 1 else f"{name} [{' and '.join(held + ['output'] * stage['output'])}]"

    hosted = [f"the experts of {len(placed.hosted)} layers on the CPU"] * bool(placed.hosted)
    return ", ".join([*map(described, _stages(placed), (stage.device for stage in placed.stages)), *hosted])


def widening(placed: ModelPlan) -> str | None:
    stored = [tensor for tensor in placed.model.file.tensors.values() if tensor.type in WIDENED_TYPES]
    types, wide = ", ".join(sorted({t.type for t in stored})), sum(2 * t.rows * t.shape[-1] for t in stored)
    sizes = f"{mebibytes(sum(tensor.nbytes for tensor in stored))} MiB become {mebibytes(wide)} MiB"
    return f"{types} weights are widened to F16: {sizes}" if stored else None


def accept(plan: Plan, plan_request: PlanRequest) -> None:
    """Refuse a plan that does not fit, and note what an automatic choice gave up."""
    context = plan.target.settings.context
    if not plan.fits():
        full = " and ".join(use.device.name for use in plan.uses if use.total > use.device.free)
        ways = remedies(plan_request)
        advice = (
            f"Any one of these makes it fit: {'; '.join(ways)}." if ways else "Use a smaller quantization or model."
        )
        raise BadInput(f"The run does not fit on {full}, with a context of {context:,}.\n{plan_table(plan)}\n{advice}")
    left = len(plan.target.model.units) - plan.target.offloaded
    if plan_request.target.devices and plan_request.target.offloaded is None and left:
        note(f"{left} of {len(plan.target.model.units)} layers, counting the output, do not fit and run on the CPU")
    if plan_request.target.hosted is None and plan.target.hosted:
        note(f"the experts of {len(plan.target.hosted)} layers do not fit and run on the CPU")
    if context < plan_request.target.settings.context:
        note(
            f"the context is {context:,} of {plan_request.target.settings.context:,} tokens, to fit memory; -c sets it"
        )
    for placed in {each.model.file.path: each for each in (plan.target, plan.drafter) if each}.values():
        if widened := widening(placed):
            note(widened)
