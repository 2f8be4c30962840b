"""Makes tiny models. Their weights are random, and their sizes are odd on purpose."""

import functools
import json

import gguf
import numpy as np

from gguf_loader.blocks import BLOCK_TYPES, WIDENED_TYPES
from gguf_loader.model_file import ModelFile

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100), *range(0x100, 0x144)]
MERGES = ["t h", "th e", "Ġ the", "i n", "e r", "a n", "Ġ a", "o n"]
TOKENS = [*SPECIALS, *map(chr, _BYTES), *(merge.replace(" ", "") for merge in MERGES)]


def random_matrix(rng, type_name, rows, columns, spread=None):
    """The bytes of a matrix. Quantized blocks are random bits, with d set so that the values have the given spread."""
    spread, kind = spread or columns**-0.5, gguf.GGMLQuantizationType[type_name]
    block = BLOCK_TYPES.get(type_name)
    if type_name in WIDENED_TYPES:  # random bytes, keeping only blocks whose values are modest
        values, size = gguf.GGML_QUANT_SIZES[kind]
        pool = rng.integers(0, 256, (3000, size), np.uint8) & rng.choice(np.uint8([0x1F, 0x3F, 0xFF]), (3000, 1))
        with np.errstate(all="ignore"):
            pool = pool[abs(gguf.dequantize(pool, kind)).max(1) < 50]
        return rng.choice(pool, rows * columns // values).reshape(rows, -1)
    if block is None:
        return gguf.quantize(rng.normal(0, spread, (rows, columns)).astype(np.float32), kind).view(np.uint8)
    blocks = rng.integers(0, 256, (rows, columns // block.values, block.nbytes), np.uint8)

    def set_scales(d):
        if block.d_bytes == 1:
            blocks[..., :1] = np.log2(abs(d)).round() + 128
        else:
            blocks[..., block.d : block.d + 2] = d.astype(np.float16).view(np.uint8)
        if block.dmin:
            centre = d * 2 ** (block.bits - 1) * (1 if block.mins else -1)
            blocks[..., block.dmin : block.dmin + 2] = centre.astype(np.float16).view(np.uint8)

    d = rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1)) * rng.choice([-1, 1], (*blocks.shape[:2], 1))
    set_scales(d)
    set_scales(d * spread / gguf.dequantize(blocks[:16].reshape(min(rows, 16), -1), kind).std())
    return blocks.reshape(rows, -1)


def write_gguf(path, metadata, tensors, **options):
    """`tensors` maps a name to its type's name and its bytes. A metadata value of None leaves the key out."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (type_name, data) in tensors.items():
        writer.add_tensor(name, data.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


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
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": TOKENS + [f"[PAD{i}]" for i in range(padding)],
        "tokenizer.ggml.token_type": [3] * len(SPECIALS) + [1] * (len(TOKENS) - len(SPECIALS)) + [5] * padding,
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }
    return metadata, tensors


def write_llama(path, changes=None, **sizes):
    metadata, tensors = llama_parts(**sizes)
    return write_gguf(path, metadata | (changes or {}), tensors)


MIXED_TYPES = ("Q6_K", "Q4_K", "Q8_0", "Q5_K", "Q4_0", "Q5_0", "F16", "BF16", "F32")
write_mixed_llama = functools.partial(
    write_llama, types=MIXED_TYPES, width=256, hidden=256, heads=8, kv_heads=2, head_size=32
)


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
