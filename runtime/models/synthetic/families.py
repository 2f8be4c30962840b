"""The metadata and the tensor shapes of synthetic models, for the families that `synthetic.py` does not describe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from longdraft.runtime.models.synthetic.sizes import Sizes

Shapes = dict[str, tuple[int, ...]]


class Family(NamedTuple):
    keys: dict[str, Any]  # on top of those that every model has
    block: Callable[[int], Shapes]
    others: Shapes = {}  # outside the blocks
    left_out: tuple[str, ...] = ()  # of the usual tensors outside the blocks


def mlp(suffix: str, width: int, hidden: int, *count: int, gated: bool = True) -> Shapes:
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{name}{suffix}": (*count, *shape) for name, shape in shapes.items() if gated or name != "gate"}


def mixture(s: Sizes) -> Shapes:
    return {"ffn_gate_inp": (s.experts, s.width)} | mlp("_exps", s.width, s.expert_hidden, s.experts)


def delta_net(s: Sizes) -> Shapes:
    values, channels = s.value_heads * s.state_size, (2 * s.key_heads + s.value_heads) * s.state_size
    rows = {"attn_qkv": channels, "attn_gate": values, "ssm_beta": s.value_heads, "ssm_alpha": s.value_heads}
    if s.architecture == "qwen3next":
        rows["ssm_ba"] = rows.pop("ssm_beta") + rows.pop("ssm_alpha")
    shapes: Shapes = {name: (count, s.width) for name, count in rows.items()}
    shapes |= {"ssm_out": (s.width, values), "ssm_conv1d": (channels, 4), "ssm_norm": (s.state_size,)}
    return shapes | {"ssm_a": (s.value_heads,), "ssm_dt.bias": (s.value_heads,)}


def hybrid_keys(s: Sizes) -> dict[str, Any]:
    keys: dict[str, Any] = {"ssm.conv_kernel": 4, "ssm.state_size": s.state_size, "ssm.group_count": s.key_heads}
    keys |= {"ssm.time_step_rank": s.value_heads, "ssm.inner_size": s.value_heads * s.state_size}
    keys |= {"full_attention_interval": s.interval, "rope.dimension_sections": [s.rope_dims // 2, 0, 0, 0]}
    return keys | {"expert_shared_feed_forward_length": s.hidden}


def _expert_keys(s: Sizes) -> dict[str, Any]:
    return {"expert_count": s.experts, "expert_used_count": s.used, "expert_feed_forward_length": s.expert_hidden}


def _norms(s: Sizes, *names: str) -> Shapes:
    return dict.fromkeys(("attn_norm", *names), (s.width,))


def _attention(s: Sizes, normed: bool = False, biased: bool = False, kv_heads: int = 0, head_size: int = 0) -> Shapes:
    size = head_size or s.head_size
    rows = {"attn_q": s.heads * size} | dict.fromkeys(("attn_k", "attn_v"), (kv_heads or s.kv_heads) * size)
    shapes: Shapes = {name: (count, s.width) for name, count in rows.items()}
    shapes |= {"attn_output": (s.width, s.heads * size)}
    shapes |= {f"{name}.bias": (count,) for name, count in rows.items() if biased}
    return shapes | {f"attn_{x}_norm": (size,) for x in "qk" if normed}


def _post_normed(s: Sizes) -> Shapes:
    return _norms(s, "ffn_norm", "post_attention_norm", "post_ffw_norm") | mlp("", s.width, s.hidden)


def _window_keys(s: Sizes) -> dict[str, Any]:
    pattern = [(layer + 1) % s.interval > 0 for layer in range(s.layers)]
    return {"attention.sliding_window": s.window, "attention.sliding_window_pattern": pattern}


def _smollm3(s: Sizes) -> Family:
    keys = {"attention.rope_pattern": [(layer + 1) % s.interval > 0 for layer in range(s.layers)]}
    return Family(keys, lambda _: _norms(s, "ffn_norm") | _attention(s) | mlp("", s.width, s.hidden))


def _mistral3(s: Sizes) -> Family:
    scaling = {"type": "yarn", "factor": 16.0, "original_context_length": s.window, "yarn_log_multiplier": 1.0}
    keys = {f"rope.scaling.{key}": value for key, value in scaling.items()} | {"attention.temperature_scale": 0.3}
    return Family(keys, _smollm3(s).block)


def _gemma3(s: Sizes) -> Family:
    keys = _window_keys(s) | {"final_logit_softcapping": 30.0}
    return Family(keys, lambda _: _post_normed(s) | _attention(s, normed=True), left_out=("output",))


def _gemma4(s: Sizes) -> Family:
    """Global layers have larger heads, fewer of them, and no `attn_v`."""
    keys = _gemma3(s).keys | (_expert_keys(s) if s.experts else {})
    is_windowed, size = keys["attention.sliding_window_pattern"], s.per_layer_size
    kv_heads = [s.kv_heads if each else max(s.kv_heads // 4, 1) for each in is_windowed]
    keys |= {"attention.head_count_kv": kv_heads, "attention.shared_kv_layers": s.shared_kv_layers}
    keys |= {"embedding_length_per_layer_input": size}
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {name: 2 * s.head_size, f"{name}_swa": s.head_size}

    def block(layer: int) -> Shapes:
        shapes = _attention(s, True, False, kv_heads[layer], s.head_size * (1 if is_windowed[layer] else 2))
        if not is_windowed[layer]:
            del shapes["attn_v"]
        if s.experts:
            shapes |= mixture(s) | {"ffn_down_exps.scale": (s.experts,)}
            shapes |= _norms(s, "ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        if size:
            shapes |= {"inp_gate": (size, s.width), "proj": (s.width, size), "post_norm": (s.width,)}
        return shapes | _post_normed(s) | {"layer_output_scale": (1,)}

    others: Shapes = {"rope_freqs": (s.head_size,)}
    if size:
        others |= {"per_layer_token_embd": (s.vocabulary, size * s.layers), "per_layer_proj_norm": (size,)}
        others |= {"per_layer_model_proj": (size * s.layers, s.width)}
    return Family(keys, block, others, left_out=("output",))


def _gpt_oss(s: Sizes) -> Family:
    shapes = _norms(s, "post_attention_norm", "attn_output.bias") | _attention(s, biased=True) | mixture(s)
    shapes |= {f"{name}.bias": shape[:-1] for name, shape in mixture(s).items()} | {"attn_sinks": (s.heads,)}
    return Family(_expert_keys(s) | {"attention.sliding_window": s.window}, lambda _: shapes)


def _routed_keys(s: Sizes) -> dict[str, Any]:
    keys = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.8, "expert_shared_count": 1}
    return _expert_keys(s) | keys | {"leading_dense_block_count": 1}


def _dense_then_experts(s: Sizes, layer: int) -> Shapes:
    if not layer:
        return mlp("", s.width, s.hidden)
    return mixture(s) | mlp("_shexp", s.width, s.expert_hidden) | {"exp_probs_b.bias": (s.experts,)}


def _glm4moe(s: Sizes) -> Family:
    shapes = _norms(s, "post_attention_norm") | _attention(s, normed=True, biased=True)
    return Family(_routed_keys(s), lambda layer: shapes | _dense_then_experts(s, layer))


def _deepseek2(s: Sizes) -> Family:
    latent, queries = s.latent_size, s.heads * s.head_size
    attention = {"q_lora_rank": s.q_rank, "kv_lora_rank": latent, "head_count_kv": 1}
    attention |= {"key_length": latent + s.rope_dims, "value_length": latent}
    attention |= {"key_length_mla": s.head_size, "value_length_mla": s.head_size}
    keys = _routed_keys(s) | {f"attention.{key}": value for key, value in attention.items()}
    keys |= {"expert_group_count": s.groups, "expert_group_used_count": max(s.groups - 1, 1)}
    shapes = _norms(s, "ffn_norm") | {"attn_output": (s.width, queries)}
    shapes |= {"attn_q_a": (s.q_rank, s.width), "attn_q_a_norm": (s.q_rank,), "attn_q_b": (queries, s.q_rank)}
    shapes |= {"attn_kv_a_mqa": (latent + s.rope_dims, s.width), "attn_kv_a_norm": (latent,)}
    shapes |= {"attn_k_b": (s.heads, latent, s.head_size - s.rope_dims), "attn_v_b": (s.heads, s.head_size, latent)}
    return Family(keys, lambda layer: shapes | _dense_then_experts(s, layer))


def _lfm2(s: Sizes) -> Family:
    kv_heads = [0 if (layer + 1) % s.interval else s.kv_heads for layer in range(s.layers)]
    convolution = {"conv": (s.width, 3), "in_proj": (3 * s.width, s.width), "out_proj": (s.width, s.width)}

    def block(layer: int) -> Shapes:
        mixer = _attention(s, normed=True) if kv_heads[layer] else {f"shortconv.{x}": y for x, y in convolution.items()}
        return _norms(s, "ffn_norm") | mixer | mlp("", s.width, s.hidden)

    keys = {"attention.head_count_kv": kv_heads, "shortconv.l_cache": 3}
    return Family(keys, block, {"token_embd_norm": (s.width,)}, left_out=("output", "output_norm"))


def _lfm2moe(s: Sizes) -> Family:
    dense = _lfm2(s)

    def block(layer: int) -> Shapes:
        shapes = dense.block(layer)
        if layer:
            shapes = {name: shape for name, shape in shapes.items() if name not in mlp("", 0, 0)}
            shapes |= mixture(s) | {"exp_probs_b.bias": (s.experts,)}
        return shapes

    keys = _expert_keys(s) | {"expert_gating_func": 2, "leading_dense_block_count": 1}
    return dense._replace(keys=dense.keys | keys, block=block)


def _qwen_vl(s: Sizes) -> Family:
    is_qwen2, has_experts, pairs = s.architecture == "qwen2vl", s.architecture.endswith("moe"), s.rope_dims // 2
    shapes = _norms(s, "ffn_norm") | _attention(s, normed=not is_qwen2, biased=is_qwen2)
    shapes |= mixture(s) if has_experts else mlp("", s.width, s.hidden)
    keys = {"rope.dimension_sections": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3, 0]}
    return Family(keys | ({} if is_qwen2 else {"n_deepstack_layers": 1}), lambda _: shapes)


def _minimax(s: Sizes) -> Family:
    shapes = _norms(s, "ffn_norm") | _attention(s) | mixture(s) | {"exp_probs_b.bias": (s.experts,)}
    shapes |= {"attn_q_norm": (s.heads * s.head_size,), "attn_k_norm": (s.kv_heads * s.head_size,)}
    keys = _expert_keys(s) | {"expert_gating_func": 2, "feed_forward_length": s.expert_hidden}
    return Family(keys, lambda _: shapes)


def _phi3(s: Sizes) -> Family:
    shapes = _norms(s, "ffn_norm") | {"attn_qkv": ((s.heads + 2 * s.kv_heads) * s.head_size, s.width)}
    shapes |= {"attn_output": (s.width, s.heads * s.head_size)} | mlp("", s.width, s.hidden, gated=False)
    keys = {"rope.scaling.original_context_length": 64, "rope.scaling.attn_factor": 1.19, "attention.sliding_window": 0}
    factors: Shapes = {f"rope_factors_{which}": (s.rope_dims // 2,) for which in ("long", "short")}
    return Family(keys, lambda _: shapes | {"ffn_up": (2 * s.hidden, s.width)}, factors)


def _granite(s: Sizes) -> Family:
    keys: dict[str, Any] = {"embedding_scale": 3.0, "residual_scale": 0.4, "attention.scale": 0.3, "logit_scale": 1.5}
    is_hybrid, feed_forward = s.architecture == "granitehybrid", mlp("", s.width, s.hidden)
    if s.architecture != "granite" and s.experts:
        keys |= _expert_keys(s) | {"expert_feed_forward_length": None, "feed_forward_length": s.expert_hidden}
        keys |= {"expert_shared_feed_forward_length": s.hidden} if is_hybrid else {}
        feed_forward = mixture(s) | (mlp("_shexp", s.width, s.hidden) if is_hybrid else {})
    kv_heads = [0 if is_hybrid and (layer + 1) % s.interval else s.kv_heads for layer in range(s.layers)]
    if is_hybrid:
        keys |= _mamba_keys(s) | {"attention.head_count_kv": kv_heads, "rope.scaling.finetuned": False}
    return Family(keys, lambda i: _norms(s, "ffn_norm") | (_attention(s) if kv_heads[i] else _mamba(s)) | feed_forward)


def _muse_glimmer(s: Sizes) -> Family:
    shapes = _post_normed(s) | _attention(s, normed=True) | {"attn_gate": (s.heads * s.head_size, s.width)}
    return Family(_window_keys(s) | {"logit_scale": 0.5, "final_logit_softcapping": 20.0}, lambda _: shapes)


def _mamba(s: Sizes) -> Shapes:
    inner = s.value_heads * s.head_size
    channels = inner + 2 * s.key_heads * s.state_size
    shapes: Shapes = {"ssm_in": (inner + channels + s.value_heads, s.width), "ssm_out": (s.width, inner)}
    shapes |= {"ssm_conv1d": (channels, 4), "ssm_conv1d.bias": (channels,), "ssm_dt.bias": (s.value_heads,)}
    shapes |= dict.fromkeys(("ssm_a", "ssm_d"), (s.value_heads, 1))
    return shapes | {"ssm_norm": (s.key_heads, inner // s.key_heads)}


def _mamba_keys(s: Sizes) -> dict[str, Any]:
    keys = {"ssm.conv_kernel": 4, "ssm.state_size": s.state_size, "ssm.group_count": s.key_heads}
    return keys | {"ssm.time_step_rank": s.value_heads, "ssm.inner_size": s.value_heads * s.head_size}


def _nemotron(s: Sizes) -> Family:
    """Mamba-2, a feed-forward layer and attention take turns."""
    latent, has_experts, blocks = s.latent_size, s.architecture.endswith("moe"), range(s.layers + s.mtp)
    feed_forward = mlp("_shexp" if has_experts else "", s.width, s.hidden, gated=False)
    keys: dict[str, Any] = {"feed_forward_length": [s.hidden * (layer % 3 == 1) for layer in blocks]}
    keys |= {"attention.head_count_kv": [s.kv_heads * (layer % 3 == 2 or layer == s.layers) for layer in blocks]}
    keys |= _mamba_keys(s) | {"attention.layer_norm_epsilon": 1e-6}
    if has_experts:
        keys |= _routed_keys(s) | {"expert_shared_feed_forward_length": s.hidden, "moe_latent_size": latent}
        feed_forward |= {"ffn_gate_inp": (s.experts, s.width), "exp_probs_b.bias": (s.experts,)}
        feed_forward |= mlp("_exps", latent or s.width, s.expert_hidden, s.experts, gated=False)
    if has_experts and latent:
        feed_forward |= {"ffn_latent_down": (latent, s.width), "ffn_latent_up": (s.width, latent)}

    def block(layer: int) -> Shapes:
        if layer == s.layers:
            return _norms(s, "post_attention_norm") | _attention(s) | feed_forward
        return _norms(s) | (_mamba(s), feed_forward, _attention(s))[layer % 3]

    return Family(keys, block)


def _qwen4exp(s: Sizes) -> Family:
    """The n-gram table is tiny at any size. It has two heads, for bigrams and trigrams."""
    streams, rank = 4 * s.width, s.q_rank
    ratios = [4 if (layer + 1) % s.interval == 0 or layer == s.layers else 0 for layer in range(s.layers + s.mtp)]
    keys = _expert_keys(s) | hybrid_keys(s) | {"hyper_connection.count": 4, "hyper_connection.low_rank": rank}
    keys |= {"attention.indexer.head_count": s.index_heads, "attention.indexer.key_length": s.index_size}
    keys |= {"attention.indexer.top_k": 4 * s.index_top, "attention.compress_ratios": ratios}
    ngrams = {"layers": [0], "ngram_size": 3, "heads_per_ngram": 1, "conv_kernel": 4, "eos_token_id": 2}
    ngrams |= {"layer_multipliers": [7919, 104729, 1299709], "head_offsets": [0, 71], "head_vocab_sizes": [71, 73]}
    keys |= {f"ple.{key}": value for key, value in ngrams.items()} | {"embedding_length_per_layer_input": 32}

    def gated_mean(name: str, injects: bool) -> Shapes:
        down = {f"{name}_down_inject": (rank + 4, streams)} if injects else {f"{name}_down": (rank, streams)}
        return down | {f"{name}_norm": (streams,), f"{name}_up": (streams, rank)}

    attention = _attention(s, normed=True) | {"attn_q": (2 * s.heads * s.head_size, s.width)}
    attention |= {"indexer.q_proj": (s.index_heads * s.index_size, s.width), "indexer.k_proj": (s.index_size, s.width)}
    attention |= dict.fromkeys(("indexer.q_norm", "indexer.k_norm"), (s.index_size,))

    def block(layer: int) -> Shapes:
        shapes = (
            gated_mean("hc_attn", True) | gated_mean("hc_ffn", True) | (attention if ratios[layer] else delta_net(s))
        )
        shapes |= mixture(s) | mlp("_shexp", s.width, s.hidden) | {"ffn_gate_inp_shexp": (s.width,)}
        if layer == 0:
            shapes |= {"ple_key": (streams, 64), "ple_value": (s.width, 64), "ple_conv1d": (streams, 4)}
            shapes |= {f"ple_norm_{name}": (streams,) for name in ("key", "query", "conv")}
        if layer == s.layers:
            shapes |= {"nextn.eh_proj": (s.width, 2 * s.width), "nextn.enorm": (s.width,), "nextn.hnorm": (streams,)}
            shapes |= gated_mean("nextn.hc_head", False)
        return shapes

    others = gated_mean("output_hc", False) | {"per_layer_token_embd": (144, 32)}
    return Family(keys, block, others, left_out=("output_norm",))


FAMILIES: dict[str, Callable[[Sizes], Family]] = {
    "smollm3": _smollm3,
    "mistral3": _mistral3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "glm4moe": _glm4moe,
    "deepseek2": _deepseek2,
    "lfm2": _lfm2,
    "muse-glimmer": _muse_glimmer,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "qwen4exp": _qwen4exp,
    **dict.fromkeys(("qwen2vl", "qwen3vl", "qwen3vlmoe"), _qwen_vl),
    "lfm2moe": _lfm2moe,
    "minimax-m2": _minimax,
    "phi3": _phi3,
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _granite),
}
