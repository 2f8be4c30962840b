"""Converts a Llama-architecture safetensors checkpoint to GGUF."""

import json
import math
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from gguf_loader.convert_tokenizer import write_tokenizer
from gguf_loader.errors import BadInput
from gguf_loader.progress import progress_bar

_CHUNK_VALUES = 1 << 18  # converted at a time, so that numpy's temporaries stay in the processor's cache


def read_config(folder: Path) -> dict[str, Any]:
    """Return the checkpoint's settings, if it is one that can be converted."""
    config = json.loads((folder / "config.json").read_bytes())
    config["rope"] = config.get("rope_parameters") or config.get("rope_scaling") or {}
    config["rope_type"] = config["rope"].get("rope_type", config["rope"].get("type"))
    supported: dict[str, list[object]] = {
        "model_type": ["llama", "mistral", "smollm3"],
        "hidden_act": ["silu", None],
        "rope_type": ["default", "linear", "llama3", None],
        "attention_bias": [False, None],
        "mlp_bias": [False, None],
        "use_sliding_window": [False, None],
        "quantization_config": [None],
    }
    for key, values in supported.items():
        if config.get(key) not in values:
            raise BadInput(
                f"This checkpoint has {key} = {config.get(key)!r:.60}, and only plain Llama models are converted. "
                "Name a repository that has GGUF files."
            )
    return config


def convert(folder: Path, target: Path, type_name: str) -> None:
    """Write the checkpoint in `folder` to `target`, one tensor at a time."""
    try:
        architecture = "smollm3" if read_config(folder)["model_type"] == "smollm3" else "llama"
        with closing(gguf.GGUFWriter(target, architecture)) as writer:
            _write(writer, folder, Type[type_name])
    except (KeyError, ValueError, SafetensorError) as error:
        raise BadInput(f"The checkpoint in {folder} is damaged or incomplete: {error!r}") from error


def _write(writer: gguf.GGUFWriter, folder: Path, wanted: Type) -> None:
    config = read_config(folder)
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    _write_settings(writer, config, head_size)
    write_tokenizer(writer, folder, config)
    extras = {"rope_freqs.weight": _llama3_divisors(config, head_size)} if config["rope_type"] == "llama3" else {}
    for name, values in extras.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    plan = []
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as shard:
            for key in sorted(shard.keys()):
                if key.endswith("rotary_emb.inv_freq"):
                    continue
                name = names[key.removesuffix(".weight")] + ".weight"
                shape = shard.get_slice(key).get_shape()
                kind = (
                    Type.F32 if len(shape) == 1 else Type.F16 if shape[1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted
                )
                size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
                writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
                plan.append((path, key, kind))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in extras.values():
        writer.write_tensor_data(values)
    with progress_bar(f"converting to {wanted.name}", len(plan), "tensor") as bar:
        for path, key, kind in plan:
            writer.write_tensor_data(_converted_tensor(path, key, kind, head_size))
            bar.update()


def _converted_tensor(path: Path, key: str, kind: Type, head_size: int) -> NDArray[Any]:
    with safe_open(path, "pt") as shard:
        tensor = shard.get_tensor(key)
    if key.endswith(("q_proj.weight", "k_proj.weight")):
        # The checkpoint turns rows i and i + d/2 of a head together. GGUF keeps such pairs side by side.
        tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
    chunks = tensor.split(max(1, _CHUNK_VALUES // tensor[0].numel()))
    return np.concatenate([gguf.quantize(chunk.float().numpy(), kind) for chunk in chunks])


def _rope_base(config: dict[str, Any]) -> float:
    return float(config["rope"].get("rope_theta") or config.get("rope_theta", 10000))


def _write_settings(writer: gguf.GGUFWriter, config: dict[str, Any], head_size: int) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    context = config["max_position_embeddings"]
    writer.add_context_length(min(context, config.get("sliding_window") or context))  # attention here never slides
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(_rope_base(config))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if config["model_type"] == "smollm3":
        writer.add_array("smollm3.attention.rope_pattern", [bool(turns) for turns in config["no_rope_layers"]])
    if config["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config["rope"]["factor"])


def _llama3_divisors(config: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    """Llama 3 slows the pairs that turn little within its first training length, keeps the fast ones, and blends."""
    rope = config["rope"]
    frequencies = _rope_base(config) ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)
