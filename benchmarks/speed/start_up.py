"""The time of a whole one-token command that has been started before, beside llama-bench's for one token.

python -m benchmarks.speed.start_up PATH/llama-bench MODEL.gguf
"""

import statistics
import subprocess
import time
from pathlib import Path

import typer

from benchmarks.common.served import LONGDRAFT
from longdraft.runtime.bench.figures import figure, shown


def _seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return time.perf_counter() - start


def main(llama_bench: Path, model: Path, rounds: int = 7) -> None:
    ours = *LONGDRAFT[:-1], "run", "-m", model, "-p", "Hi", "-n", 1, "--no-disk-cache"
    commands = {
        "llama-bench": (llama_bench, "-m", model, "-p", 1, "-n", 0, "-r", 1, "--no-warmup"),
        "one raw token": (*ours, "-no-cnv"),
        "the same with --no-mmap": (*ours, "-no-cnv", "--no-mmap"),
        "with the chat template": ours,
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(1 + rounds):  # the first fills the caches
        for name, command in commands.items():
            times[name].append(_seconds(*command))
    print("| command | seconds | as a multiple of llama-bench's |\n|---|---|---|")
    for name, seconds in times.items():
        ratio = figure(a / b for a, b in zip(seconds[1:], times["llama-bench"][1:], strict=True))
        print(f"| {name} | {statistics.median(seconds[1:]):.2f} | {shown(ratio, 2)} |")


if __name__ == "__main__":
    typer.run(main)
