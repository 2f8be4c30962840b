"""Compiles every CUDA kernel for one target, with no GPU, and prints each one's resources as a line of JSON.

    python -m tests.cuda_report 90 [--every-type] [--reference-line]

The models have a real one's proportions, since sizes decide which variants are compiled. `--reference-line` adds
DeepSeek-V4-Flash and its DSpark sidecar, in their real sizes and types.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton

from gguf_loader.blocks import PACKED_TYPES
from gguf_loader.model_file import ModelFile
from runtime.backends.backend import as_weight
from runtime.backends.cuda.backend import CudaBackend
from tests import sidecars, tiny
from tests.cuda_stand_ins import CompilingCard
from tests.runs import GREEDY, WatchedEngine, with_head


def resources(kernel, options, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    products = sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]+", kernel.asm["ptx"])))
    found = {"registers": registers, "stack": stack, "shared": kernel.metadata.shared, "products": products}
    return {"name": kernel.name, **found, "options": options}


class Skimming(CudaBackend):
    """Packs only the first rows of a weight, since no kernel will run."""

    def load(self, tensor):
        few = dataclasses.replace(tensor, shape=(min(tensor.rows, 64), tensor.shape[-1]))
        return as_weight(tensor, *super().load(few).data)


def main(capability, every_type, reference_line):
    card = CompilingCard(capability)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        real = {"width": 1024, "hidden": 2048, "heads": 8, "kv_heads": 2, "head_size": 128}
        models = [
            (tiny.write_mixed_llama(folder / "mixed.gguf", **real), "f16"),
            (tiny.write_llama(folder / "odd.gguf", types=("F32", "F16"), heads=1, kv_heads=1, layers=1), "f32"),
        ]
        if every_type:
            rest = [name for name in PACKED_TYPES if name not in tiny.MIXED_TYPES]
            models.append((tiny.write_llama(folder / "rest.gguf", types=rest, **real), "q8_0 q4_0"))
            models.append(
                (tiny.write_llama(folder / "long.gguf", types=rest[:1], **real | {"head_size": 256}), "q4_0 f16")
            )
        for path, types in models:
            WatchedEngine(ModelFile.open(path), CudaBackend(card), cache=types)
        hybrid = {"width": 512, "hidden": 512, "expert_hidden": 512, "head_size": 256, "turned": 64, "state_size": 128}
        file = tiny.model(folder, "qwen35moe", ("Q4_K",), layers=1, heads=8, **hybrid)
        with_head(file, file, CudaBackend(card), GREEDY)
        if reference_line:
            file, head = sidecars.real_model(folder, "deepseek-v4-flash", layers=5), sidecars.real_dspark(folder, 5)
            with_head(file, head, Skimming(card), GREEDY, context=137728)
        sizes = tiny.SMALLEST | {"ratios": (4, 4)}
        own = sidecars.backbone_of(tiny.sizes_of("deepseek4", **sizes), 1)
        head = sidecars.write_block_drafter(folder / "d.gguf", own, [1], types=("F16",), reduced=64)
        with_head(tiny.model(folder, "deepseek4", ("F16",), **sizes), head, CudaBackend(card), GREEDY, chunk=16)
        for kernel, options in card.kernels.values():
            print(json.dumps(resources(kernel, options, folder), default=dataclasses.asdict))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--every-type" in sys.argv, "--reference-line" in sys.argv)
