"""A card proves itself before it runs a model: it must pass the kernel checks that the model needs."""

from collections.abc import Callable
from dataclasses import replace

from gguf_loader.errors import BadInput
from gguf_loader.progress import reporting
from runtime.diagnosis.cases import Case, Cases, cases_for
from runtime.diagnosis.verdicts import Verdicts
from runtime.execution.devices import Device, Machine
from runtime.models.model import Model
from runtime.preparing.options import Frontend, LoadOptions
from runtime.preparing.plan_request import cache_types_of
from runtime.runs.runner import Runner

_ADVICE = "`longdraft doctor --report report.json` checks the card again, and writes a report that you can send us."
_LONGEST_SILENCE = 300  # seconds. Compiling reports its progress, so only a hung kernel takes this long.

# Returns what is wrong in a case, or None. It raises an exception if the check could not finish.
Check = Callable[[Device, Case | None], str | None]


def check_here(card: Device, case: Case | None) -> str | None:
    import torch

    from runtime.diagnosis.kernels import check_kernels

    try:
        return check_kernels(card, None, case)
    finally:
        torch.cuda.empty_cache()  # The plan counts on the memory that was free before the check.


def in_worker_of(runner: Runner) -> Check:
    """A crash or a hang then ends only the worker, and the runner starts another for the model."""
    return lambda card, case: runner.apply(check_here, card, case, silence_limit=_LONGEST_SILENCE)


def with_checked_cards(
    machine: Machine,
    target: Model,
    drafter: Model | None,
    options: LoadOptions,
    frontend: Frontend,
    check: Check | None,
) -> Machine:
    """Return the machine without the cards that fail. With no `check`, only kept verdicts count."""
    placings = [(target, options.placing), *([(drafter, options.draft.placing)] if drafter else [])]
    if not machine.gpus or all(placing.layers == 0 for _, placing in placings):
        return machine
    cases: Cases = {}
    for (model, placing), prefix in zip(placings, ("placing.", "draft.placing."), strict=False):
        silent = frontend.within(prefix)._replace(note=lambda _: None)  # the plan gives these notes
        cases |= cases_for(model, cache_types_of(model, placing, silent))
    failed = []
    for card in machine.gpus:
        if failure := _first_failure(card, cases, frontend, check):
            if options.backend == "cuda":
                raise BadInput(f"{failure}\nUse {frontend.spell('backend')} cpu. {_ADVICE}")
            frontend.note(f"{failure}\nThe model runs without this card. {_ADVICE}")
            failed.append(card)
    passed = tuple(card for card in machine.gpus if card not in failed)
    return replace(machine, gpus=passed, failed=tuple(card.name for card in failed))


def _first_failure(card: Device, cases: Cases, frontend: Frontend, check: Check | None) -> str | None:
    verdicts, subject = Verdicts(card), f"{card.name} ({card.description}, {card.kind})"
    known = verdicts.read()
    for name in cases:
        if known.get(name):
            return f"{subject} failed its check of {name} at an earlier start: {known[name]}."
    missing = [name for name in cases if name not in known]
    if not (missing and check):
        return None
    frontend.note(f"checking the kernels on {subject}; the result is kept for later starts")
    with reporting(f"checking {card.name}", len(missing), " checks") as progress:
        for name in missing:
            try:
                fault = check(card, cases[name])
            except Exception as error:  # Its cause may pass, as when the memory is full, so it is not kept.
                return f"{subject} could not finish its check of {name}: {error}"
            verdicts.add(name, fault)
            if fault:
                return f"{subject} failed its check of {name}: {fault}."
            progress.add()
    return None
