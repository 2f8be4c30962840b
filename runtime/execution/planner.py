"""Chooses where everything goes and how long the context is, from the headers and the free memory alone."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from runtime.backends.cache_types import CACHE_TYPES
from runtime.backends.sizes import ATTENTION_PART, round_up
from runtime.execution.devices import Device
from runtime.execution.placement import PlacementRequest
from runtime.execution.plan import ModelPlan, Plan
from runtime.models.draft_head import DraftHead

CONTEXT_STEP = ATTENTION_PART


@dataclass(frozen=True)
class PlanRequest:
    """The context in the target's settings is the longest that is wanted."""

    cpu: Device
    target: PlacementRequest
    drafter: PlacementRequest | None = None
    drafter_is_pinned: bool = False  # whether flags chose its devices
    fit_context: int | None = None  # layers leave the devices only to keep a context this long; None fixes the context
    shortest_context: int = CONTEXT_STEP
    margin: int = 0  # bytes that automatic choices leave free on each device, if they can


def _with_context(split: PlacementRequest, context: int) -> PlacementRequest:
    return replace(split, settings=replace(split.settings, context=context))


def with_longest_context(plan_request: PlanRequest, context: int) -> PlanRequest:
    context = min(round_up(context, CONTEXT_STEP), plan_request.target.settings.context)
    return replace(plan_request, target=_with_context(plan_request.target, context))


class _Planner:
    def __init__(self, plan_request: PlanRequest) -> None:
        self._plan_request, self._margin = plan_request, plan_request.margin

    def placed(self, choice: PlacementRequest, context: int) -> ModelPlan:
        split = _with_context(choice, context)
        return ModelPlan(
            split.model, split.settings, split.place(self._plan_request.cpu, self._margin), split.offloaded or 0
        )

    def at(self, context: int) -> Plan | None:
        """A plan that holds this context, stretched to the longest that its choices allow."""
        plan_request = self._plan_request
        choice = next(
            (c for c in plan_request.target.choices() if Plan(self.placed(c, context)).fits(self._margin)), None
        )
        if choice is None:
            return None

        def plan(drafter: ModelPlan | None, length: int) -> Plan:
            resized = drafter and replace(drafter, settings=replace(drafter.settings, context=length))
            return Plan(self.placed(choice, length), resized)

        drafters: Iterable[ModelPlan | None] = self._drafters(plan(None, context)) if plan_request.drafter else [None]
        fits = list(islice((drafter for drafter in drafters if plan(drafter, context).fits(self._margin)), 1))
        if not fits:
            return None
        lengths = range(context, plan_request.target.settings.context + 1, CONTEXT_STEP)
        too_long = bisect_left(lengths, True, 1, key=lambda length: not plan(fits[0], length).fits(self._margin))
        return plan(fits[0], lengths[too_long - 1])

    def _drafters(self, plan: Plan) -> Iterator[ModelPlan]:
        """A drafter is small, so unless flags say otherwise it stays whole, on the device with most room.

        A head first tries the target's last device, which has its input and may have its output matrix.
        """
        split, context = self._plan_request.drafter, plan.target.settings.context
        assert split
        if not self._plan_request.drafter_is_pinned:
            used = {use.device: use.total for use in plan.uses}
            beside = plan.target.stages[-1].device if isinstance(split.model, DraftHead) else None
            for device in sorted(split.devices, key=lambda d: (d != beside, used.get(d, 0) - d.free)):
                yield self.placed(replace(split, devices=(device,)).choices()[0], context)
        choices = split.choices()
        for choice in choices[:1] if self._plan_request.drafter_is_pinned else choices:
            yield self.placed(choice, context)


def make_plan(plan_request: PlanRequest) -> Plan:
    """The best plan. If none fits, the result shows what was asked for, and its `fits` is false."""
    if plan_request.drafter and plan_request.target.offloaded is None:
        # A drafter must not move a layer to the CPU, which would change the text.
        alone = make_plan(replace(plan_request, drafter=None)).target
        plan_request = replace(
            plan_request, target=replace(plan_request.target, offloaded=alone.offloaded, hosted=alone.hosted)
        )
    if plan_request.drafter and isinstance(plan_request.drafter.model, DraftHead):
        tapped = replace(plan_request.target.model, taps=plan_request.drafter.model.taps)
        plan_request = replace(plan_request, target=replace(plan_request.target, model=tapped))
    contexts = [longest := plan_request.target.settings.context]
    if plan_request.fit_context is not None:
        lengths = max(plan_request.fit_context, plan_request.shortest_context), plan_request.shortest_context
        contexts = [min(round_up(length, CONTEXT_STEP), longest) for length in lengths]
    for context in contexts:
        # With no margin to spare, the context is not stretched to the brim.
        tight = replace(plan_request, target=_with_context(plan_request.target, contexts[0]), margin=0)
        if plan := _Planner(plan_request).at(context) or _Planner(tight).at(context):
            return plan

    def as_asked(split: PlacementRequest) -> ModelPlan:
        return _Planner(tight).placed(split.choices()[0], contexts[-1])

    return Plan(as_asked(plan_request.target), as_asked(plan_request.drafter) if plan_request.drafter else None)


def remedies(plan_request: PlanRequest) -> list[str]:
    """Changes of flags, each of which makes the plan fit."""
    target, drafter = plan_request.target, plan_request.drafter

    def with_settings(**changes: Any) -> PlanRequest:
        return replace(plan_request, target=replace(target, settings=replace(target.settings, **changes)))

    options = {
        "-ub 64": with_settings(chunk=min(64, target.settings.chunk)),
        "-ngl auto": replace(plan_request, target=replace(target, offloaded=None)),
        "no --tensor-split": replace(plan_request, target=replace(target, shares=())),
        "--spec-type none": replace(plan_request, drafter=None),
    }
    if target.devices and target.model.layers_with_experts:
        options["-cmoe"] = replace(
            plan_request, target=replace(target, hosted=frozenset(target.model.layers_with_experts))
        )
    if not target.model.architecture.cache_obstacle():
        options["-ctk q8_0 -ctv q8_0"] = with_settings(cache_types=(CACHE_TYPES["q8_0"],) * 2)
    if drafter:
        options["-devd none"] = replace(plan_request, drafter=replace(drafter, devices=()))
    found = [flags for flags, changed in options.items() if changed != plan_request and make_plan(changed).fits()]
    shorter = make_plan(replace(plan_request, fit_context=0, margin=0))
    return [f"-c {shorter.target.settings.context}"] * shorter.fits() + found
