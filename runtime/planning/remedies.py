"""Finds what keeps a memory plan from fitting, and the flags that would make it fit."""

import math
from dataclasses import replace
from typing import Any

from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.backends.cpu.weight_folder import weight_folder
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.planning.planner import PlanInputs, make_plan, with_longest_context
from longdraft.runtime.wording import mebibytes

_PLENTY = 1 << 60  # bytes


def remedies(inputs: PlanInputs) -> list[str]:
    """Each of these changes is enough alone."""
    target, drafter = inputs.target, inputs.drafter

    def with_target(**changes: Any) -> PlanInputs:
        return replace(inputs, target=replace(target, **changes))

    options = {
        "-ub 64": with_target(settings=replace(target.settings, chunk=min(64, target.settings.chunk))),
        "-ngl auto": with_target(offloaded=None),
        "no --tensor-split": with_target(shares=()),
        "--spec-type none": replace(inputs, drafter=None),
    }
    if target.devices and target.model.layers_with_experts:
        options["-cmoe"] = with_target(hosted=frozenset(target.model.layers_with_experts))
    for kind in (CACHE_TYPES["q8_0"], CACHE_TYPES["turbo4"]):
        if not target.model.architecture.cache_obstacle(kind):
            settings = replace(target.settings, cache_types=(kind, kind))
            options[f"-ctk {kind} -ctv {kind}"] = with_target(settings=settings)
    if target.model.layers_with_experts:
        needed = make_plan(inputs).repacked_bytes
        if needed > target.settings.map_limit:
            settings = replace(target.settings, map_limit=needed)
            options[f"--mmap --mmap-limit {math.ceil(needed / 2**30)}, with as many GiB of free disk"] = with_target(
                settings=settings
            )
    if drafter:
        options["-devd none"] = replace(inputs, drafter=replace(drafter, devices=()))
    found = [flags for flags, changed in options.items() if changed != inputs and make_plan(changed).fits()]
    shorter = make_plan(replace(inputs, fit_context=0, margin=0))
    if shorter.fits():
        found.insert(0, f"-c {shorter.target.settings.context}")
    return found


def real_limit(plan: Plan, inputs: PlanInputs) -> str:
    """A sentence about a plan that does not fit. Full cards are not the limit if more RAM would take their surplus."""
    shortest = inputs if inputs.fit_context is None else with_longest_context(inputs, inputs.shortest_context)
    roomy = make_plan(replace(shortest, cpu=replace(inputs.cpu, free=_PLENTY), drafter=None))
    in_ram = sum(use.total for use in roomy.uses if use.device.free == _PLENTY)
    if not roomy.fits() or in_ram <= inputs.cpu.free:
        cards = [use.device.name for use in plan.uses if use.total > use.device.free and use.device.backend == "cuda"]
        return f"The limit is the memory of {' and '.join(cards)}." if cards else "The limit is RAM."
    ram = f"the run needs {mebibytes(in_ram)} MiB of RAM, and {mebibytes(inputs.cpu.free)} MiB are free"
    room, on_disk = inputs.target.settings.map_limit, roomy.repacked_bytes
    if inputs.may_leave_experts_on_disk and inputs.target.model.layers_with_experts and on_disk > room:
        disk = f"that takes {mebibytes(on_disk)} MiB in {weight_folder()}, which has room for {mebibytes(room)} MiB"
        return f"The limits are RAM and the disk: {ram}. The experts could stay on disk, but {disk}."
    return f"The limit is RAM: {ram}."
