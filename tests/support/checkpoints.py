"""Makes a tiny seeded transformers model of each family that can be converted."""

import json
from dataclasses import dataclass, field

from longdraft.gguf_loader.random_weights import MERGES, SPECIALS, TEMPLATE, TOKENS

LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

COMMON = {
    "vocab_size": len(TOKENS) + 5,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass(frozen=True)
class Tiny:
    architecture: str
    model_type: str
    settings: dict = field(default_factory=dict)
    wrapper: str = ""  # the model_type of a multimodal model around it
    vision: dict = field(default_factory=dict)


def _yarn(**more):
    return {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 32.0, "original_max_position_embeddings": 32} | more


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 48}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, GLOBAL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0, "mrope_section": [2, 1, 1]}}
_GEMMA3 = {
    "num_hidden_layers": 7,
    "sliding_window": 16,
    "query_pre_attn_scalar": 32,
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 2000.0},
        GLOBAL: {"rope_type": "linear", "rope_theta": 50000.0, "factor": 8.0},
    },
}
_GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": [LOCAL, LOCAL, GLOBAL],
    "sliding_window": 16,
    "global_head_dim": 64,
    "final_logit_softcapping": 18.0,
}
_K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_NO_TABLE = {"hidden_size_per_layer_input": 0}
_GROUPS = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.8,
}
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    "kv_lora_rank": 64,
    "q_lora_rank": 48,
    "rms_norm_eps": 1e-6,  # transformers gives the latents' norms this one, whatever the setting
}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 2, "chunk_size": 16}
_MAMBA_MOE = (
    _MAMBA | _GROUPS | {"layers_block_type": [LINEAR, GLOBAL, "moe"], "moe_shared_expert_intermediate_size": 48}
)
_QWEN4 = {"hc_lowrank": 32, "output_gate_type": "sigmoid", "ple_layer_ids": [1], "heads_per_ngram": 2}
_QWEN4 |= {"ngram_vocab_size_base": 50, "split_ngram_parts": 4, "indexer_kv_heads": 1, "indexer_compress_ratio": 4}
_QWEN4 |= {"indexer_n_heads": 12, "indexer_head_dim": 32, "indexer_budget": 16}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

FAMILIES = {
    "llama": Tiny("llama", "llama", {"rope_parameters": _yarn(beta_fast=8)}),
    "smollm3": Tiny("smollm3", "smollm3", {"num_hidden_layers": 5}),
    "mixtral": Tiny("llama", "mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "mistral3": Tiny(
        "mistral3", "ministral3", {"rope_parameters": _yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.4)}
    ),
    "qwen2": Tiny("qwen2", "qwen2"),
    "qwen3": Tiny("qwen3", "qwen3", {"tie_word_embeddings": True}),
    "qwen3moe": Tiny("qwen3moe", "qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen35": Tiny(
        "qwen35",
        "qwen3_5_text",
        _HYBRID | _MROPE,
        "qwen3_5",
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
    ),
    "qwen35moe": Tiny("qwen35moe", "qwen3_5_moe_text", _HYBRID | _MROPE | _SHARED),
    "qwen3next": Tiny("qwen3next", "qwen3_next", _HYBRID | _SHARED),
    "qwen4exp": Tiny("qwen4exp", "qwen4_exp_text", _HYBRID | _MROPE | _SHARED | _QWEN4),
    "gemma3": Tiny("gemma3", "gemma3_text", _GEMMA3, "gemma3", _TOWER),
    "gemma4": Tiny(
        "gemma4", "gemma4_text", _GEMMA4 | _K_IS_V | _NO_TABLE, "gemma4", _TOWER | {"position_embedding_size": 16}
    ),
    "gemma4-unified": Tiny("gemma4", "gemma4_unified_text", _GEMMA4 | _K_IS_V),
    "gemma4-moe": Tiny(
        "gemma4",
        "gemma4_text",
        _GEMMA4
        | _K_IS_V
        | _NO_TABLE
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma4-ple": Tiny(
        "gemma4",
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL],
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": COMMON["vocab_size"],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gpt-oss": Tiny(
        "gpt-oss",
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 16,
            "rope_parameters": _yarn(truncate=False),
        },
    ),
    "glm4moe": Tiny("glm4moe", "glm4_moe", _GROUPS | {"attention_bias": True, "use_qk_norm": True}),
    "deepseek3": Tiny(
        "deepseek2",
        "deepseek_v3",
        _LATENT | _GROUPS | {"first_k_dense_replace": 1, "rope_parameters": _yarn(mscale=0.707, mscale_all_dim=0.707)},
    ),
    "glm-flash": Tiny(
        "deepseek2",
        "glm4_moe_lite",
        _LATENT | _GROUPS | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    ),
    "nemotron": Tiny("nemotron_h", "nemotron_h", _MAMBA | {"layers_block_type": [LINEAR, GLOBAL, "mlp"]}),
    "nemotron-moe": Tiny("nemotron_h_moe", "nemotron_h", _MAMBA_MOE | {"norm_topk_prob": False}),
    "nemotron-latent": Tiny("nemotron_h_moe", "nemotron_h", _MAMBA_MOE | {"moe_latent_size": 32}),
    "lfm2": Tiny("lfm2", "lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 48}),
    "muse-glimmer": Tiny(
        "muse-glimmer", "muse_glimmer_text", {"num_hidden_layers": 4, "sliding_window": 16}, "muse_glimmer", _TOWER
    ),
}


def build(name, **changes):
    """The model, with random norm weights and biases, which transformers would leave at one and zero."""
    import torch
    import transformers

    tiny = FAMILIES[name]
    settings = json.loads(json.dumps(COMMON | tiny.settings | changes))  # transformers changes what it is given
    torch.manual_seed(0)
    if tiny.wrapper:
        config = transformers.AutoConfig.for_model(tiny.wrapper, text_config=settings, vision_config=dict(tiny.vision))
        maker = transformers.AutoModelForImageTextToText
    else:
        config, maker = (
            transformers.AutoConfig.for_model(tiny.model_type, **settings),
            transformers.AutoModelForCausalLM,
        )
    model = maker.from_config(config, attn_implementation="eager").eval()
    for key, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim == 1 or key.endswith("bias"):
            tensor += 0.2 * torch.randn(tensor.shape)
        else:
            tensor.normal_(0, 0.4 if "conv" in key and tensor.ndim == 3 else 0.12)
    return model


def write_tokenizer(folder, pattern=None, whole_words=False):
    """Byte-level BPE that splits by `pattern`, which may be several, or else as SmolLM2 does."""
    import tokenizers
    from tokenizers import pre_tokenizers

    ids, merges = {text: i for i, text in enumerate(TOKENS)}, [tuple(merge.split()) for merge in MERGES]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=whole_words))
    splits = [pre_tokenizers.Digits(individual_digits=True)]
    if pattern:
        patterns = [pattern] if isinstance(pattern, str) else pattern
        splits = [pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}))


def write_checkpoint(name, folder, **changes):
    """Save the family's model as transformers does, in several shards. Returns the model."""
    model = build(name, **changes)
    model.save_pretrained(folder, max_shard_size="200KB")
    write_tokenizer(folder)
    return model


def converted(name, folder, type_name="F32", **changes):
    """The path of the converted file, and the transformers model."""
    from longdraft.gguf_loader.conversion.convert import convert

    model, path = write_checkpoint(name, folder, **changes), folder / f"{name}.gguf"
    convert(folder, path, type_name)
    return path, model
