"""Times a model whose experts are in RAM, on the first GPU. Prints a line of JSON.

    python -m benchmarks.speed.expert_offload [MODEL.gguf] [--layers N]

With no file, it writes Qwen3.6-35B-A3B's shapes with random weights. Their router has no habits, so the hit rate is
lower than a trained model's. `expert_hits` gives that of a trained one.

Prefill is compared with the rate at which the card could receive all the experts once for each step. Decoding with half
of the experts cached is compared with decoding without a cache.
"""

import json
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.cuda.backend import CudaBackend
from longdraft.runtime.bench.timing import StepTimer
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.open_backends import open_backends
from longdraft.runtime.models.model import Model
from longdraft.runtime.models.synthetic.synthetic import REAL, write_model
from longdraft.runtime.planning.machines import this_machine
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage

_PROBE_BYTES = 256 << 20


def upload_rate(backend: CudaBackend) -> float:
    """Bytes per second, from pinned memory."""
    stream, copied = backend.card.copy_stream(), backend.card.event()
    source, target = stream.pinned(_PROBE_BYTES), backend.zeros(_PROBE_BYTES, dtype="uint8")
    backend.wait()

    def copy() -> None:
        stream.copy(source, target)
        stream.record(copied)
        copied.synchronize()

    return _PROBE_BYTES / min(timeit.repeat(copy, number=1, repeat=5))


def measure(path: Path, chunk: int = 4096, steps: int = 200) -> dict[str, Any]:
    machine, model = this_machine("cuda", print), Model.read(ModelFile.open(path))
    stage = Stage(machine.gpus[0], model.all_units, machine.cpu, model.portable_layers, streams_experts=True)
    placed = ModelPlan(model, EngineSettings(2 * chunk + 2 * steps, chunk), (stage,))
    count = model.expert_needs[min(stage.hosted)].expert_sizes.count
    step_bytes = count * sum(map(placed.expert_bytes, stage.hosted))
    figures: dict[str, Any] = {"ubatch": chunk, "bytes_copied_per_prompt_token": step_bytes // chunk}
    for name, slots in (("no_cache", 0), ("half_cached", count // 2)):
        own = replace(placed, stages=(replace(stage, cache_slots=slots),))
        runner = ModelRunner(own, open_backends(Plan(own), None))
        timer, (loaded,) = StepTimer(runner), runner.stages
        assert loaded.offload and isinstance(loaded.backend, CudaBackend)
        timer.reading(chunk)
        prefill = 2 * chunk / timer.reading(2 * chunk)
        timer.stepping(0, 1, steps)  # The cache settles.
        runner.take_expert_counts()
        figures[name] = {"prefill": round(prefill, 1), "decoding": round(1 / timer.stepping(steps, 1, steps), 2)}
        if slots:
            hits, lookups = runner.take_expert_counts()
            figures["hit_rate"] = round(hits / lookups, 3)
        else:
            rate = upload_rate(loaded.backend)
            figures["upload_gigabytes_per_second"] = round(rate / 1e9, 1)
            figures["prefill_share_of_upload_limit"] = round(prefill / (chunk * rate / step_bytes), 3)
            figures["least_streamed_rows"] = loaded.offload.least_streamed_rows
        del runner, timer, loaded
    figures["decoding_gain"] = round(figures["half_cached"]["decoding"] / figures["no_cache"]["decoding"], 2)
    return figures


def main(model: Annotated[Path | None, typer.Argument()] = None, layers: int = 16) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sizes, matrix_type = REAL["qwen3.6-35b-a3b"]
        path = model or write_model(Path(folder, "model.gguf"), replace(sizes, layers=layers, mtp=False), matrix_type)
        print(json.dumps({"weights": "from the file" if model else "random"} | measure(path)))


if __name__ == "__main__":
    typer.run(main)
