"""Qwen2 to Qwen3.6, and Qwen3-Next."""

from dataclasses import replace

import torch
from torch import Tensor

from longdraft.gguf_loader.conversion import metadata, names
from longdraft.gguf_loader.conversion.family import MODEL_TENSORS, Config, Family, Metadata, require
from longdraft.gguf_loader.conversion.layouts import decay, squeezed


def _experts(config: Config) -> Metadata:
    return metadata.experts(config) | {"expert_feed_forward_length": config["moe_intermediate_size"]}


def _qwen3moe(config: Config) -> Metadata:
    return metadata.transformer(config) | _experts(config)


def _hybrid(config: Config) -> Metadata:
    require(config, "linear_value_head_dim", config["linear_key_head_dim"])
    interval = config["full_attention_interval"]
    kinds = config.get("layer_types") or metadata.every(config, interval, "linear_attention")
    return {
        **metadata.transformer(config, partial_rope=True),
        **metadata.mtp(config),
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": [kind == "linear_attention" for kind in kinds] + [False] * config["mtp_blocks"],
        "full_attention_interval": interval,
    }


def _qwen35(config: Config) -> Metadata:
    """For text, every section of the multimodal RoPE has the same position. llama.cpp needs the key all the same."""
    sections = config["rope"].get("mrope_section", [11, 11, 10])
    return _hybrid(config) | {"rope.dimension_sections": [*sections, 0][:4]}


def _with_shared_expert(config: Config) -> Metadata:
    return _experts(config) | {"expert_shared_feed_forward_length": config["shared_expert_intermediate_size"]}


def qwen35moe_metadata(config: Config) -> Metadata:
    return _qwen35({"intermediate_size": config["moe_intermediate_size"]} | config) | _with_shared_expert(config)


def _qwen3next(config: Config) -> Metadata:
    return _hybrid(config) | _with_shared_expert(config)


def _tiled(tensor: Tensor, config: Config) -> Tensor:
    """The checkpoint groups value heads by their key head. In `qwen35` the key heads take turns."""
    key_heads = config["linear_num_key_heads"]
    group = config["linear_num_value_heads"] // key_heads
    return tensor.unflatten(0, (key_heads, group, -1)).transpose(0, 1).flatten(0, 2)


def _tiled_values(tensor: Tensor, config: Config) -> Tensor:
    """For rows that hold queries, then keys, then values."""
    start = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return torch.cat([tensor[:start], _tiled(tensor[start:], config)])


def _qkvz(tensor: Tensor, config: Config) -> list[Tensor]:
    """Qwen3-Next stores the queries, keys, values and gates of one key head together."""
    key_heads, keys = config["linear_num_key_heads"], config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] // key_heads * config["linear_value_head_dim"]
    return [part.flatten(0, 1) for part in tensor.unflatten(0, (key_heads, -1)).split([keys, keys, values, values], 1)]


_MTP: names.Names = {
    "mtp.fc": "nextn.eh_proj",
    **names.centered(
        {
            "mtp.pre_fc_norm_embedding": "nextn.enorm",
            "mtp.pre_fc_norm_hidden": "nextn.hnorm",
            "mtp.norm": "nextn.shared_head_norm",
        }
    ),
}
_HYBRID: names.Names = {
    **names.centered(names.LITERAL_NORMS | names.HEAD_NORMS),
    **names.ATTENTION,
    **_MTP,
    "linear_attn.norm": "ssm_norm",
}
_TILED_DELTA_NET: names.Names = {
    "linear_attn.in_proj_qkv": {"attn_qkv": _tiled_values},
    "linear_attn.in_proj_z": {"attn_gate": _tiled},
    "linear_attn.in_proj_b": {"ssm_beta": _tiled},
    "linear_attn.in_proj_a": {"ssm_alpha": _tiled},
    "linear_attn.conv1d": {"ssm_conv1d": lambda kernel, config: _tiled_values(squeezed(kernel, config), config)},
    "linear_attn.A_log": {"ssm_a": lambda a_log, config: _tiled(decay(a_log, config), config)},
    "linear_attn.dt_bias": {"ssm_dt.bias": _tiled},
    "linear_attn.out_proj": {"ssm_out": lambda matrix, config: _tiled(matrix.T, config).T},
}
_GROUPED_DELTA_NET: names.Names = {
    "linear_attn.in_proj_qkvz": {
        "attn_qkv": lambda matrix, config: torch.cat(_qkvz(matrix, config)[:3]),
        "attn_gate": lambda matrix, config: _qkvz(matrix, config)[3],
    },
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": {"ssm_conv1d": squeezed},
    "linear_attn.A_log": {"ssm_a": decay},
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.out_proj": "ssm_out",
}
_MIXTURE: names.Names = {
    **names.EXPERTS,
    **names.shared_expert("mlp.shared_expert"),
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_ALL_LAYERS_SPARSE: dict[str, list[object]] = {
    "norm_topk_prob": [True],
    "decoder_sparse_step": [1],
    "mlp_only_layers": [[]],
}

QWEN2 = Family(
    "qwen2",
    metadata.transformer,
    names.NORMS | names.ATTENTION | names.FEED_FORWARD,
    accepted={"attention_bias": [True]},
)
QWEN3 = Family("qwen3", metadata.transformer, {**QWEN2.block_tensors, **names.HEAD_NORMS}, defaults={"head_dim": 128})
QWEN3MOE = Family(
    "qwen3moe",
    _qwen3moe,
    names.NORMS | names.ATTENTION | names.HEAD_NORMS | names.EXPERTS,
    defaults={"norm_topk_prob": False},
    accepted=_ALL_LAYERS_SPARSE,
)
QWEN35 = Family(
    "qwen35",
    _qwen35,
    _HYBRID | _TILED_DELTA_NET | names.FEED_FORWARD,
    MODEL_TENSORS | names.centered({"norm": "output_norm"}),
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4},
    accepted={"attn_output_gate": [True], "output_gate_type": ["silu", "swish"], **_ALL_LAYERS_SPARSE},
    layer_types=("full_attention", "linear_attention"),
)
QWEN35MOE = replace(
    QWEN35, architecture="qwen35moe", metadata=qwen35moe_metadata, block_tensors=_HYBRID | _TILED_DELTA_NET | _MIXTURE
)
QWEN3NEXT = replace(
    QWEN35, architecture="qwen3next", metadata=_qwen3next, block_tensors=_HYBRID | _GROUPED_DELTA_NET | _MIXTURE
)
