"""Accounts for every metadata key under an architecture's prefix, once its layers have read the ones that they use.

A key that nothing has read is harmless only if it is listed here. Otherwise the file is refused, if keys of that kind
change results, or else the key gets a note. Names are without the architecture's prefix.
"""

import re
from collections.abc import Collection, Mapping

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.ollama import OLLAMA_ONLY_KEYS
from longdraft.gguf_loader.unknown_keys import note_unknown_keys, unsupported_key

AllowedValues = Mapping[str, tuple[object, ...]]  # for each key, the values that longdraft can obey

_ROTATED_WEIGHTS = "prism."  # the prefix of a whole file's keys, which say that its weights were rotated

_CHANGES_RESULTS = re.compile(
    r"attention|attn|rope|yarn|expert|moe|router|ssm\.|conv(?!er)|hyper_connection|^ple\.|engram|loop|residual|norm"
    r"|epsilon|scal(e|ing)|capping|clamp|clip|activation|swiglu|logit|window|alibi|bias|markov|selector|lilicorr"
)
_ALWAYS_HARMLESS = re.compile(
    # The tensors' shapes show these sizes, and the layers check the shapes.
    r"vocab_size|embedding_length_out|(expert_(shared_)?)?feed_forward_length|ssm\.inner_size"
    r"|attention\.(head_count_kv|head_dim|(key|value)_length(_swa|_mla)?)"
    # These are for images, sound and embeddings. A text token has the same position on each axis of M-RoPE.
    r"|(vision|audio|mm)\..*|.*_token_(id|index)|spatial_merge_size|n_deepstack_layers|deepstack_mapping"
    r"|pooling_type|tensor_data_layout"
    r"|(rope\.)?(section_order|mrope_sections?|mrope_interleaved)"
    # These are read whenever they apply: with YaRN or LongRoPE, with a sliding window, or with an MTP head.
    r"|rope\.scaling\.(original_context_length|finetuned|yarn_(beta_fast|beta_slow|truncate|log_multiplier))"
    r"|rope\.scaling\.yarn_(ext|attn)_factor|rope\.freq_base_swa|attention\.sliding_window_pattern"
    r"|nextn_shared_target_tensors"
    # Qwen1.5's files set this, but it means something only in GPT-NeoX.
    r"|use_parallel_residual"
    # Where a file has both, the norms use the RMS one.
    r"|attention\.layer_norm_epsilon"
)
# A layer type's keys are ignored if no tensor's name contains this substring.
_KEYS_OF_LAYERS = {
    "_exps": re.compile(r"expert.*|moe_.*|router_.*|leading_dense_block_count|swiglu_clamp_(sh)?exp|norm_top_k_prob"),
    "_shexp": re.compile(r"expert_shared_count|swiglu_clamp_shexp"),
    "ssm_": re.compile(r"ssm\..*"),
    "shortconv": re.compile(r"shortconv\..*"),
    "indexer": re.compile(r"attention\.indexer\..*"),
    "compressor": re.compile(r"attention\.compress_rope_freq_base"),
    "ple_": re.compile(r"ple\..*|embedding_length_per_layer_input"),
}
_SWA_DEPENDS_ON = "attention.sliding_window", "rope.dimension_count"
_NEUTRAL: AllowedValues = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (1,),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "conv_group_size": (0,),
    "conv_kernel_size": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "hidden_activation": ("silu", "swish"),
    "leading_dense_block_count": (0,),
    "norm_top_k_prob": (True,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "router_logit_softcapping": (0,),
    "selector_rank": (0,),
    "selector_top_k": (0,),
    "ssm.dt_b_c_rms": (False,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
}


def check_keys(file: ModelFile, fixed_keys: AllowedValues, ignored: Collection[str] = ()) -> None:
    """The last two arguments are the `fixed_keys` and `ignored_keys` of the architecture."""
    prefix, unknown = f"{file.architecture}.", []
    for key, value in file.metadata.items():
        name = key.removeprefix(prefix)
        if key.startswith(_ROTATED_WEIGHTS):
            raise unsupported_key(file, key)
        if not key.startswith(prefix) or name.startswith(tuple(ignored)):
            continue
        if name in fixed_keys:
            if not is_among(value, fixed_keys[name]):
                raise unsupported_key(file, key)
        elif key not in file.keys_read and not _is_harmless(file, name, value):
            if _CHANGES_RESULTS.search(name):
                raise unsupported_key(file, key)
            unknown.append(key)
    note_unknown_keys(file, unknown)


def _is_harmless(file: ModelFile, name: str, value: object) -> bool:
    if _ALWAYS_HARMLESS.fullmatch(name) or name in OLLAMA_ONLY_KEYS.get(file.architecture, ()):
        return True
    if name == "rope.dimension_sections":  # on M-RoPE's fourth axis, a text token has no position
        return isinstance(value, list) and not any(value[3:])
    if name == "rope.dimension_count_swa":
        window, others = (file.metadata.get(f"{file.architecture}.{x}") for x in _SWA_DEPENDS_ON)
        return not window or value == others
    if name in _NEUTRAL and is_among(value, _NEUTRAL[name]):
        return True
    marks = (mark for mark, keys in _KEYS_OF_LAYERS.items() if keys.fullmatch(name))
    return any(all(mark not in tensor for tensor in file.tensors) for mark in marks)


def is_among(value: object, allowed: tuple[object, ...]) -> bool:
    """A list has a value for each layer."""
    return all(each in allowed for each in (value if isinstance(value, list) else [value]))
