"""Writes GGUF files of random numbers."""

from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader import fp8
from longdraft.gguf_loader.blocks import BLOCK_TYPES, FP8, FP8_ID, WIDENED_TYPES

Tensors = dict[str, tuple[str, NDArray[Any]]]  # each with its type's name, and its bytes or numbers

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100), *range(0x100, 0x144)]
MERGES = ["t h", "th e", "Ġ the", "i n", "e r", "a n", "Ġ a", "o n"]
TOKENS = [*SPECIALS, *map(chr, _BYTES), *(merge.replace(" ", "") for merge in MERGES)]


def tokenizer_keys(padding: int = 0) -> dict[str, Any]:
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": TOKENS + [f"[PAD{i}]" for i in range(padding)],
        "tokenizer.ggml.token_type": [3] * len(SPECIALS) + [1] * (len(TOKENS) - len(SPECIALS)) + [5] * padding,
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


def random_matrix(rng: np.random.Generator, type_name: str, rows: int, columns: int, spread: float = 0) -> NDArray[Any]:
    """The bytes of a matrix. Quantized blocks are random bits, with d set so that the values have the given spread."""
    spread = spread or columns**-0.5
    if type_name == FP8:
        return fp8.encode(rng.normal(0, spread, (rows, columns)))
    kind = gguf.GGMLQuantizationType[type_name]
    block = BLOCK_TYPES.get(type_name)
    if type_name in WIDENED_TYPES:  # random bytes, keeping only blocks whose values are modest
        values, size = gguf.GGML_QUANT_SIZES[kind]
        pool = rng.integers(0, 256, (3000, size), np.uint8) & rng.choice(
            np.array([0x1F, 0x3F, 0xFF], np.uint8), (3000, 1)
        )
        with np.errstate(all="ignore"):
            pool = pool[abs(gguf.dequantize(pool, kind)).max(1) < 50]
        return rng.choice(pool, rows * columns // values).reshape(rows, -1)
    if block is None:
        return gguf.quantize(rng.normal(0, spread, (rows, columns)).astype(np.float32), kind).view(np.uint8)
    blocks = rng.integers(0, 256, (rows, columns // block.values, block.nbytes), np.uint8)

    def set_scales(d: NDArray[Any]) -> None:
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


def new_writer(path: Path, metadata: dict[str, Any], **options: Any) -> gguf.GGUFWriter:
    """A metadata value of None leaves the key out."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if kind.name == "INT32" and value >= 0 else kind)
    return writer


def write_gguf(path: Path, metadata: dict[str, Any], tensors: Tensors, **options: Any) -> Path:
    writer = new_writer(path, metadata, **options)
    for name, (type_name, data) in tensors.items():
        if type_name == FP8:  # The writer looks up a type's block size only for unsigned bytes.
            writer.add_tensor(name, data.view(np.int8), raw_dtype=cast(gguf.GGMLQuantizationType, FP8_ID))
        else:
            writer.add_tensor(name, data.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
