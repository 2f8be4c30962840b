"""Models with the tensors of each architecture and random weights: tiny ones for checks, and real sizes for timing."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from longdraft.gguf_loader.blocks import stored_row_bytes
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.random_weights import TOKENS, Tensors, random_matrix, tokenizer_keys, write_gguf
from longdraft.gguf_loader.sparse_file import write_sparse_gguf
from longdraft.runtime.models.loading import tensor_name
from longdraft.runtime.models.synthetic.families import FAMILIES, Shapes, delta_net, hybrid_keys, mixture, mlp
from longdraft.runtime.models.synthetic.sizes import Sizes

_HYBRIDS = "qwen35", "qwen35moe", "qwen3next"
# The endings of the names of vectors that multiply.
_NEAR_ONE = (
    *("norm", "norm_1", "norm_2", "norm_key", "norm_query", "norm_conv", "scale"),
    *("rope_freqs", "factors_long", "factors_short", "ssm_a"),
)


def _llama_or_qwen_block(s: Sizes, layer: int) -> Shapes:
    hybrid, queries, shared = s.architecture in _HYBRIDS, s.heads * s.head_size, s.kv_heads * s.head_size
    shapes: Shapes = {"attn_norm": (s.width,), "post_attention_norm" if hybrid else "ffn_norm": (s.width,)}
    if hybrid and layer < s.layers and (layer + 1) % s.interval:
        shapes |= delta_net(s)
    else:
        rows = {"attn_q": queries * (1 + hybrid), "attn_k": shared, "attn_v": shared}
        shapes |= {name: (count, s.width) for name, count in rows.items()} | {"attn_output": (s.width, queries)}
        if s.architecture == "qwen2":
            shapes |= {f"{name}.bias": (count,) for name, count in rows.items()}
        elif s.architecture != "llama":
            shapes |= {"attn_q_norm": (s.head_size,), "attn_k_norm": (s.head_size,)}
    if s.architecture in _HYBRIDS[1:]:
        shapes |= {"ffn_gate_inp_shexp": (s.width,)} | mlp("_shexp", s.width, s.hidden)
    return shapes | (mixture(s) if s.architecture.endswith(("moe", "next")) else mlp("", s.width, s.hidden))


def _streams(name: str, s: Sizes, outputs: int) -> Shapes:
    return {f"{name}_fn": (outputs, 4 * s.width), f"{name}_base": (outputs,), f"{name}_scale": (1 + 2 * (outputs > 4),)}


def _deepseek_block(s: Sizes, layer: int) -> Shapes:
    queries, ratio = s.heads * s.head_size, s.ratio(layer)
    shapes: Shapes = {"attn_norm": (s.width,), "ffn_norm": (s.width,), "attn_sinks": (s.heads,)}
    shapes |= {"attn_q_a": (s.q_rank, s.width), "attn_q_a_norm": (s.q_rank,), "attn_q_b": (queries, s.q_rank)}
    shapes |= {"attn_kv": (s.head_size, s.width), "attn_kv_a_norm": (s.head_size,)}
    shapes |= {"attn_output_a": (s.groups * s.group_rank, queries // s.groups)}
    shapes |= {"attn_output_b": (s.width, s.groups * s.group_rank)}
    for name, size in [("attn", s.head_size), ("indexer", s.index_size)][: bool(ratio) + (ratio == 4)]:
        wide = size * (1 + (ratio == 4))
        parts = {"kv": (wide, s.width), "gate": (wide, s.width), "ape": (ratio, wide), "norm": (size,)}
        shapes |= {f"{name}_compressor_{part}": shape for part, shape in parts.items()}
    if ratio == 4:
        shapes |= {"indexer.proj": (s.index_heads, s.width)}
        shapes |= {"indexer.attn_q_b": (s.index_heads * s.index_size, s.q_rank)}
    shapes |= {"ffn_gate_tid2eid": (s.vocabulary, s.used)} if layer < s.hashed else {"exp_probs_b.bias": (s.experts,)}
    shapes |= _streams("hc_attn", s, 24) | _streams("hc_ffn", s, 24)
    return shapes | mixture(s) | mlp("_shexp", s.width, s.expert_hidden)


def shapes_of(s: Sizes) -> Shapes:
    is_deepseek = s.architecture == "deepseek4"
    shapes: Shapes = dict.fromkeys(("token_embd", "output"), (s.vocabulary, s.width))
    shapes |= {"output_norm": (s.width,)} | (_streams("output_hc", s, 4) if is_deepseek else {})
    block_of: Callable[[int], Shapes] = partial(_deepseek_block if is_deepseek else _llama_or_qwen_block, s)
    if s.architecture in FAMILIES:
        _, block_of, others, left_out = FAMILIES[s.architecture](s)
        shapes = {name: shape for name, shape in shapes.items() if name not in left_out} | others
    for layer in range(s.layers + s.mtp):
        block = dict(block_of(layer))
        if layer == s.layers and "nextn.eh_proj" not in block:
            block |= {f"nextn.{name}": (s.width,) for name in ("enorm", "hnorm", "shared_head_norm")}
            block |= {"nextn.eh_proj": (s.width, 2 * s.width)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def keys_of(s: Sizes) -> dict[str, Any]:
    """Without the architecture's prefix."""
    blocks = s.layers + s.mtp
    keys: dict[str, Any] = {"block_count": blocks, "context_length": s.context, "embedding_length": s.width}
    keys |= {"feed_forward_length": s.hidden, "nextn_predict_layers": int(s.mtp) or None}
    keys |= {"rope.dimension_count": s.rope_dims, "rope.freq_base": float(s.rope_base)}
    attention: dict[str, Any] = {"head_count": s.heads, "head_count_kv": s.kv_heads, "layer_norm_rms_epsilon": 1e-6}
    attention |= {"key_length": s.head_size, "value_length": s.head_size}
    if s.architecture.endswith(("moe", "next", "deepseek4")):
        keys |= {"expert_count": s.experts, "expert_used_count": s.used, "expert_feed_forward_length": s.expert_hidden}
    if s.architecture in _HYBRIDS:
        keys |= hybrid_keys(s)
    if s.architecture == "deepseek4":
        attention |= {
            "q_lora_rank": s.q_rank,
            "sliding_window": s.window,
            "compress_rope_freq_base": 16.0 * s.rope_base,
        }
        attention |= {"output_group_count": s.groups, "output_lora_rank": s.group_rank}
        attention |= {"indexer.head_count": s.index_heads, "indexer.key_length": s.index_size}
        attention |= {"indexer.top_k": s.index_top, "compress_ratios": list(map(s.ratio, range(blocks + 1)))}
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0, "hash_layer_count": s.hashed}
        keys |= {"rope.scaling.original_context_length": s.context // 16, "embedding_length_out": 4 * s.width}
        keys |= {"expert_shared_count": 1, "expert_gating_func": 4, "expert_weights_scale": 1.5}
        keys |= {"expert_weights_norm": True, "swiglu_clamp_exp": [float(s.limit)] * blocks}
        keys |= {"hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 20}
        keys |= {"hyper_connection.epsilon": 1e-6}
    keys |= {f"attention.{key}": value for key, value in attention.items()}
    return keys | FAMILIES[s.architecture](s).keys if s.architecture in FAMILIES else keys


def metadata_of(s: Sizes) -> dict[str, Any]:
    keys = {f"{s.architecture}.{key}": value for key, value in keys_of(s).items()}
    return {"general.architecture": s.architecture} | keys | tokenizer_keys(s.vocabulary - len(TOKENS))


def _is_vector(name: str, shape: tuple[int, ...]) -> bool:
    """Some are stored with two axes."""
    return len(shape) == 1 or name.endswith((".bias", "norm", "ssm_a", "ssm_d", "conv_base"))


def type_of(name: str, shape: tuple[int, ...], matrix_type: Callable[[str], str]) -> str:
    plain = _is_vector(name, shape) or name.endswith(("conv1d", ".conv", "_ape", "_fn"))
    return "I32" if name.endswith("tid2eid") else "F32" if plain else matrix_type(name)


def random_tensors(shapes: Shapes, experts: int, matrix_type: Callable[[str], str], seed: int = 0) -> Tensors:
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        kind = type_of(name, shape, matrix_type)
        if kind == "I32":
            values = rng.random((shape[0], experts)).argsort(1)[:, : shape[1]].astype(np.int32)
        elif not _is_vector(name, shape):
            spread = 1 if name.endswith(("token_embd", "_ape")) else (1 + (name == "output")) * shape[-1] ** -0.5
            values = random_matrix(rng, kind, int(np.prod(shape[:-1])), shape[-1], spread).reshape(*shape[:-1], -1)
        elif name.endswith(_NEAR_ONE):
            values = (rng.uniform(0.5, 1.5, shape) * (-0.2 if name.endswith("ssm_a") else 1)).astype(np.float32)
        else:
            values = rng.normal(0, shape[0] ** -0.5 if name.endswith("shexp") else 0.3, shape).astype(np.float32)
        tensors[tensor_name(name)] = kind, values
    return tensors


def _q4_k_m(name: str) -> str:
    """Its mix of types: half of the down matrices, the values and the output have six bits."""
    layer = int(name.split(".")[1]) if name.startswith("blk.") else 0
    finer = name == "output" or (layer % 2 == 0 and (".ffn_down" in name or name.endswith(("attn_v", "attn_qkv"))))
    return "F32" if name.endswith("gate_inp") else "Q6_K" if finer else "Q4_K"


def _as_deepseek_publishes(name: str) -> str:
    wide = name in ("token_embd", "output") or name.endswith(("gate_inp", "indexer.proj")) or "compressor" in name
    return "MXFP4" if name.endswith("_exps") else "BF16" if wide else "Q8_0"


def _q4_k_m_or_8(odd: tuple[str, ...]) -> Callable[[str], str]:
    """The rows of the `odd` matrices are no multiple of 256, so they cannot have a K type."""
    return lambda name: "Q8_0" if name.endswith(odd) else _q4_k_m(name)


def _as_gpt_oss_publishes(name: str) -> str:
    return "MXFP4" if name.endswith("_exps") else "F32" if name.endswith("gate_inp") else "Q8_0"


# fmt: off
REAL: dict[str, tuple[Sizes, Callable[[str], str]]] = {
    "llama-2-7b": (Sizes("llama", 32, vocabulary=32000, width=4096, hidden=11008, heads=32, kv_heads=32, head_size=128,
                         rope_dims=128, rope_base=1e4), lambda name: "Q6_K" if name == "output" else "Q4_0"),
    "qwen3-8b": (Sizes("qwen3", 36, vocabulary=151936, context=40960, width=4096, hidden=12288, heads=32, kv_heads=8,
                       head_size=128, rope_dims=128, rope_base=1e6), _q4_k_m),
    "qwen3.6-35b-a3b": (Sizes("qwen35moe", 40, mtp=True, vocabulary=248320, context=262144, width=2048, hidden=512,
                              heads=16, kv_heads=2, head_size=256, rope_dims=64, rope_base=1e7, experts=256, used=8,
                              expert_hidden=512, interval=4, key_heads=16, value_heads=32, state_size=128), _q4_k_m),
    "deepseek-v4-flash": (Sizes("deepseek4", 43, vocabulary=129280, context=1 << 20, width=4096, heads=64, kv_heads=1,
                                head_size=512, rope_dims=64, rope_base=1e4, experts=256, used=6, expert_hidden=2048,
                                q_rank=1024, groups=8, group_rank=1024, window=128, ratios=(0, 0, 4, 128),
                                index_heads=64, index_size=128, index_top=512, hashed=3, limit=10),
                          _as_deepseek_publishes),
    "gemma-4-26b-a4b": (Sizes("gemma4", 30, vocabulary=262144, context=262144, width=2816, hidden=2112, heads=16,
                              kv_heads=8, head_size=256, rope_base=1e6, experts=128, used=8, expert_hidden=704,
                              interval=6, window=1024), _q4_k_m_or_8(("ffn_down", "ffn_down_exps"))),
    "gpt-oss-20b": (Sizes("gpt-oss", 24, vocabulary=201088, context=131072, width=2880, heads=64, kv_heads=8,
                          head_size=64, rope_dims=64, rope_base=1.5e5, experts=32, used=4, expert_hidden=2880,
                          window=128), _as_gpt_oss_publishes),
    "glm-4.7-flash": (Sizes("deepseek2", 47, vocabulary=154880, context=202752, width=2048, hidden=10240, heads=20,
                            head_size=256, rope_dims=64, rope_base=1e6, experts=64, used=4, expert_hidden=1536,
                            q_rank=768, latent_size=512, groups=1), _q4_k_m_or_8(("attn_k_b",))),
}
# fmt: on


def write_model(path: Path, sizes: Sizes, matrix_type: Callable[[str], str]) -> Path:
    """The whole file is held in memory while it is made."""
    return write_gguf(path, metadata_of(sizes), random_tensors(shapes_of(sizes), sizes.experts, matrix_type))


def real_model(name: str) -> tuple[Sizes, Callable[[str], str]]:
    if name not in REAL:
        raise BadInput(f"--synthetic {name} is not known. Choose from: {', '.join(REAL)}.")
    return REAL[name]


def write_header(path: Path, sizes: Sizes, matrix_type: Callable[[str], str]) -> Path:
    """A sparse file, which is enough for a memory plan."""
    tensors = (
        (tensor_name(name), type_of(name, shape, matrix_type), shape) for name, shape in shapes_of(sizes).items()
    )
    return write_sparse_gguf(path, metadata_of(sizes), tensors)


def file_bytes(sizes: Sizes, matrix_type: Callable[[str], str]) -> int:
    shapes = shapes_of(sizes).items()
    return sum(math.prod(x[:-1]) * stored_row_bytes(type_of(name, x, matrix_type), x[-1]) for name, x in shapes)
