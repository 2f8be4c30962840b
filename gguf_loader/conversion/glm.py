"""GLM-4.5 to 4.7, without 4.7-Flash. The layer after the last is the MTP block."""

import gguf

from gguf_loader.conversion import metadata, names
from gguf_loader.conversion.family import Config, Family, Metadata


def _glm4moe(config: Config) -> Metadata:
    return {
        **metadata.transformer(config, partial_rope=True),
        **metadata.experts(config),
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_weights_scale": float(config["routed_scaling_factor"]),
        "expert_weights_norm": bool(config["norm_topk_prob"]),
        "leading_dense_block_count": config["first_k_dense_replace"],
        "nextn_predict_layers": config["mtp_blocks"],
    }


GLM4MOE = Family(
    "glm4moe",
    _glm4moe,
    {
        **names.LITERAL_NORMS,
        **names.HEAD_NORMS,
        **names.ATTENTION,
        **names.FEED_FORWARD,
        **names.EXPERTS,
        **names.shared_expert("mlp.shared_experts"),
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "eh_proj": "nextn.eh_proj",
        "enorm": "nextn.enorm",
        "hnorm": "nextn.hnorm",
        "embed_tokens": "nextn.embed_tokens",
        "shared_head.norm": "nextn.shared_head_norm",
        "shared_head.head": "nextn.shared_head_head",
    },
    defaults={"partial_rotary_factor": 0.5},
    accepted={"attention_bias": [True, False], "n_group": [1], "topk_group": [1]},
    split_rule="glm4",
    turn_ends=("<|user|>", "<|observation|>"),
)
