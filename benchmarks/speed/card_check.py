"""Times the check that a card must pass at its first start. Prints a line of JSON for each model.

    python -m benchmarks.speed.card_check [--backend cpu] [NAME...]

The names are those of `longdraft bench --synthetic`. Each check runs twice. The first pass may compile kernels, so the
second gives the time beyond compiling. With `--backend cpu`, the CPU's kernels stand in for a card's.
"""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.doctor.cases import Cases, cases_for
from longdraft.runtime.doctor.kernels import check_kernels
from longdraft.runtime.models.model import Model
from longdraft.runtime.models.synthetic.synthetic import REAL, write_model
from longdraft.runtime.planning.machines import this_machine
from longdraft.runtime.planning.settings import EngineSettings


def cases_of(name: str) -> Cases:
    """The checks follow from a model's family, head size and weight types, so a cut-down one has the same."""
    sizes, matrix_type = REAL[name]
    sizes = replace(sizes, layers=max(sizes.interval, 4), experts=max(sizes.used, 4), vocabulary=512, mtp=False)
    with tempfile.TemporaryDirectory() as folder:
        model = Model.read(ModelFile.open(write_model(Path(folder, "model.gguf"), sizes, matrix_type)))
        return cases_for(model, EngineSettings(1).cache_types)


def main(names: Annotated[list[str] | None, typer.Argument()] = None, backend: str = "cuda") -> None:
    machine = this_machine(backend, print)
    device, has_failed = (*machine.gpus, machine.cpu)[0], False
    for name in names or ["llama-2-7b", "qwen3.6-35b-a3b"]:
        cases, seconds = cases_of(name), []
        for _ in range(2):
            started = time.perf_counter()
            faults = {check: fault for check, case in cases.items() if (fault := check_kernels(device, None, case))}
            seconds.append(round(time.perf_counter() - started, 1))
        row = {"checked_for": name, "checks": len(cases), "first_seconds": seconds[0], "later_seconds": seconds[1]}
        print(json.dumps(row | {"faults": faults}), flush=True)
        has_failed |= bool(faults)
    raise typer.Exit(int(has_failed))


if __name__ == "__main__":
    typer.run(main)
