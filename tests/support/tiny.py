"""Makes tiny models. Their weights are random, and their sizes are odd on purpose."""

import functools
import itertools
import json

import numpy as np

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.random_weights import (
    MERGES,
    SPECIALS,
    TEMPLATE,
    TOKENS,
    random_matrix,
    tokenizer_keys,
    write_gguf,
)
from longdraft.runtime.models.synthetic.sizes import tiny_sizes
from longdraft.runtime.models.synthetic.synthetic import metadata_of, random_tensors, shapes_of


def stored_matrix(folder, type_name, data):
    return ModelFile.open(write_gguf(folder / f"{type_name}.gguf", {}, {"w": (type_name, data)})).tensors["w"]


def llama_parts(types=("F32",), width=72, hidden=104, heads=6, kv_heads=2, head_size=24, layers=2, padding=0, seed=0):
    """The metadata and tensors of a model whose matrices take the given types in turn."""
    rng, tensors = np.random.default_rng(seed), {}

    def matrix(name, rows, columns, gain=1.0):
        type_name = types[sum(data.ndim == 2 for _, data in tensors.values()) % len(types)]
        tensors[f"{name}.weight"] = type_name, random_matrix(rng, type_name, rows, columns, gain * columns**-0.5)

    def norm(name):
        tensors[f"{name}.weight"] = "F32", rng.uniform(0.5, 1.5, width).astype(np.float32)

    matrix("token_embd", len(TOKENS) + padding, width, width**0.5)
    for layer in range(layers):
        norm(f"blk.{layer}.attn_norm")
        matrix(f"blk.{layer}.attn_q", heads * head_size, width, 2)
        matrix(f"blk.{layer}.attn_k", kv_heads * head_size, width)
        matrix(f"blk.{layer}.attn_v", kv_heads * head_size, width)
        matrix(f"blk.{layer}.attn_output", width, heads * head_size, 2)
        norm(f"blk.{layer}.ffn_norm")
        matrix(f"blk.{layer}.ffn_gate", hidden, width)
        matrix(f"blk.{layer}.ffn_up", hidden, width)
        matrix(f"blk.{layer}.ffn_down", width, hidden)
    norm("output_norm")
    matrix("output", len(TOKENS) + padding, width, 2)
    metadata = {
        "llama.block_count": layers,
        "llama.context_length": 1024,
        "llama.embedding_length": width,
        "llama.feed_forward_length": hidden,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.key_length": head_size,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    return metadata | tokenizer_keys(padding), tensors


def write_llama(path, changes=None, **sizes):
    metadata, tensors = llama_parts(**sizes)
    return write_gguf(path, metadata | (changes or {}), tensors)


MIXED_TYPES = ("Q6_K", "Q4_K", "Q8_0", "Q5_K", "Q4_0", "Q5_0", "F16", "BF16", "F32")
write_mixed_llama = functools.partial(
    write_llama, types=MIXED_TYPES, width=256, hidden=256, heads=8, kv_heads=2, head_size=32
)


SMALLEST = {"layers": 1, "width": 32, "hidden": 32, "heads": 2, "experts": 3, "used": 2, "index_heads": 3}


sizes_of = tiny_sizes


def parts_of(architecture, types=("F32",), seed=0, **changes):
    sizes, turn = sizes_of(architecture, **changes), itertools.cycle(types)
    return metadata_of(sizes), random_tensors(shapes_of(sizes), sizes.experts, lambda _: next(turn), seed)


def model(folder, architecture, types=("F32",), **changes):
    return saved(folder / f"{architecture}.gguf", *parts_of(architecture, types, **changes))


def saved(path, metadata, tensors):
    return ModelFile.open(write_gguf(path, metadata, tensors))


def reciting(path, pieces, template=TEMPLATE):
    """A model that follows each piece with the next and then ends. After any other token it starts with the first."""
    metadata, tensors = llama_parts(layers=1, padding=len(pieces))
    texts, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    for index, piece in enumerate(pieces, len(TOKENS)):
        if piece not in texts:
            texts[index], types[index] = piece, 4
    ids = [texts.index(piece) for piece in pieces]
    numbers = {name.removesuffix(".weight"): data.view(np.float32) for name, (_, data) in tensors.items()}
    for name in ("token_embd", "output", "blk.0.attn_output", "blk.0.ffn_down"):
        numbers[name][:] = 0
    numbers["token_embd"][:, 0] = 1
    numbers["token_embd"][ids] = np.eye(72)[1 : len(ids) + 1]
    numbers["output"][[*ids, 2], range(len(ids) + 1)] = 9
    return saved(path, metadata | {"tokenizer.chat_template": template}, tensors)


def write_checkpoint(folder, **settings):
    """A safetensors checkpoint as transformers saves it. Returns the model."""
    import tokenizers
    import torch
    import transformers
    from tokenizers import pre_tokenizers

    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
    common = {"vocab_size": len(TOKENS) + 5, "num_hidden_layers": 2, "initializer_range": 0.15, "eos_token_id": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | common | settings)).eval()
    model.save_pretrained(folder, max_shard_size="400KB")
    merges = [tuple(merge.split()) for merge in MERGES]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: i for i, text in enumerate(TOKENS)}, merges))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}))
    return model
