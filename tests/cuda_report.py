"""Compiles every CUDA kernel for one target, with no GPU, and prints each one's resources as a line of JSON.

    python -m tests.cuda_report 90 [--every-type] [--reference-line]

The models have a real one's proportions, since sizes decide which variants are compiled. `--reference-line` adds
DeepSeek-V4-Flash and its DSpark sidecar, in their real sizes and types. For sm_90, a product of quantized weights also
gets the instructions of its inner loop for each weight, and the widths of that loop's loads.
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
from runtime.backends.cuda.tiles import PANEL
from tests import sidecars, tiny
from tests.cuda_stand_ins import CompilingCard
from tests.runs import GREEDY, WatchedEngine, with_head


def inner_loop(listing):
    """The opcodes of the shortest loop that uses the tensor cores."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,})\*/\s+(?:@\S+\s+)?([^;]+);", listing)]
    jumps = [(int(to[1], 16), at) for at, text in code if (to := re.match(r"BRA.*0x(\w+)", text))]
    loops = [[text.split()[0] for at, text in code if start <= at <= end] for start, end in jumps]
    return min((loop for loop in loops if any("MMA" in opcode for opcode in loop)), key=len)


def resources(kernel, options, folder):
    def dump(flag):
        command = [triton.knobs.nvidia.cuobjdump.path, flag, folder / "kernel.cubin"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump("-res-usage")).groups())
    products = sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]+", kernel.asm["ptx"])))
    found = {"registers": registers, "stack": stack, "shared": kernel.metadata.shared, "products": products}
    if kernel.name == "matmul" and options["FORMAT"].low and kernel.metadata.target.arch == 90:
        loop = inner_loop(dump("-sass"))
        loads = [opcode.rpartition(".")[2] for opcode in loop if re.match(r"LDG(STS)?\.", opcode)]
        found["load_bits"] = sorted(int(bits[0]) if (bits := re.findall(r"\d+", end)) else 32 for end in loads)
        found["per_weight"] = round(len(loop) * 32 * kernel.metadata.num_warps / (PANEL * options["STEP"]), 2)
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
        WatchedEngine(sidecars.real_model(folder, "llama-2-7b", layers=1), Skimming(card), chunk=16)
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
