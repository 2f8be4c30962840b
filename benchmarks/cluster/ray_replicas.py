"""The rate of a batch on two Ray replicas of one core each, beside that on one such replica.

    python -m benchmarks.cluster.ray_replicas MODEL.gguf

Ray runs in namespaces with no route out. The time runs from the first replica's load to the last result.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import typer

from longdraft.runtime.bench.figures import figure, shown
from tests.support.hosts import LONGDRAFT, Hosts, Job


def time_when(condition: Callable[[], bool], job: Job) -> float:
    while not condition():
        if job.has_ended and not condition():
            sys.exit(f"The batch ended early:\n{job.err}")
        time.sleep(0.1)
    return time.monotonic()


def _run(model: Path, replicas: int, items: int, tokens: int) -> tuple[dict[int, list[int]], float]:
    """Return each item's tokens, and the seconds."""
    with tempfile.TemporaryDirectory() as folder, Hosts(1) as (host,):
        questions, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        lines = (json.dumps({"id": n, "prompt": f"Tell a story about the number {n}."}) for n in range(items))
        questions.write_text("\n".join(lines))
        flags = "-m", model, "-n", tokens, "--ignore-eos", "--seed", 1, "-c", 512, "-np", 4, "-t", 1
        job = host.start(*LONGDRAFT, "batch", questions, "-o", out, *flags, "--ray", "local", "--replicas", replicas)
        start = time_when(lambda: "slots" in job.err, job)
        end = time_when(lambda: out.read_bytes().count(b"\n") == items, job)
        job.output()
        return {record["id"]: record["tokens"] for record in map(json.loads, out.read_text().splitlines())}, end - start


def main(model: Path, items: int = 64, tokens: int = 48, rounds: int = 3) -> None:
    ratios = []
    for _ in range(rounds):
        (expected, alone), (got, together) = (_run(model.resolve(), count, items, tokens) for count in (1, 2))
        if got != expected:
            sys.exit("The two batches gave different tokens.")
        ratios.append(alone / together)
        print(f"one replica {items * tokens / alone:.0f} tokens/s, two {items * tokens / together:.0f}", flush=True)
    print(f"two replicas have {shown(figure(ratios), 2)} times the rate of one")


if __name__ == "__main__":
    typer.run(main)
