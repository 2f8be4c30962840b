"""The flags that make a batch an experiment, and the report of its accuracy."""

import csv
import math
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from longdraft.cli.flags.fields import flag, spellings
from longdraft.cli.flags.given import ALL_COLUMNS
from longdraft.cli.flags.groups import PromptFlags, SamplingFlags, StopFlags
from longdraft.cli.flags.parsing import Typed
from longdraft.cli.flags.request import field_of_flag
from longdraft.cli.terminal.plots import check_plot
from longdraft.cli.terminal.tables import table
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.batch.items import KeptColumns, SweepPoint
from longdraft.runtime.batch.scores import Score

MAX_POINTS = 1024

_SWEEPABLE = [*fields(StopFlags), *fields(SamplingFlags)]
_SWEEPABLE += [each for each in fields(PromptFlags) if each.name in ("reasoning", "effort")]


@dataclass(frozen=True)
class ExperimentFlags:
    sweeps: Annotated[
        list[str] | None,
        flag("--sweep", "Answer each line once for each value of a flag. Repeatable.", value="FLAG=VALUE,..."),
    ] = None
    kept_columns: Annotated[
        list[str] | None,
        flag(
            "--keep-columns",
            "Copy these columns to the results. With no names, all that have no effect.",
            value="COLUMN,...",
        ),
    ] = None
    expect: Annotated[
        str | None, flag("--expect", "Print the accuracy against the answers in this column.", value="COLUMN")
    ] = None
    plot: Annotated[
        Path | None, flag("--plot", "Plot accuracy against thought tokens in a .png, .svg or .pdf file.", value="FILE")
    ] = None
    extend: Annotated[bool, flag("--extend", "Go on with finished results if -n or --samples is now larger.")] = False

    def check(self) -> None:
        if self.plot and not self.expect:
            raise BadInput("--plot draws the accuracy, so it needs --expect COLUMN.")
        check_plot(self.plot)

    def columns(self) -> KeptColumns:
        names = [name.strip() for listed in self.kept_columns or () for name in listed.split(",")]
        named = [name for name in (*names, self.expect) if name and name != ALL_COLUMNS]
        return KeptColumns(tuple(named), ALL_COLUMNS in names)

    def sweep(self, typed: Typed) -> list[SweepPoint]:
        """Every combination of the flags' values."""
        axes = [_axis(text, typed) for text in self.sweeps or ()]
        if len({name for axis in axes for name in axis[0].fields}) < sum(bool(axis[0].fields) for axis in axes):
            raise BadInput("--sweep names one flag twice. List all its values after one --sweep.")
        if math.prod(map(len, axes)) > MAX_POINTS:
            raise BadInput(f"--sweep gives more than {MAX_POINTS:,} combinations, which is the limit.")
        return [
            SweepPoint(
                number,
                {name: value for part in parts for name, value in part.values.items()},
                {name: value for part in parts for name, value in part.fields.items()},
            )
            for number, parts in enumerate(product(*axes))
        ]


def _axis(text: str, typed: Typed) -> list[SweepPoint]:
    name, _, listed = text.partition("=")
    name = name.strip().lstrip("-").replace("_", "-")
    swept = next((x for x in _SWEEPABLE if name in (each.lstrip("-").partition("/")[0] for each in spellings(x))), None)
    if not swept or not listed.strip():
        raise BadInput(
            f"--sweep {text!r:.80} must name a sampling or stop flag, -rea or --reasoning-effort, and then its values, "
            "as in reasoning-budget=0,256,1024."
        )
    try:
        values = [typed.convert(swept.name, each) for each in next(csv.reader([listed], skipinitialspace=True))]
    except (typer.BadParameter, csv.Error) as error:
        raise BadInput(f"--sweep {text!r:.80} has a value that cannot be used: {error}") from error
    if swept.name == "seed" and -1 in values:
        raise BadInput("--sweep needs fixed seeds, so that a stopped batch can go on. Leave out -1.")
    return [SweepPoint(0, {name: _label(x)}, field_of_flag(swept.name, x)) for x in dict.fromkeys(values)]


def _label(value: Any) -> Any:
    """A flag that can be repeated has its one value in a tuple."""
    return value[0] if isinstance(value, tuple) else value


def _name_of(score: Score) -> str:
    return ", ".join(f"{name}={value}" for name, value in score.sweep.items())


def accuracy_table(scores: list[Score]) -> str:
    return table(
        [
            score.sweep
            | {"results": score.results, "accuracy": f"{score.accuracy:.1%}"}
            | {"thought tokens": f"{score.mean_thought_tokens:.1f}"}
            for score in scores
        ]
    )


def plot_accuracy(scores: list[Score], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    points = sorted((score.mean_thought_tokens, 100 * score.accuracy, _name_of(score)) for score in scores)
    is_one_curve = len(scores[0].sweep) == 1
    axes.plot([x for x, *_ in points], [y for _, y, _ in points], marker="o", linestyle="-" if is_one_curve else "")
    for x, y, name in points:
        axes.annotate(
            name,
            (x, y),
            (0, -14 if y > 50 else 8),
            textcoords="offset points",
            ha="center",
            fontsize=8,
            parse_math=False,
        )
    axes.set(xlabel="thought tokens in a reply, on average", ylabel="accuracy, %", ylim=(-3, 103), xmargin=0.2)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)
