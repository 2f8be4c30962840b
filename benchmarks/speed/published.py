"""Prefill and decoding at several depths, as ratios to ik_llama.cpp, for each GGUF file in a folder.

    python -m benchmarks.speed.published PATH/llama-sweep-bench FOLDER --depths 512,8192,32768

`benchmarks.tools.cut_model` makes such files. Both programs prefill random tokens in chunks of 512, and decode at each
depth. They take turns. The first round tries each of the peer's settings, and a row keeps its fastest.
Our decoding includes sampling, and the peer's does not. The peer cannot time a step of 4 rows.
The last column is the share of the memory's measured rate at which our decoding reads the weights.
"""

import json
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.common.runners import plan_for
from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.bench.figures import figure, shown
from longdraft.runtime.bench.timing import ReadTimer, StepTimer
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.open_backends import open_backends
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.traffic import bytes_per_token

_CHUNK, _STEPS = 512, 16
_PREFILL, _DECODING, _FOUR_ROWS = "prefill", "decoding", "steps of 4 rows"
_PEER_SETTINGS = ["", "-rtr", "-ctk q8_0 -ctv q8_0", "-rtr -ctk q8_0 -ctv q8_0"]

Work = tuple[int, str]  # a depth, and what is timed there
Speeds = dict[Work, float]  # in tokens per second
Peer = Callable[[Path, str], Speeds]  # times a file with these flags


class _Run(NamedTuple):
    depths: list[int]
    threads: int
    rounds: int


def _ours(timer: StepTimer, depths: list[int]) -> Speeds:
    speeds, seconds = {}, 0.0
    for start, depth in zip([0, *depths], depths, strict=False):
        seconds += timer.reading(depth, start)
        speeds[depth, _PREFILL] = depth / seconds
        speeds[depth, _DECODING] = 1 / timer.stepping(depth, 1, _STEPS)
        speeds[depth, _FOUR_ROWS] = 4 / timer.stepping(depth, 4, _STEPS // 2)
    return speeds


def _theirs(program: Path, run: _Run, model: Path, setting: str) -> Speeds:
    """It is empty if the peer cannot run the file with this setting."""
    sizes = "-c", run.depths[-1] + _CHUNK, "-ub", _CHUNK, "-n", _STEPS, "-t", run.threads
    flags = "-m", model.resolve(), *sizes, "--warmup-batch", "--output-format", "jsonl", *setting.split()
    command = list(map(str, (program.resolve(), *flags)))
    with tempfile.TemporaryDirectory() as folder:  # The peer writes llama.log into its working directory.
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    chunks = [json.loads(line) for line in re.findall(r'^{"n_kv_max.*', done.stdout, re.MULTILINE)]
    speeds: Speeds = {}
    for depth in () if done.returncode else run.depths:
        speeds[depth, _PREFILL] = depth / sum(chunk["t_pp"] for chunk in chunks[: depth // _CHUNK])
        speeds[depth, _DECODING] = chunks[depth // _CHUNK]["speed_tg"]
    return speeds


def _rows(model: Path, peer: Peer, flags: list[str], settings: EngineSettings, run: _Run) -> Iterator[list[str]]:
    plan = plan_for(model, settings, "cpu")
    backends = open_backends(plan, run.threads)
    ((device, backend),) = backends.items()
    timer, memory = StepTimer(ModelRunner(plan.target, backends)), ReadTimer(backend, device.free)
    _ours(timer, [_CHUNK])  # the peer warms up too
    ours, theirs, reading = list[Speeds](), list[dict[str, Speeds]](), list[float]()
    best: dict[Work, str] = {}
    for _ in range(run.rounds):
        theirs.append({each: peer(model, each) for each in dict.fromkeys(best.values() or flags)})
        ours.append(_ours(timer, run.depths))
        reading.append(memory.seconds_for(bytes_per_token(plan.target, device)))
        best = best or _fastest(theirs[0])
    for work in ours[0]:
        speeds = [each[work] for each in ours]
        cells = [model.stem, f"{work[0]:,}", work[1], f"{statistics.median(speeds):.1f}", "", "", "", ""]
        if work in best:
            others = [each[best[work]][work] for each in theirs]
            ratio = figure(a / b for a, b in zip(speeds, others, strict=True))
            cells[4:7] = f"{statistics.median(others):.1f}", best[work] or "default", shown(ratio, 2)
        if work[1] == _DECODING:
            cells[7] = f"{statistics.median(a * b for a, b in zip(speeds, reading, strict=True)):.0%}"
        yield cells


def _fastest(by_flags: dict[str, Speeds]) -> dict[Work, str]:
    works = {work for speeds in by_flags.values() for work in speeds}
    return {work: max(by_flags, key=lambda flags: by_flags[flags].get(work, 0)) for work in works}


def main(
    sweep_bench: Path,
    folder: Path,
    depths: Annotated[str, typer.Option(help="Multiples of 512.")] = "512",
    setting: Annotated[
        list[str], typer.Option(help="Flags for the peer. Repeat it for each setting.")
    ] = _PEER_SETTINGS,
    cache: Annotated[str, typer.Option(help="Our cache type.")] = "f16",
    threads: int = default_threads(),
    rounds: int = 5,
) -> None:
    run = _Run(sorted(map(int, depths.split(","))), threads, rounds)
    settings = EngineSettings(run.depths[-1] + _CHUNK, cache_types=(CACHE_TYPES[cache],) * 2)
    print("| file | depth | work | longdraft, tokens/s | ik_llama.cpp | its setting | ratio (range) | memory |")
    print("|---" * 8 + "|")
    for model in sorted(folder.glob("*.gguf")):
        for cells in _rows(model, partial(_theirs, sweep_bench, run), setting, settings, run):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
