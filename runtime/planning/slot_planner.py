"""Adds slots, pages and snapshots to a finished plan. They take what is left, so they never move a layer or cut the
context.
"""

from bisect import bisect_left
from dataclasses import replace

from longdraft.runtime.models.heads.draft_head import DraftHead
from longdraft.runtime.planning.plan import ModelPlan, Plan

_CPU_SLOTS = 16  # a CPU's total rate gains little from more
_CARD_SLOTS = 32
_MOST_CACHED_PAGES, _MOST_CACHED_SNAPSHOTS = 4096, 32  # that a server adds for earlier prompts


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


def with_snapshots(plan: Plan, wanted: int, margin: int) -> Plan:
    """As many as fit, up to those wanted. The plan keeps those that it has."""
    counts = range(plan.target.settings.snapshots + 1, wanted + 1)
    fitting = bisect_left(counts, True, key=lambda count: not _with_snapshots(plan, count).fits(margin))
    return _with_snapshots(plan, counts[fitting - 1]) if fitting else plan


def with_prefix_cache(plan: Plan, room: int, margin: int, shares_devices: bool) -> tuple[Plan, int]:
    """Spend `room` bytes of RAM on a server's earlier prompts. Also return how many pages those may fill.

    Snapshots get up to a quarter. A card's pages are allocated whether they are used or not, so they are not limited.
    A model that shares its devices with others has pages only for one context and that room.
    """
    if shares_devices:
        plan = plan.with_settings(spare_pages=0)
    settings = plan.target.settings
    in_ram, on_cards = _added_bytes(plan, plan.with_settings(spare_pages=settings.spare_pages + 1))
    if not (in_ram or on_cards) or (on_cards and not shares_devices):
        return plan, room // in_ram if in_ram else settings.pages
    snapshot_bytes = sum(_added_bytes(plan, _with_snapshots(plan, settings.snapshots + 1)))
    if snapshot_bytes and not on_cards:
        plan = with_snapshots(
            plan, settings.snapshots + min(room // 4 // snapshot_bytes, _MOST_CACHED_SNAPSHOTS), margin
        )
        room -= (plan.target.settings.snapshots - settings.snapshots) * snapshot_bytes
    pages = room // (in_ram + on_cards)
    counts = range(settings.spare_pages + 1, settings.spare_pages + min(pages, _MOST_CACHED_PAGES) + 1)
    added = bisect_left(counts, True, key=lambda count: not plan.with_settings(spare_pages=count).fits(margin))
    return plan.with_settings(spare_pages=settings.spare_pages + added), pages


def _added_bytes(plan: Plan, larger: Plan) -> tuple[int, int]:
    """In RAM, and on cards."""
    added = [
        (new.device.backend == "cuda", new.total - old.total) for old, new in zip(plan.uses, larger.uses, strict=True)
    ]
    return sum(size for is_card, size in added if not is_card), sum(size for is_card, size in added if is_card)


def _with_snapshots(plan: Plan, count: int) -> Plan:
    """A draft head's state is saved with the target's. A draft model has no snapshots."""
    changed = plan.with_settings(snapshots=count)
    return (
        changed
        if plan.drafter and isinstance(plan.drafter.model, DraftHead)
        else replace(changed, drafter=plan.drafter)
    )


def with_one_slot(plan: Plan) -> Plan:
    return _resized(plan, 1, 0)


def _resized(plan: Plan, slots: int, spare_pages: int) -> Plan:
    """A model that keeps snapshots gets one for each added slot."""

    def resized(placed: ModelPlan) -> ModelPlan:
        old = placed.settings
        snapshots = old.snapshots + slots - old.slots if old.snapshots else 0
        return replace(placed, settings=replace(old, slots=slots, spare_pages=spare_pages, snapshots=snapshots))

    return Plan(resized(plan.target), resized(plan.drafter) if plan.drafter else None)
