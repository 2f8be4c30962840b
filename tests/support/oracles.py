"""Loads the tensors of a GGUF file into transformers, undoing what llama.cpp's converter does to them."""

import re

import pytest
import torch

_QWEN_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    **{f"self_attn.{x}_proj{end}": f"attn_{x}{end}" for x in "qkv" for end in ("", ".bias")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert{s}.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down") for s in ("", "s")},
}

_COMPRESSOR = {"position_bias": "ape", "kv_proj": "kv", "gate_proj": "gate", "kv_norm": "norm"}
_DEEPSEEK_NAMES = _QWEN_NAMES | {
    "post_attention_layernorm": "ffn_norm",
    "self_attn.sinks": "attn_sinks",
    "self_attn.q_a_norm": "attn_q_a_norm",
    "self_attn.kv_norm": "attn_kv_a_norm",
    "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
    "mlp.gate.tid2eid": "ffn_gate_tid2eid",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"self_attn.{x}_proj": f"attn_{x.replace('o_', 'output_')}" for x in ("q_a", "q_b", "kv", "o_a", "o_b")},
    **{f"self_attn.compressor.{x}": f"attn_compressor_{y}" for x, y in _COMPRESSOR.items()},
    **{f"self_attn.compressor.indexer.{x}": f"indexer_compressor_{y}" for x, y in _COMPRESSOR.items()},
    **{f"{x}_hc.{y}": f"hc_{x}_{y}" for x in ("attn", "ffn") for y in ("fn", "base", "scale")},
    **{f"model.hc_head.hc_{y}": f"output_hc_{y}" for y in ("fn", "base", "scale")},
}


def tensors_of(file):
    """By their names without `.weight`."""

    def read(stored):
        is_float = stored.type not in ("I32", "I64")
        return stored.read_floats() if is_float else stored.read_rows(0, stored.rows).view(f"int{stored.type[1:]}")

    return {name.removesuffix(".weight"): torch.tensor(read(stored)) for name, stored in file.tensors.items()}


def _filled(config, tensors, names, adapt=lambda name, x: x):
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    state = {}
    for key, wanted in model.state_dict().items():
        layer, name = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(?:\.weight)?", key).groups()
        block = f"blk.{layer}." if layer else ""
        if name == "mlp.experts.gate_up_proj":
            state[key] = torch.cat([tensors[f"{block}ffn_{x}_exps"] for x in ("gate", "up")], 1)
        else:
            state[key] = adapt(names[name], tensors[block + names[name]]).reshape(wanted.shape)
    model.load_state_dict(state)
    return model.float().eval()


def _common(s):
    settings = {"vocab_size": s.vocabulary, "hidden_size": s.width, "num_hidden_layers": s.layers}
    settings |= {"num_attention_heads": s.heads, "num_key_value_heads": s.kv_heads, "head_dim": s.head_size}
    return settings | {"max_position_embeddings": s.context, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}


def qwen(s, tensors, **rope):
    transformers, hybrid = pytest.importorskip("transformers"), s.architecture.startswith("qwen35")
    settings = _common(s) | {"intermediate_size": s.hidden}
    settings["rope_parameters"] = rope = {"rope_type": "default", "rope_theta": s.rope_base} | rope
    if s.architecture.endswith("moe"):
        settings |= {"num_experts": s.experts, "num_experts_per_tok": s.used, "norm_topk_prob": True}
        settings |= {"moe_intermediate_size": s.expert_hidden, "shared_expert_intermediate_size": s.hidden}
    if hybrid:
        rope |= {"partial_rotary_factor": s.rope_dims / s.head_size, "mrope_section": [s.rope_dims // 2 - 2, 1, 1]}
        settings["layer_types"] = [f"{'linear' if (i + 1) % s.interval else 'full'}_attention" for i in range(s.layers)]
        settings |= {"linear_num_key_heads": s.key_heads, "linear_num_value_heads": s.value_heads}
        settings |= {"linear_key_head_dim": s.state_size, "linear_value_head_dim": s.state_size}

    def regrouped(x, axis=0):  # the file has value heads by `j % key_heads`
        return x.unflatten(axis, (-1, s.key_heads, x.shape[axis] // s.value_heads)).transpose(axis, axis + 1)

    def adapt(name, x):
        if name in ("attn_qkv", "ssm_conv1d"):
            keys = 2 * s.key_heads * s.state_size
            return torch.cat([x[:keys], regrouped(x[keys:]).flatten(0, 2)])
        if name in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt.bias", "ssm_a", "ssm_out"):
            return regrouped((-x).log() if name == "ssm_a" else x, int(name == "ssm_out"))
        return x - 1 if hybrid and name.endswith("norm") and name != "ssm_norm" else x

    kinds = {"qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3moe": "Qwen3Moe"}
    kinds |= {"qwen35": "Qwen3_5Text", "qwen35moe": "Qwen3_5MoeText"}
    names = _QWEN_NAMES | {"post_attention_layernorm": "post_attention_norm" if hybrid else "ffn_norm"}
    return _filled(getattr(transformers, f"{kinds[s.architecture]}Config")(**settings), tensors, names, adapt)


def deepseek(s, tensors):
    settings = _common(s) | {"moe_intermediate_size": s.expert_hidden, "swiglu_limit": float(s.limit)}
    settings |= {"n_routed_experts": s.experts, "num_experts_per_tok": s.used, "num_hash_layers": s.hashed}
    settings |= {"q_lora_rank": s.q_rank, "o_groups": s.groups, "o_lora_rank": s.group_rank}
    settings |= {"compress_ratios": list(map(s.ratio, range(s.layers))), "sliding_window": s.window}
    settings |= {"index_n_heads": s.index_heads, "index_head_dim": s.index_size, "index_topk": s.index_top}
    settings |= {"rope_theta": s.rope_base, "compress_rope_theta": 16 * s.rope_base, "qk_rope_head_dim": s.rope_dims}
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": s.context // 16}
    config = pytest.importorskip("transformers").DeepseekV4Config(**settings, rope_parameters=yarn)
    return _filled(config, tensors, _DEEPSEEK_NAMES)


@torch.no_grad()
def residuals(s, tensors, ids):
    """What enters each layer, and what leaves the last."""
    model, found = (deepseek if s.architecture == "deepseek4" else qwen)(s, tensors), []
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: found.append(inputs[0][0]))
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, inputs, output: found.append(output[0]))
    logits_of(model, ids)
    return found


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def rms(x, scale=1):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * scale
