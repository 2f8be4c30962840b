"""Chooses where everything goes and how long the context is, from the headers and the free memory alone."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from longdraft.runtime.backends.sizes import ATTENTION_PART, round_up
from longdraft.runtime.models.heads.draft_head import DraftHead
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.placement import PlacementInputs
from longdraft.runtime.planning.plan import ModelPlan, Plan

CONTEXT_STEP = ATTENTION_PART


@dataclass(frozen=True)
class OffloadInputs:
    """What cards may do for the experts that stay in RAM."""

    streams: bool = True
    widest_chunk: int = 0  # to which streaming may raise the prompt rows of a step
    cache_bytes: int | None = None  # for all cards together. None takes what the margin leaves.
    margin: int = 0


@dataclass(frozen=True)
class PlanInputs:
    """The context in the target's settings is the longest that is wanted."""

    cpu: Device
    target: PlacementInputs
    drafter: PlacementInputs | None = None
    drafter_is_pinned: bool = False  # whether flags chose its devices
    fit_context: int | None = None  # layers leave the devices only to keep a context this long; None fixes the context
    shortest_context: int = CONTEXT_STEP
    margin: int = 0  # bytes that automatic choices leave free on each device, if they can
    may_leave_experts_on_disk: bool = False
    offload: OffloadInputs = OffloadInputs()


def _with_context(inputs: PlacementInputs, context: int) -> PlacementInputs:
    return replace(inputs, settings=replace(inputs.settings, context=context))


def _with_target(inputs: PlanInputs, **changes: Any) -> PlanInputs:
    return replace(inputs, target=replace(inputs.target, **changes))


def with_longest_context(inputs: PlanInputs, context: int) -> PlanInputs:
    context = min(round_up(context, CONTEXT_STEP), inputs.target.settings.context)
    return replace(inputs, target=_with_context(inputs.target, context))


class _Planner:
    def __init__(self, inputs: PlanInputs) -> None:
        self._request = inputs

    def placed(self, choice: PlacementInputs, context: int) -> ModelPlan:
        choice = _with_context(choice, context)
        stages = choice.place(self._request.cpu, self._request.margin)
        return ModelPlan(choice.model, choice.settings, stages, choice.offloaded or 0)

    def at(self, context: int) -> Plan | None:
        """The best plan that holds this context. Its context is then stretched as far as its placement allows."""
        for choice in self._request.target.choices():
            alone = self._plan(choice, None, context)
            if self._fits(alone):
                break
        else:
            return None
        if not self._request.drafter:
            return self._stretched(choice, None, context)
        for drafter in self._drafter_placements(self._request.drafter, alone):
            if self._fits(self._plan(choice, drafter, context)):
                return self._stretched(choice, drafter, context)
        return None

    def _fits(self, plan: Plan) -> bool:
        return plan.fits(self._request.margin)

    def _plan(self, choice: PlacementInputs, drafter: ModelPlan | None, context: int) -> Plan:
        if drafter:
            drafter = replace(drafter, settings=replace(drafter.settings, context=context))
        return Plan(self.placed(choice, context), drafter)

    def _stretched(self, choice: PlacementInputs, drafter: ModelPlan | None, context: int) -> Plan:
        def is_too_long(length: int) -> bool:
            return not self._fits(self._plan(choice, drafter, length))

        lengths = range(context, self._request.target.settings.context + 1, CONTEXT_STEP)
        first_too_long = bisect_left(lengths, True, lo=1, key=is_too_long)
        return self._plan(choice, drafter, lengths[first_too_long - 1])

    def _drafter_placements(self, drafter: PlacementInputs, plan: Plan) -> Iterator[ModelPlan]:
        """A drafter is small, so unless flags say otherwise it stays whole, on the device with most room.

        A head first tries the target's last device, which has its input and may have its output matrix.
        """
        context = plan.target.settings.context
        if self._request.drafter_is_pinned:
            yield self.placed(drafter.choices()[0], context)
            return
        used = {use.device: use.total for use in plan.uses}
        preferred = plan.target.stages[-1].device if isinstance(drafter.model, DraftHead) else None
        for device in sorted(drafter.devices, key=lambda each: (each != preferred, used.get(each, 0) - each.free)):
            yield self.placed(replace(drafter, devices=(device,)).choices()[0], context)
        for choice in drafter.choices():
            yield self.placed(choice, context)


def _contexts_to_try(inputs: PlanInputs) -> list[int]:
    """Layers may leave the devices to keep the first of these. The second is the last resort."""
    longest = inputs.target.settings.context
    if inputs.fit_context is None:
        return [longest]
    lengths = max(inputs.fit_context, inputs.shortest_context), inputs.shortest_context
    return [min(round_up(length, CONTEXT_STEP), longest) for length in lengths]


def make_plan(inputs: PlanInputs) -> Plan:
    """The best plan. If none fits, the result shows what was asked for, and its `fits` is false.

    Experts stay on disk only if the target cannot fit without that.
    """
    plan = _plan_as_set(inputs)
    if plan.fits() or not inputs.target.model.layers_with_experts or not inputs.may_leave_experts_on_disk:
        return plan
    if inputs.drafter and _plan_as_set(replace(inputs, drafter=None)).fits():
        return plan
    on_disk = _plan_as_set(_with_target(inputs, settings=replace(inputs.target.settings, experts_on_disk=True)))
    return on_disk if on_disk.fits() and on_disk.can_map else plan


def _plan_as_set(inputs: PlanInputs) -> Plan:
    if inputs.drafter and inputs.target.offloaded is None:
        # A drafter must not move a layer to the CPU, which would change the text.
        alone = _plan_as_set(replace(inputs, drafter=None)).target
        inputs = _with_target(inputs, offloaded=alone.offloaded, hosted=alone.hosted)
    if inputs.drafter and isinstance(inputs.drafter.model, DraftHead):
        inputs = _with_target(inputs, model=replace(inputs.target.model, taps=inputs.drafter.model.taps))
    contexts = _contexts_to_try(inputs)
    # A plan that has to use the margin does not stretch its context.
    without_margin = _Planner(replace(inputs, target=_with_context(inputs.target, contexts[0]), margin=0))
    for context in contexts:
        if plan := _Planner(inputs).at(context) or without_margin.at(context):
            return plan

    def as_asked(asked: PlacementInputs) -> ModelPlan:
        return without_margin.placed(asked.choices()[0], contexts[-1])

    return Plan(as_asked(inputs.target), as_asked(inputs.drafter) if inputs.drafter else None)
