"""LFM2 and LFM2.5, whose layers mix by a short convolution or by attention."""

from longdraft.gguf_loader.conversion import metadata, names
from longdraft.gguf_loader.conversion.family import MODEL_TENSORS, Config, Family, Metadata
from longdraft.gguf_loader.conversion.layouts import squeezed


def _hidden_size(config: Config) -> int:
    hidden: int = config.get("block_ff_dim") or config["intermediate_size"]
    if not config["block_auto_adjust_ff_dim"]:
        return hidden
    hidden = 2 * hidden // 3
    if config["block_ffn_dim_multiplier"] is None:
        return hidden
    hidden = int(hidden * config["block_ffn_dim_multiplier"])
    return hidden + -hidden % int(config["block_multiple_of"])


def _attends(config: Config) -> list[bool]:
    if kinds := config.get("layer_types"):
        return [kind != "conv" for kind in kinds]
    listed = config.get("full_attn_idxs")
    return [listed is None or index in listed for index in range(config["num_hidden_layers"])]


def _lfm2(config: Config) -> Metadata:
    usual_names = {"intermediate_size": _hidden_size(config), "rms_norm_eps": config["norm_eps"]}
    return metadata.transformer(config | usual_names) | {
        "attention.head_count_kv": [config["num_key_value_heads"] if attends else 0 for attends in _attends(config)],
        "shortconv.l_cache": config["conv_L_cache"],
    }


LFM2 = Family(
    "lfm2",
    _lfm2,
    {
        **names.ATTENTION,
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "conv.conv": {"shortconv.conv": squeezed},
        "conv.in_proj": "shortconv.in_proj",
        "conv.out_proj": "shortconv.out_proj",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w2": "ffn_down",
        "feed_forward.w3": "ffn_up",
    },
    MODEL_TENSORS | {"embedding_norm": "token_embd_norm"},
    defaults={
        "rope_theta": 1e6,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    },
    accepted={"conv_bias": [False]},
    layer_types=("conv", "full_attention"),
    split_rule="lfm2",
)
