"""Writes GGUF files of random numbers."""

from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader import fp8
from longdraft.gguf_loader.blocks import BLOCK_TYPES, FP8, TYPE_IDS, BlockType, stored_row_bytes
from longdraft.gguf_loader.tensors import dequantize

Tensors = dict[str, tuple[str, NDArray[Any]]]  # each with its type's name, and its bytes or numbers

_WIDE_ARRAYS = ".ple.layer_multipliers", ".ple.head_offsets", ".ple.head_vocab_sizes"  # as llama.cpp wants them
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
    block = BLOCK_TYPES.get(type_name)
    if block is None:
        values = rng.normal(0, spread, (rows, columns)).astype(np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[type_name]).view(np.uint8)
    blocks = rng.integers(0, 256, (rows, columns // block.values, block.nbytes), np.uint8)
    d = rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1)) * rng.choice([-1, 1], (*blocks.shape[:2], 1))
    if block.float_scales:
        d = rng.uniform(0.5, 1.5, (*blocks.shape[:2], block.groups))
    _set_scales(blocks, block, d)
    _set_scales(blocks, block, d * spread / dequantize(blocks[:16].reshape(min(rows, 16), -1), type_name).std())
    return blocks.reshape(rows, -1)


def _set_scales(blocks: NDArray[np.uint8], kind: BlockType, d: NDArray[Any]) -> None:
    if kind.float_scales:
        blocks[..., : kind.groups] = fp8.encode(d)
        return
    stored = (np.log2(abs(d)).round() + 128).astype(np.uint8) if kind.d_bytes == 1 else d.astype("<f2").view(np.uint8)
    for piece in kind.d_field:
        mask, shifts = 2**piece.width - 1, np.array(piece.shifts, np.uint8)
        blocks[..., piece.offsets] = blocks[..., piece.offsets] & ~(mask << shifts) | (stored & mask) << shifts
        stored = stored >> piece.width % 8
    if kind.dmin:
        centre = d * 2 ** (kind.bits - 1) * (1 if kind.mins else -1)
        blocks[..., kind.dmin : kind.dmin + 2] = centre.astype(np.float16).view(np.uint8)


def new_writer(path: Path, metadata: dict[str, Any], **options: Any) -> gguf.GGUFWriter:
    """A metadata value of None leaves the key out."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if kind.name == "INT32" and value >= 0 else kind
            writer.add_key_value(key, value, kind, gguf.GGUFValueType.UINT64 if key.endswith(_WIDE_ARRAYS) else None)
    return writer


def write_gguf(path: Path, metadata: dict[str, Any], tensors: Tensors, **options: Any) -> Path:
    writer = new_writer(path, metadata, **options)
    for name, (type_name, data) in tensors.items():
        # Given signed bytes and a shape, the writer takes any type's id on trust.
        stored = data.view(np.int8)
        values = 256 * stored.shape[-1] // stored_row_bytes(type_name, 256)
        type_id = cast(gguf.GGMLQuantizationType, TYPE_IDS[type_name])
        writer.add_tensor(name, stored, raw_shape=(*stored.shape[:-1], values), raw_dtype=type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
