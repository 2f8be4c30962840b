"""Llama, and the families that share its layout: Mistral, Mixtral, Ministral 3 and SmolLM3."""

from dataclasses import replace

from longdraft.gguf_loader.conversion import metadata, names
from longdraft.gguf_loader.conversion.family import Config, Family, Metadata, refusal, require


def _llama(config: Config) -> Metadata:
    if config["rope"]["rope_type"] == "llama3":  # a tensor holds this scaling
        config = config | {"rope": config["rope"] | {"rope_type": "default"}}
    # Attention here never slides, so the context ends where the window would start to.
    context = config["max_position_embeddings"]
    return metadata.transformer(config) | {"context_length": min(context, config.get("sliding_window") or context)}


def _mixtral(config: Config) -> Metadata:
    return _llama(config) | metadata.experts(config)


def _smollm3(config: Config) -> Metadata:
    layers, step = config["num_hidden_layers"], config["no_rope_layer_interval"]
    has_rope = config.get("no_rope_layers") or [(index + 1) % step for index in range(layers)]  # 1 means RoPE
    return metadata.transformer(config) | {"attention.rope_pattern": [bool(flag) for flag in has_rope[:layers]]}


def _ministral3(config: Config) -> Metadata:
    rope = dict(config["rope"])
    if rope["rope_type"] != "yarn":
        raise refusal("rope_type", rope["rope_type"], "yarn")
    require(rope, "mscale", 1)
    mscale, all_dims = rope.pop("mscale", None), rope.pop("mscale_all_dim", None)
    keys = _llama(config | {"rope": rope}) | {"attention.temperature_scale": float(rope["llama_4_scaling_beta"])}
    if mscale and all_dims:  # transformers needs both to use either
        keys["rope.scaling.yarn_log_multiplier"] = float(all_dims)
    return keys


LLAMA = Family(
    "llama",
    _llama,
    names.NORMS | names.PERMUTED_ATTENTION | names.FEED_FORWARD,
    vectors=metadata.llama3_divisors,
)
MIXTRAL = replace(
    LLAMA,
    metadata=_mixtral,
    block_tensors={
        **names.NORMS,
        **names.PERMUTED_ATTENTION,
        **names.EXPERTS,
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.E.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.E.w2": "ffn_down_exps",
        "block_sparse_moe.experts.E.w3": "ffn_up_exps",
    },
    defaults={"rope_theta": 1e6},
)
SMOLLM3 = Family("smollm3", _smollm3, LLAMA.block_tensors, defaults={"rope_theta": 2e6, "no_rope_layer_interval": 4})
MINISTRAL3 = Family("mistral3", _ministral3, LLAMA.block_tensors, defaults={"head_dim": 128})
