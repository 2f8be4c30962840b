"""Reads config.json, finds the checkpoint's family, and refuses settings that no GGUF key can express."""

import json
from collections.abc import Sequence
from pathlib import Path

from longdraft.gguf_loader.conversion import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    lfm2,
    llama,
    muse_glimmer,
    nemotron,
    qwen,
    qwen4,
    scaled_fp8,
)
from longdraft.gguf_loader.conversion.family import Config, Family, refusal, require

# Keyed by the text model's `model_type`.
FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "mixtral": llama.MIXTRAL,
    "ministral3": llama.MINISTRAL3,
    "smollm3": llama.SMOLLM3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3MOE,
    "qwen3_next": qwen.QWEN3NEXT,
    "qwen3_5_text": qwen.QWEN35,
    "qwen3_5_moe_text": qwen.QWEN35MOE,
    "qwen4_exp_text": qwen4.QWEN4EXP,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "gemma4_unified_text": gemma.GEMMA4_UNIFIED,
    "gpt_oss": gpt_oss.GPT_OSS,
    "glm4_moe": glm.GLM4MOE,
    "glm4_moe_lite": deepseek.GLM_FLASH,
    "deepseek_v3": deepseek.DEEPSEEK3,
    "nemotron_h": nemotron.NEMOTRON_H,
    "lfm2": lfm2.LFM2,
    "muse_glimmer_text": muse_glimmer.MUSE_GLIMMER,
}

# Multimodal models whose text model runs alone, each with the type that its `text_config` has by default.
WRAPPERS = {
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen4_exp": "qwen4_exp_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "muse_glimmer": "muse_glimmer_text",
}

# A family's own entry replaces the one here.
_ACCEPTED: dict[str, Sequence[object]] = {
    "quant_method": scaled_fp8.METHODS,
    "hidden_act": ["silu"],
    "hidden_activation": ["silu"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "use_sliding_window": [False],
    "attn_logit_softcapping": [],
    "dual_chunk_attention_config": [],
    "is_causal": [True],
}


def read_settings(folder: Path) -> tuple[Family, Config]:
    config = _text_config(json.loads((folder / "config.json").read_bytes()))
    if config.get("model_type") not in FAMILIES:
        raise refusal("model_type", config.get("model_type"), ", ".join(FAMILIES))
    family = FAMILIES[config["model_type"]]
    family, config = family.adapt(family, family.defaults | config)
    quantization = config.get("quantization_config") or config.get("quantization") or {}
    if quantization:
        config["quant_method"] = quantization.get("quant_method") or "unknown"
    for key, accepted in {**_ACCEPTED, **family.accepted}.items():
        require(config, key, *accepted)
    _check_layer_types(family, config)
    heads = config["num_attention_heads"]
    return family, config | {
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "rope": _rope(config),
        "fp8_block": scaled_fp8.block_size(config.get("quant_method"), quantization),
        "mtp_blocks": 0,  # only the weights can tell, because many checkpoints claim a head that they lack
    }


def _text_config(config: Config) -> Config:
    """`text_eos_token_id` is the text model's own, which a wrapper's does not replace."""
    if config.get("model_type") not in WRAPPERS:
        return config | {"text_eos_token_id": config.get("eos_token_id")}
    text = {"model_type": WRAPPERS[config["model_type"]]} | config["text_config"]
    text["text_eos_token_id"] = text.get("eos_token_id", config.get("eos_token_id"))
    inherited = ("bos_token_id", "eos_token_id", "quantization_config", "quantization")
    return text | {key: config[key] for key in inherited if config.get(key) is not None}


def _check_layer_types(family: Family, config: Config) -> None:
    kinds, layers = config.get("layer_types"), config["num_hidden_layers"]
    if kinds and (len(kinds) != layers or not set(kinds) <= set(family.layer_types)):
        raise refusal("layer_types", kinds, f"{' or '.join(family.layer_types)}, for each of {layers} layers")


def _rope(config: Config) -> Config:
    """Gather RoPE's settings, which transformers 4 spreads over several keys."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    given = {key: value for key, value in rope.items() if value is not None}
    return {"rope_theta": 10000, "rope_type": given.get("type", "default")} | outer | given
