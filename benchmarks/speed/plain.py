"""Speed with no drafts, as a ratio to llama.cpp on the same file and threads.

    python -m benchmarks.speed.plain --llama-bench PATH MODEL.gguf...

They take turns, so that a noisy machine slows all alike. Our times cover sampling, for every row of a step;
llama-bench leaves sampling out, and makes logits for the last row alone.
"""

import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.common.runners import load
from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.bench.figures import figure, shown
from longdraft.runtime.bench.peer import peer_turns, running
from longdraft.runtime.bench.timing import StepTimer
from longdraft.runtime.generation.events import Finished, Stats
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler, run_alone
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.request import Request
from longdraft.runtime.sampling import Sampling


class Subject(NamedTuple):
    model: Path
    cache: str


_Speeds = defaultdict[tuple[Subject, str], list[float]]


class Work(NamedTuple):
    prompt: int
    rows: int
    decode: int
    depth: int

    def names(self) -> list[str]:
        where = f" at depth {self.depth:,}" * bool(self.depth)
        names = f"reading {self.prompt:,} tokens", f"a step of {self.rows} rows", f"decoding{where}"
        return [name for name, count in zip(names, self, strict=False) if count]


def _generate(scheduler: Scheduler, prompt_tokens: int, new_tokens: int) -> Stats:
    runner = scheduler.runner
    prompt = random.Random(0).choices(range(runner.vocabulary), k=prompt_tokens)
    generation = Generation(Request(prompt, Sampling(seed=0), new_tokens), runner.context, lambda _: b"")
    *_, finished = run_alone(scheduler, RequestState(generation))
    assert isinstance(finished, Finished)
    return finished.stats


def _ours(scheduler: Scheduler, work: Work) -> Iterator[float]:
    """Tokens per second. The pool keeps the depth from round to round."""
    if work.prompt:
        scheduler.forget()
        yield work.prompt / _generate(scheduler, work.prompt, 1).prompt_seconds
    if work.rows:
        scheduler.forget()
        yield work.rows / StepTimer(scheduler.runner).stepping(0, work.rows, 3)
    yield work.decode / _generate(scheduler, work.depth or 1, work.decode + 1).generate_seconds


def main(
    models: list[Path],
    llama_bench: Annotated[Path | None, typer.Option(help="From a build with GGML_NATIVE=ON.")] = None,
    peer_flags: Annotated[str, typer.Option(help="More flags for it.")] = "",
    backend: str = "auto",
    cache: Annotated[str, typer.Option(help="Our cache types, with commas between. They take turns too.")] = "f16",
    mmap: bool = True,
    threads: int = default_threads(),
    prompt: int = 512,
    rows: Annotated[int, typer.Option(help="Also time a step that verifies this many.", max=MAX_SPAN_ROWS)] = 0,
    decode: Annotated[int, typer.Option(min=1)] = 128,
    depth: Annotated[int, typer.Option(help="Time only decoding, after this many tokens.")] = 0,
    busy: Annotated[bool, typer.Option(help="Keep one core busy with another process.")] = False,
    rounds: int = 3,
) -> None:
    work = Work(0, 0, decode, depth) if depth else Work(prompt, rows, decode, 0)
    subjects = [Subject(model, name) for model in models for name in cache.split(",")]
    schedulers = {}
    for subject in subjects:
        cache_types = (CACHE_TYPES[subject.cache],) * 2
        # Hybrid models, sliding windows and turbo caches can reuse the prefilled prompt only from snapshots.
        settings = EngineSettings(sum(work) + MAX_SPAN_ROWS, cache_types=cache_types, snapshots=2 if depth else 0)
        schedulers[subject] = Scheduler(load(subject.model, settings, backend, threads, mmap))
    for scheduler in schedulers.values():
        _generate(scheduler, depth or min(prompt, scheduler.runner.chunk) or 1, 2)  # llama-bench warms up too
    turns, ours = [subject.model for subject in subjects] * rounds, _Speeds(list)
    peers: dict[str, Iterator[list[float]]] = {}
    if llama_bench:
        peers["llama.cpp"] = peer_turns(llama_bench, turns, work[:2], decode, depth, "-t", threads, *peer_flags.split())
    theirs = {peer: _Speeds(list) for peer in peers}
    with ExitStack() as held:
        if busy:
            held.enter_context(running(sys.executable, "-c", "while True: pass"))
        for subject in subjects * rounds:
            sides = [(theirs[peer], next(its_turns)) for peer, its_turns in peers.items()]
            for side, speeds in (*sides, (ours, list(_ours(schedulers[subject], work)))):
                for name, speed in zip(work.names(), speeds, strict=True):
                    side[subject, name].append(speed)
    heads = ["model", "work", "longdraft, tokens/s", *(f"{peer}, tokens/s | ratio (range)" for peer in peers)]
    print(f"| {' | '.join(heads)} |\n|{'---|' * (3 + 2 * len(peers))}")
    for (subject, name), speeds in ours.items():
        cells = [f"{subject.model.stem}, {subject.cache} cache", name, f"{statistics.median(speeds):.1f}"]
        for others in (side[subject, name] for side in theirs.values()):
            ratio = figure(a / b for a, b in zip(speeds, others, strict=True))
            cells += [f"{statistics.median(others):.1f}", shown(ratio, 2)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
