"""The metadata that most families share: sizes, RoPE and experts."""

import math

import gguf
import numpy as np

from longdraft.gguf_loader.conversion.family import Config, Metadata, Vectors, refusal, require


def sizes(config: Config) -> Metadata:
    return {
        "block_count": config["num_hidden_layers"] + config["mtp_blocks"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
    }


def transformer(config: Config, partial_rope: bool = False) -> Metadata:
    """The sizes and RoPE of a model whose layers all have one kind of RoPE."""
    rope = config["rope"]
    if not partial_rope:
        require(rope, "partial_rotary_factor", 1)
    return {
        **sizes(config),
        "rope.dimension_count": int(config["head_dim"] * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **rope_scaling(config, rope),
    }


def rope_scaling(config: Config, rope: Config) -> Metadata:
    match rope["rope_type"]:
        case "default":
            return {}
        case "linear":
            return {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
        case "yarn":
            return _yarn(config, rope)
    raise refusal("rope_type", rope["rope_type"], "default, linear, yarn, and llama3 in Llama")


def _yarn(config: Config, rope: Config) -> Metadata:
    for key in ("attention_factor", "attn_factor", "mscale", "mscale_all_dim"):
        require(rope, key)
    require(rope, "extrapolation_factor", 1)
    trained = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(rope["factor"]),
        "rope.scaling.original_context_length": trained,
    }
    if "truncate" in rope:
        keys["rope.scaling.yarn_truncate"] = bool(rope["truncate"])
    return keys | {f"rope.scaling.yarn_{key}": float(rope[key]) for key in ("beta_fast", "beta_slow") if rope.get(key)}


def llama3_divisors(config: Config) -> Vectors:
    """Llama 3 slows the pairs that turn little within its first training length, keeps the fast ones, and blends."""
    rope, head_size = config["rope"], config["head_dim"]
    if rope["rope_type"] != "llama3":
        return {}
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}


def expert_count(config: Config) -> int:
    """Families, and versions of transformers, name it differently."""
    return int(config.get("n_routed_experts") or config.get("num_experts") or config["num_local_experts"])


def experts(config: Config) -> Metadata:
    return {"expert_count": expert_count(config), "expert_used_count": config["num_experts_per_tok"]}


def sigmoid_experts(config: Config) -> Metadata:
    """DeepSeek-V3's routing, which may choose the best groups of experts first."""
    count, used = expert_count(config), config["num_experts_per_tok"]
    groups, used_groups = config.get("n_group") or 1, config.get("topk_group") or 1
    if groups > 1 and (count % groups or count < 2 * groups):
        raise refusal("n_group", groups, f"a number that splits {count} experts into equal groups of two or more")
    if used_groups > groups or count // groups * used_groups < used:
        raise refusal("topk_group", used_groups, f"at most {groups}, and enough groups to hold {used} experts")
    return experts(config) | {
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_group_count": groups,
        "expert_group_used_count": used_groups,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_weights_scale": float(config["routed_scaling_factor"]),
        "expert_weights_norm": bool(config["norm_topk_prob"]),
    }


def mtp(config: Config) -> Metadata:
    return {"nextn_predict_layers": config["mtp_blocks"]} if config["mtp_blocks"] else {}


def soft_cap(config: Config) -> Metadata:
    cap = config.get("final_logit_softcapping")
    return {"final_logit_softcapping": float(cap)} if cap else {}


def every(config: Config, period: int, kind: str) -> list[str]:
    """Layer types in which the last layer of each period has full attention, and the others are of `kind`."""
    return [kind if (index + 1) % period else "full_attention" for index in range(config["num_hidden_layers"])]
