"""Tiny files that llama.cpp can load too, and files that differ from them in one key or one tensor."""

import functools
import random

import numpy as np

from longdraft.gguf_loader.random_weights import random_matrix
from longdraft.runtime.models.model import ARCHITECTURES
from tests.support import tiny

# llama.cpp fixes some sizes in terms of others.
_SIZES = {
    **dict.fromkeys(("qwen2", "qwen2vl", "glm4moe", "lfm2"), {"heads": 3, "kv_heads": 1}),
    "granitehybrid": {"layers": 3},
    "qwen4exp": {"width": 64},
    "deepseek4": {"index_size": 128},
    "smollm3": {"layers": 4, "interval": 4},
}
_WIDE = {"width": 256, "hidden": 256, "heads": 8, "expert_hidden": 256}

# Keys that llama.cpp reads for some architecture, each with a value that asks for something.
ADDED_KEYS = {
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale"), 0.5),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping"), 1.5),
    **dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp", "swiglu_clamp", "post_norm_epsilon"), 0.5),
    **{f"attention.{name}": 0.5 for name in ("scale", "output_scale", "value_scale", "temperature_scale", "clamp_kqv")},
    **{f"attention.{name}": 0.5 for name in ("max_alibi_bias", "layer_norm_epsilon", "qk_clip")},
    **{f"attention.{name}": 2 for name in ("sliding_window", "sliding_window_pattern", "temperature_length")},
    **{f"attention.{name}": 1 for name in ("shared_kv_layers", "head_count_kv")},
    **{f"rope.scaling.{name}": 0.5 for name in ("attn_factor", "yarn_attn_factor", "yarn_ext_factor", "alpha")},
    **{f"rope.scaling.{name}": 4.0 for name in ("factor", "yarn_beta_fast", "yarn_beta_slow", "yarn_log_multiplier")},
    **{
        "rope.scale_linear": 4.0,
        "rope.freq_base_swa": 70.0,
        "rope.dimension_count_swa": 8,
        "rope.scaling.type": "yarn",
    },
    **{"rope.scaling.finetuned": False, "rope.scaling.original_context_length": 8, "attention.causal": False},
    **{"attention.rope_pattern": 0, "hidden_activation": "gelu", "use_parallel_residual": True},
    **{"expert_gating_func": 2, "expert_weights_norm": False, "expert_shared_count": 2, "expert_group_used_count": 1},
    **{"leading_dense_block_count": 1, "moe_every_n_layers": 2, "nextn_predict_layers": 1, "num_loops": 2},
    **{"ssm.dt_b_c_rms": True, "ssm.norm_epsilon": 0.5, "pooling_type": 1, "n_deepstack_layers": 1},
}
_ADDED_TENSORS = (
    *("attn_q.bias", "attn_output.bias", "attn_norm.bias", "ffn_down.bias", "attn_q_norm.weight", "attn_sinks.weight"),
    *("exp_probs_b.bias", "ffn_down.scale", "attn_output.scale", "layer_output_scale.weight", "post_ffw_norm.weight"),
)


@functools.cache
def family(architecture, mtp=False):
    """Its metadata and tensors."""
    metadata, tensors = tiny.parts_of(architecture, mtp=mtp, **_SIZES.get(architecture, {}))
    if architecture in ("qwen35", "qwen35moe", "qwen4exp"):  # llama.cpp turns no feature that lies in no section
        metadata[f"{architecture}.rope.dimension_sections"] = [2, 1, 1, 0]
    return {key: value for key, value in metadata.items() if value is not None}, tensors


def with_type(type_name, architecture="qwen3"):
    return tiny.parts_of(architecture, (type_name,), **_WIDE)


def scaled_nvfp4():
    """Each matrix has a scale, and each stack one for every expert."""
    metadata, tensors = with_type("NVFP4", "qwen3moe")
    rng = np.random.default_rng(0)
    for name, (kind, data) in list(tensors.items()):
        if "gate_inp" in name:
            tensors[name] = "F32", random_matrix(rng, "F32", len(data), _WIDE["width"])
        elif kind == "NVFP4" and name.startswith("blk."):
            scales = "F32", rng.uniform(0.3, 2, len(data) if data.ndim == 3 else 1).astype(np.float32)
            tensors |= {name.replace(".weight", ending): scales for ending in (".scale", ".input_scale")}
    return metadata, tensors


def older_deepseek2():
    """As before April 2025: one `attn_kv_b`, and keys that describe whole heads."""
    metadata, tensors = map(dict, family("deepseek2"))
    for which in ("key", "value"):
        metadata[f"deepseek2.attention.{which}_length"] = metadata.pop(f"deepseek2.attention.{which}_length_mla")
    metadata["deepseek2.attention.head_count_kv"] = metadata["deepseek2.attention.head_count"]
    for layer in range(metadata["deepseek2.block_count"]):
        k_b, v_b = (tensors.pop(f"blk.{layer}.attn_{x}_b.weight")[1].view(np.float32) for x in "kv")
        both = np.concatenate([k_b.transpose(0, 2, 1), v_b], axis=1)
        tensors[f"blk.{layer}.attn_kv_b.weight"] = "F32", np.ascontiguousarray(both.reshape(-1, both.shape[2]))
    return metadata, tensors


def short_phi3():
    metadata, tensors = family("phi3")
    return metadata | {"phi3.context_length": 512, "phi3.rope.scaling.original_context_length": 512}, tensors


WHOLE_FILES = {
    **{name: functools.partial(family, name) for name in ARCHITECTURES},
    "dense granitehybrid": lambda: tiny.parts_of("granitehybrid", experts=0),
    "older deepseek2": older_deepseek2,
    "phi3 with its short factors": short_phi3,
}
QUANTIZED_FILES = {
    **{name: functools.partial(with_type, name) for name in ("IQ1_S", "IQ1_M", "Q1_0", "Q2_0", "TQ1_0", "TQ2_0")},
    "NVFP4 with scales": scaled_nvfp4,
}


def changes_of(architecture):
    """The names of all the single changes of a family's file."""
    metadata, tensors = family(architecture)
    keys = [key.removeprefix(f"{architecture}.") for key in metadata if key.startswith(f"{architecture}.")]
    changes = [f"{verb} key {key}" for key in keys for verb in ("drop", "change")]
    changes += [f"add key {key}" for key in ADDED_KEYS if key not in keys]
    changes += [f"drop tensor {name}" for name in tensors if not name.startswith("blk.") or name[4] in "01"]
    return changes + [f"add tensor blk.1.{name}" for name in _ADDED_TENSORS if f"blk.1.{name}" not in tensors]


def changed(architecture, change):
    metadata, tensors = map(dict, family(architecture))
    verb, what, name = change.split()
    key = f"{architecture}.{name}"
    match verb, what:
        case "drop", "key":
            del metadata[key]
        case "change", "key":
            metadata[key] = _other_value(metadata[key], random.Random(change))
        case "add", "key":
            metadata[key] = ADDED_KEYS[name]
        case "drop", "tensor":
            del tensors[name]
        case "add", "tensor":
            tensors[name] = "F32", np.linspace(0.5, 1.5, _length_of(name, architecture), dtype=np.float32)
    return metadata, tensors


def _other_value(value, rng):
    match value:
        case list():
            return [value[-1], *value[:-1]] if len(set(value)) > 1 else [_other_value(value[0], rng)] * len(value)
        case bool():
            return not value
        case int():
            return rng.choice([value // 2, 2 * value, value - 1, value + 1]) if value else 1
        case float():
            return 0.1 if value < 1e-3 else value / 2
    return "linear"


def _length_of(tensor, architecture):
    sizes = tiny.sizes_of(architecture, **_SIZES.get(architecture, {}))
    lengths = {"attn_q.": sizes.heads * sizes.head_size, "q_norm": sizes.head_size, "sinks": sizes.heads}
    lengths |= {"exp_probs": sizes.experts, "scale": 1}
    return next((length for part, length in lengths.items() if part in tensor), sizes.width)
