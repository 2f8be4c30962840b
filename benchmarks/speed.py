"""Prompt and decoding speed, as a ratio to llama.cpp on the same file and threads.

    python -m benchmarks.speed --llama-bench PATH MODEL.gguf...

The two take turns, so that a noisy machine slows both alike. Our times cover whole steps of the real loop, sampling
included; llama-bench leaves sampling out.
"""

import random
import statistics
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.engines import load
from cli.bench.peer import peer_speeds
from runtime.backends.cpu.backend import default_threads
from runtime.execution.engine import Engine
from runtime.execution.footprint import EngineSettings
from runtime.execution.sequence import Sequence
from runtime.generation.events import Finished, Stats
from runtime.generation.loop import Generation
from runtime.generation.request import Request
from runtime.generation.sampling import Sampling


def _generate(engine: Engine, prompt_tokens: int, new_tokens: int) -> Stats:
    prompt = random.Random(0).choices(range(engine.vocabulary), k=prompt_tokens)
    *_, finished = Generation(Sequence(engine), Request(prompt, Sampling(seed=0), new_tokens), lambda _: b"").events()
    assert isinstance(finished, Finished)
    return finished.stats


def _ours(engine: Engine, prompt: int, decode: int, depth: int) -> list[float]:
    reading = [prompt / _generate(engine, prompt, 1).prompt_seconds] if prompt else []
    return [*reading, decode / _generate(engine, depth or 1, decode + 1).generate_seconds]


def main(
    models: list[Path],
    llama_bench: Annotated[Path | None, typer.Option(help="From a build with GGML_NATIVE=ON.")] = None,
    backend: str = "auto",
    threads: int = default_threads(),
    prompt: int = 512,
    decode: int = 128,
    depth: Annotated[int, typer.Option(help="Time only decoding, after this many tokens.")] = 0,
    rounds: int = 3,
) -> None:
    prompt *= not depth
    works = [f"reading {prompt} tokens"] * bool(prompt) + [f"decoding {decode} tokens at depth {depth}"]
    print("| model | work | longdraft, tokens/s | llama.cpp, tokens/s | ratio (range) |\n|---|---|---|---|---|")
    for model in models:
        engine = load(model, EngineSettings(prompt + depth + decode + 2), backend, threads)
        _generate(engine, prompt or 1, 2)  # llama-bench warms up too
        ours, theirs = [], []
        for _ in range(rounds):
            ours.append(_ours(engine, prompt, decode, depth))
            if llama_bench:
                theirs.append(peer_speeds(llama_bench, model, prompt, decode, depth, "-t", threads))
        for index, work in enumerate(works):
            cells = [model.stem, work, f"{statistics.median(speeds[index] for speeds in ours):.1f}"]
            if theirs:
                ratios = [a[index] / b[index] for a, b in zip(ours, theirs, strict=True)]
                cells.append(f"{statistics.median(speeds[index] for speeds in theirs):.1f}")
                cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
