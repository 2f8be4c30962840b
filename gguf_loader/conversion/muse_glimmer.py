"""Muse Glimmer, whose windowed layers have RoPE and whose global layers have none."""

import numpy as np

from longdraft.gguf_loader.conversion import metadata, names
from longdraft.gguf_loader.conversion.family import Config, Family, Metadata, Vectors, require


def _muse_glimmer(config: Config) -> Metadata:
    # By default the last layer is global, and so is every fourth before it.
    usual = [bool(distance % 4) for distance in reversed(range(config["num_hidden_layers"]))]
    windowed = [kind == "sliding_attention" for kind in config.get("layer_types") or []] or usual
    base = config["rope"]["rope_theta"]
    bases = config.get("layer_rope_theta") or [base * local for local in usual]
    require({"layer_rope_theta": bases}, "layer_rope_theta", [base * local for local in windowed])
    return {
        **metadata.transformer(config),
        **metadata.soft_cap(config),
        "logit_scale": float(config["output_multiplier"]),
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": windowed,
    }


def _head_norms(config: Config) -> Vectors:
    """The checkpoint's Q and K norms have no weights. In GGUF, the Q norm's weight carries the factor of the scores."""
    weights = {"attn_q_norm": config["qk_scale_factor"], "attn_k_norm": 1}
    return {
        f"blk.{index}.{name}.weight": np.full(config["head_dim"], weight, np.float32)
        for index in range(config["num_hidden_layers"])
        for name, weight in weights.items()
    }


MUSE_GLIMMER = Family(
    "muse-glimmer",
    _muse_glimmer,
    {
        **names.centered(names.SANDWICH_NORMS),
        **names.PERMUTED_ATTENTION,
        **names.FEED_FORWARD,
        "self_attn.gate_proj": "attn_gate",
    },
    defaults={"head_dim": 128, "final_logit_softcapping": 20},
    accepted={"post_norm_eps": [1e-8]},
    layer_types=("sliding_attention", "full_attention"),
    vectors=_head_norms,
    split_rule="llama4",
    turn_ends=("<|eot|>",),
)
