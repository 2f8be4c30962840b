"""The rate and the memory of a batch's driver, against replicas that answer at once.

    python -m benchmarks.cluster.ray_driver MODEL.gguf --items 1000000

The driver reads only the model's header. Ray runs in namespaces with no route out.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import typer

from benchmarks.cluster.ray_replicas import time_when
from tests.support.hosts import Hosts

_MARKS = 0.1, 0.25, 0.5, 0.75, 0.98  # shares of the items, at which the driver is measured


def main(model: Path, items: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as folder, Hosts(1) as (host,):
        questions, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with questions.open("w") as file:
            file.writelines(json.dumps({"id": n, "prompt": f"What is {n} times {n}?"}) + "\n" for n in range(items))
        out.touch()
        line = "batch", questions, "-o", out, "-m", model.resolve(), "--ray", "local", "--replicas", 2
        launch = time.monotonic()
        job = host.start(sys.executable, "-m", "benchmarks.cluster.stand_in_replica", *line)
        start = time_when(lambda: out.stat().st_size > 0, job)
        print(f"The first result came after {start - launch:.0f} s.\n")
        print("| results | results/s so far | driver's resident MiB |\n|---|---|---|")
        written = 0
        with out.open("rb") as results:
            for mark in _MARKS:
                while written < mark * items and not job.has_ended:
                    time.sleep(0.05)
                    written += results.read().count(b"\n")
                memory = job.process.memory_info().rss >> 20
                print(f"| {written:,} | {written / (time.monotonic() - start):,.0f} | {memory} |", flush=True)
        job.output()
        with out.open() as records:
            if sorted(json.loads(record)["id"] for record in records) != list(range(items)):
                sys.exit("An id is missing, or was written twice.")
        print(f"\nA result takes {out.stat().st_size / items:.0f} bytes.")


if __name__ == "__main__":
    typer.run(main)
