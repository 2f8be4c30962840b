"""The settings that the doctor varies. Those on speed leave each layer on its kind of device, so no id may change."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.config.cache_choice import CACHE_FLAGS
from longdraft.runtime.doctor.trials import Trial
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.models.model import Taps
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.planning.stage import Placement, Stage

Variation = Callable[[Trial], Trial | None]  # None if it does not apply

_DRAFT_FLAGS = "-md", "-hfd", "-devd", "--spec-draft-n-max", "--spec-draft-n-min", "--spec-draft-p-min"


def _varied(
    trial: Trial, name: str, setting: str, flags: dict[str, Any], plan: Plan | None = None, **job: Any
) -> Trial:
    setup = replace(trial.setup, plan=plan or trial.setup.plan)
    return Trial(name, setup, replace(trial.job, **job), trial.parsing, setting, trial.flags | flags)


def without_drafts(trial: Trial) -> Trial | None:
    if not (trial.job.drafting.ngram or trial.setup.plan.drafter):
        return None
    target = trial.setup.plan.target
    plan = Plan(replace(target, model=replace(target.model, taps=Taps())))
    flags = dict.fromkeys(_DRAFT_FLAGS) | {"--spec-type": "none", "--spec-default": None}
    return _varied(trial, "no drafts", "drafter", flags, plan, drafting=DraftSettings())


def with_short_drafts(trial: Trial) -> Trial | None:
    drafting = trial.job.drafting
    if max(drafting.ngram, drafting.model) < 2:
        return None
    short = replace(drafting, ngram=min(drafting.ngram, 1), model=min(drafting.model, 1), shortest=0)
    return _varied(
        trial, "drafts of 1", "draft length", {"--spec-draft-n-max": 1, "--spec-draft-n-min": None}, drafting=short
    )


def without_graphs(trial: Trial) -> Trial | None:
    if not trial.setup.plan.target.settings.graphs:
        return None
    return _varied(
        trial, "no graphs", "graphs", {"--disable-graphs": True}, trial.setup.plan.with_settings(graphs=False)
    )


def with_short_chunks(trial: Trial) -> Trial | None:
    if min(trial.setup.plan.target.settings.chunk, len(trial.job.request.prompt)) <= MAX_SPAN_ROWS:
        return None
    plan = trial.setup.plan.with_settings(chunk=MAX_SPAN_ROWS)
    return _varied(trial, f"-ub {MAX_SPAN_ROWS}", "-ub", {"-ub": MAX_SPAN_ROWS}, plan)


def _with_stages(trial: Trial, name: str, flags: dict[str, Any], stages: Iterable[Stage]) -> Trial | None:
    plan = trial.setup.plan
    varied = replace(plan, target=replace(plan.target, stages=tuple(stages)))
    if varied.target.stages == plan.target.stages or not varied.fits():
        return None
    return _varied(trial, name, name.removeprefix("no "), flags, varied)


def without_expert_cache(trial: Trial) -> Trial | None:
    stages = (replace(stage, cache_slots=0) for stage in trial.setup.plan.target.stages)
    return _with_stages(trial, "no expert cache", {"--moe-cache-mib": 0}, stages)


def without_streaming(trial: Trial) -> Trial | None:
    stages = (replace(stage, streams_experts=False) for stage in trial.setup.plan.target.stages)
    return _with_stages(trial, "no streamed experts", {"--no-op-offload": True}, stages)


def with_experts_on_cpu(trial: Trial) -> Trial | None:
    """It applies only if the plan has some experts in RAM already, and all experts are portable."""
    target = trial.setup.plan.target
    host = next((stage.host for stage in target.stages if stage.host and not stage.host.rank), None)
    if not host or target.model.portable_layers != set(target.model.layers_with_experts):
        return None

    def moved(stage: Stage) -> Stage:
        layers = frozenset(layer for unit in target.model.units_of(stage.units) for layer in unit.experts)
        if stage.device.rank or not (layers and stage.device.shares_experts_with(host)):
            return stage
        return Stage(stage.device, stage.units, host, layers)

    flags = {"-cmoe": True, "-ncmoe": None, "--moe-cache-mib": 0, "--no-op-offload": True}
    return _with_stages(trial, "experts on the CPU", flags, map(moved, target.stages))


def without_prompt_cache(trial: Trial) -> Trial | None:
    flags = dict.fromkeys(("--prompt-cache", "--prompt-cache-all", "--prompt-cache-ro"))
    return (
        _varied(trial, "no prompt cache", "prompt cache", flags, prompt_cache=None) if trial.job.prompt_cache else None
    )


def _placed(trial: Trial, name: str, setting: str, stages: Placement) -> Trial | None:
    """Stages on the CPU that no flag names come first, and stay."""
    target, drafter = trial.setup.plan.target, trial.setup.plan.drafter
    if drafter and drafter.stages[0].device in set(target.devices) - {stage.device for stage in stages}:
        moved = replace(drafter.stages[0], device=stages[-1].device, units=drafter.model.all_units)
        drafter = replace(drafter, stages=(moved,))
    plan, named = (
        Plan(replace(target, stages=stages), drafter),
        stages[stages[0].device.kind != stages[-1].device.kind :],
    )
    flags = {"-dev": ",".join(stage.device.name for stage in named), "-devd": None}
    flags["-ts"] = ",".join(str(len(stage.units)) for stage in named) if len(named) > 1 else None
    return _varied(trial, name, setting, flags, plan) if stages != target.stages and plan.fits() else None


def _joined(stages: Placement, index: int, keeper: int) -> Placement:
    """The stage at `index` and the next, as one on the device of the one at `keeper`."""
    first, second = stages[index : index + 2]
    units, hosted = range(first.units.start, second.units.stop), first.hosted | second.hosted
    cache_slots = stages[keeper].cache_slots * len(stages[keeper].hosted) // max(len(hosted), 1)  # in the same bytes
    one = replace(stages[keeper], units=units, hosted=hosted, host=first.host or second.host, cache_slots=cache_slots)
    return *stages[:index], one, *stages[index + 2 :]


def unsplit(trial: Trial) -> Trial | None:
    stages = trial.setup.plan.target.stages
    for index in reversed(range(len(stages) - 1)):
        if stages[index].device.kind == stages[index + 1].device.kind:
            stages = _joined(stages, index, index)
    return _placed(trial, "no split", "split", stages)


def without_each_device(trial: Trial) -> Iterator[Trial]:
    """A neighbour of the same kind takes a device's layers, if it has room."""
    stages = trial.setup.plan.target.stages
    for index, stage in enumerate(stages):
        if sum(each.device == stage.device for each in stages) == 1:
            name = stage.device.name
            near = (i for i in (index - 1, index + 1) if i in range(len(stages)))
            alike = (i for i in near if stages[i].device.kind == stage.device.kind)
            trials = (
                _placed(trial, f"without {name}", f"device {name}", _joined(stages, min(i, index), i)) for i in alike
            )
            if found := next(filter(None, trials), None):
                yield found


SPEED: list[Variation] = [
    without_drafts,
    with_short_drafts,
    without_graphs,
    unsplit,
    with_short_chunks,
    without_expert_cache,
    without_streaming,
    with_experts_on_cpu,
    without_prompt_cache,
]


def plainest(trial: Trial) -> Trial:
    return replace(reduce(lambda so_far, vary: vary(so_far) or so_far, SPEED, trial), name="plain", setting="")


def calmer(trial: Trial) -> Iterator[Trial]:
    """Changes of the text that may mend tool calls."""
    request, plan, half = trial.job.request, trial.setup.plan, (CACHE_TYPES["f16"],) * 2
    no_penalties = {"repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "dry_multiplier": 0}
    for name, changes, flags in (
        ("temperature 0", {"temperature": 0}, {"--temp": 0}),
        ("no penalties", no_penalties, {f"--{key.replace('_', '-')}": value for key, value in no_penalties.items()}),
    ):
        if (sampling := replace(request.sampling, **changes)) != request.sampling:  # type: ignore[arg-type]
            yield _varied(trial, name, name, flags, request=replace(request, sampling=sampling))
    if any(kind.is_coarser_than_f16 for kind in plan.target.settings.cache_types):
        context = min(plan.target.settings.context, len(request.prompt) + (request.max_tokens or 1 << 30))
        plan = plan.with_settings(cache_types=half, context=context)
        yield _varied(trial, "an f16 cache", "an f16 cache", dict.fromkeys(CACHE_FLAGS), plan)
