"""Times the tile settings on the first card, and writes the best to the table that the back end reads.

    python -m benchmarks.tune_cuda [MODEL.gguf]

With no model, it makes eight layers of Llama-2-7B in Q4_0. One setting is varied at a time. A value that changes any
bit of the logits is passed over, so tuning changes no text and no stored run.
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

from benchmarks import synthetic
from gguf_loader.model_file import ModelFile
from runtime.backends.cuda.backend import CudaBackend
from runtime.backends.cuda.device import Card
from runtime.backends.cuda.tiles import MAX_PREFILL_BATCHES, TABLE, WIDEST_STEP, Tuned
from runtime.execution.devices import Device
from runtime.execution.engine import Engine
from runtime.execution.plan import ModelPlan
from runtime.execution.settings import EngineSettings
from runtime.execution.stage import Stage
from runtime.models.model import Model
from runtime.runs.timing import StepTimer

# The values of each setting, and the work that judges them.
CHOICES: dict[str, tuple[tuple[Any, ...], str]] = {
    "dependent_launch": ((False, True), "step"),
    "step_columns": ((64, 128, WIDEST_STEP), "step"),
    "step_stages": ((2, 3, 4, 5, 7), "step"),
    "attention_stages": ((2, 3, 4), "step"),
    "prompt_batches": ((2, 4, MAX_PREFILL_BATCHES), "prompt"),
    "prompt_stages": ((2, 3, 4), "prompt"),
}
_CLEAR_GAIN = 0.99


class Trial(NamedTuple):
    step: float  # seconds
    prompt: float
    logits: bytes


def try_on(card: Card, model: Model, tuned: Tuned, prompt: int = 1024, steps: int = 50, rounds: int = 3) -> Trial:
    device = Device(str(card.device), "cuda", 0)
    placed = ModelPlan(model, EngineSettings(prompt + steps + 1), (Stage(device, model.all_units),))
    timer = StepTimer(engine := Engine(placed, {device: CudaBackend(card, tuned)}))
    reading = min(timer.reading(prompt) for _ in range(rounds))
    stepping = min(timer.stepping(prompt, 1, steps) for _ in range(rounds))
    return Trial(stepping, reading, engine.sampler.logits[0].cpu().numpy().tobytes())


def search(tuned: Tuned, trial_of: Callable[[Tuned], Trial]) -> Tuned:
    best = trial_of(tuned)
    for name, (values, work) in CHOICES.items():
        for value in sorted(set(values) - {getattr(tuned, name)}):
            candidate = replace(tuned, **{name: value})
            try:
                trial = trial_of(candidate)
            except OutOfResources:
                print(f"{name} {value}: does not fit")
                continue
            share, is_same = getattr(trial, work) / getattr(best, work), trial.logits == best.logits
            print(f"{name} {value}: {share:.3f} of the best {work}{'' if is_same else ', but the logits differ'}")
            if is_same and share < _CLEAR_GAIN:
                tuned, best = candidate, trial
    return tuned


def main(model: Annotated[Path | None, typer.Argument()] = None) -> None:
    card = Card()
    with tempfile.TemporaryDirectory() as folder:
        if not model:
            synthetic.main("llama-2-7b", model := Path(folder, "model.gguf"), layers=8)
        tuned = search(Tuned.of(card.capability), partial(try_on, card, Model.read(ModelFile.open(model))))
    entry = {str(card.capability): {"timed_on": card.name, "settings": asdict(tuned)}}
    TABLE.write_text(json.dumps(json.loads(TABLE.read_bytes()) | entry, indent=2) + "\n")
    print(f"{TABLE} now has {json.dumps(entry)}")


if __name__ == "__main__":
    typer.run(main)
