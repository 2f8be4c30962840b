"""The groups of tensor names that several families share."""

from longdraft.gguf_loader.conversion.family import Targets
from longdraft.gguf_loader.conversion.layouts import adjacent_pairs, first_half, plus_one, second_half

Names = dict[str, Targets]

NORMS: Names = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
SANDWICH_NORMS: Names = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
# Some architectures give the norm before the feed-forward layer the checkpoint's name.
LITERAL_NORMS: Names = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
HEAD_NORMS: Names = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}

ATTENTION: Names = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
}
PERMUTED_ATTENTION: Names = ATTENTION | {
    "self_attn.q_proj": {"attn_q": adjacent_pairs},
    "self_attn.k_proj": {"attn_k": adjacent_pairs},
}

_PARTS = ("gate", "up", "down")
FEED_FORWARD: Names = {f"mlp.{part}_proj": f"ffn_{part}" for part in _PARTS}
# A checkpoint holds each expert apart, or all of them stacked with gate and up fused.
EXPERTS: Names = {
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.experts.E.{part}_proj": f"ffn_{part}_exps" for part in _PARTS},
    "mlp.experts.gate_up_proj": {"ffn_gate_exps": first_half, "ffn_up_exps": second_half},
    "mlp.experts.down_proj": "ffn_down_exps",
}


def shared_expert(module: str) -> Names:
    return {f"{module}.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS}


def centered(norms: Names) -> Names:
    """The same norms, in a family that stores each weight less one."""
    return {key: {str(name): plus_one} for key, name in norms.items()}
