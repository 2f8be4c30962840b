"""Makes drafters for the synthetic models, and files of their real sizes that take no room."""

import re
from dataclasses import replace

import numpy as np

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.random_weights import tokenizer_keys
from longdraft.gguf_loader.sparse_file import write_sparse_gguf
from longdraft.runtime.models.loading import tensor_name
from longdraft.runtime.models.synthetic import synthetic
from tests.support import tiny

MASK = 7


def block_drafter(sizes, taps, block=5, rank=0, own=(), reduced=0, extras=(), k_is_v=False, head=None):
    """The metadata and shapes of a DFlash, or with a Markov rank of a DSpark.

    `own` names what it does not borrow. `extras` names the optional vectors that each layer has.
    """
    shapes = {k: v for k, v in synthetic.shapes_of(sizes).items() if k not in {"token_embd", "output"} - set(own)}
    shapes |= {"fc": (sizes.width, len(taps) * sizes.width), "enc.output_norm": (sizes.width,)}
    lengths = {"attn_sinks": sizes.heads, "layer_output_scale": 1}
    for layer in range(sizes.layers):
        shapes |= {f"blk.{layer}.{name}": (lengths.get(name, sizes.width),) for name in extras}
        if k_is_v:
            del shapes[f"blk.{layer}.attn_v"]
    if reduced:
        shapes["output"] = reduced, sizes.width
    if rank:
        shapes |= {"markov_w1": (sizes.vocabulary, rank), "markov_w2": (reduced or sizes.vocabulary, rank)}
        shapes |= {"conf_proj": (1, sizes.width + rank)}
        shapes |= {} if sizes.architecture == "deepseek4" else {"conf_proj.bias": (1,)}
    keys = synthetic.keys_of(sizes) | {"block_size": block, "target_layers": list(taps)}
    metadata = {f"dflash.{key}": value for key, value in keys.items()} | {"general.architecture": "dflash"}
    if head:
        more_keys, more_shapes = head(sizes, block)
        metadata, shapes = metadata | more_keys, shapes | more_shapes
    return metadata | tokenizer_keys() | {"tokenizer.ggml.mask_token_id": MASK}, shapes


def convolutions(sizes, taps, group):
    shapes = {"base": (2, taps, sizes.width), "proj": (2 * taps * sizes.width // group, sizes.width)}
    names = (f"blk.{layer}.{name}_conv" for layer in range(sizes.layers) for name in ("attn", "ffn"))
    keys = {"dflash.conv_kernel_size": taps, "dflash.conv_group_size": group}
    return keys, {f"{name}_{part}": shape for name in names for part, shape in shapes.items()}


def dflash2(sizes, block, count=6, rank=32, taps=2, group=16):
    keys, shapes = convolutions(sizes, taps, group)
    shapes |= {f"selector_{x}": (sizes.vocabulary, rank) for x in ("predecessor", "successor")}
    keys |= {"dflash.selector_rank": rank, "dflash.selector_top_k": count}
    return keys, shapes | {"selector_hidden": (rank, sizes.width)}


def lilicorr(sizes, block, count=3, width=64, heads=2, rank=16, hidden=80, layers=2, taps=0):
    keys, shapes = convolutions(sizes, taps, 8) if taps else ({}, {})
    own = {"hidden_size": width, "candidate_topk": count, "num_heads": heads, "num_layers": layers, "factor_dim": rank}
    own |= {"mlp_hidden_size": hidden, "vector_eps": 1e-6, "logit_scale": 8.0}
    matrices = {f"lilicorr.{x}_proj": (width, sizes.width) for x in ("pass_hidden", "context")}
    matrices |= {"lilicorr.token_proj": (width, sizes.width)} if width != sizes.width else {}
    matrices |= {f"lilicorr.{x}_head": (rank, width) for x in ("out", "in", "anchor_out")}
    matrices |= {"lilicorr.factor_input_proj": (width, 3 * width)}
    for layer in range(layers):
        prefix = f"blk.{sizes.layers + layer}."
        matrices |= {
            f"lilicorr.layers.{layer}.attn.in_proj": (3 * width, width),
            f"{prefix}attn_output": (width, width),
        }
        matrices |= {f"{prefix}ffn_up": (hidden, width), f"{prefix}ffn_down": (width, hidden)}
        shapes |= {f"{prefix}{x}_norm": (width,) for x in ("attn", "ffn")}
    prefix, nodes = f"blk.{sizes.layers + layers}.", (block - 1) * count
    matrices |= {f"{prefix}ffn_up": (width, 5), f"{prefix}ffn_down": (width, width)}
    shapes |= matrices | {f"{name}.bias": shape[:1] for name, shape in matrices.items()}
    shapes |= {f"{prefix}ffn_norm": (5,), f"{prefix}ffn_norm.bias": (5,)}
    shapes |= {"lilicorr.slot_embedding": (block - 1, width), "lilicorr.rank_embedding": (count, width)}
    shapes |= {f"lilicorr.{x}_norm": (width,) for x in ("output", "anchor")}
    shapes |= {"lilicorr.attention_bias.bias": (heads, nodes, nodes)}
    return keys | {f"lilicorr.{key}": value for key, value in own.items()}, shapes


def backbone_of(sizes, layers=2):
    plain = {"ratios": (0, 0), "hashed": 0} if sizes.architecture == "deepseek4" else {"architecture": "qwen3"}
    return replace(sizes, layers=layers, mtp=False, rope_dims=sizes.rope_dims if "ratios" in plain else 32, **plain)


def write_block_drafter(path, sizes, taps, changes=None, types=("F32",), rope_freqs=(), ffn_gain=1, **options):
    metadata, shapes = block_drafter(sizes, taps, **options)
    tensors = synthetic.random_tensors(shapes, sizes.experts, lambda name: types[len(name) % len(types)], seed=1)
    tensors["blk.0.ffn_norm.weight"][1][:] *= ffn_gain  # A large gain lets a clamped GLU reach its limit.
    if rope_freqs:
        tensors["rope_freqs.weight"] = "F32", np.array(rope_freqs, np.float32)
    if reduced := options.get("reduced"):
        tensors["d2t"] = "I64", np.random.default_rng(0).permutation(sizes.vocabulary)[:reduced]
    return tiny.saved(path, metadata | (changes or {}), tensors)


def write_mtp(path, metadata, tensors):
    """The head of a model that has one, on its own."""
    own = f"blk.{metadata[metadata['general.architecture'] + '.block_count'] - 1}."
    return tiny.saved(path, metadata, {k: v for k, v in tensors.items() if k.startswith(own) or k[:4] != "blk."})


def hollow(path, metadata, shapes, matrix_type):
    """A sparse file, whose weights are all zero."""
    tensors = ((tensor_name(name), synthetic.type_of(name, x, matrix_type), x) for name, x in shapes.items())
    return ModelFile.open(write_sparse_gguf(path, metadata, tensors))


def real_model(folder, name, **changes):
    sizes, matrix_type = synthetic.REAL[name]
    sizes = replace(sizes, **changes)
    metadata = synthetic.metadata_of(sizes) | tokenizer_keys()
    return hollow(folder / f"{name}.gguf", metadata, synthetic.shapes_of(sizes), matrix_type)


def real_dspark(folder, target_layers=43):
    sizes, matrix_type = synthetic.REAL["deepseek-v4-flash"]
    parts = block_drafter(backbone_of(sizes, 3), range(target_layers - 2, target_layers + 1), rank=256)
    return hollow(folder / "dspark.gguf", *parts, lambda x: "BF16" if x[:4] in ("mark", "conf") else matrix_type(x))


def write_eagle3(path, sizes, taps, reduced=0, **keys):
    own = replace(sizes, architecture="llama", layers=1, mtp=False)
    shapes = {name: shape for name, shape in synthetic.shapes_of(own).items() if name not in ("token_embd", "output")}
    shapes |= {f"blk.0.attn_{x}": (shapes[f"blk.0.attn_{x}"][0], 2 * own.width) for x in "qkv"}
    shapes |= {"blk.0.attn_norm_2": (own.width,), "fc": (own.width, len(taps) * own.width)}
    shapes |= {"enc.output_norm": (len(taps) * own.width,)} if keys.get("norm_before_fc") else {}
    shapes |= {"output": (reduced, own.width)} if reduced else {}
    tensors = synthetic.random_tensors(shapes, 0, lambda _: "F32", seed=1)
    if reduced:
        tensors["d2t"] = "I64", np.random.default_rng(0).permutation(sizes.vocabulary)[:reduced]
    keys |= synthetic.keys_of(own) | {"target_layers": list(taps), "target_hidden_size": sizes.width}
    metadata = {f"eagle3.{key}": value for key, value in keys.items()} | {"general.architecture": "eagle3"}
    return tiny.saved(path, metadata | tokenizer_keys(), tensors)


def assistant(target, width=64):
    """Gemma 4's, with one windowed and one global layer. `target` is that model's sizes."""
    own = replace(target, layers=2, width=width, experts=0, per_layer_size=0, shared_kv_layers=0)
    shapes = {name: x for name, x in synthetic.shapes_of(own).items() if not re.search("attn_[kv]|rope_freqs", name)}
    shapes |= {"nextn.pre_projection": (width, 2 * target.width), "nextn.post_projection": (target.width, width)}
    tensors = synthetic.random_tensors(shapes | {"rope_freqs": (own.head_size,)}, 0, lambda _: "F32", seed=1)
    keys = synthetic.keys_of(own) | {"embedding_length_out": target.width, "nextn_predict_layers": 2}
    keys["attention.shared_kv_layers"] = 2
    metadata = {f"gemma4-assistant.{key}": value for key, value in keys.items()}
    return metadata | {"general.architecture": "gemma4-assistant"} | tokenizer_keys(), tensors


def gemma_and_assistant(folder):
    sizes = {"shared_kv_layers": 0, "window": 8}
    target_keys, target = tiny.parts_of("gemma4", **sizes)
    target["token_embd.weight"][1].view(np.float32)[:] *= 0.1  # or else the embedding drowns what the layers add
    keys, tensors = assistant(tiny.sizes_of("gemma4", **sizes))
    tensors["rope_freqs.weight"] = target["rope_freqs.weight"]
    return tiny.saved(folder / "gemma.gguf", target_keys, target), tiny.saved(folder / "assistant.gguf", keys, tensors)
