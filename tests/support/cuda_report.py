"""Reports what can be counted of the CUDA path with no GPU, as lines of JSON.

    python -m tests.support.cuda_report 90 [--only PART...] [--every-type] [--reference-line]
        [--families] [--allow-wgmma]

| part | one line for each | with |
|---|---|---|
| products | weight type and kernel, in real sizes | its inner loop's instructions per weight, loads and spills |
| kernels | compiled kernel of some small models | its registers, spills, shared memory and races |
| models | real model | one token's launches, and the programs that work in its experts and its attention |

`--every-type` adds the other weight types and cache types. `--reference-line` adds DeepSeek-V4-Flash and its DSpark
sidecar, in their real sizes and types. `--families` adds Gemma 4, gpt-oss and GLM-4.7-Flash in theirs, and tiny models
with the other families' kernels. `--allow-wgmma` lets Triton use Hopper's asynchronous products, to show what the check
for overwritten operands finds in them.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

from longdraft.gguf_loader.blocks import PACKED_TYPES
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.cuda.backend import CudaBackend
from longdraft.runtime.backends.cuda.panels import PanelFormat
from longdraft.runtime.backends.cuda.tiles import PANEL
from longdraft.runtime.backends.ops import Experts, Normed, Plain, Routing
from tests.support import machine_code, sidecars, tiny
from tests.support.backends import batch_of, make_backend
from tests.support.cuda_counts import HollowBackend
from tests.support.cuda_stand_ins import CompilingCard
from tests.support.llama_cpp_answers import write_pair
from tests.support.runs import WatchedRunner, with_head

REAL_FAMILIES = {"gemma-4-26b-a4b": {"interval": 2}, "gpt-oss-20b": {}, "glm-4.7-flash": {}}
MAIN_TYPES = "Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"


def compiled_kernels(card):
    """Each with its options and its machine code."""
    kernels, options = zip(*card.kernels.values(), strict=True)
    architecture = re.search(r"\.target sm_(\w+)", kernels[0].asm["ptx"])[1]
    try:
        codes = machine_code.disassemble([kernel.asm["cubin"] for kernel in kernels], architecture)
    except subprocess.CalledProcessError:
        assert card.capability == 70  # Newer Tritons compile for it, but cannot disassemble it.
        codes = [[]] * len(kernels)
    return zip(kernels, options, codes, strict=True)


def resources(kernel, code):
    registers, stack = machine_code.registers_and_stack(kernel.asm["cubin"])
    loops = machine_code.product_loops(code)
    # Tensor cores add up a dot product in an order that depends on the instruction, and on the operands' `kWidth`.
    dots = re.findall(r"tt\.dot .*?opIdx = 0, parent = #\w+(?:, kWidth = (\d+))?", kernel.asm["ttgir"])
    return {
        "name": kernel.name,
        "registers": registers,
        "stack": stack,
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:wgmma|tcgen05|mma\.sync)[\w.]+", kernel.asm["ptx"]))),
        "k_widths": [int(width or 0) for width in dots],
        "writes_to_pending_operands": sum(map(machine_code.writes_to_pending_operands, loops)),
        "starts_early": kernel.metadata.launch_pdl,
        "accesses_before_the_wait": machine_code.accesses_before_the_wait(code) if kernel.metadata.launch_pdl else 0,
    }


def integer_loops(code, kind, tile):
    """A type with long blocks may have an inner loop over part of a block. Its count includes the rest of the block."""
    tiles = list(filter(None, (tile.for_one_token, tile)))
    inner = [loop for loop in machine_code.product_loops(code) if machine_code.count(loop, "IDP", "IMMA")]
    for loop in inner:
        own = tiles[0] if len(tiles) == 1 or loop is min(inner, key=dp4a_count) else tiles[1]
        columns = own.blocks_per_step(kind.block, kind.columns) * kind.block
        rounds = -(-columns // (32 * own.unrolled_runs))
        whole = loop if rounds == 1 else machine_code.loop_around(code, loop) + loop * (rounds - 1)
        yield loop_counts(whole, own.rows * columns / own.threads)


def dp4a_count(loop):
    return machine_code.count(loop, "IDP")


def loop_counts(loop, weights_per_thread):
    return {
        "per_weight": round(len(loop) / weights_per_thread, 2),
        "blocking_loads": machine_code.count(loop, "LDG"),
        "prefetches": machine_code.count(loop, "LDGSTS"),
        "spills": machine_code.count(loop, "LDL", "STL"),
        "barriers": machine_code.count(loop, "BAR"),
    }


def product_lines(card, type_name):
    """The matrices are those of Llama-2-7B's attention, and of Qwen3.6-35B-A3B's experts."""
    backend = HollowBackend(card)

    def weight(*shape):
        return backend.load(StoredTensor("w", type_name, shape, Path(), 0, shape[-1]))

    card.kernels.clear()
    for width in (16, 512):
        batch, x = batch_of(backend, 0, 0, width), backend.rows(width, 4096)
        backend.ops.linear(batch, Plain(x), [(weight(4096, 4096), backend.rows(width, 4096))])
        x, routing = (
            backend.rows(width, 2048),
            Routing(backend.rows(width, 8).view(torch.int32), backend.rows(width, 8)),
        )
        experts = Experts(weight(8, 512, 2048), weight(8, 512, 2048), weight(8, 2048, 512))
        backend.ops.experts(batch, Normed(x, backend.zeros(2048), 0.1), routing, experts, x, True)
    for kernel, options, code in compiled_kernels(card):
        if kernel.name.startswith("matmul"):
            kind = options.get("FORMAT") or options["FORMATS"].each[0]
            tile = options.get("TILE")
            if tile:
                loops = list(integer_loops(code, kind, tile))
            else:
                weights_per_thread = PANEL * kind.step / (32 * kernel.metadata.num_warps)
                loops = [loop_counts(loop, weights_per_thread) for loop in machine_code.product_loops(code)]
            # Without tensor cores a decoding step has two loops: for one token, and for four.
            loops.sort(key=lambda loop: loop["per_weight"])
            line = {"part": "products", "type": type_name, "integer_rows": tile.tokens if tile else 0, "loops": loops}
            yield line | resources(kernel, code)


def kernel_lines(card, folder, every_type, reference_line, families):
    """The models have a real one's proportions, since sizes decide which variants are compiled."""
    card.kernels.clear()
    real = {"width": 1024, "hidden": 2048, "heads": 8, "kv_heads": 2, "head_size": 128}
    models = [
        (tiny.write_llama(folder / "mixed.gguf", types=("Q6_K", "Q4_K", "Q5_0", "BF16"), layers=1, **real), "f16"),
        (tiny.write_llama(folder / "odd.gguf", types=("F32", "F16"), heads=1, kv_heads=1, layers=1), "f32"),
    ]
    if every_type:
        models.append((tiny.write_llama(folder / "all.gguf", types=PACKED_TYPES, layers=3, **real), "q8_0 q4_0"))
        models.append(
            (tiny.write_llama(folder / "long.gguf", types=("Q4_1",), **real | {"head_size": 256}), "q4_0 f16")
        )
    models.append((tiny.write_llama(folder / "turbo.gguf", types=("Q6_K",), layers=1, **real), "turbo3 turbo4"))
    if every_type:
        for size, types in ((64, "bf16 q5_1"), (128, "f8_e4m3 iq4_nl"), (256, "q5_0 q4_1"), (512, "turbo4 turbo3")):
            sizes = real | {"head_size": size, "layers": 1}
            models.append((tiny.write_llama(folder / f"{size}.gguf", types=("Q6_K",), **sizes), types))
    for path, types in models:
        WatchedRunner(ModelFile.open(path), CudaBackend(card), cache=types)
    hybrid = sidecars.real_model(folder, "qwen3.6-35b-a3b", layers=2, interval=2, experts=16)
    with_head(hybrid, hybrid, HollowBackend(card))
    if reference_line:
        file, head = sidecars.real_model(folder, "deepseek-v4-flash", layers=5), sidecars.real_dspark(folder, 5)
        with_head(file, head, HollowBackend(card), context=137728)
    if families:
        for name, changes in REAL_FAMILIES.items():
            WatchedRunner(sidecars.real_model(folder, name, layers=2, **changes), HollowBackend(card))
        WatchedRunner(sidecars.real_model(folder, "glm-4.7-flash", layers=2), HollowBackend(card), cache="q8_0")
        WatchedRunner(tiny.model(folder, "nemotron_h_moe", ("F16",), state_size=128, head_size=64), CudaBackend(card))
        qwen4 = {"layers": 2, "width": 2048, "heads": 16, "head_size": 256, "rope_dims": 64, "q_rank": 320}
        qwen4 |= {"index_heads": 4, "index_size": 128, "index_top": 512}
        WatchedRunner(tiny.model(folder, "qwen4exp", ("Q8_0",), **qwen4), CudaBackend(card))
        WatchedRunner(tiny.model(folder, "mistral3", ("F16",)), CudaBackend(card))
    for architecture, layers in (("lfm2", 1), ("qwen4exp", 2), ("deepseek2", 2 if families else 1)):
        file = tiny.model(folder, architecture, ("F16",), layers=layers, mtp=False)
        WatchedRunner(file, CudaBackend(card), chunk=512 if families else 16)
    in_ram = tiny.model(folder, "qwen3moe", ("Q8_0",), layers=1, expert_hidden=32)
    WatchedRunner(in_ram, CudaBackend(card), host=make_backend("cpu"), offload=(2, True), least_streamed_rows=0)
    sizes = tiny.SMALLEST | {"ratios": (4, 4)}
    own = sidecars.backbone_of(tiny.sizes_of("deepseek4", **sizes), 1)
    head = sidecars.write_block_drafter(folder / "d.gguf", own, [1], types=("F16",), reduced=64)
    file, host = tiny.model(folder, "deepseek4", ("F16",), **sizes), CudaBackend(card)
    with_head(file, head, CudaBackend(card), chunk=32, host=host)
    target, lattice_head = write_pair(folder, "lilicorr with convolutions")
    with_head(target, lattice_head, CudaBackend(card), chunk=16)
    for type_name in ("IQ2_S", "IQ3_XXS") if every_type else ():  # the models above have these only in a mixed launch
        backend = HollowBackend(card)
        weight = backend.load(StoredTensor("w", type_name, (1024, 1024), Path(), 0, 1024))
        backend.ops.linear(
            batch_of(backend, 0, 0, 16), Plain(backend.rows(16, 1024)), [(weight, backend.rows(16, 1024))]
        )
    for kernel, options, code in compiled_kernels(card):
        constants = {name: repr(value) for name, value in options.items() if name.isupper()}
        formats = options["FORMATS"].each if "FORMATS" in options else filter(None, [options.get("FORMAT")])
        floats = (kind for kind in formats if not isinstance(kind, PanelFormat))
        types = [{"name": kind.name, "step": kind.step, "tensor_cores": kind.tensor_cores} for kind in floats]
        yield {"part": "kernels"} | resources(kernel, code) | {"types": types, "constants": constants}


def model_lines(capability):
    """The PTX executor needs a process of its own, since it takes over Triton's driver too."""
    command = [sys.executable, "-m", "tests.support.cuda_counts"]
    output = subprocess.check_output(command, env=os.environ | {"PTX_TARGET": str(capability)}, text=True)
    return [{"part": "models"} | json.loads(line) for line in output.splitlines()]


def main():
    parser, parts = argparse.ArgumentParser(description=__doc__.splitlines()[0]), ["products", "kernels", "models"]
    parser.add_argument("capability", type=int)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--types", nargs="+", choices=PACKED_TYPES, default=MAIN_TYPES)
    for flag in ("--every-type", "--reference-line", "--families", "--allow-wgmma"):
        parser.add_argument(flag, action="store_true")
    flags = parser.parse_args()
    if flags.allow_wgmma:
        from longdraft.runtime.backends.cuda import launcher

        launcher.use_synchronous_mma = lambda: None
        os.environ.pop("DISABLE_MMA_V3", None)

    def show(lines):
        for line in lines:
            print(json.dumps({"triton": triton.__version__} | line), flush=True)

    card = CompilingCard(flags.capability)
    if "products" in flags.only:
        for type_name in PACKED_TYPES if flags.every_type else flags.types:
            show(product_lines(card, type_name))
    if "kernels" in flags.only:
        with tempfile.TemporaryDirectory() as folder:
            show(kernel_lines(card, Path(folder), flags.every_type, flags.reference_line, flags.families))
    if "models" in flags.only:
        show(model_lines(flags.capability))


if __name__ == "__main__":
    main()
