"""Translates the files in Ollama's registry to the keys, tensor names and tokenizers of llama.cpp's converter.

The differences are those that Ollama's llama/compat/llama-ollama-compat.cpp lists. Other files pass unchanged.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from longdraft.gguf_loader.tensors import StoredTensor

Metadata = dict[str, Any]
Tensors = dict[str, StoredTensor]

TOWERS = "v.", "a.", "mm.", "model.vision_tower."  # what the names of the tensors for images and audio start with
_PRE = "tokenizer.ggml.pre"
_TOKEN_LISTS = "tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"
_GEMMA3_LONG_CONTEXT = 131072  # the models from 4B up reach it by linear scaling

# Gemma 3 has no system turn. Its system text goes before the first message.
_GEMMA3_TEMPLATE = r"""{{- bos_token }}
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- for message in (messages if system is none else messages[1:]) %}
    {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
    {%- if loop.first and system is not none %}{{ system + '\n\n' }}{% endif %}
    {{- (message.content | trim) + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""


def with_our_names(metadata: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors]:
    """Rename the architecture and the tensors."""
    renames: dict[str, str] = {}
    match metadata.get("general.architecture"):
        case "gptoss":
            metadata = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.items()}
            metadata |= {"general.architecture": "gpt-oss", _PRE: "gpt-4o"}
            metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
            if (experts := tensors.get("blk.0.ffn_gate_exps.weight")) and len(experts.shape) == 3:
                metadata.setdefault("gpt-oss.expert_feed_forward_length", experts.shape[1])
            renames = {r"\.attn_out\.": ".attn_output.", r"\.ffn_norm\.": ".post_attention_norm."}
            renames[r"\.attn_sinks$"] = ".attn_sinks.weight"
        case "gemma4":
            renames = {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"}
        # Without this key, the value heads may be in another order than llama.cpp's. The file then stays refused.
        case "qwen35" | "qwen35moe" as architecture if metadata.get(f"{architecture}.ssm.v_head_reordered") is True:
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
            renames = {r"\.ssm_dt$": ".ssm_dt.bias"}
    for pattern, replacement in renames.items():
        for name in [name for name in tensors if re.search(pattern, name)]:
            if (ours := re.sub(pattern, replacement, name)) not in tensors:
                tensors[ours] = replace(tensors.pop(name), name=ours)
    return metadata, tensors


def translated_keys(metadata: Metadata, tensors: Tensors) -> Metadata:
    """The keys to add or to replace."""
    translate = _TRANSLATIONS.get(str(metadata.get("general.architecture")))
    return translate(metadata, tensors) if translate else {}


def _has_towers(tensors: Tensors) -> bool:
    """llama.cpp keeps them in a file of their own."""
    return any(name.startswith(TOWERS) for name in tensors)


def _has_no_split_rule(metadata: Metadata) -> bool:
    return metadata.get(_PRE, "") in ("", "default")


def _gemma3(metadata: Metadata, tensors: Tensors) -> Metadata:
    markers = "gemma3.rope.global.freq_base", "gemma3.mm.tokens_per_image", "tokenizer.ggml.add_padding_token"
    if not _has_towers(tensors) and not metadata.keys() & markers:
        return {}
    defaults = {
        "gemma3.rope.freq_base": metadata.get("gemma3.rope.global.freq_base", 1e6),
        "gemma3.rope.freq_base_swa": metadata.get("gemma3.rope.local.freq_base", 1e4),
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.chat_template": _GEMMA3_TEMPLATE,
    }
    context = metadata.get("gemma3.context_length")
    if isinstance(context, int) and context >= _GEMMA3_LONG_CONTEXT:
        defaults |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    keys = {key: value for key, value in defaults.items() if key not in metadata}
    if "gemma3.rope.global.freq_base" in metadata:  # that converter also wrote Gemma 2's cap, which Gemma 3 lacks
        keys["gemma3.final_logit_softcapping"] = 0.0
    if embedding := tensors.get("token_embd.weight"):  # the lists can end with tokens for images, which have no row
        keys |= {key: metadata[key][: embedding.rows] for key in _TOKEN_LISTS if isinstance(metadata.get(key), list)}
    return keys


def _gemma4(metadata: Metadata, _: Tensors) -> Metadata:
    is_misnamed = metadata.get("tokenizer.ggml.model") == "llama" and metadata.get(_PRE) == "gemma4"
    return {"tokenizer.ggml.model": "gemma4"} if is_misnamed else {}


def _mistral3(metadata: Metadata, tensors: Tensors) -> Metadata:
    names = {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    }
    found = {f"mistral3.{ours}": metadata.get(f"mistral3.{theirs}") for theirs, ours in names.items()}
    keys = {key: value for key, value in found.items() if value is not None and key not in metadata}
    if (keys or _has_towers(tensors)) and _has_no_split_rule(metadata):
        keys[_PRE] = "tekken"
    return keys


def _llama(metadata: Metadata, _: Tensors) -> Metadata:
    """Early Llama 3 files name no pre-tokenizer."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    is_llama3 = isinstance(tokens, list) and tokens[128009:128010] == ["<|eot_id|>"]
    return {_PRE: "llama-bpe"} if is_llama3 and _has_no_split_rule(metadata) else {}


def _qwen35(metadata: Metadata, _: Tensors) -> Metadata:
    """Ollama lists the KV heads of each layer, with 0 for the recurrent ones."""
    key = f"{metadata['general.architecture']}.attention.head_count_kv"
    counts = metadata.get(key)
    if isinstance(counts, list) and len(used := {count for count in counts if isinstance(count, int)} - {0}) == 1:
        return {key: used.pop()}
    return {}


_TRANSLATIONS: dict[str, Callable[[Metadata, Tensors], Metadata]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
