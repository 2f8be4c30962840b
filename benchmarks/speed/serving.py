"""The server beside llama-server with 8 clients, and beside `longdraft run` with one. Both have their default drafting.

    python -m benchmarks.speed.serving PATH/llama-server MODEL.gguf

They take turns. Every round has new prompts, so nothing but the template's first words is cached.
"""

import json
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import httpx
import typer

from benchmarks.common.served import LONGDRAFT, serving
from longdraft.runtime.bench.figures import figure, shown
from longdraft.runtime.planning.limits import default_threads

_CLIENTS = 8
_WORDS = "river lamp winter market engine garden letter island clock bridge forest violin harbour mirror desert".split()  # noqa: SIM905


class Timed(NamedTuple):
    first: float  # seconds until the first text
    last: float
    tokens: int


def _prompt(seed: int) -> str:
    return f"{', '.join(random.Random(seed).sample(_WORDS, 8))}. Write a long story that has all of these in it."


def _has_text(chunk: dict[str, Any]) -> bool:
    return any(choice["delta"].get("content") for choice in chunk["choices"])


def _client(http: httpx.Client, tokens: int, seed: int) -> Timed:
    body = {"messages": [{"role": "user", "content": _prompt(seed)}], "max_tokens": tokens, "seed": seed}
    start, times = time.perf_counter(), []
    with http.stream("POST", "/v1/chat/completions", json=body | {"ignore_eos": True, "stream": True}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {") and _has_text(json.loads(line[6:])):
                times.append(time.perf_counter() - start)
    end = time.perf_counter() - start
    return Timed(times[0] if times else end, end, tokens)  # A model with random weights may write no text.


def _load(http: httpx.Client, tokens: int, first_seed: int) -> tuple[float, float]:
    """The total rate, with the prompts' time counted in, and the mean wait for the first token."""
    with ThreadPoolExecutor(_CLIENTS) as pool:
        replies = list(pool.map(partial(_client, http, tokens), range(first_seed, first_seed + _CLIENTS)))
    return _CLIENTS * tokens / max(each.last for each in replies), statistics.mean(each.first for each in replies)


def _run_seconds(flags: list[object], tokens: int, seed: int) -> float:
    line = [sys.executable, "-m", "longdraft", "run", *flags, "-p", _prompt(seed), "-s", seed, "-n", tokens]
    done = subprocess.run([*map(str, line), "--ignore-eos", "--json"], capture_output=True, check=True)
    return float(json.loads(done.stdout)["stats"]["generate_seconds"])


def main(
    llama_server: Annotated[Path, typer.Argument(help="From a build with GGML_NATIVE=ON.")],
    model: Path,
    peer_flags: Annotated[str, typer.Option(help="More flags for it.")] = "",
    own_flags: Annotated[str, typer.Option(help="More flags for longdraft.")] = "",
    beside_run: Annotated[bool, typer.Option(help="Also time one client.")] = True,
    tokens: int = 128,
    threads: int = default_threads(),
    rounds: int = 3,
) -> None:
    flags: list[object] = ["-m", model, "-t", threads, "-c", 4096]
    peer_line = llama_server, *flags, *peer_flags.split()
    flags += ["--no-disk-cache", *own_flags.split()]
    with serving(*LONGDRAFT, *flags, "-np", _CLIENTS) as ours:
        with serving(*peer_line, "-np", _CLIENTS) as theirs:
            for server in (ours, theirs):
                _load(server.http, 2, 1000)
            pairs = [[_load(each.http, tokens, 10 * turn) for each in (ours, theirs)] for turn in range(rounds)]
        for index, name in enumerate(("total tokens/s", "seconds to the first token")):
            our, their = (statistics.median(pair[side][index] for pair in pairs) for side in (0, 1))
            ratio = figure(pair[0][index] / pair[1][index] for pair in pairs)
            print(
                f"{_CLIENTS} clients, {name}: {our:.1f} against {their:.1f}, a ratio of {shown(ratio, 2)}", flush=True
            )
        if not beside_run:
            return
        ratios = []
        for seed in range(100, 100 + 2 * rounds + 1):
            served = _client(ours.http, tokens, seed)
            ratios.append(_run_seconds(flags, tokens, seed) / (served.last - served.first))
        print(f"One client gets {shown(figure(ratios), 3)} of the speed of `run`.")


if __name__ == "__main__":
    typer.run(main)
