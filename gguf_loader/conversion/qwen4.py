"""Qwen3.8-Flash-Next (`qwen4exp`)."""

import re
from dataclasses import replace

import numpy as np
from torch import Tensor

from longdraft.gguf_loader.conversion import names, qwen
from longdraft.gguf_loader.conversion.family import Config, Metadata, refusal
from longdraft.gguf_loader.conversion.layouts import squeezed
from longdraft.gguf_loader.conversion.shards import Joined, Stored

_TABLE_PART = re.compile(r"layers\.\d+\.ple\.ple_embedding\.ngram_embedding\.(?:shard_(\d+)\.)?weight")
_HASH_CONSTANT = re.compile(r"layers\.\d+\.ple\.ple_embedding\.(layer_multipliers|ngram_heads_\w+)")


def _metadata(config: Config) -> Metadata:
    metadata, ratio = qwen.qwen35moe_metadata(config), config["indexer_compress_ratio"]
    metadata |= {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "attention.compress_ratios": [0 if each else ratio for each in metadata["attention.recurrent_layers"]],
    }
    return metadata | _ngram_metadata(config) if config.get("ple_layer_ids") else metadata


def _ngram_metadata(config: Config) -> Metadata:
    """The hash's constants are tensors in a checkpoint, so they are missing while only the settings are checked."""
    if len(config["ple_layer_ids"]) > 1:
        raise refusal("ple_layer_ids", config["ple_layer_ids"], "one layer")
    heads, ends = (config["ngram_size"] - 1) * config["heads_per_ngram"], config["text_eos_token_id"]
    return {
        "ple.layers": [config["ple_layer_ids"][0] - 1],
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": ends[0] if isinstance(ends, list) else ends,
        "embedding_length_per_layer_input": (config.get("ple_embed_dim") or config["hidden_size"]) // heads,
    } | {f"ple.{name.replace('ngram_heads', 'head')}": x for name, x in config.get("hash_constants", {}).items()}


def _regroup(tensors: dict[str, Stored], config: Config) -> tuple[dict[str, Stored], Config]:
    kept, parts, constants = {}, {}, {}
    for name, tensor in tensors.items():
        if part := _TABLE_PART.fullmatch(name):
            parts[int(part[1] or 0)] = tensor
        elif constant := _HASH_CONSTANT.fullmatch(name):
            constants[constant[1]] = tensor.read().numpy().astype(np.uint64)
        else:
            kept[name] = tensor
    if parts:
        kept["ngram_table.weight"] = Joined.of([parts[index] for index in range(len(parts))], axis=0)
    if "mtp.fc_embedding.weight" in kept:
        kept["mtp.fc.weight"] = Joined.of([kept.pop(f"mtp.fc_{x}.weight") for x in ("embedding", "hidden")], axis=1)
    return kept, config | {"hash_constants": constants}


def _index_queries(matrix: Tensor, config: Config) -> Tensor:
    return matrix[: -config["indexer_head_dim"]]


def _index_keys(matrix: Tensor, config: Config) -> Tensor:
    return matrix[-config["indexer_head_dim"] :]


def _streams(module: str, name: str) -> names.Names:
    return {
        **names.centered({f"{module}.hc_norm": f"{name}_norm"}),
        f"{module}.input_mix_weight_down": f"{name}_down",
        f"{module}.input_mix_weight_up": f"{name}_up",
        f"{module}.block_inject_weight": f"{name}_inject",
    }


_BLOCK: names.Names = {
    **qwen.QWEN35MOE.block_tensors,
    **_streams("attn_hyper_connection", "hc_attn"),
    **_streams("mlp_hyper_connection", "hc_ffn"),
    **_streams("mtp.hyper_connection_mixer", "nextn.hc_head"),
    "self_attn.indexer.index_qk_proj": {"indexer.q_proj": _index_queries, "indexer.k_proj": _index_keys},
    **names.centered({f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"}),
    **names.centered({f"ple.norm_{x}": f"ple_norm_{x}" for x in ("key", "query", "conv")}),
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.conv1d": {"ple_conv1d": squeezed},
}
_OUTSIDE_BLOCKS: names.Names = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "ngram_table": "per_layer_token_embd",
    **_streams("hyper_connection_mixer", "output_hc"),
}
_DEFAULTS = {"hc_count": 4, "hc_lowrank": 320, "ngram_size": 3, "heads_per_ngram": 8, "ple_conv_kernel_size": 4}

QWEN4EXP = replace(
    qwen.QWEN35MOE,
    architecture="qwen4exp",
    metadata=_metadata,
    block_tensors=_BLOCK,
    model_tensors=_OUTSIDE_BLOCKS,
    # Without `output_gate_type`, transformers gates the delta net by SiLU, which `qwen4exp` cannot express.
    defaults=qwen.QWEN35MOE.defaults | _DEFAULTS | {"output_gate_type": "silu", "partial_rotary_factor": 1.0},
    accepted={**qwen.QWEN35MOE.accepted, "output_gate_type": ["sigmoid"], "indexer_kv_heads": [1], "hc_count": [4]},
    layer_types=("full_attention", "indexed_attention", "linear_attention"),
    regroup=_regroup,
)
