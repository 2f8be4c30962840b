"""Adds slots and pages to a finished plan. They take what is left, so they never move a layer or cut the context."""

from bisect import bisect_left
from dataclasses import replace

from longdraft.runtime.planning.plan import ModelPlan, Plan

_CPU_SLOTS = 16  # a CPU's total rate gains little from more
_CARD_SLOTS = 32


def usual_slots(plan: Plan) -> int:
    return _CARD_SLOTS if all(device.backend == "cuda" for device in plan.target.devices) else _CPU_SLOTS


def with_slots(
    plan: Plan, wanted: int, margin_for_slots: int, margin_for_pages: int, caches_experts: bool = False
) -> Plan:
    """As many slots as fit, up to those wanted, and then pages until each slot could hold a full context.

    If experts are to be cached, the pages take at most half of what the slots leave.
    """
    counts = range(2, wanted + 1)
    extra_slots = bisect_left(counts, True, key=lambda slots: not _resized(plan, slots, 0).fits(margin_for_slots))
    if not extra_slots:
        return plan
    slots = 1 + extra_slots
    page_counts = range(1, extra_slots * plan.target.settings.context_pages + 1)
    factor = 2 if caches_experts else 1
    spare_pages = bisect_left(
        page_counts, True, key=lambda pages: not _resized(plan, slots, factor * pages).fits(margin_for_pages)
    )
    return _resized(plan, slots, spare_pages)


def with_one_slot(plan: Plan) -> Plan:
    return _resized(plan, 1, 0)


def _resized(plan: Plan, slots: int, spare_pages: int) -> Plan:
    """A model that keeps snapshots gets one for each added slot."""

    def resized(placed: ModelPlan) -> ModelPlan:
        old = placed.settings
        snapshots = old.snapshots + slots - old.slots if old.snapshots else 0
        return replace(placed, settings=replace(old, slots=slots, spare_pages=spare_pages, snapshots=snapshots))

    return Plan(resized(plan.target), resized(plan.drafter) if plan.drafter else None)
