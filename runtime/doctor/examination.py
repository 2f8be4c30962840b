"""Runs a prompt plainly and as given, and then varies one setting at a time until the fault goes."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from longdraft.gguf_loader.progress import say
from longdraft.runtime.doctor import variations
from longdraft.runtime.doctor.findings import Findings
from longdraft.runtime.doctor.trials import CALL_FAULTS, FAILURES, Result, Run, Trial, run_trial
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.request import shared_length
from longdraft.runtime.wording import counted
from longdraft.runtime.worker.executor import Executor

_TOKENS_SHOWN, _SURE_FAULTS = 12, 3


@dataclass
class Examination:
    findings: Findings
    seeds: list[int]
    patience: float
    piece: Callable[[int], bytes]
    command: Callable[[dict[str, Any]], str]  # the command line with these flags changed

    def examine(self, given: Trial, own_template: Trial | None) -> Result:
        """Return the plain run."""
        plain = self._run(variations.plainest(given))
        as_given = self._run(given, plain)
        results = [plain, as_given]
        if plain.faulty:
            results += self._explain_a_plain_failure(as_given, plain)
        elif as_given.faulty:
            results += self._isolate(as_given, plain)
        clean = [as_given] if not as_given.faulty else [result for result in results if not result.faulty]
        mending = self._mend_calls(plain, own_template) if plain.calls else {}
        if clean and mending is not None:
            self.findings.clean_command = self.command(max(clean, key=lambda x: x.speed).trial.flags | mending)
        return plain

    def _run(self, trial: Trial, plain: Result | None = None) -> Result:
        say(f"running the trial: {trial.label}")
        return self.findings.add(run_trial(trial, self.seeds, self.patience, plain))

    def _explain_a_plain_failure(self, given: Result, plain: Result) -> list[Result]:
        results = [self._run(trial) for trial in variations.without_each_device(given.trial)]
        cures = [result.trial for result in results if not result.faulty]
        what = f"{plain.faulty[0].verdict}: {plain.faulty[0].error}"
        self.findings.add_fault(f"even the plain run {what}", f"Even the baseline {what}")
        self._blame(cures, "plain run")
        return results

    def _isolate(self, given: Result, plain: Result) -> list[Result]:
        first = given.faulty[0]
        trials = [*filter(None, (vary(given.trial) for vary in variations.SPEED))]
        results = [self._run(trial, plain) for trial in (*trials, *variations.without_each_device(given.trial))]
        what = "changed the text" if first.verdict == "differs" else f"{first.verdict}: {first.error}"
        failed = f"{len(given.faulty)} of {len(given.runs)} runs failed"
        outcome = f"{first.verdict}: {first.error}" if first.error else f"{FAILURES['differs']} from the baseline."
        subject = "the run" if len(given.runs) == 1 else f"{failed}. The first"
        self.findings.add_fault(f"as given, {failed}. The first {what}", f"With your flags, {subject} {outcome}")
        self._blame((result.trial for result in results if not result.faulty), "several settings")
        if len(given.faulty) < min(_SURE_FAULTS, len(given.runs)):
            self.findings.warn(
                "The fault is rare, so a trial may be clean by chance. Raise --repeat.",
                f"The fault is rare, so a trial may pass by chance. Raise --repeat above {len(given.runs)}.",
            )
        if changed := next((run for run in given.faulty if run.verdict == "differs"), None):
            self._show_the_difference(given.trial, changed, plain.trial, plain.runs[self.seeds.index(changed.seed)])
        return results

    def _blame(self, cures: Iterable[Trial], otherwise: str) -> None:
        before = len(self.findings.at_fault)
        for trial in cures:
            self.findings.blame(
                trial.setting,
                f"the {trial.setting} is involved: the trial '{trial.name}' is clean.",
                f"The fault went away in the trial '{trial.label}'.",
            )
        if len(self.findings.at_fault) == before:
            self.findings.blame(
                otherwise, "no one change of a setting removes it.", "No change of a single setting removed the fault."
            )

    def _show_the_difference(self, given: Trial, run: Run, plain: Trial, expected: Run) -> None:
        index = shared_length(run.tokens, expected.tokens)

        def text(tokens: list[int]) -> str:
            return b"".join(map(self.piece, tokens)).decode(errors="replace")

        after = slice(index, index + _TOKENS_SHOWN)
        found = {"seed": run.seed, "index": index, "before": text(run.tokens[max(index - _TOKENS_SHOWN, 0) : index])}
        found |= {"plain": text(expected.tokens[after]), "given": text(run.tokens[after])}
        self.findings.first_difference = found | self._first_op(given, plain, run.seed, index)

    def _first_op(self, given: Trial, plain: Trial, seed: int, index: int) -> dict[str, Any]:
        from longdraft.runtime.doctor.probes import traced_job  # it imports torch

        say("tracing both runs to find the first op whose output differs")
        traces, positions = [], len(plain.job.request.prompt) + index
        try:
            for trial in (plain, variations.without_graphs(given) or given):
                job = trial.seeded(seed)
                with closing(Executor(recovers=False, patience=self.patience * 10)) as executor:
                    short = replace(job, request=replace(job.request, max_tokens=index + 1 + _TOKENS_SHOWN))
                    traces.append(executor.apply(traced_job, trial.setup, short, positions))
        except RunFailure as error:
            self.findings.trace_text = f"The ops could not be traced: {error}"
            return {"cause": self.findings.trace_text}
        if difference := traces[0].first_difference(traces[1]):
            position, place = difference
            cause = f"The first numbers that differ are at position {position}, from {place}."
            self.findings.trace_text = f"The first op whose output differs is {place}, at token position {position}."
            return {"position": position, "op": place.op, "layer": place.owner, "cause": cause}
        self.findings.trace_text = (
            "With graph capture off, every op gave the same output in both runs. "
            "The cause is graph capture, the sampler, or a fault that is rare."
        )
        return {"cause": "Run one op at a time, no number differs: look to the graphs, the sampler, or a rare fault."}

    def _mend_calls(self, plain: Result, own_template: Trial | None) -> dict[str, Any] | None:
        """Return the flags that make the calls whole, if any do."""
        counts = ", ".join(f"{count} {kind}" for kind, count in plain.calls.items())
        in_words = ", ".join(counted(count, CALL_FAULTS[kind]) for kind, count in plain.calls.items())
        self.findings.add_fault(
            f"the plain run has faulty tool calls too ({counts}), so speed is not their cause.",
            f"Even the baseline made invalid tool calls ({in_words}), so no speed setting causes them.",
        )
        trials = list(variations.calmer(plain.trial))
        if own_template:
            flags = plain.trial.flags | own_template.flags
            job = replace(plain.trial.job, request=own_template.job.request)
            trials.append(replace(own_template, setup=plain.trial.setup, job=job, flags=flags))
        results = [self._run(trial) for trial in trials]
        cures = [result.trial for result in results if not (result.calls or result.faulty)]
        for trial in cures:
            self.findings.blame(
                trial.setting,
                f"the calls are whole with {trial.name}.",
                f"The tool calls were valid with {trial.label}.",
            )
        if not cures:
            self.findings.blame(
                "model",
                "no change of sampling, cache or template makes them whole.",
                "No change of the sampling, the KV cache type or the chat template made the tool calls valid.",
            )
            return None
        return {flag: value for flag, value in cures[0].flags.items() if flag not in plain.trial.flags}
