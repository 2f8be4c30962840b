"""GLM-4.5 to 4.7, without 4.7-Flash. The layer after the last is the MTP block."""

from longdraft.gguf_loader.conversion import metadata, names
from longdraft.gguf_loader.conversion.family import Config, Family, Metadata, refusal


def mixture(config: Config) -> Metadata:
    """A few dense layers, and then experts beside shared ones."""
    if not config["n_shared_experts"]:
        raise refusal("n_shared_experts", config["n_shared_experts"], "1 or more")
    return metadata.sigmoid_experts(config) | {
        "expert_shared_count": config["n_shared_experts"],
        "leading_dense_block_count": config["first_k_dense_replace"],
    }


def _glm4moe(config: Config) -> Metadata:
    return {
        **metadata.transformer(config, partial_rope=True),
        **mixture(config),
        "nextn_predict_layers": config["mtp_blocks"],
    }


FEED_FORWARD: names.Names = {
    **names.FEED_FORWARD,
    **names.EXPERTS,
    **names.shared_expert("mlp.shared_experts"),
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
MTP: names.Names = {
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "embed_tokens": "nextn.embed_tokens",
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
}

GLM4MOE = Family(
    "glm4moe",
    _glm4moe,
    names.LITERAL_NORMS | names.HEAD_NORMS | names.ATTENTION | FEED_FORWARD | MTP,
    defaults={"partial_rotary_factor": 0.5},
    accepted={"attention_bias": [True, False]},
    split_rule="glm4",
    turn_ends=("<|user|>", "<|observation|>"),
)
