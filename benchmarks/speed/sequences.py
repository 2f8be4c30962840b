"""Many sequences at once, with no drafts: their total rate beside llama.cpp's, and what they cost each other.

    python -m benchmarks.speed.sequences --batched-bench PATH MODEL.gguf

The two take turns, so that a noisy machine slows both alike. Our times cover sampling and scheduling;
llama-batched-bench leaves both out. It gives all its sequences the same tokens, so they share their experts.
For a model with experts, use `benchmarks.speed.serving`.
"""

import random
import statistics
import subprocess
import time
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import typer

from benchmarks.common.runners import load
from longdraft.runtime.backends.cpu.pool import Pool
from longdraft.runtime.bench.figures import figure, shown
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.generation.events import Finished, Token
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.request import Request
from longdraft.runtime.sampling import Sampling

_PROMPT, _DECODE = 32, 32  # tokens of each sequence
_SHARED, _LONG = 2000, 4000
_AUTO = DraftSettings(ngram=15, tunes=True)


class Load:
    """Submits random prompts to a scheduler that has forgotten all earlier ones."""

    def __init__(self, scheduler: Scheduler) -> None:
        scheduler.forget()
        self.scheduler = scheduler
        self.requests: list[RequestState] = []
        self._random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(range(self.scheduler.runner.vocabulary), k=length)

    def submit(self, prompt: list[int], count: int, drafting: DraftSettings | None = None) -> None:
        request = Request(prompt, Sampling(seed=len(self.requests)), count)
        self.requests.append(RequestState(Generation(request, self.scheduler.runner.context, lambda _: b""), drafting))
        self.scheduler.submit(len(self.requests) - 1, self.requests[-1])

    def prefill(self) -> None:
        while any(request.needs_prefill for request in self.requests):
            self.scheduler.step()

    def cancel(self) -> None:
        for request_id in range(len(self.requests)):
            self.scheduler.cancel(request_id)
        while self.scheduler.has_work:
            self.scheduler.step()


def _decoding(scheduler: Scheduler, count: int, drafting: DraftSettings | None = None) -> tuple[float, int]:
    """The seconds and the tokens of `_DECODE` steps, in which all the sequences decode."""
    load = Load(scheduler)
    for _ in range(count):
        load.submit(load.prompt(_PROMPT), 1000, drafting)
    load.prefill()
    start = time.perf_counter()
    tokens = sum(isinstance(event, Token) for _ in range(_DECODE) for _, event in scheduler.step())
    seconds = time.perf_counter() - start
    load.cancel()
    return seconds, tokens


def _peer_rate(program: Path, model: Path, count: int, threads: int, flags: str) -> float:
    sizes = "-npp", _PROMPT, "-ntg", _DECODE, "-npl", count, "-c", 256 * count, "-t", threads
    command = [program, "-m", model, *sizes, *flags.split()]
    output = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True, errors="replace")
    names, _, values = [map(str.strip, line.split("|")) for line in output.splitlines() if line.startswith("|")][-3:]
    return float(dict(zip(names, values, strict=True))["S_TG t/s"])


def _host_seconds(scheduler: Scheduler, drafting: DraftSettings | None) -> float:
    """The median time of a step of 16 sequences outside the CPU's kernels."""
    run, step = Pool.run, scheduler.step
    in_kernels, times = 0.0, []

    def timed_kernels(pool: Pool, table: Any) -> None:
        nonlocal in_kernels
        start = time.perf_counter()
        run(pool, table)
        in_kernels += time.perf_counter() - start

    def timed_step() -> Any:
        start = time.perf_counter() - in_kernels
        reports = step()
        if sum(isinstance(event, Token) for _, event in reports) >= 16:
            times.append(time.perf_counter() - in_kernels - start)
        return reports

    with mock.patch.object(Pool, "run", timed_kernels), mock.patch.object(scheduler, "step", timed_step):
        _decoding(scheduler, 16, drafting)
    return statistics.median(times)


def _tokens_read(scheduler: Scheduler) -> int:
    """For 16 prompts that share all but their last 10 tokens."""
    load, read = Load(scheduler), 0
    shared = load.prompt(_SHARED)
    for _ in range(16):
        load.submit(shared + load.prompt(10), 1)
    while scheduler.has_work:
        ends = [event for _, event in scheduler.step() if isinstance(event, Finished)]
        read += sum(_SHARED + 10 - end.stats.reused_tokens for end in ends)
    return read


def _longest_pause(scheduler: Scheduler) -> tuple[float, float]:
    """Of a decoding sequence while a long prompt is read, and the time of that prompt."""
    load = Load(scheduler)
    load.submit(load.prompt(_PROMPT), _LONG)
    load.prefill()
    load.submit(load.prompt(_LONG), 1)
    times = [time.perf_counter()]
    while load.requests[1].needs_prefill:
        if any(request_id == 0 for request_id, _ in scheduler.step()):
            times.append(time.perf_counter())
    load.cancel()
    return max(later - earlier for earlier, later in pairwise(times)), times[-1] - times[0]


def main(
    model: Path,
    batched_bench: Annotated[Path | None, typer.Option(help="From a build with GGML_NATIVE=ON.")] = None,
    peer_flags: Annotated[str, typer.Option(help="More flags for it.")] = "",
    counts: str = "4,8,16,32",
    long_prompts: Annotated[bool, typer.Option(help="Also measure a shared prefix and the longest pause.")] = True,
    threads: int = default_threads(),
    rounds: int = 3,
) -> None:
    sizes = list(map(int, counts.split(",")))
    slots = max(16, *sizes)
    scheduler = Scheduler(load(model, EngineSettings(4352, slots=slots, spare_pages=slots), "cpu", threads))
    _decoding(scheduler, max(sizes))  # it touches the pages, as llama.cpp's clearing of its cache does
    print("| sequences | longdraft, tokens/s | the peer, tokens/s | ratio (range) |\n|---|---|---|---|")
    for count in sizes:
        ours, theirs = [], []
        for _ in range(rounds):
            if batched_bench:
                theirs.append(_peer_rate(batched_bench, model, count, threads, peer_flags))
            seconds, tokens = _decoding(scheduler, count)
            ours.append(tokens / seconds)
        cells = [str(count), f"{statistics.median(ours):.1f}"]
        if theirs:
            ratio = figure(a / b for a, b in zip(ours, theirs, strict=True))
            cells += [f"{statistics.median(theirs):.1f}", shown(ratio, 2)]
        print(f"| {' | '.join(cells)} |", flush=True)
    plain, tuned = (1e3 * _host_seconds(scheduler, drafting) for drafting in (None, _AUTO))
    print(f"Host work for a step of 16 sequences: {plain:.2f} ms, and {tuned:.2f} ms with tuned n-gram drafts.")
    if long_prompts:
        print(f"16 prompts of {_SHARED + 10:,} tokens that share {_SHARED:,}: {_tokens_read(scheduler):,} were read.")
        pause, seconds = _longest_pause(scheduler)
        print(f"The longest pause while {_LONG:,} tokens were read, in {seconds:.0f} s: {pause:.2f} s.")


if __name__ == "__main__":
    typer.run(main)
