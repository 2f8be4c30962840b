"""Translates the files in Ollama's registry to the keys, tensor names and tokenizers of llama.cpp's converter.

The differences are those that Ollama's llama/compat/llama-ollama-compat.cpp lists. Other files pass unchanged.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from longdraft.gguf_loader.tensors import StoredTensor

Metadata = dict[str, Any]
Tensors = dict[str, StoredTensor]

TOWERS = "v.", "a.", "mm.", "model.vision_tower."  # what the names of the tensors for images and audio start with
_PRE = "tokenizer.ggml.pre"
_TOKEN_LISTS = "tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"
_TEMPLATE = "tokenizer.chat_template"
_END_TOKENS = "tokenizer.ggml.eos_token_ids"
MORE_END_TOKENS = "tokenizer.ggml.more_eos_token_ids"  # Our own key. GGUF has only three for end tokens.
_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2", "qwen25vl": "qwen2vl"}
_YARN_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}
_MISTRAL3_KEYS = _YARN_KEYS | {
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# The keys that only Ollama writes, by architecture. Each is translated here, or repeats what another key says.
OLLAMA_ONLY_KEYS = {
    "gemma3": ("rope.global.freq_base", "rope.local.freq_base", *_YARN_KEYS),
    "mistral3": (*_MISTRAL3_KEYS, "rope.scaling.mscale"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), ("ssm.v_head_reordered",)),
}
_TEMPLATES = {name: name for name in ("gemma3", "gemma4", "mistral3", "gpt-oss", "qwen35")}
_TEMPLATES |= {"qwen35moe": "qwen35", "deepseek2": "glm"}
_TEMPLATES |= dict.fromkeys(
    ("qwen2vl", "qwen3vl", "qwen3vlmoe", "qwen3next", "lfm2", "lfm2moe", "nemotron_h_moe"), "chatml"
)
_GEMMA3_LONG_CONTEXT = 131072  # the models from 4B up reach it by linear scaling


class Translation(NamedTuple):
    stored: Metadata  # with only the architecture and the tensors renamed, and what those renames imply
    keys: Metadata  # to add to those, or to replace
    tensors: Tensors


def translate(metadata: Metadata, tensors: Tensors) -> Translation:
    names = set(tensors)
    stored, tensors = _with_our_names(metadata, tensors)
    architecture = str(stored.get("general.architecture"))
    keys = _TRANSLATIONS[architecture](stored, tensors) if architecture in _TRANSLATIONS else {}
    if _END_TOKENS in stored:
        keys[MORE_END_TOKENS] = stored[_END_TOKENS]
    has_renamed_keys, has_renamed_tensors = stored is not metadata, names != set(tensors)
    is_ollamas = keys or has_renamed_keys or has_renamed_tensors or _has_towers(tensors)
    if is_ollamas and _TEMPLATE not in stored and (template := _chat_template(stored)):
        keys[_TEMPLATE] = template
    return Translation(stored, keys, tensors)


def _with_our_names(metadata: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors]:
    """Rename the architecture and the tensors. If no key changes, `metadata` itself is returned."""
    renames: dict[str, str] = {}
    stored = str(metadata.get("general.architecture"))
    if ours := _ARCHITECTURES.get(stored):
        metadata = {re.sub(rf"^{stored}\.", f"{ours}.", key): value for key, value in metadata.items()}
        metadata["general.architecture"] = ours
    match stored:
        case "glm4moelite":  # its `key_length` is a head's size, which llama.cpp keeps in the two `_mla` keys
            head_size = metadata.get("deepseek2.attention.key_length")
            metadata |= {f"deepseek2.attention.{x}_length_mla": head_size for x in ("key", "value")} | {_PRE: "glm4"}
        case "lfm2" if "output_norm.weight" in tensors and "token_embd_norm.weight" not in tensors:
            metadata = metadata | {_PRE: "lfm2"}
            if gate := tensors.get("blk.0.ffn_gate.weight"):
                metadata["lfm2.feed_forward_length"] = gate.rows
            renames = {r"^output_norm\.": "token_embd_norm."}
        case "qwen3next":
            renames = {r"\.ssm_dt$": ".ssm_dt.bias"}
        case "gptoss":
            metadata[_PRE] = "gpt-4o"
            metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
            if (experts := tensors.get("blk.0.ffn_gate_exps.weight")) and len(experts.shape) == 3:
                metadata.setdefault("gpt-oss.expert_feed_forward_length", experts.shape[1])
            renames = {r"\.attn_out\.": ".attn_output.", r"\.ffn_norm\.": ".post_attention_norm."}
            renames[r"\.attn_sinks$"] = ".attn_sinks.weight"
        case "gemma4":
            renames = {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"}
        # Without this key, the value heads may be in another order than llama.cpp's. The file then stays refused.
        case "qwen35" | "qwen35moe" as architecture if metadata.get(f"{architecture}.ssm.v_head_reordered") is True:
            tensors, renames = _without_mtp_head(tensors), {r"\.ssm_dt$": ".ssm_dt.bias"}
        case "nemotron_h_moe":
            tensors = _without_mtp_head(tensors)
            for name, tensor in tensors.items():
                if name.endswith(".ffn_latent_in.weight"):
                    metadata.setdefault("nemotron_h_moe.moe_latent_size", tensor.rows)
            renames = {r"\.ffn_latent_in\.": ".ffn_latent_down.", r"\.ffn_latent_out\.": ".ffn_latent_up."}
    for pattern, replacement in renames.items():
        for name in [name for name in tensors if re.search(pattern, name)]:
            if (new := re.sub(pattern, replacement, name)) not in tensors:
                tensors[new] = replace(tensors.pop(name), name=new)
    return metadata, tensors


def _without_mtp_head(tensors: Tensors) -> Tensors:
    """Ollama keeps that head in the checkpoint's layout, with a tensor for each expert."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}


def _chat_template(metadata: Metadata) -> str | None:
    """Our own template for the family. Ollama keeps its templates outside the model file, in another language."""
    architecture = str(metadata.get("general.architecture"))
    if architecture not in _TEMPLATES or (architecture == "deepseek2" and metadata.get(_PRE) != "glm4"):
        return None
    source = (Path(__file__).with_name("templates") / f"{_TEMPLATES[architecture]}.jinja").read_text("utf-8")
    if architecture == "gemma4" and metadata.get("gemma4.embedding_length_per_layer_input"):
        return "{% set is_small = true %}" + source  # E2B and E4B need no empty thought when thinking is off
    return "{{ bos_token }}" + source if architecture.startswith("lfm2") else source


def _has_towers(tensors: Tensors) -> bool:
    """llama.cpp keeps them in a file of their own."""
    return any(name.startswith(TOWERS) for name in tensors)


def _renamed(metadata: Metadata, names: dict[str, str]) -> Metadata:
    """`names` maps Ollama's keys to ours, without the architecture's prefix."""
    prefix = f"{metadata['general.architecture']}."
    found = {prefix + ours: metadata.get(prefix + theirs) for theirs, ours in names.items()}
    return {key: value for key, value in found.items() if value is not None and key not in metadata}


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
    }
    context = metadata.get("gemma3.context_length")
    if isinstance(context, int) and context >= _GEMMA3_LONG_CONTEXT:
        defaults |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    keys = {key: value for key, value in defaults.items() if key not in metadata} | _renamed(metadata, _YARN_KEYS)
    if "gemma3.rope.global.freq_base" in metadata:  # that converter also wrote Gemma 2's cap, which Gemma 3 lacks
        keys["gemma3.final_logit_softcapping"] = 0.0
    if embedding := tensors.get("token_embd.weight"):  # the lists can end with tokens for images, which have no row
        keys |= {key: metadata[key][: embedding.rows] for key in _TOKEN_LISTS if isinstance(metadata.get(key), list)}
    return keys


def _gemma4(metadata: Metadata, _: Tensors) -> Metadata:
    is_misnamed = metadata.get("tokenizer.ggml.model") == "llama" and metadata.get(_PRE) == "gemma4"
    return {"tokenizer.ggml.model": "gemma4"} if is_misnamed else {}


def _mistral3(metadata: Metadata, tensors: Tensors) -> Metadata:
    keys = _renamed(metadata, _MISTRAL3_KEYS)
    if (keys or _has_towers(tensors)) and _has_no_split_rule(metadata):
        keys[_PRE] = "tekken"
    return keys


def _llama(metadata: Metadata, _: Tensors) -> Metadata:
    """Early Llama 3 files name no pre-tokenizer."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    is_llama3 = isinstance(tokens, list) and tokens[128009:128010] == ["<|eot_id|>"]
    return {_PRE: "llama-bpe"} if is_llama3 and _has_no_split_rule(metadata) else {}


def _one_kv_head_count(metadata: Metadata, _: Tensors) -> Metadata:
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
    "qwen3next": _one_kv_head_count,
    "qwen35": _one_kv_head_count,
    "qwen35moe": _one_kv_head_count,
}
