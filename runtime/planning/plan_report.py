"""Shows devices and memory plans."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from longdraft.gguf_loader.blocks import WIDENED_TYPES
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note
from longdraft.gguf_loader.tensors import WidenedTensor
from longdraft.runtime.backends.cpu.weight_folder import SMALLEST_MAPPED, weight_folder
from longdraft.runtime.backends.portable import are_portable
from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.planning.devices import Device, Machine
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.planning.planner import PlanInputs
from longdraft.runtime.planning.remedies import real_limit, remedies
from longdraft.runtime.planning.slot_planner import with_one_slot
from longdraft.runtime.wording import counted, mebibytes

_PARTS = ("weights", "caches", "buffers", "graphs", "drafter", "program", "total", "free")


def device_list(machine: Machine) -> str:
    lines = []
    for device in (device for host in (machine, *machine.others) for device in (*host.gpus, host.cpu)):
        description = f"{device.description}, " if device.description else ""
        lines.append(f"{device.name}: {description}{mebibytes(device.free)} MiB free")
    return "\n".join(lines)


def _stages(placed: ModelPlan) -> list[dict[str, Any]]:
    layers = placed.model.layers
    return [
        {
            "device": stage.device.name,
            "layers": [i for i in stage.units if i < layers],
            "output": layers in stage.units,
            "experts_on_cpu": sorted(stage.hosted),
            "cached_experts": stage.cache_slots,
            "streams_experts": stage.streams_experts,
        }
        for stage in placed.stages
    ]


def _slots_bytes(plan: Plan) -> int:
    """What the plan takes beyond that for one sequence."""
    return sum(use.total for use in plan.uses) - sum(use.total for use in with_one_slot(plan).uses)


def slots_line(plan: Plan) -> str:
    settings = plan.target.settings
    if settings.slots == 1:
        return "1 slot"
    shared = f"{settings.slots} slots, which share a cache of {settings.pages * PAGE:,} tokens"
    return f"{shared} and take {mebibytes(_slots_bytes(plan))} MiB more than one slot"


def plan_fields(plan: Plan) -> dict[str, Any]:
    """Sizes are in bytes."""
    return {
        "fits": plan.fits(),
        "context": plan.target.settings.context,
        "ubatch": plan.target.settings.chunk,
        "slots": plan.target.settings.slots,
        "cache_tokens": plan.target.settings.pages * PAGE,
        "slots_bytes": _slots_bytes(plan),
        "stages": _stages(plan.target),
        "drafter_stages": _stages(plan.drafter) if plan.drafter else [],
        "devices": [
            {"name": use.device.name, **asdict(use.target), "drafter": use.drafter, "program": use.program}
            | {"total": use.total, "free": use.device.free}
            for use in plan.uses
        ],
    }


def plan_table(plan: Plan) -> str:
    parts = [*_PARTS, "mapped"] if plan.target.settings.experts_on_disk else list(_PARTS)
    if any(use.target.expert_cache for use in plan.uses):
        parts.insert(parts.index("total"), "expert_cache")
    widths = [max(10, len(part) + 2) for part in parts]
    rows = [["MiB", *parts]]
    rows += [[device["name"], *(mebibytes(device[part]) for part in parts)] for device in plan_fields(plan)["devices"]]
    return "\n".join(f"{row[0]:<7}" + "".join(map(str.rjust, row[1:], widths)) for row in rows)


def offload_lines(placed: ModelPlan) -> list[str]:
    """What the cards do for the experts that are in RAM."""
    lines = []
    for stage in placed.stages:
        if layers := placed.assisted_layers(stage):
            count = placed.model.expert_needs[min(layers)].expert_sizes.count
            cached = f"caches {stage.cache_slots} of each layer's {count} experts" if stage.cache_slots else ""
            streamed = f"streams experts in prefill, with -ub {placed.settings.chunk}" if stage.streams_experts else ""
            work = ", and ".join(filter(None, (cached, streamed)))
            lines.append(f"For {counted(len(layers), 'layer')} with experts in RAM, {stage.device.name} {work}.")
    if fixed := _fixed_experts(placed):
        lines.append(f"{fixed[0].upper()}{fixed[1:]}.")
    return lines


def _fixed_experts(placed: ModelPlan) -> str | None:
    """Says why some of the experts in RAM are never computed on a card."""
    layers = placed.hosted - placed.portable_hosted_layers
    if not layers:
        return None
    stacks = (stack for layer in layers for stack in placed.model.expert_needs[layer].stacks)
    floats = sorted({stack.type for stack in stacks if not are_portable([stack.type])})
    subject = f"{' and '.join(floats)} experts give" if floats else "here, experts give"
    effect = f"those of {counted(len(layers), 'layer')} are neither cached nor streamed"
    return f"{subject} other bits on a GPU than on the CPU, so {effect}"


def placement(placed: ModelPlan, names: dict[Device, str] | None = None, for_json: bool = False) -> str:
    """Which device holds what. JSON keeps one form for any count, such as "layers 3-3", since scripts parse it."""
    parts = []
    for stage, fields in zip(placed.stages, _stages(placed), strict=True):
        layers = fields["layers"]
        held = [f"layers {layers[0]}-{layers[-1]}"] if layers else []
        if len(layers) == 1 and not for_json:
            held = [f"layer {layers[0]}"]
        if fields["output"]:
            held.append("output")
        name = (names or {}).get(stage.device, stage.device.name)
        parts.append(name if len(placed.stages) == 1 else f"{name} [{' and '.join(held)}]")
    if placed.hosted:
        count = f"{len(placed.hosted)} layers" if for_json else counted(len(placed.hosted), "layer")
        parts.append(f"the experts of {count} on the CPU")
    return ", ".join(parts)


def placement_flags(placed: ModelPlan, offered: Sequence[Device]) -> list[str]:
    """The flags that put each layer on the same device again, however much memory is free."""
    if not offered:
        return []
    flags = ["-ngl", str(placed.offloaded)]
    units = {stage.device: len(stage.units) for stage in placed.stages}
    if len({device.kind for device in offered}) > 1 and placed.offloaded:
        shares = [units.get(device, 0) if device.backend == "cuda" else None for device in offered]
        if None not in shares:
            flags += ["-ts", ",".join(map(str, shares))]
    if hosted := sorted(placed.hosted):
        on_devices = [layer for stage in placed.stages if stage.device in offered for layer in stage.units]
        is_the_first = all(x in hosted for x in placed.model.layers_with_experts if x < hosted[-1] and x in on_devices)
        layers = "|".join(map(str, hosted))
        flags += ["-ncmoe", str(hosted[-1] + 1)] if is_the_first else ["-ot", rf"blk\.({layers})\.ffn_.*_exps=CPU"]
    return flags


def widening(placed: ModelPlan) -> str | None:
    tensors = [tensor for tensor in placed.model.file.tensors.values() if tensor.type in WIDENED_TYPES]
    if not tensors:
        return None
    types = ", ".join(sorted({f"{each.type} weights are widened to {WIDENED_TYPES[each.type]}" for each in tensors}))
    stored = sum(tensor.nbytes for tensor in tensors)
    widened = sum(WidenedTensor.of(tensor).nbytes for tensor in tensors)
    return f"{types}: {mebibytes(stored)} MiB become {mebibytes(widened)} MiB"


def _full_devices(plan: Plan) -> str:
    return " and ".join(use.device.name for use in plan.uses if use.total > use.device.free)


def _left_on_cpu(plan: Plan, plan_inputs: PlanInputs) -> str | None:
    """The layers that the automatic plan found no GPU memory for."""
    left = len(plan.target.model.units) - plan.target.offloaded
    if plan_inputs.target.devices and plan_inputs.target.offloaded is None and left:
        return f"{left} of {len(plan.target.model.units)} layers (counting the output layer)"
    return None


def _drafter_moved_to_cpu(plan: Plan, plan_inputs: PlanInputs) -> bool:
    placed, asked = plan.drafter, plan_inputs.drafter
    if not (placed and asked and asked.devices) or plan_inputs.drafter_is_pinned:
        return False
    return placed.offloaded < len(placed.model.units) or bool(placed.hosted)


def fit_verdict(plan: Plan, plan_inputs: PlanInputs) -> str:
    """One sentence that says whether the plan fits."""
    subject = "With its drafter, the model" if plan.drafter else "The model"
    if not plan.fits():
        return f"{subject} does not fit in the free memory of {_full_devices(plan)}."
    if on_disk := sum(use.target.mapped for use in plan.uses):
        return f"{subject} fits only because {mebibytes(on_disk)} MiB of experts stay on disk."
    if layers := _left_on_cpu(plan, plan_inputs):
        return f"{subject} fits only with {layers} on the CPU."
    return f"{subject} fits in memory."


def refuse_unless_it_fits(plan: Plan, plan_inputs: PlanInputs) -> None:
    if plan.fits():
        return
    ways, context = remedies(plan_inputs), plan.target.settings.context
    advice = f"Any one of these makes it fit: {'; '.join(ways)}." if ways else "Use a smaller quantization or model."
    raise BadInput(
        f"The run does not fit on {_full_devices(plan)}, with a context of {context:,}.\n{plan_table(plan)}\n"
        f"{real_limit(plan, plan_inputs)}\n{advice}"
    )


def _note_short_cache(plan: Plan, plan_inputs: PlanInputs) -> None:
    target, asked = plan.target, plan_inputs.offload.cache_bytes
    if asked is None and plan_inputs.fit_context is not None and target.portable_hosted_layers:
        cards = [use.target for use in plan.uses if use.device.backend == "cuda"]
        if (context_bytes := sum(each.caches for each in cards)) > 2 * sum(each.expert_cache for each in cards):
            taken = f"the context of {target.settings.context:,} takes {mebibytes(context_bytes)} MiB of GPU memory"
            note(f"{taken}; a lower -c leaves more for caching experts, which speeds up decoding")
    if not asked:
        return
    if not target.portable_hosted_layers:
        reason = _fixed_experts(target) or "no GPU has experts in RAM"
        note(f"--moe-cache-mib has no effect: {reason}")
        return
    planned = sum(use.target.expert_cache for use in plan.uses)
    one_more_slot = sum(map(target.expert_bytes, target.portable_hosted_layers))
    if planned + one_more_slot <= asked:
        note(
            f"--moe-cache-mib {asked >> 20} is cut to {planned >> 20}, which is all that fits or that the experts need"
        )


def accept(plan: Plan, plan_inputs: PlanInputs, wants_mapping: bool = False) -> None:
    """Refuse a plan that does not fit, and note what an automatic choice gave up."""
    refuse_unless_it_fits(plan, plan_inputs)
    context = plan.target.settings.context
    left_on_cpu = _left_on_cpu(plan, plan_inputs)
    moved_experts = plan_inputs.target.hosted is None and plan.target.hosted
    if left_on_cpu:
        note(f"the CPU runs {left_on_cpu}, because GPU memory is too small for the whole model")
    if moved_experts:
        layers = counted(len(plan.target.hosted), "layer")
        if plan.target.portable_hosted_layers:
            note(f"the experts of {layers} stay in RAM, because they do not fit in GPU memory")
        else:
            note(f"the CPU runs the experts of {layers}, because they do not fit in GPU memory")
    _note_short_cache(plan, plan_inputs)
    if _drafter_moved_to_cpu(plan, plan_inputs):
        note("the CPU runs all or part of the drafter, because GPU memory is full; its drafts are slower there")
    has_one_kind = len({device.kind for device in plan_inputs.target.devices}) == 1
    experts_decide_text = plan.target.hosted != plan.target.portable_hosted_layers or not has_one_kind
    if left_on_cpu or (moved_experts and experts_decide_text):
        flags = shlex.join(placement_flags(plan.target, plan_inputs.target.devices))
        note(f"free memory chose this placement, and the text depends on it; to repeat the run, add {flags}")
    if on_disk := sum(use.target.mapped for use in plan.uses):
        note(f"{mebibytes(on_disk)} MiB of experts do not fit in memory, and are read from disk as they are used")
    if wants_mapping and not plan.can_map and plan.repacked_bytes >= SMALLEST_MAPPED:
        needed, room = mebibytes(plan.repacked_bytes), mebibytes(plan.target.settings.map_limit)
        cause = f"they take {needed} MiB, and {weight_folder()} has room for {room}"
        note(f"the weights are repacked at every start, since {cause}; see --mmap-limit")
    if context < plan_inputs.target.settings.context:
        wanted = plan_inputs.target.settings.context
        note(f"the context is reduced from {wanted:,} to {context:,} tokens to fit in memory; -c sets another size")
    for placed in {each.model.file.path: each for each in (plan.target, plan.drafter) if each}.values():
        if widened := widening(placed):
            note(widened)
