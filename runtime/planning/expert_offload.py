"""Lets cards stream and cache the experts that a finished plan has left in RAM.

Only portable experts are affected, and no layer or context changes. So none of this decides the text.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.planning.planner import PlanInputs
from longdraft.runtime.planning.stage import Stage

# With this many rows for each expert, a card's products take about as long as the copy that they overlap.
_ROWS_PER_STREAMED_EXPERT = 128
# Whole layers leave a card until it can cache this share of their experts. A cache holds the experts that are in use,
# so it serves more of a step than its share of the bytes.
_CACHED_SHARE = 0.5


def with_expert_offload(plan: Plan, inputs: PlanInputs) -> Plan:
    """The drafter gets its room first, and then streaming. The caches take what is left."""
    if not plan.target.portable_hosted_layers or not plan.fits():
        return plan
    choices = (each for drafted in _drafter_choices(plan, inputs) for each in _streaming_choices(drafted, inputs))
    roomy = (_with_room(each, inputs) for each in choices)
    return _with_caches(next((each for each in roomy if _keeps_margin(each, plan, inputs)), plan), inputs)


def _drafter_choices(plan: Plan, inputs: PlanInputs) -> Iterator[Plan]:
    """A drafter that found the cards full gets another try, since the target's experts can now make room."""
    drafter, asked, card = plan.drafter, inputs.drafter, plan.target.stages[-1].device
    is_open = asked and not inputs.drafter_is_pinned and asked.offloaded is None and asked.hosted is None
    if drafter and is_open and card.backend == "cuda" and any(each.backend != "cuda" for each in drafter.devices):
        units = drafter.model.all_units
        yield replace(plan, drafter=replace(drafter, stages=(Stage(card, units),), offloaded=len(units)))
    yield plan


def _streaming_choices(plan: Plan, inputs: PlanInputs) -> Iterator[Plan]:
    """Best first. The last one does not stream."""
    target, offload = plan.target, inputs.offload
    if offload.streams:
        streaming = plan
        for index, stage in enumerate(target.stages):
            streaming = _with_stage(streaming, index, streams_experts=bool(target.portable_hosted(stage)))
        sizes = target.model.expert_needs[min(target.portable_hosted_layers)].expert_sizes
        chunk = min(_ROWS_PER_STREAMED_EXPERT * sizes.count // sizes.used, offload.widest_chunk)
        while chunk > target.settings.chunk:
            yield streaming.with_settings(chunk=chunk)
            chunk //= 2
        if not target.settings.shapes[-1].is_decode:
            yield streaming
    yield plan


def _keeps_margin(plan: Plan, before: Plan, inputs: PlanInputs) -> bool:
    """A stretched context leaves only the margin, so the changes may take half of that."""
    earlier = {use.device: use.device.free - use.total for use in before.uses}
    least = inputs.margin // 2
    return all(_room(plan, use.device) >= min(least, earlier.get(use.device, least)) for use in plan.uses)


def _with_room(plan: Plan, inputs: PlanInputs) -> Plan:
    """Move more experts to RAM, if flags allow it."""
    if inputs.target.hosted is None and not plan.target.settings.experts_on_disk:
        for index in range(len(plan.target.stages)):
            plan = _hosting_more(plan, index, inputs)
    return plan


def _hosting_more(plan: Plan, index: int, inputs: PlanInputs) -> Plan:
    """A card that holds all its experts gives some up only if it has become too full."""
    model, stage = plan.target.model, plan.target.stages[index]
    host = inputs.target.cpus[stage.device.rank] if stage.device.rank else inputs.cpu
    has_room = _room(plan, stage.device) >= inputs.margin // 2
    if not stage.device.shares_experts_with(host) or (has_room and not plan.target.portable_hosted(stage)):
        return plan
    streams = any(each.streams_experts for each in plan.target.stages)
    own_layers = {layer for unit in model.units_of(stage.units) for layer in unit.experts}
    for layer in sorted(own_layers & model.portable_layers - stage.hosted):
        wanted = _CACHED_SHARE * _hosted_bytes(plan.target, stage.device)
        if _room(plan, stage.device) - inputs.margin >= min(wanted, _cache_limit(plan.target, stage.device, inputs)):
            break
        hosted = plan.target.stages[index].hosted | {layer}
        larger = _with_stage(plan, index, host=host, hosted=hosted, streams_experts=streams)
        if _room(larger, host) < inputs.margin or larger.can_map != plan.can_map:
            break
        plan = larger
    return plan


def _with_caches(plan: Plan, inputs: PlanInputs) -> Plan:
    """A size that the user asked for may take the margin too."""
    margin = inputs.offload.margin if inputs.offload.cache_bytes is None else 0
    for card in dict.fromkeys(stage.device for stage in plan.target.stages if plan.target.portable_hosted(stage)):
        smallest = _with_cache_slots(plan, card, 1)
        slot_bytes = smallest.target.expert_cache_bytes(card)
        room = min(_room(smallest, card) + slot_bytes - margin, _cache_limit(plan.target, card, inputs))
        if room >= slot_bytes and smallest.fits():
            plan = _with_cache_slots(plan, card, room // slot_bytes)
    return plan


def _cache_limit(placed: ModelPlan, card: Device, inputs: PlanInputs) -> int:
    """The cards share the size that the user asked for, in proportion to the experts that each has in RAM."""
    own = _hosted_bytes(placed, card)
    if inputs.offload.cache_bytes is None:
        return own
    return min(own, inputs.offload.cache_bytes * own // sum(_hosted_bytes(placed, each) for each in placed.devices))


def _hosted_bytes(placed: ModelPlan, card: Device) -> int:
    layers = [layer for stage in placed.stages if stage.device == card for layer in placed.portable_hosted(stage)]
    return sum(placed.expert_bytes(layer) * placed.model.expert_needs[layer].expert_sizes.count for layer in layers)


def _room(plan: Plan, device: Device) -> int:
    return next(device.free - use.total for use in plan.uses if use.device == device)


def _with_cache_slots(plan: Plan, card: Device, slots: int) -> Plan:
    for index, stage in enumerate(plan.target.stages):
        if stage.device == card and plan.target.portable_hosted(stage):
            plan = _with_stage(plan, index, cache_slots=slots)
    return plan


def _with_stage(plan: Plan, index: int, **changes: Any) -> Plan:
    stages: list[Stage] = list(plan.target.stages)
    stages[index] = replace(stages[index], **changes)
    return replace(plan, target=replace(plan.target, stages=tuple(stages)))
