"""The decoding speed of `longdraft run`, as a ratio to another checkout's or to that without some flags.

    python -m benchmarks.two_runs --checkout OLD -- -m MODEL -p TEXT -n 200
    python -m benchmarks.two_runs --with-flags "-md DRAFTER" -- -m MODEL -p TEXT -n 600

The two take turns, and must give the same tokens. Give files by their absolute paths.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from longdraft.runtime.bench.figures import figure, shown

_HERE = Path(__file__).parent.parent


def _run(checkout: Path, flags: list[str]) -> tuple[list[int], float]:
    command = [sys.executable, "-m", "longdraft", "run", *flags, "--seed", "1", "--ignore-eos", "--json"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    return result["tokens"], result["stats"]["generate_seconds"]


def main(
    flags: list[str],
    checkout: Annotated[Path, typer.Option(help="Of the baseline.")] = _HERE,
    with_flags: Annotated[str, typer.Option(help="Flags that the baseline does not get.")] = "",
    rounds: int = 5,
) -> None:
    ratios = []
    for _ in range(rounds):
        expected, baseline_seconds = _run(checkout, flags)
        tokens, seconds = _run(_HERE, flags + with_flags.split())
        if tokens != expected:
            sys.exit("The two runs gave different tokens.")
        ratios.append(baseline_seconds / seconds)
    print(f"{shown(figure(ratios), 3)} of the baseline's speed")


if __name__ == "__main__":
    typer.run(main)
