"""Compiles every CUDA kernel for one target, with no GPU, and prints each one's resources as a line of JSON.

    python -m tests.cuda_report 90

The models have a real one's proportions, since sizes decide which variants are compiled.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

from gguf_loader.model_file import ModelFile
from runtime.backends.cuda.backend import CudaBackend
from runtime.execution.engine import Engine, EngineSettings
from tests import tiny
from tests.cuda_stand_ins import CompilingCard


def resources(kernel, options, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    products = sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]+", kernel.asm["ptx"])))
    found = {"registers": registers, "stack": stack, "shared": kernel.metadata.shared, "products": products}
    return {"name": kernel.name, **found, "options": options}


def main(capability):
    card = CompilingCard(capability)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        real = {"width": 1024, "hidden": 2048, "heads": 8, "kv_heads": 2, "head_size": 128}
        models = [
            (tiny.write_mixed_llama(folder / "mixed.gguf", **real), torch.float16),
            (tiny.write_llama(folder / "odd.gguf", types=("F32", "F16"), heads=1, kv_heads=1, layers=1), torch.float32),
        ]
        for path, cache_type in models:
            Engine(ModelFile.open(path), CudaBackend(card), EngineSettings(512, cache_type=cache_type))
        for kernel, options in card.kernels.values():
            print(json.dumps(resources(kernel, options, folder)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
