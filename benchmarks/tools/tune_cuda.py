"""Times the tile settings on the first card, and writes the best to the table that the back end reads.

    python -m benchmarks.tools.tune_cuda [MODEL.gguf]

With no model, it makes eight layers of Llama-2-7B in Q4_0. One setting is varied at a time. The table serves every
model, so a faster value must also fit, and keep every bit, on tiny models of every weight type, cache type and op.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from triton.runtime.errors import OutOfResources

from benchmarks.tools import synthetic
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.cuda.backend import CudaBackend
from longdraft.runtime.backends.cuda.device import Card
from longdraft.runtime.backends.cuda.tiles import MAX_PREFILL_BATCHES, TABLE, Tuned
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.bench.timing import StepTimer
from longdraft.runtime.doctor.cases import EVERY_CASE, EXPERT_CASES
from longdraft.runtime.doctor.kernels import placed_on
from longdraft.runtime.doctor.probes import scores
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage

# The values of each setting, and the work that judges them.
CHOICES: dict[str, tuple[tuple[Any, ...], str]] = {
    "dependent_launch": ((False, True), "step"),
    "step_stages": ((2, 3, 4, 5, 7), "step"),
    "attention_stages": ((2, 3, 4), "step"),
    "prompt_batches": ((2, 4, MAX_PREFILL_BATCHES), "prompt"),
    "prompt_stages": ((2, 3, 4), "prompt"),
}
_CLEAR_GAIN = 0.99
CASES = {name: case for name, case in EVERY_CASE.items() if case} | EXPERT_CASES


class Trial(NamedTuple):
    step: float  # seconds
    prompt: float
    logits: bytes


def try_on(card: Card, model: Model, tuned: Tuned, prompt: int = 1024, steps: int = 50, rounds: int = 3) -> Trial:
    device = Device(str(card.device), "cuda", 0)
    placed = ModelPlan(model, EngineSettings(prompt + steps + 1), (Stage(device, model.all_units),))
    timer = StepTimer(runner := ModelRunner(placed, {device: CudaBackend(card, tuned)}))
    reading = min(timer.reading(prompt) for _ in range(rounds))
    stepping = min(timer.stepping(prompt, 1, steps) for _ in range(rounds))
    return Trial(stepping, reading, runner.sampler.logits[0].cpu().numpy().tobytes())


def first_change(card: Card, tuned: Tuned) -> str | None:
    """The name of the first kernel check in which these settings give other bits than the default ones."""
    device = Device(str(card.device), "cuda", 0)
    for name, case in CASES.items():
        with placed_on(device, case) as (placed, ids):
            usual, changed = (
                scores(placed, None, ids, MAX_SPAN_ROWS, "bits", backends={device: CudaBackend(card, each)})
                for each in (Tuned(), tuned)
            )
        if usual.trace.first_difference(changed.trace):
            return name
    return None


def search(tuned: Tuned, trial_of: Callable[[Tuned], Trial], change_in: Callable[[Tuned], str | None]) -> Tuned:
    best = trial_of(tuned)
    for name, (values, work) in CHOICES.items():
        for value in sorted(set(values) - {getattr(tuned, name)}):
            candidate = replace(tuned, **{name: value})
            try:
                trial = trial_of(candidate)
                share = getattr(trial, work) / getattr(best, work)
                print(f"{name} {value}: {share:.3f} of the best {work}")
                if share >= _CLEAR_GAIN:
                    continue
                change = "the timed model" if trial.logits != best.logits else change_in(candidate)
            except OutOfResources:
                print(f"{name} {value}: does not fit")
                continue
            if change:
                print(f"{name} {value}: changes the bits of {change}")
            else:
                tuned, best = candidate, trial
    return tuned


def main(model: Annotated[Path | None, typer.Argument()] = None) -> None:
    card = Card()
    with tempfile.TemporaryDirectory() as folder:
        if not model:
            synthetic.main("llama-2-7b", model := Path(folder, "model.gguf"), layers=8)
        trial_of = partial(try_on, card, Model.read(ModelFile.open(model)))
        tuned = search(Tuned.of(card.capability), trial_of, partial(first_change, card))
    entry = {str(card.capability): {"timed_on": card.name, "settings": asdict(tuned)}}
    TABLE.write_text(json.dumps(json.loads(TABLE.read_bytes()) | entry, indent=2) + "\n")
    print(f"{TABLE} now has {json.dumps(entry)}")


if __name__ == "__main__":
    typer.run(main)
