"""What the doctor has found, and its form as JSON for scripts and bug trackers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from longdraft.runtime.doctor.trials import CALL_FAULTS, FAILURES, Result


def compared_with(baseline: str) -> str:
    """The words for a `baseline` of --json."""
    return {"the reference": "the reference back end", "the CPU": "the CPU back end"}.get(baseline, baseline)


class Finding(NamedTuple):
    brief: str  # for --json, where scripts may match it, so its wording is fixed
    text: str  # for the text report


@dataclass
class Findings:
    versions: dict[str, str]
    devices: list[dict[str, Any]] = field(default_factory=list)
    kernels: list[dict[str, Any]] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    numbers: list[dict[str, Any]] = field(default_factory=list)
    first_difference: dict[str, Any] | None = None
    at_fault: list[str] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    clean_command: str | None = None
    model: dict[str, Any] | None = None
    verification: dict[str, Any] | None = None  # of a saved run
    departures: list[str] = field(default_factory=list)  # from the model's own settings
    trace_text: str = ""  # what tracing the ops showed about the first difference

    def add(self, result: Result) -> Result:
        self.results.append(result)
        trial = result.trial
        should_draft = trial.job.drafting.ngram or trial.job.drafting.model
        if should_draft and not result.total("drafted") and not any(run.error for run in result.runs):
            self.warn(
                f"'{trial.name}' drafted nothing, so it proves nothing about drafts.",
                f"The trial '{trial.label}' drafted no tokens, so it did not test drafting.",
            )
        return result

    def warn(self, brief: str, text: str) -> None:
        self.warnings.append(Finding(brief, text))

    def add_fault(self, brief: str, text: str) -> None:
        self.faults.append(Finding(brief, text))

    def blame(self, setting: str, brief: str, text: str) -> None:
        self.at_fault.append(setting)
        self.add_fault(brief, text)

    def fields(self) -> dict[str, Any]:
        return {
            "clean": not self.faults,
            "versions": self.versions,
            "devices": self.devices,
            "kernels": self.kernels,
            "trials": list(map(_trial_fields, self.results)),
            "numbers": self.numbers,
            "first_difference": self.first_difference,
            "at_fault": self.at_fault,
            "faults": [fault.brief for fault in self.faults],
            "warnings": [warning.brief for warning in self.warnings],
            "clean_command": self.clean_command,
            "model": self.model,
            "verification": self.verification,
            "departures": self.departures,
        }


def _trial_fields(result: Result) -> dict[str, Any]:
    row: dict[str, Any] = {"name": result.trial.name, "runs": len(result.runs)}
    row |= {kind: result.count(kind) for kind in FAILURES}
    row |= {figure: result.total(figure) for figure in ("drafted", "accepted")}
    row |= {"tokens_per_second": result.speed, "errors": sorted({run.error for run in result.faulty} - {""})}
    if result.trial.parsing.tools:
        row["tool_call_errors"] = {kind: result.calls[kind] for kind in CALL_FAULTS}
    return row
