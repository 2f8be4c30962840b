"""A trial runs the prompt under one set of settings, in a process of its own, once for each seed."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation.events import Finished, Stats
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.worker.executor import Executor
from longdraft.runtime.worker.job import Job, Setup
from longdraft.runtime.worker.transport import Hang

# Each kind of faulty tool call, and its name in the text report.
CALL_FAULTS = {"malformed": "malformed call", "unknown_name": "unknown tool name", "schema": "schema violation"}
FAILURES = {"differs": "produced different text", "crashed": "crashed", "hung": "hung"}  # likewise, for a run's verdict
MOST_KL = 0.05  # A greater median KL divergence from the reference is a fault.
_LABELS = {"plain": "baseline", "as given": "your flags", "drafts of 1": "draft length 1"}


@dataclass(frozen=True)
class Trial:
    name: str
    setup: Setup
    job: Job
    parsing: ParseSettings
    setting: str = ""  # the one that it changes
    flags: dict[str, Any] = field(default_factory=dict)  # that make the change. None removes a flag.

    @property
    def label(self) -> str:
        """What the text report calls this trial. --json uses `name`."""
        return _LABELS.get(self.name, self.name)

    def seeded(self, seed: int) -> Job:
        request = self.job.request
        return replace(self.job, request=replace(request, sampling=replace(request.sampling, seed=seed)), is_fresh=True)


@dataclass
class Run:
    seed: int
    tokens: list[int] = field(default_factory=list)
    stats: Stats | None = None
    error: str = ""
    verdict: str = "same"  # as the plain run, or: differs, crashed, hung
    calls: Counter[str] = field(default_factory=Counter)  # the faults of its tool calls, by kind


@dataclass(frozen=True)
class Result:
    trial: Trial
    runs: list[Run]
    is_compared: bool = False  # whether each run had a finished plain run to be compared with

    @property
    def faulty(self) -> list[Run]:
        return [run for run in self.runs if run.verdict != "same"]

    @property
    def calls(self) -> Counter[str]:
        return sum((run.calls for run in self.runs), Counter[str]())

    def count(self, verdict: str) -> int:
        return sum(run.verdict == verdict for run in self.runs)

    def total(self, figure: str) -> Any:
        return sum(getattr(run.stats, figure) for run in self.runs if run.stats)

    @property
    def speed(self) -> float:
        """Tokens per second, after the prompt."""
        return sum(len(run.tokens[1:]) for run in self.runs if run.stats) / (self.total("generate_seconds") or 1)


def run_trial(trial: Trial, seeds: list[int], patience: float, plain: Result | None = None) -> Result:
    with closing(Executor(recovers=False, patience=patience)) as executor:
        runs = [_run(executor, trial, seed) for seed in seeds]
    for run, expected in zip(runs, plain.runs if plain else (), strict=False):
        if not (run.error or expected.error) and run.tokens != expected.tokens:
            run.verdict = "differs"
    return Result(trial, runs, is_compared=plain is not None and not plain.faulty)


def _run(executor: Executor, trial: Trial, seed: int) -> Run:
    job, run = trial.seeded(seed), Run(seed)
    reply = ReplyCollector(replace(job.request, logprobs=None), trial.parsing, bytes)
    reply.on_stop = executor.stop_all
    try:
        for event in executor.events(trial.setup, job):
            if isinstance(event, Finished):
                run.stats = event.stats
            # A call that -n cut off is not the model's fault, so it is left open.
            if not (isinstance(event, Finished) and event.reason in ("length", "context")):
                reply.take(event)
    except RunFailure as error:
        run.error, run.verdict = str(error), "hung" if isinstance(error, Hang) else "crashed"
    run.tokens = reply.ids
    run.calls.update(fault["kind"] for fault in reply.fields()["tool_call_errors"])
    return run
