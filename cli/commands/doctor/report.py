"""Shows the doctor's findings as text for a person."""

from collections import Counter
from typing import Any

from longdraft.cli.terminal.tables import captioned_table, table
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.doctor.findings import Findings, compared_with
from longdraft.runtime.doctor.trials import CALL_FAULTS, FAILURES, MOST_KL, Result
from longdraft.runtime.wording import counted

_KERNELS_CAPTION = (
    "Each kernel check runs a small test on the device, and compares every op with the reference back end "
    "(PyTorch in float32)."
)
_TRIALS_CAPTION = (
    "Each trial generates a reply to the same prompt. The baseline turns off drafts, graph capture and the prompt "
    f"cache, uses -ub {MAX_SPAN_ROWS} at most, and avoids a split over devices if it can. "
    "These speed settings must not change the text."
)
_NUMBERS_CAPTION = (
    "The KL divergence shows how far the next-token probabilities are from a more exact computation. "
    f"0 means identical, and a median over the tokens above {MOST_KL} is a fault."
)


def as_text(findings: Findings) -> str:
    sections = [
        ", ".join(f"{name} {version}" for name, version in findings.versions.items()),
        table([{"device": each["name"], "description": each["description"]} for each in findings.devices]),
        captioned_table(_KERNELS_CAPTION, _kernel_rows(findings.kernels)),
        captioned_table(_TRIALS_CAPTION, list(map(_trial_row, findings.results))),
        captioned_table(_NUMBERS_CAPTION, list(map(_number_row, findings.numbers))),
        _difference(findings),
        _departures(findings.departures),
        _conclusion(findings),
    ]
    return "\n\n".join(filter(None, sections))


def _kernel_rows(kernels: list[dict[str, Any]]) -> list[dict[str, Any]]:
    counts = Counter(each["device"] for each in kernels)
    failed = Counter(each["device"] for each in kernels if each["fault"])
    return [{"device": name, "kernel checks": count, "failed": failed[name]} for name, count in counts.items()]


def _outcome(result: Result) -> str:
    if not result.faulty:
        return "same text as the baseline" if result.is_compared else "finished"
    runs = len(result.runs)
    if runs == 1:
        return FAILURES[result.runs[0].verdict]
    counts = {words: result.count(verdict) for verdict, words in FAILURES.items()}
    return ", ".join(f"{words} in {count} of {runs} runs" for words, count in counts.items() if count)


def _trial_row(result: Result) -> dict[str, Any]:
    drafted = result.total("drafted")
    row: dict[str, Any] = {
        "trial": result.trial.label,
        "result": _outcome(result),
        "draft tokens accepted": f"{result.total('accepted')} of {drafted}" if drafted else "none drafted",
        "tokens/s": f"{result.speed:.1f}",
    }
    if result.trial.parsing.tools:
        row |= {f"{words}s": result.calls[kind] for kind, words in CALL_FAULTS.items()}
    return row


def _number_row(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "tested": f"{row['setting']}: {row['name']}",
        "compared with": compared_with(row["baseline"]),
        "median KL": f"{row['median_kl']:.4f}",
        "mean KL": f"{row['mean_kl']:.4f}",
        "same top token": f"{row['top_agreement']:.0%}",
    }


def _difference(findings: Findings) -> str:
    if not (found := findings.first_difference):
        return ""
    if found["index"] == 0:
        lines = [f"With seed {found['seed']}, the replies differ from their first token."]
    else:
        lines = [f"With seed {found['seed']}, the replies differ after {counted(found['index'], 'token')}."]
        lines.append(f"  shared text  {found['before']!r}")
    lines += [f"  baseline     {found['plain']!r}", f"  your flags   {found['given']!r}", findings.trace_text]
    return "\n".join(lines)


def _departures(departures: list[str]) -> str:
    caption = "These settings differ from the model's own. If the text is poor, try it without them:"
    return "\n  ".join([caption, *departures]) if departures else ""


def _conclusion(findings: Findings) -> str:
    lines = []
    compared = [result for result in findings.results if result.is_compared]
    if compared and not any(result.faulty for result in compared):
        seeds = len(compared[0].runs)
        extent = "token for token" if seeds == 1 else f"token for token, with each of {seeds} seeds"
        lines.append(f"Your flags produced the same text as the baseline, {extent}.")
    if findings.verification and findings.verification["first_difference"] is None:
        lines.append(f"The model gives the saved run's {counted(findings.verification['tokens'], 'token')}.")
    lines += [f"Warning: {warning.text}" for warning in findings.warnings]
    fault_lines = [line for fault in findings.faults for line in fault.text.splitlines()]
    lines += [f"Fault: {line}" for line in fault_lines[:1]]
    lines += [f"       {line}" for line in fault_lines[1:]]
    if not findings.faults:
        lines.append("No fault was found.")
    elif findings.clean_command:
        lines.append(f"This is the fastest command that avoided the fault:\n  {findings.clean_command}")
    return "\n".join(lines)
