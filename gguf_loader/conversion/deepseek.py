"""DeepSeek-V3, R1 and GLM-4.7-Flash, which have latent attention. The layer after the last is the MTP block."""

from dataclasses import replace

from torch import Tensor

from longdraft.gguf_loader.conversion import glm, metadata, names
from longdraft.gguf_loader.conversion.family import Config, Family, Metadata, refusal, require


def _rope_and_magnitude(rope: Config) -> tuple[Config, Metadata]:
    """Takes YaRN's magnitude out of RoPE's settings. The file has one magnitude for all features of a head."""
    if rope["rope_type"] != "yarn":
        require(rope, "mscale_all_dim", 0)
        return rope, {}
    rope = dict(rope)
    mscale, all_dims = rope.pop("mscale", None), rope.pop("mscale_all_dim", None)
    if not all_dims or all_dims < 0 or mscale != all_dims:
        raise refusal("mscale_all_dim", all_dims, f"a positive number that equals mscale, which is {mscale!r:.20}")
    if rope["factor"] < 1:
        raise refusal("factor", rope["factor"], "1 or more")
    return rope, {"rope.scaling.yarn_log_multiplier": 0.1 * all_dims}  # only deepseek2 has the 0.1 in this key


def _deepseek2(config: Config) -> Metadata:
    require(config, "num_key_value_heads", config["num_attention_heads"])
    if not config["rope_interleave"]:
        raise refusal("rope_interleave", config["rope_interleave"], "True")
    latent, turned = config["kv_lora_rank"], config["qk_rope_head_dim"]
    rope, magnitude = _rope_and_magnitude(config["rope"])
    return {
        **metadata.transformer(config | {"rope": rope, "head_dim": turned}),
        **magnitude,
        **glm.mixture(config),
        **metadata.mtp(config),
        "vocab_size": config["vocab_size"],
        # The usual keys describe the cached latent, and the `_mla` keys describe the heads.
        "attention.head_count_kv": 1,
        "attention.key_length": latent + turned,
        "attention.value_length": latent,
        "attention.key_length_mla": config["qk_nope_head_dim"] + turned,
        "attention.value_length_mla": config["v_head_dim"],
        "attention.kv_lora_rank": latent,
        "attention.q_lora_rank": config["q_lora_rank"] or 0,
    }


def _glm_flash(config: Config) -> Metadata:
    if kinds := config.get("mlp_layer_types"):
        dense = kinds.count("dense")
        if kinds != ["dense"] * dense + ["sparse"] * (config["num_hidden_layers"] - dense):
            raise refusal("mlp_layer_types", kinds, "dense layers, and then sparse ones")
        config = config | {"first_k_dense_replace": dense}
    return _deepseek2(config)


def _keys_and_values(matrix: Tensor, config: Config) -> tuple[Tensor, ...]:
    """`kv_b_proj` holds each head's key rows, and then its value rows."""
    by_head = matrix.unflatten(0, (config["num_attention_heads"], -1))
    return tuple(by_head.split([config["qk_nope_head_dim"], config["v_head_dim"]], 1))


DEEPSEEK3 = Family(
    "deepseek2",
    _deepseek2,
    {
        **names.NORMS,
        **glm.FEED_FORWARD,
        **glm.MTP,
        "self_attn.q_proj": "attn_q",
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": {
            "attn_k_b": lambda matrix, config: _keys_and_values(matrix, config)[0].mT,
            "attn_v_b": lambda matrix, config: _keys_and_values(matrix, config)[1],
        },
        "self_attn.o_proj": "attn_output",
    },
    defaults={"rope_interleave": True, "n_group": 8, "topk_group": 4},
    accepted={"scoring_func": ["sigmoid"], "topk_method": ["noaux_tc"], "moe_layer_freq": [1]},
    split_rule="deepseek-v3",
)
GLM_FLASH = replace(
    DEEPSEEK3,
    metadata=_glm_flash,
    defaults={"rope_interleave": True, "first_k_dense_replace": 1},
    split_rule=glm.GLM4MOE.split_rule,
    turn_ends=glm.GLM4MOE.turn_ends,
)
