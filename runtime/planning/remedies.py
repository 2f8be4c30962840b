"""Finds the flags that would make a memory plan fit."""

import math
from dataclasses import replace
from typing import Any

from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.planning.planner import PlanInputs, make_plan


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
