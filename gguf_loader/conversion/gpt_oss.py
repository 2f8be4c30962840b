"""gpt-oss, whose experts have gate and up in alternate rows."""

from longdraft.gguf_loader.conversion import metadata, names
from longdraft.gguf_loader.conversion.family import Config, Family, Metadata, require


def _gpt_oss(config: Config) -> Metadata:
    require(config, "layer_types", metadata.every(config, 2, "sliding_attention"))  # no key gives the pattern
    return {
        **metadata.transformer(config),
        **metadata.experts(config),
        "expert_feed_forward_length": config["intermediate_size"],
        "attention.sliding_window": config["sliding_window"],
    }


GPT_OSS = Family(
    "gpt-oss",
    _gpt_oss,
    {
        **names.LITERAL_NORMS,
        **names.ATTENTION,
        "self_attn.sinks": "attn_sinks",
        "mlp.router": "ffn_gate_inp",
        # Experts in floats are stored transposed. Those in MXFP4 blocks are not.
        "mlp.experts.gate_up_proj": {
            "ffn_gate_exps": lambda expert, _: expert.T[::2],
            "ffn_up_exps": lambda expert, _: expert.T[1::2],
        },
        "mlp.experts.down_proj": {"ffn_down_exps": lambda expert, _: expert.T},
        "mlp.experts.gate_up_proj_blocks": {
            "ffn_gate_exps": lambda expert, _: expert[::2],
            "ffn_up_exps": lambda expert, _: expert[1::2],
        },
        "mlp.experts.down_proj_blocks": "ffn_down_exps",
        "mlp.experts.gate_up_proj_bias": {
            "ffn_gate_exps.bias": lambda biases, _: biases[:, ::2],
            "ffn_up_exps.bias": lambda biases, _: biases[:, 1::2],
        },
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    },
    defaults={
        "head_dim": 64,
        "sliding_window": 128,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    accepted={"attention_bias": [True], "swiglu_limit": [7], "swiglu_alpha": [1.702], "quant_method": ["mxfp4"]},
    layer_types=("sliding_attention", "full_attention"),
)
