"""A card proves itself before it runs a model: it must pass the kernel checks that the model needs."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import reporting
from longdraft.runtime.config.options import Frontend
from longdraft.runtime.doctor.cases import Case, Cases, cases_for, portable_cases
from longdraft.runtime.doctor.verdicts import Verdicts
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.placement import PlacementInputs
from longdraft.runtime.planning.planner import PlanInputs, make_plan
from longdraft.runtime.worker.executor import Executor

_ADVICE = "`longdraft doctor --report report.json` checks the card again, and writes a report that you can send us."
_LONGEST_SILENCE = 300  # seconds. Compiling reports its progress, so only a hung kernel takes this long.

# Returns what is wrong in a case, or None. It raises an exception if the check could not finish.
Check = Callable[[Device, Case | None], str | None]


class CardFailed(BadInput):
    """The user asked for the CUDA back end, and a card failed its check."""


def check_here(card: Device, case: Case | None) -> str | None:
    import torch

    from longdraft.runtime.doctor.kernels import check_kernels

    try:
        return check_kernels(card, None, case)
    finally:
        torch.cuda.empty_cache()  # The plan counts on the memory that was free before the check.


def in_worker_of(executor: Executor) -> Check:
    """If the executor has a worker process, a crash or a hang ends only that. The model then gets a fresh one."""
    return lambda card, case: executor.apply(check_here, card, case, silence_limit=_LONGEST_SILENCE)


def with_checked_cards(
    request: PlanInputs, backend: str, frontend: Frontend, check: Check | None, had_experts_in_ram: bool = False
) -> PlanInputs:
    """Check the cards that the request offers, and leave out those that fail. Other ranks check their own.

    `had_experts_in_ram` is for a saved run.
    """
    cases: Cases = {}
    cards: list[Device] = []
    for placement in filter(None, (request.target, request.drafter)):
        own = [device for device in placement.devices if device.capability and device.rank == 0]
        if own and placement.offloaded != 0:
            cases |= cases_for(placement.model, placement.settings.cache_types)
            cards += own
    failed = failing_cards(dict.fromkeys(cards), cases, backend, frontend, check)
    if failed:
        drafter = _without(failed, request.drafter) if request.drafter else None
        request = replace(request, target=_without(failed, request.target), drafter=drafter)
    if cards and request.target.model.portable_layers:
        return _with_checked_experts(request, frontend, check, had_experts_in_ram)
    return request


def _with_checked_experts(request: PlanInputs, frontend: Frontend, check: Check | None, is_needed: bool) -> PlanInputs:
    """Kept verdicts always count. A new check is run only if experts will be in RAM, or if it `is_needed` anyway."""
    model = request.target.model
    if not (is_needed or make_plan(request).target.portable_hosted_layers):
        check = None
    cards = dict.fromkeys(x for x in request.target.devices if x.rank == 0 and x.shares_experts_with(request.cpu))
    checked = {card: with_expert_verdict(card, model, frontend, check) for card in cards if card.capability}

    def updated(placement: PlacementInputs) -> PlacementInputs:
        return replace(placement, devices=tuple(checked.get(device, device) for device in placement.devices))

    drafter = updated(request.drafter) if request.drafter else None
    return replace(request, target=updated(request.target), drafter=drafter)


def with_expert_verdict(card: Device, model: Model, frontend: Frontend, check: Check | None) -> Device:
    """A card whose experts lack the CPU's bits is still used. But it neither caches nor streams them."""
    if failure := _first_failure(card, portable_cases(model), frontend, check):
        frontend.note(f"{failure}\nEach expert stays where the plan puts it, and the text depends on that. {_ADVICE}")
        return replace(card, has_portable_experts=False)
    return card


def failing_cards(
    cards: Iterable[Device], cases: Cases, backend: str, frontend: Frontend, check: Check | None
) -> list[Device]:
    """With no `check`, only the kept verdicts count."""
    failed = []
    for card in cards:
        if failure := _first_failure(card, cases, frontend, check):
            if backend == "cuda":
                raise CardFailed(f"{failure}\nUse {frontend.spell('backend')} cpu. {_ADVICE}")
            frontend.note(f"{failure}\nThe model runs without this card. {_ADVICE}")
            failed.append(card)
    return failed


def _without(failed: list[Device], placement: PlacementInputs) -> PlacementInputs:
    """The other devices keep their shares. With none left, the model runs on the CPU."""
    devices = placement.devices
    if placement.cpus and all(device.rank or device in failed for device in devices):
        devices = (*devices[:-1], placement.cpus[0])  # Rank 0 comes last, and must hold the output head.
    kept = [index for index, device in enumerate(devices) if device not in failed]
    shares = tuple(placement.shares[index] for index in kept) if placement.shares else ()
    return replace(placement, devices=tuple(devices[index] for index in kept), shares=shares if any(shares) else ())


def _first_failure(card: Device, cases: Cases, frontend: Frontend, check: Check | None) -> str | None:
    verdicts, subject = Verdicts(card), f"{card.name} ({card.description}, {card.kind})"
    known = verdicts.read()
    for name in cases:
        if known.get(name):
            return f"{subject} is a kind of card that has failed its check of {name}: {known[name]}."
    missing = [name for name in cases if name not in known]
    if not (missing and check):
        return None
    frontend.note(f"checking the kernels on {subject}; the result is kept for later starts")
    with reporting(f"checking {card.name}", len(missing), " checks") as progress:
        for name in missing:
            try:
                fault = check(card, cases[name])
            except Exception as error:  # The cause may be temporary, such as full memory, so it is not kept.
                return f"{subject} could not finish its check of {name}: {error}"
            verdicts.add(name, fault)
            if fault:
                return f"{subject} failed its check of {name}: {fault}."
            progress.add()
    return None
