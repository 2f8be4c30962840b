"""What a request's features cost, through the command, the server and the Python API.

    python -m benchmarks.speed.features MODEL.gguf

Each figure is a ratio of speed to the same front end's plain request, and the median of the rounds.
There are no drafts.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.common.served import LONGDRAFT, serving
from longdraft import LLM
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.random_weights import write_gguf

_PROMPT, _RANK = "List the towns of a country that you have made up, in JSON.", 16
_TOWN = {"type": "object", "properties": {"name": {"type": "string"}, "people": {"type": "integer"}}}
_SCHEMA = {"type": "array", "minItems": 200, "items": _TOWN | {"required": ["name", "people"]}}
_FEATURES: dict[str, dict[str, Any]] = {
    "plain": {},
    "a schema": {"json_schema": _SCHEMA, "ignore_eos": False},
    "20 logprobs": {"logprobs": 20},
    "penalties and DRY": {"repeat_penalty": 1.1, "presence_penalty": 1.5, "repeat_last_n": 4096, "dry_multiplier": 0.8},
    "top-p without top-k": {"top_k": 0, "min_p": 0, "temperature": 1},
}
_LORA = f"a LoRA adapter of rank {_RANK}"

Speed = Callable[[dict[str, Any]], float]  # tokens per second, for a request with these fields


def _adapter(model: Path, path: Path) -> Path:
    file, rng, pairs = ModelFile.open(model), np.random.default_rng(0), {}
    for name, tensor in file.tensors.items():
        if len(tensor.shape) == 2 and tensor.type != "F32" and name.startswith("blk."):
            for part, shape in ("a", (_RANK, tensor.shape[1])), ("b", (tensor.shape[0], _RANK)):
                pairs[f"{name}.lora_{part}"] = "F32", rng.normal(0, 1e-3, shape).astype(np.float32)
    return write_gguf(
        path, {"general.architecture": file.architecture, "general.type": "adapter", "adapter.type": "lora"}, pairs
    )


def _command(*line: object, given: str = "", **variables: str) -> tuple[float, str]:
    start = time.perf_counter()
    words = [sys.executable, "-m", "longdraft", *map(str, line)]
    done = subprocess.run(words, input=given, capture_output=True, text=True, check=True, env=os.environ | variables)
    return time.perf_counter() - start, done.stdout


def _front_ends(model: Path, lora: list[Path], folder: Path, held: ExitStack) -> dict[str, Speed]:
    flags = ["-m", model, "-c", 4096, "--spec-type", "none", "--no-disk-cache"]
    flags += [word for path in lora for word in ("--lora", path)]
    server = held.enter_context(serving(*LONGDRAFT, *flags, "-np", 1))
    llm = held.enter_context(LLM(model, context=4096, spec_type="none", slots=1, lora=lora, disk_cache=False))
    messages = {"messages": [{"role": "user", "content": _PROMPT}]}

    def command(fields: dict[str, Any]) -> float:
        (folder / "request.json").write_text(json.dumps(messages | fields))
        seconds, out = _command("run", *flags, "--messages", folder / "request.json", "--json")
        return len(json.loads(out)["tokens"]) / seconds

    def served(fields: dict[str, Any]) -> float:
        start, reply = time.perf_counter(), server.http.post("/v1/chat/completions", json=messages | fields)
        return float(reply.raise_for_status().json()["usage"]["completion_tokens"] / (time.perf_counter() - start))

    def api(fields: dict[str, Any]) -> float:
        start = time.perf_counter()
        return len(llm.generate(_PROMPT, **fields).tokens) / (time.perf_counter() - start)

    return {"run": command, "server": served, "Python": api}


def _feature_rows(model: Path, folder: Path, tokens: int, rounds: int) -> Iterator[list[str]]:
    with ExitStack() as held:
        plain = _front_ends(model, [], folder, held)
        adapted = _front_ends(model, [_adapter(model, folder / "lora.gguf")], folder, held)
        cases = {name: (plain, fields) for name, fields in _FEATURES.items()}
        cases[_LORA] = adapted, {}
        speeds: dict[tuple[str, str], list[float]] = {(case, end): [] for case in cases for end in plain}
        for seed in range(rounds):
            for (case, end), found in speeds.items():
                front_ends, fields = cases[case]
                found.append(front_ends[end]({"seed": seed, "max_tokens": tokens, "ignore_eos": True} | fields))
    yield ["plain, tokens/s", *(f"{statistics.median(speeds['plain', end]):.0f}" for end in plain)]
    for case in list(cases)[1:]:
        ratios = (np.median(np.divide(speeds[case, end], speeds["plain", end])) for end in plain)
        yield [case, *(f"{ratio:.2f}" for ratio in ratios)]


def main(model: Path, tokens: int = 200, rounds: int = 3, lines: int = 500) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, line = Path(name), ("run", "-m", model, "-c", 4096, "-p", "Hi", "-n", 1)
        first, second = (_command(*line, LONGDRAFT_CACHE=str(folder / "cache"))[0] for _ in range(2))
        print(f"A reply of one token takes {first:.1f} s with an empty cache folder, and then {second:.1f} s.")
        items = "".join(json.dumps({"id": n, "prompt": f"{n} + {n % 7}?"}) + "\n" for n in range(lines))
        seconds, _ = _command("batch", "-", "-o", folder / "out", "-m", model, "-c", 4096, "-n", 2, given=items)
        results = list(map(json.loads, (folder / "out").read_text().splitlines()))
        rows = sum(len(x["prompt_tokens"]) - x["stats"]["reused_tokens"] + len(x["tokens"]) - 1 for x in results)
        print(f"A batch of {lines} short lines runs at {lines / seconds:.0f} lines/s, or {rows / seconds:.0f} rows/s.")
        print("| request | run | server | Python |\n|---|---|---|---|")
        for cells in _feature_rows(model, folder, tokens, rounds):
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
