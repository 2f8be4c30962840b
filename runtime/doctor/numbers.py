"""Compares the settings that rightly change the numbers with the reference."""

from contextlib import closing
from dataclasses import replace

from longdraft.runtime.backends.cache_types import CACHE_TYPES, CacheType
from longdraft.runtime.backends.sizes import ATTENTION_PART, round_up
from longdraft.runtime.doctor.findings import Findings, compared_with
from longdraft.runtime.doctor.probes import Scores, distance, scores
from longdraft.runtime.doctor.trials import MOST_KL, Trial
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.limits import free_host_memory
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage
from longdraft.runtime.worker.executor import Executor

_POSITIONS, _SCORED = 512, 64
_WRONG_OP = 0.15  # the rise in relative error that marks an op
_FLOATS = (CACHE_TYPES["f32"],) * 2


def compare_numbers(findings: Findings, plain: Trial, reply: list[int], patience: float) -> None:
    ids, target = (plain.job.request.prompt + reply)[:_POSITIONS], plain.setup.plan.target

    def placed(types: tuple[CacheType, CacheType], device: Device | None = None) -> ModelPlan:
        settings = EngineSettings(round_up(len(ids), ATTENTION_PART), 64, cache_types=types)
        settings = replace(
            settings, map_limit=target.settings.map_limit, experts_on_disk=target.settings.experts_on_disk
        )
        return replace(
            target, settings=settings, stages=(Stage(device, target.model.all_units),) if device else target.stages
        )

    def scored(what: ModelPlan) -> Scores:
        with closing(Executor(recovers=False, patience=10 * patience)) as executor:
            return executor.apply(scores, what, plain.setup.threads, ids, min(len(ids), _SCORED))

    given, free = target.settings.cache_types, free_host_memory()
    unrounded = (CACHE_TYPES["f16"],) * 2 if any(kind.is_coarser_than_f16 for kind in given) else given
    baselines = {
        "the reference": placed(_FLOATS, Device("CPU", "reference", free * 3 // 4)),
        "the CPU": placed(_FLOATS, Device("CPU", "cpu", free)),
        "an f32 cache": placed(_FLOATS),
    }
    baseline = next((name for name, each in baselines.items() if Plan(each).fits()), "an f32 cache")
    if baseline != "the reference":
        advice = "Run `longdraft doctor` with no model to check the kernels."
        findings.warn(
            f"The reference does not fit in memory, so the baseline is {baseline}. {advice}",
            "The model does not fit in memory on the reference back end, "
            f"so the KL divergence is measured against {compared_with(baseline)}. {advice}",
        )
    kinds = " and ".join(dict.fromkeys(device.kind for device in target.devices))
    subjects = {unrounded: ("back end", kinds)}
    subjects.setdefault(given, ("cache type", "-ctk {} -ctv {}".format(*given)))
    try:
        exact = scored(baselines[baseline])
        for types, (setting, name) in subjects.items():
            apart = distance(got := scored(placed(types)), exact)
            findings.numbers.append({"setting": setting, "name": name, "baseline": baseline} | apart._asdict())
            if apart.median_kl > MOST_KL:
                far = f"the {setting} ({name}) is far from {baseline}: the median KL is {apart.median_kl:.3f}"
                advice = _culprit(got, exact) if setting == "back end" else "Use q8_0 or f16."
                findings.blame(
                    setting,
                    f"{far}. {advice}",
                    f"The {setting} ({name}) is inaccurate.\nIts median KL divergence from {compared_with(baseline)} "
                    f"is {apart.median_kl:.3f}, and the limit is {MOST_KL}.\n{advice}",
                )
                break
    except RunFailure as error:
        findings.blame(
            "back end",
            f"the comparison with {baseline} failed: {error}",
            f"The comparison with {compared_with(baseline)} failed: {error}",
        )


def _culprit(got: Scores, exact: Scores) -> str:
    highest = 0.0
    for place, error in got.trace.errors(exact.trace).items():
        if error > highest + _WRONG_OP:
            return f"The first op that is far off is {place}, by {error:.0%}."
        highest = max(highest, error)
    return "No one op is far off."
