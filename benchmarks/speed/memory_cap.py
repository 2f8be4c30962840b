"""Decodes with an expert model that exceeds a memory cap, beside llama.cpp under the same cap.

    python -m benchmarks.speed.memory_cap PATH/llama-bench MODEL.gguf "systemd-run --user --scope -p MemoryMax=3G"

The last argument is a command that runs its own arguments under the cap. The exit code is 1 if the cap changes an id.
"""

import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

import typer

from benchmarks.common.served import LONGDRAFT
from longdraft.runtime.backends.cpu.weight_folder import SUFFIX, weight_folder


def _output(*command: object) -> Any:
    return json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)


def _forget_cached_pages(model: Path) -> None:
    """Pages that another control group has read would not count against the cap."""
    for path in (model, *weight_folder().glob(f"*{SUFFIX}")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(llama_bench: Path, model: Path, capped: str, decode: int = 96, rounds: int = 2, peer_flags: str = "") -> None:
    # A high temperature keeps a model with random weights from repeating itself, and so from reusing few experts.
    sampling = "-s", 1, "--temp", 4, "--top-k", 0, "--min-p", 0, "--ignore-eos", "--spec-type", "none"
    ours = *LONGDRAFT[:-1], "run", "-m", model, "-no-cnv", "-p", "a", "-n", decode + 1, *sampling, "--json"
    theirs = llama_bench, "-m", model, "-p", 0, "-n", decode, "-r", 1, "-o", "json", *peer_flags.split()
    free = _output(*ours)
    print(f"with no cap: {decode / free['stats']['generate_seconds']:.1f} tokens/s")
    for _ in range(rounds):
        _forget_cached_pages(model)
        run = _output(*shlex.split(capped), *ours)
        if run["tokens"] != free["tokens"]:
            raise typer.Exit(1)
        _forget_cached_pages(model)
        speed, peer = decode / run["stats"]["generate_seconds"], _output(*shlex.split(capped), *theirs)[0]["avg_ts"]
        print(f"under the cap: {speed:.1f} tokens/s, llama.cpp {peer:.1f}, ratio {speed / peer:.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
