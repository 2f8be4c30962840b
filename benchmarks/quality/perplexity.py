"""Perplexity beside llama.cpp, on the same file, text and cache type.

    python -m benchmarks.quality.perplexity --llama-perplexity PATH --text FILE [--cache TYPE] MODEL.gguf...

It follows llama-perplexity: the text is cut into chunks of 512 tokens, and the second half of each is scored.
"""

import math
import re
import subprocess
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.common.runners import load
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.sampling import Sampling

_CHUNK = 512


def _ours(model: Path, text: str, chunks: int, cache: str) -> float:
    tokenizer = Tokenizer(ModelFile.open(model))
    ids, opening = tokenizer.encode(text), tokenizer.encode("")
    runner = load(model, EngineSettings(_CHUNK, cache_types=(CACHE_TYPES[cache], CACHE_TYPES[cache])))
    runner.sampler.set(0, Sampling(0, temperature=0).packed(runner.vocabulary))
    losses = []
    for start in range(0, chunks * _CHUNK, _CHUNK):
        chunk = opening + ids[start + len(opening) : start + _CHUNK]
        runner.step_alone(Rows.committed(0, chunk[: _CHUNK // 2], 0))
        for position in range(_CHUNK // 2, _CHUNK - 1, MAX_SPAN_ROWS):
            following = chunk[position + 1 :][:MAX_SPAN_ROWS]
            runner.step_alone(Rows.committed(position, chunk[position:][: len(following)], len(following), chunk))
            logits = torch.from_numpy(runner.sampler.logits[: len(following)].cpu().numpy())
            losses += torch.nn.functional.cross_entropy(logits, torch.tensor(following), reduction="none").tolist()
    return math.exp(sum(losses) / len(losses))


def _peer(program: Path, model: Path, text: Path, chunks: int, cache: str) -> float:
    command = [program, "-m", model, "-f", text, "-c", _CHUNK, "--chunks", chunks, "-ctk", cache, "-ctv", cache]
    done = subprocess.run(
        [*map(str, command), "--no-escape", "-t", str(default_threads())], capture_output=True, text=True, check=True
    )
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])


def main(
    models: list[Path],
    text: Annotated[Path, typer.Option()],
    llama_perplexity: Annotated[Path, typer.Option()],
    cache: str = "f16",
    chunks: int = 10,
) -> None:
    for model in models:
        ours = _ours(model, text.read_text("utf-8"), chunks, cache)
        theirs = _peer(llama_perplexity, model, text, chunks, cache)
        print(f"| {model.stem} | {cache} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
