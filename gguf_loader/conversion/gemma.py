"""Gemma 3 and Gemma 4."""

from dataclasses import replace

import gguf
import numpy as np

from longdraft.gguf_loader.conversion import metadata, names
from longdraft.gguf_loader.conversion.family import MODEL_TENSORS, Config, Family, Metadata, Vectors, refusal, require

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_PERIOD = 6  # five windowed layers, then a global one
_LAYERS_OF_27B = 62


def _ropes(config: Config) -> tuple[Config, Config]:
    """The RoPE of the windowed layers and of the global ones. Older checkpoints describe only the second in full."""
    rope = config["rope"]
    windowed = {"rope_type": "default", "rope_theta": config["rope_local_base_freq"]} | rope.get(_LOCAL, {})
    require(windowed, "rope_type", "default")
    require(windowed, "partial_rotary_factor", 1)
    return windowed, rope | rope.get(_GLOBAL, {})


def _gemma(config: Config) -> Metadata:
    windowed, full = _ropes(config)
    return {
        **metadata.sizes(config),
        **metadata.soft_cap(config),
        "rope.freq_base": float(full["rope_theta"]),
        "rope.freq_base_swa": float(windowed["rope_theta"]),
        "attention.sliding_window": config["sliding_window"],
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _gemma3(config: Config) -> Metadata:
    # No key gives the pattern of windows or the scale of scores, so they must be those that readers assume.
    require(config, "sliding_window_pattern", _PERIOD)
    require(config, "layer_types", metadata.every(config, _PERIOD, _LOCAL))
    if config["num_hidden_layers"] == _LAYERS_OF_27B:
        require(config, "query_pre_attn_scalar", config["hidden_size"] // config["num_attention_heads"])
    else:
        require(config, "query_pre_attn_scalar", config["head_dim"])
    _, full = _ropes(config)
    require(full, "partial_rotary_factor", 1)
    return _gemma(config) | metadata.rope_scaling(config, full)


def _windowed(config: Config) -> list[bool]:
    """Gemma 4's last layer is global, whatever its type says."""
    kinds = config.get("layer_types") or metadata.every(config, _PERIOD, _LOCAL)
    return [kind == _LOCAL for kind in kinds[:-1]] + [False]


def _global_heads(config: Config) -> tuple[int, int]:
    """The head size and the KV heads of Gemma 4's global layers."""
    usual = {"head_dim": config["head_dim"], "num_key_value_heads": config["num_key_value_heads"]}
    if "per_layer_config" not in config:
        own_kv_heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
        return config["global_head_dim"], own_kv_heads or config["num_key_value_heads"]
    changes = {int(index): change for index, change in (config["per_layer_config"] or {}).items()}
    windowed = _windowed(config)
    layers = [usual | changes.get(index, {}) for index in range(len(windowed))]
    last = layers[-1]
    if last.keys() != usual.keys() or layers != [usual if local else last for local in windowed]:
        raise refusal("per_layer_config", changes, "one head size and one count of KV heads for all global layers")
    return last["head_dim"], last["num_key_value_heads"]


def _gemma4(config: Config) -> Metadata:
    windowed, shared = _windowed(config), config.get("num_kv_shared_layers") or 0
    head_size, kv_heads = _global_heads(config)
    per_layer_width = config["hidden_size_per_layer_input"] or 0
    keys = _gemma(config) | {
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.key_length_swa": config["head_dim"],
        "attention.value_length_swa": config["head_dim"],
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": per_layer_width,
        "rope.dimension_count": head_size,
        "rope.dimension_count_swa": config["head_dim"],
    }
    if per_layer_width:
        require(config, "vocab_size_per_layer_input", config["vocab_size"])
    if kv_heads != config["num_key_value_heads"]:
        keys["attention.head_count_kv"] = [config["num_key_value_heads"] if local else kv_heads for local in windowed]
    if config.get("use_double_wide_mlp"):
        hidden = config["intermediate_size"]
        keys["feed_forward_length"] = [hidden] * (len(windowed) - shared) + [2 * hidden] * shared
    if config.get("enable_moe_block"):
        keys["expert_count"] = metadata.expert_count(config)
        keys["expert_used_count"] = config["top_k_experts"]
        keys["expert_feed_forward_length"] = config.get("moe_intermediate_size") or config["expert_intermediate_size"]
    return keys


def _proportional_divisors(config: Config) -> Vectors:
    """Gemma 4's global layers turn only their fastest pairs. A huge divisor stops each of the others."""
    _, full = _ropes(config)
    require(full, "rope_type", "proportional")
    require(full, "factor", 1)
    pairs = _global_heads(config)[0] // 2
    turning = int(pairs * full.get("partial_rotary_factor", 1))
    return {"rope_freqs.weight": np.where(np.arange(pairs) < turning, 1, 1e30).astype(np.float32)}


_DEFAULTS: Config = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_ACCEPTED: dict[str, list[object]] = {
    "hidden_act": ["gelu_pytorch_tanh"],
    "hidden_activation": ["gelu_pytorch_tanh"],
    "use_bidirectional_attention": [False, "vision"],
}

GEMMA3 = Family(
    "gemma3",
    _gemma3,
    names.centered(names.SANDWICH_NORMS | names.HEAD_NORMS) | names.ATTENTION | names.FEED_FORWARD,
    MODEL_TENSORS | names.centered({"norm": "output_norm"}),
    defaults=_DEFAULTS | {"vocab_size": 262208, "sliding_window": 4096, "query_pre_attn_scalar": 256},
    accepted=_ACCEPTED,
    layer_types=(_LOCAL, _GLOBAL),
)
GEMMA4 = Family(
    "gemma4",
    _gemma4,
    {
        **names.SANDWICH_NORMS,
        **names.HEAD_NORMS,
        **names.ATTENTION,
        **names.FEED_FORWARD,
        "layer_scalar": "layer_output_scale",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps",
        "experts.down_proj": "ffn_down_exps",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    },
    {
        **MODEL_TENSORS,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
    },
    defaults={
        **_DEFAULTS,
        "vocab_size": 262144,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {_GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    },
    accepted=_ACCEPTED,
    layer_types=(_LOCAL, _GLOBAL),
    vectors=_proportional_divisors,
)
# The 12B model. It differs in how it reads images, and has no per-layer embeddings.
GEMMA4_UNIFIED = replace(GEMMA4, defaults=GEMMA4.defaults | {"sliding_window": 1024, "hidden_size_per_layer_input": 0})
