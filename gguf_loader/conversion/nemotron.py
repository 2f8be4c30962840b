"""Nemotron-H and Nemotron 3. Each layer is just one of Mamba-2, attention and a feed-forward layer."""

import math
from dataclasses import replace

from longdraft.gguf_loader.conversion import metadata, names
from longdraft.gguf_loader.conversion.family import Config, Family, Metadata, refusal
from longdraft.gguf_loader.conversion.layouts import decay, squeezed

# Older checkpoints list their layers in a string of these letters, or by older names.
_KINDS = {
    "M": "linear_attention",
    "*": "full_attention",
    "-": "mlp",
    "E": "moe",
    "mamba": "linear_attention",
    "attention": "full_attention",
}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def _kinds(listed: str | list[str]) -> list[str]:
    return [_KINDS.get(kind, kind) for kind in listed]


def _adapt(family: Family, config: Config) -> tuple[Family, Config]:
    kinds = _kinds(config.get("layers_block_type") or config.get("layer_types") or config["hybrid_override_pattern"])
    if "moe" in kinds:
        family = replace(family, architecture="nemotron_h_moe")
    renamed = {new: config[old] for old, new in _OLDER_KEYS.items() if config.get(old) is not None}
    renamed["head_dim"] = config.get("head_dim") or config["attention_head_dim"]
    return family, config | renamed | {"layer_types": kinds, "num_hidden_layers": len(kinds)}


def _check_layers(config: Config) -> None:
    kinds = config["layer_types"]
    if "moe" in kinds and "mlp" in kinds:
        raise refusal("layers_block_type", kinds, "mlp layers or moe layers, but not both")
    if config.get("num_nextn_predict_layers"):
        head = _kinds(config.get("mtp_layers_block_type") or config.get("mtp_hybrid_override_pattern") or "*E")
        if head != _kinds("*E") or "moe" not in kinds:
            raise refusal("mtp_layers_block_type", head, "attention and then moe, in a model with moe layers")


def _experts(config: Config) -> Metadata:
    keys = metadata.sigmoid_experts(config) | {
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": config["moe_shared_expert_intermediate_size"],
    }
    if config.get("moe_latent_size"):
        keys["moe_latent_size"] = config["moe_latent_size"]
    return keys


def _nemotron(config: Config) -> Metadata:
    _check_layers(config)
    kinds, mtp_blocks = config["layer_types"], config["mtp_blocks"]
    has_experts = "moe" in kinds
    hidden = config["moe_intermediate_size" if has_experts else "intermediate_size"]
    # An MTP block has both attention and experts.
    attends = [kind == "full_attention" for kind in kinds] + [True] * mtp_blocks
    feeds = [kind in ("mlp", "moe") for kind in kinds] + [True] * mtp_blocks
    return {
        **metadata.sizes(config | {"intermediate_size": hidden, "rms_norm_eps": config["layer_norm_epsilon"]}),
        **metadata.mtp(config),
        **(_experts(config) if has_experts else {}),
        "vocab_size": config["vocab_size"],
        "feed_forward_length": [hidden if flag else 0 for flag in feeds],
        "attention.head_count_kv": [config["num_key_value_heads"] if flag else 0 for flag in attends],
        "attention.layer_norm_epsilon": float(config["layer_norm_epsilon"]),
        "rope.scaling.finetuned": False,  # llama.cpp's way to say that a hybrid has no RoPE
        "ssm.conv_kernel": config["conv_kernel"],
        "ssm.state_size": config["ssm_state_size"],
        "ssm.group_count": config["n_groups"],
        "ssm.inner_size": config["mamba_num_heads"] * config["mamba_head_dim"],
        "ssm.time_step_rank": config["mamba_num_heads"],
    }


_MAMBA: names.Names = {
    "mixer.in_proj": "ssm_in",
    "mixer.conv1d": {"ssm_conv1d": lambda tensor, config: squeezed(tensor, config) if tensor.ndim == 3 else tensor},
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.A_log": {"ssm_a": lambda a_log, config: decay(a_log, config)[:, None]},
    "mixer.D": {"ssm_d": lambda skip, _: skip[:, None]},
    "mixer.norm": {"ssm_norm": lambda weight, config: weight.unflatten(0, (config["n_groups"], -1))},
    "mixer.out_proj": "ssm_out",
}
_ATTENTION: names.Names = {key.replace("self_attn", "mixer"): name for key, name in names.ATTENTION.items()}
_PARTS = ("up", "down")
_MIXTURE: names.Names = {
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    **{f"mixer.experts.E.{part}_proj": f"ffn_{part}_exps" for part in _PARTS},
    **{f"mixer.experts.{part}_proj": f"ffn_{part}_exps" for part in _PARTS},
    **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS},
}
# The checkpoint's two MTP layers, attention and then experts, become one block.
_MTP: names.Names = {
    **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")},
    **{f"mtp.layers.1.{key}": name for key, name in _MIXTURE.items()},
    "mtp.layers.1.norm": "post_attention_norm",
    "mtp.layers.1.final_layernorm": "nextn.shared_head_norm",
}

NEMOTRON_H = Family(
    "nemotron_h",
    _nemotron,
    {
        "norm": "attn_norm",
        **_MAMBA,
        **_ATTENTION,
        **{f"mixer.{part}_proj": f"ffn_{part}" for part in _PARTS},
        **_MIXTURE,
        **_MTP,
    },
    {"embeddings": "token_embd", "embedding": "token_embd", "norm_f": "output_norm", "lm_head": "output"},
    defaults={
        "attention_head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1,
    },
    accepted={
        "mlp_hidden_act": ["relu2"],
        "mamba_hidden_act": ["silu"],
        "use_bias": [False],
        "mamba_proj_bias": [False],
        "use_conv_bias": [True],
        "sliding_window": [],
        "time_step_limit": [[0, math.inf], [0, {"__float__": "Infinity"}]],  # as transformers 4 and 5 write it
    },
    layer_types=("linear_attention", "full_attention", "mlp", "moe"),
    adapt=_adapt,
)
