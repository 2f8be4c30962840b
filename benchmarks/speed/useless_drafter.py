"""What `--spec-type auto` loses with a drafter that is sure of itself and never right.

python -m benchmarks.speed.useless_drafter MODEL.gguf DRAFTER.gguf

A copy of the drafter gets its embedding shuffled. N-grams are off, so that they cannot hide the loss.
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from benchmarks.common.drafted_model import load_with_drafter, seeded_request
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.bench.drafts import measure_drafts, settings_of
from longdraft.runtime.bench.figures import shown
from longdraft.runtime.bench.prompts import PROMPTS
from longdraft.runtime.chat.chat_input import ChatInput


def main(model: Path, drafter: Path, tokens: int = 128, rounds: int = 15) -> None:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copy(drafter, folder))
        table = ModelFile.open(copy).tensors["token_embd.weight"]
        rows = np.memmap(copy, np.uint8, "r+", table.offset, (table.rows, table.row_bytes))
        rows[:] = np.random.default_rng(0).permutation(rows)
        engine, loaded = load_with_drafter(model, copy)
    question = ChatInput([{"role": "user", "content": PROMPTS["prose"]}])
    request = seeded_request(engine, question, tokens)
    plain, *_, tuned = settings_of(engine.drafts)
    settings = [plain, tuned._replace(drafting=replace(tuned.drafting, ngram=0))]
    _, row = measure_drafts(loaded, {"prose": request}, settings, rounds, 0)
    print(f"{shown(row['speed_up'], 3)} of plain speed, at {row['accepted_length']:.2f} tokens a step")


if __name__ == "__main__":
    typer.run(main)
