"""What the doctor has found, as text for a person and as JSON for a bug tracker."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from cli.doctor.trials import CALL_FAULTS, Result
from cli.tables import table


@dataclass
class Findings:
    versions: dict[str, str]
    devices: list[dict[str, Any]] = field(default_factory=list)
    kernels: list[dict[str, Any]] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)
    numbers: list[dict[str, Any]] = field(default_factory=list)
    first_difference: dict[str, Any] | None = None
    at_fault: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    clean_command: str | None = None
    model: dict[str, Any] | None = None

    def add(self, result: Result) -> Result:
        row: dict[str, Any] = {"name": result.trial.name, "runs": len(result.runs)}
        row |= {kind: sum(run.verdict == kind for run in result.runs) for kind in ("differs", "crashed", "hung")}
        row |= {figure: result.total(figure) for figure in ("drafted", "accepted")}
        row |= {"tokens_per_second": result.speed, "errors": sorted({run.error for run in result.faulty} - {""})}
        calls = {kind: result.calls[kind] for kind in CALL_FAULTS}
        self.trials.append(row | ({"tool_call_errors": calls} if result.trial.parsing.tools else {}))
        if (result.trial.job.drafting.ngram or result.trial.job.drafting.model) and not row["drafted"] + len(
            row["errors"]
        ):
            self.warnings.append(f"'{result.trial.name}' drafted nothing, so it proves nothing about drafts.")
        return result

    def blame(self, setting: str, text: str) -> None:
        self.at_fault.append(setting)
        self.faults.append(text)

    def fields(self) -> dict[str, Any]:
        return {"clean": not self.faults} | vars(self)

    def text(self) -> str:
        sections = [", ".join(f"{name} {version}" for name, version in self.versions.items())]
        sections += [table([{"device": x["name"], "is": x["description"]} for x in self.devices])]
        sections += [table(self._kernel_rows()), table(list(map(_trial_row, self.trials)))]
        sections += [table(list(map(_number_row, self.numbers))), _difference(self.first_difference)]
        lines = [
            *(f"Warning: {x}" for x in self.warnings),
            *(f"{'Fault:' if i == 0 else 'Also: '} {x}" for i, x in enumerate(self.faults)),
        ]
        if not self.faults:
            lines.append("No fault was found.")
        elif self.clean_command:
            lines.append(f"The fastest clean command:\n  {self.clean_command}")
        return "\n\n".join(filter(None, [*sections, "\n".join(lines)]))

    def _kernel_rows(self) -> list[dict[str, Any]]:
        counts = Counter(each["device"] for each in self.kernels)
        wrong = Counter(each["device"] for each in self.kernels if each["fault"])
        return [{"kernels on": name, "checks": count, "wrong": wrong[name]} for name, count in counts.items()]


def _trial_row(trial: dict[str, Any]) -> dict[str, Any]:
    verdicts = [f"{kind} in {trial[kind]} of {trial['runs']}" for kind in ("differs", "crashed", "hung") if trial[kind]]
    row = {
        "trial": trial["name"],
        "result": ", ".join(verdicts) or ("bad calls" if any(trial.get("tool_call_errors", {}).values()) else "ok"),
        "accepted": f"{trial['accepted']}/{trial['drafted']}",
    }
    return row | {"tokens/s": f"{trial['tokens_per_second']:.1f}"} | trial.get("tool_call_errors", {})


def _number_row(row: dict[str, Any]) -> dict[str, Any]:
    figures = {"median KL": f"{row['median_kl']:.4f}", "mean KL": f"{row['mean_kl']:.4f}"}
    return {
        "compared": row["name"],
        "with": row["baseline"],
        **figures,
        "same top token": f"{row['top_agreement']:.0%}",
    }


def _difference(found: dict[str, Any] | None) -> str:
    if not found:
        return ""
    lines = [f"With seed {found['seed']}, token {found['index']} of the reply is the first that differs."]
    lines += [
        f"  {name:<9}{found['before']!r} + {found[key]!r}" for name, key in (("plain", "plain"), ("as given", "given"))
    ]
    return "\n".join([*lines, found["cause"]])
