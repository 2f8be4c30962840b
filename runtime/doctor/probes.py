"""Runs that look inside a model. Each is called in a worker of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.doctor.trace import Trace
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.open_backends import open_backends
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.sampling import Sampling
from longdraft.runtime.worker.job import Job, Setup
from longdraft.runtime.worker.loaded_models import LoadedModels


def traced_job(setup: Setup, job: Job, positions: int) -> Trace:
    """The bits of the first positions. The target must have no graphs."""
    trace, loaded = Trace(positions, exact=True), LoadedModels()
    list(loaded.load(setup, trace.watch))
    loaded.runner.pipeline = lambda steps: map(loaded.runner.step, steps)  # type: ignore[method-assign]
    list(loaded.generate(job))
    return trace


class Scores(NamedTuple):
    logits: NDArray[np.float32]
    picks: list[int]
    trace: Trace

    def has_bits_of(self, other: "Scores") -> bool:
        return self.logits.tobytes() == other.logits.tobytes() and self.picks == other.picks


def scores(
    placed: ModelPlan,
    threads: int | None,
    ids: list[int],
    count: int,
    traced: Literal["values", "bits"] | None = "values",
    scored_per_step: int = MAX_SPAN_ROWS,
    backends: Mapping[Device, Backend] | None = None,
) -> Scores:
    """The logits after each of the last `count` ids, and what the sampler makes of them.

    A trace needs steps that run op by op. So the steps are captured only if nothing is traced.
    """
    placed = replace(placed, settings=replace(placed.settings, graphs=not traced))
    trace = Trace(len(ids), exact=traced == "bits")
    runner = ModelRunner(placed, backends or open_backends(Plan(placed), threads), trace.watch if traced else None)
    runner.sampler.set(0, Sampling(1, repeat_penalty=1.3, presence_penalty=0.5).packed(runner.vocabulary))
    position, unscored, logits, picks = 0, len(ids) - count, [], list[int]()
    while position < len(ids):
        end = min(position + runner.chunk, unscored) if position < unscored else position + scored_per_step
        rows = Rows.committed(position, ids[position:end], len(ids[position:end]) * (position >= unscored), ids)
        (outcome,) = runner.step([rows])  # logits that are not finite get no pick, and the trace shows their cause
        picks += [pick.token for pick in outcome.picks]
        logits.append(runner.sampler.logits[: rows.scored].cpu().numpy().copy())
        position = rows.end
    return Scores(np.concatenate(logits), picks, trace)


class Distance(NamedTuple):
    median_kl: float
    mean_kl: float
    top_agreement: float


def distance(got: Scores, exact: Scores) -> Distance:
    mine, theirs = (torch.from_numpy(each.logits).double().log_softmax(1) for each in (got, exact))
    divergences = (theirs.exp() * (theirs - mine)).sum(1).clamp(min=0).nan_to_num(1e9)
    same = mine.argmax(1) == theirs.argmax(1)
    return Distance(float(divergences.median()), float(divergences.mean()), float(same.double().mean()))
