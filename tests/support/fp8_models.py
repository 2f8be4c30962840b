"""Makes tiny FP8 models: checkpoints in each layout of scales, and GGUF files of F8_E4M3.

Each comes with a float32 twin that holds the same weights multiplied out. The codes are torch's, not longdraft's.
"""

import json
import re
import shutil
import zlib
from collections import defaultdict
from dataclasses import dataclass

import torch

from longdraft.gguf_loader.blocks import FP8
from tests.support import checkpoints, tiny

WHOLE = 1 << 20  # the side of a block that spans any tiny matrix
FP8_MAX = 448


@dataclass(frozen=True)
class Layout:
    settings: dict | None  # the `quantization_config`
    block: tuple[int, int]
    scale_name: str = "weight_scale_inv"
    scale_type: torch.dtype = torch.float32
    form: str = "grid"  # of a matrix's scales: "grid", "flat", "scalar" or "spaced"
    input_scale_name: str = ""


def _fp8(**more):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"} | more


def compressed_tensors(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


# Published blocks are 128 x 128. These cut through the tiny models' heads, and are cut short at most edges.
_BLOCK = 24, 40
_BLOCKS, _POWERS = _fp8(weight_block_size=_BLOCK), _fp8(weight_block_size=_BLOCK, scale_fmt="ue8m0")
LAYOUTS = {
    "qwen": Layout(_BLOCKS, _BLOCK, scale_type=torch.bfloat16),
    "deepseek": Layout(_BLOCKS, _BLOCK),
    "ue8m0": Layout(_POWERS, _BLOCK, scale_type=torch.float8_e8m0fnu),
    "mxfp8": Layout({"quant_method": "mxfp8"}, (1, 32), scale_type=torch.uint8),
    "tensor": Layout(
        compressed_tensors(strategy="tensor"), (WHOLE, WHOLE), "weight_scale", torch.float16, "flat", "input_scale"
    ),
    "channel": Layout(compressed_tensors(strategy="channel"), (1, WHOLE), "weight_scale", torch.bfloat16),
    "block": Layout(compressed_tensors(strategy="block", block_structure=_BLOCK), _BLOCK, "weight_scale"),
    "modelopt": Layout(_modelopt("FP8"), (WHOLE, WHOLE), "weight_scale", form="scalar", input_scale_name="input_scale"),
    "modelopt-channel": Layout(_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, WHOLE), "weight_scale", form="flat"),
    "modelopt-block": Layout(_modelopt("FP8_PB_WO"), (128, 128), "weight_scale", form="spaced"),
    "mistral": Layout(_fp8(), (WHOLE, WHOLE), "qscale_weight", form="scalar", input_scale_name="qscale_act"),
    "undeclared": Layout(None, (WHOLE, WHOLE), "weight_scale", form="scalar"),
}


def quantize(matrix, block, scale_type=torch.float32, seed=0):
    """Return the codes, the grid of scales, and their product. Scales vary at random, so that no two can be swapped."""
    generator = torch.Generator().manual_seed(seed)
    rows, columns = (torch.arange(length) // size for length, size in zip(matrix.shape, block, strict=True))
    headroom = 1 + 7 * torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1, generator=generator)
    scales = headroom * matrix.abs().max() / FP8_MAX
    if scale_type.itemsize == 1:
        exponents = scales.log2().ceil()
        scales, stored = exponents.exp2(), (exponents + 127).to(torch.uint8).view(scale_type)
    else:
        stored = scales.to(scale_type)
        scales = stored.float()
    each = scales[rows][:, columns]
    codes = (matrix / each).to(torch.float8_e4m3fn)
    return codes, stored, codes.float() * each


def _quantize_all(weight, block, scale_type, name):
    """As `quantize`, for a matrix or a stack."""
    seed = zlib.crc32(name.encode())
    if weight.ndim == 2:
        return quantize(weight, block, scale_type, seed)
    experts = [quantize(matrix, block, scale_type, seed + index) for index, matrix in enumerate(weight)]
    return tuple(torch.stack(parts) for parts in zip(*experts, strict=True))


def _in_form(scales, form):
    experts, (down, across) = scales.shape[:-2], scales.shape[-2:]
    shape = {"grid": (down, across), "flat": (down,), "scalar": (), "spaced": (down, 1, across, 1)}[form]
    return scales.reshape((*experts, *shape))


def save_tensors(folder, tensors):
    """Replace a checkpoint's weights. Each layer gets a shard, whose name only the index gives."""
    from safetensors.torch import save_file

    for path in folder.glob("*.safetensors"):
        path.unlink()
    shards = defaultdict(dict)
    for key, tensor in tensors.items():
        layer = re.search(r"layers\.(\d+)", key)
        name = "mtp" if key.startswith("mtp.") else f"layers-{layer[1]}" if layer else "outside"
        shards[f"{name}.safetensors"][key] = tensor.contiguous().clone()
    for name, shard in shards.items():
        save_file(shard, folder / name)
    weight_map = {key: name for name, shard in shards.items() for key in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def load_tensors(folder):
    from safetensors.torch import load_file

    return {key: x.clone() for path in folder.glob("*.safetensors") for key, x in load_file(path).items()}


def set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


_QUANTIZED = re.compile(r"(_proj|_proj_qkv|_proj_z|_with_mqa)(\.weight)?$")


def quantize_checkpoint(folder, layout):
    """Turn the projections of the checkpoint in `folder` into FP8. Returns the folder of its twin."""
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-twin"))
    packed = load_tensors(folder)
    exact = dict(packed)
    for key in filter(_QUANTIZED.search, exact):
        packed[key], scales, exact[key] = _quantize_all(exact[key], layout.block, layout.scale_type, key)
        if key.endswith(".weight"):
            prefix, scale_name = key.removesuffix("weight"), layout.scale_name
        else:
            prefix, scale_name = f"{key}_", layout.scale_name.removeprefix("weight_")
        packed[prefix + scale_name] = _in_form(scales, layout.form)
        if layout.input_scale_name:
            packed[prefix + layout.input_scale_name] = torch.tensor(0.5)
    save_tensors(folder, packed)
    save_tensors(twin, exact)
    set_quantization(folder, layout.settings)
    return twin


def write_float_hybrid(folder, stacked=False):
    """A checkpoint with Qwen3.6's names: a delta net, attention, experts, an MTP head, and a piece of a tower."""
    model = checkpoints.write_checkpoint("qwen35moe", folder)
    saved = model.state_dict() if stacked else load_tensors(folder)
    tensors = {re.sub(r"^model\.(language_model\.)?", "model.language_model.", key): x for key, x in saved.items()}
    attention_layer = "model.language_model.layers.1."
    for key in [key for key in tensors if key.startswith(attention_layer)]:
        tensors[key.replace(attention_layer, "mtp.layers.0.")] = tensors[key].flip(0)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = 0.2 * torch.randn(64)
    tensors["mtp.fc.weight"] = torch.randn(64, 128) / 8
    tensors["model.visual.blocks.0.attn.out_proj.weight"] = torch.randn(16, 16)
    save_tensors(folder, tensors)


def write_hybrid_checkpoint(folder, layout="qwen", stacked=False):
    """A tiny Qwen3.6 in FP8. Returns the folder of its twin."""
    write_float_hybrid(folder, stacked)
    return quantize_checkpoint(folder, LAYOUTS[layout])


_STAYS_FLOAT = re.compile(r"gate_inp|conv|norm|\.bias$|_ape|_fn")


def quantize_parts(tensors):
    """From the F32 tensors of a GGUF file to those of an F8_E4M3 file, and those of its twin."""
    packed, exact = dict(tensors), dict(tensors)
    for name, (type_name, data) in tensors.items():
        if type_name != "F32" or data.ndim == 1 or not name.endswith(".weight") or _STAYS_FLOAT.search(name):
            continue
        weight = torch.from_numpy(data.view("float32"))
        codes, scales, values = _quantize_all(weight, (WHOLE, WHOLE), torch.float32, name)
        stem, scales = name.removesuffix(".weight"), scales.flatten().numpy()
        if own := tensors.get(f"{stem}.scale"):  # Gemma 4's scale of each expert's output
            scales = scales * own[1]
        packed[name], exact[name] = (FP8, codes.view(torch.uint8).numpy()), ("F32", values.numpy())
        packed[f"{stem}.scale"], packed[f"{stem}.input_scale"] = ("F32", scales), ("F32", scales / 2)
    return packed, exact


def write_hybrid_gguf(folder, architecture="qwen35moe", **sizes):
    """A tiny Qwen3.6, or another family, in F8_E4M3. Returns the opened file and its twin."""
    metadata, tensors = tiny.parts_of(architecture, **sizes)
    packed, exact = quantize_parts(tensors)
    return tiny.saved(folder / "fp8.gguf", metadata, packed), tiny.saved(folder / "twin.gguf", metadata, exact)
