"""Runs that look inside a model. Each is called in a worker of its own."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from runtime.backends.sizes import MAX_SPAN_ROWS
from runtime.diagnosis.trace import Trace
from runtime.execution.engine import Engine
from runtime.execution.open_backends import open_backends
from runtime.execution.plan import ModelPlan, Plan
from runtime.execution.rows import Rows
from runtime.runs.job import Job, Setup
from runtime.runs.loaded_models import LoadedModels
from runtime.sampling import Sampling


def traced_job(setup: Setup, job: Job, positions: int) -> Trace:
    """The bits of the first positions. The target must have no graphs."""
    trace, loaded = Trace(positions, exact=True), LoadedModels()
    list(loaded.load(setup, trace.watch))
    loaded.engine.pipeline = lambda steps: map(loaded.engine.step, steps)  # type: ignore[method-assign]
    list(loaded.generate(job))
    return trace


class Scores(NamedTuple):
    logits: NDArray[np.float32]
    picks: list[int]
    trace: Trace


def scores(placed: ModelPlan, threads: int | None, ids: list[int], count: int) -> Scores:
    """The logits after each of the last `count` ids, and what the sampler makes of them."""
    placed, trace = replace(placed, settings=replace(placed.settings, graphs=False)), Trace(len(ids), exact=False)
    engine = Engine(placed, open_backends(Plan(placed), threads), trace.watch)
    engine.sampler.set(0, Sampling(1, repeat_penalty=1.3, presence_penalty=0.5).packed(engine.vocabulary))
    position, unscored, logits, picks = 0, len(ids) - count, [], list[int]()
    while position < len(ids):
        end = min(position + engine.chunk, unscored) if position < unscored else position + MAX_SPAN_ROWS
        rows = Rows.committed(position, ids[position:end], len(ids[position:end]) * (position >= unscored), ids)
        picks += [pick.token for pick in engine.step_alone(rows)]
        logits.append(engine.sampler.logits[: rows.scored].cpu().numpy().copy())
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
