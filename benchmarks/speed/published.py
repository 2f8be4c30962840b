"""Prefill and decoding at several depths, as ratios to ik_llama.cpp, for each GGUF file in a folder.

    python -m benchmarks.speed.published PATH/llama-sweep-bench FOLDER --depths 512,8192,32768

`benchmarks.tools.cut_model` makes such files. Both programs prefill random tokens in chunks of 512, and decode at each
depth. They take turns. Each of the peer's settings runs in every round, and a row takes its best.
Our decoding includes sampling, and the peer's does not. The peer cannot time a step of 4 rows.
"""

import json
import re
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.common.runners import load
from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.bench.figures import figure, shown
from longdraft.runtime.bench.timing import StepTimer
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.planning.settings import EngineSettings

_CHUNK, _STEPS = 512, 16
_PREFILL, _DECODING, _FOUR_ROWS = "prefill", "decoding", "steps of 4 rows"
_PEER_SETTINGS = ["", "-rtr", "-ctk q8_0 -ctv q8_0", "-rtr -ctk q8_0 -ctv q8_0"]

Speeds = dict[tuple[int, str], float]  # tokens per second, by the depth and the work


def _ours(timer: StepTimer, depths: list[int]) -> Speeds:
    speeds, seconds = {}, 0.0
    for start, depth in zip([0, *depths], depths, strict=False):
        seconds += timer.reading(depth, start)
        speeds[depth, _PREFILL] = depth / seconds
        speeds[depth, _DECODING] = 1 / timer.stepping(depth, 1, _STEPS)
        speeds[depth, _FOUR_ROWS] = 4 / timer.stepping(depth, 4, _STEPS // 2)
    return speeds


def _theirs(program: Path, model: Path, depths: list[int], threads: int, setting: str) -> Speeds:
    """It is empty if the peer cannot run the file with this setting."""
    sizes = "-c", depths[-1] + _CHUNK, "-ub", _CHUNK, "-n", _STEPS, "-t", threads
    command = program, "-m", model, *sizes, "--warmup-batch", "--output-format", "jsonl", *setting.split()
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    chunks = [json.loads(line) for line in re.findall(r'^{"n_kv_max.*', done.stdout, re.MULTILINE)]
    speeds: Speeds = {}
    for depth in () if done.returncode else depths:
        speeds[depth, _PREFILL] = depth / sum(chunk["t_pp"] for chunk in chunks[: depth // _CHUNK])
        speeds[depth, _DECODING] = chunks[depth // _CHUNK]["speed_tg"]
    return speeds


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
    stops = sorted(map(int, depths.split(",")))
    print("| file | depth | work | longdraft, tokens/s | ik_llama.cpp, tokens/s | its setting | ratio (range) |")
    print("|---" * 7 + "|")
    for model in sorted(folder.glob("*.gguf")):
        settings = EngineSettings(stops[-1] + _CHUNK, cache_types=(CACHE_TYPES[cache],) * 2)
        timer = StepTimer(load(model, settings, "cpu", threads))
        _ours(timer, [_CHUNK])  # the peer warms up too
        ours, theirs = defaultdict(list), defaultdict[tuple[int, str], dict[str, list[float]]](dict)
        for _ in range(rounds):
            for flags in setting:
                for work, speed in _theirs(sweep_bench, model, stops, threads, flags).items():
                    theirs[work].setdefault(flags, []).append(speed)
            for work, speed in _ours(timer, stops).items():
                ours[work].append(speed)
        for work, speeds in ours.items():
            cells = [model.stem, f"{work[0]:,}", work[1], f"{statistics.median(speeds):.1f}", "", "", ""]
            if tried := theirs[work]:
                flags, best = max(tried.items(), key=lambda each: statistics.median(each[1]))
                ratio = figure(a / b for a, b in zip(speeds, best, strict=True))
                cells[4:] = f"{statistics.median(best):.1f}", flags or "default", shown(ratio, 2)
            print(f"| {' | '.join(cells)} |", flush=True)
        del timer


if __name__ == "__main__":
    typer.run(main)
