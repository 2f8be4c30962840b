"""The sizes of a transformer and the shapes of its tensors, checked as they are read from its header."""

import math
from dataclasses import dataclass

from longdraft.gguf_loader.blocks import PACKED_TYPES, WIDENED_TYPES
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.sizes import MAX_HEAD_SIZE, ROW_ALIGNMENT

MAX_CONTEXT = 1 << 24


@dataclass(frozen=True)
class Shape:
    layers: int  # without MTP blocks
    context: int  # that it was trained on
    width: int
    heads: int
    kv_heads: int
    head_size: int
    rope_dims: int  # features of a head that RoPE turns
    eps: float

    @classmethod
    def read(cls, file: ModelFile, kv_heads: int | None = None, suffix: str = "", has_rope: bool = True) -> "Shape":
        """Where layers differ, the caller gives one's KV heads, and the `suffix` of the keys for its head size."""
        width, heads = size(file, "embedding_length"), size(file, "attention.head_count")
        head_size = size(file, f"attention.key_length{suffix}", width // heads)
        prefix = f"{file.architecture}.attention.layer_norm_"  # Nemotron has only the second key
        shape = cls(
            layers=_trunk_layers(file),
            context=min(size(file, "context_length"), MAX_CONTEXT),
            width=width,
            heads=heads,
            kv_heads=kv_heads or _kv_heads(file, heads),
            head_size=head_size,
            rope_dims=size(file, f"rope.dimension_count{suffix}", head_size) if has_rope else head_size,
            eps=file.value(f"{prefix}rms_epsilon", float, file.metadata.get(f"{prefix}epsilon")),
        )
        if not 0 <= shape.eps < 1:
            raise BadInput(f"{file.path}: the epsilon of its norms is {shape.eps}, but it must be from 0 to 1.")
        if heads % shape.kv_heads:
            raise BadInput(f"{file.path}: {heads} query heads cannot share {shape.kv_heads} key heads evenly.")
        if head_size % 2 or shape.rope_dims % 2 or not shape.rope_dims <= head_size <= MAX_HEAD_SIZE:
            raise BadInput(
                f"{file.path} turns {shape.rope_dims} features in heads of {head_size}. "
                f"Both must be even, the first at most the second, and the second at most {MAX_HEAD_SIZE}."
            )
        return shape


def _kv_heads(file: ModelFile, default: int) -> int:
    """Granite 4's files list the count for each layer, even if all are equal."""
    key = f"{file.architecture}.attention.head_count_kv"
    if isinstance(file.metadata.get(key), list) and len(counts := set(file.array(key, int))) == 1 and min(counts) > 0:
        return counts.pop()
    return size(file, "attention.head_count_kv", default)


def size(file: ModelFile, key: str, default: int | None = None) -> int:
    """A positive integer under the architecture's prefix."""
    value = file.value(f"{file.architecture}.{key}", int, default)
    if value < 1:
        raise BadInput(f"{file.path}: {file.architecture}.{key} is {value}, but it must be positive.")
    return value


def number(file: ModelFile, key: str, default: float) -> float:
    """A positive number under the architecture's prefix. As in llama.cpp, 0 stands for the default."""
    value = file.value(f"{file.architecture}.{key}", float, 0)
    if not 0 <= value < math.inf:
        raise BadInput(f"{file.path}: {key} is {value}, but it must be positive.")
    return value or default


def of_layer(file: ModelFile, key: str, index: int, default: int | None = None) -> int:
    """The value of a key that holds one integer for all layers, or an array with one for each."""
    key = f"{file.architecture}.{key}"
    is_array = isinstance(file.metadata.get(key), list)
    values = file.array(key, int)[index:] if is_array else [file.value(key, int, default)]
    if not values or values[0] < 0:
        raise BadInput(f"{file.path}: {key} needs a value of 0 or more for layer {index}.")
    return values[0]


def aligned_size(file: ModelFile, key: str) -> int:
    """One that kernels cut rows by."""
    if (value := size(file, key)) % ROW_ALIGNMENT:
        raise BadInput(f"{file.path}: {file.architecture}.{key} is {value}; it must be a multiple of {ROW_ALIGNMENT}.")
    return value


def _trunk_layers(file: ModelFile) -> int:
    """`block_count` includes the MTP blocks, even if they were left out. Some files claim one and do not count it."""
    blocks, claimed = size(file, "block_count"), file.value(f"{file.architecture}.nextn_predict_layers", int, 0)
    has_head = f"blk.{blocks - 1}.nextn.eh_proj.weight" in file.tensors
    has_block = any(name.startswith(f"blk.{blocks - 1}.") for name in file.tensors)
    return blocks - claimed if 0 < claimed < blocks and (has_head or not has_block) else blocks


def checked_tensor(file: ModelFile, name: str, *shape: int | None) -> StoredTensor:
    tensor = file.tensor(name, *shape)
    if tensor.type not in (*PACKED_TYPES, *WIDENED_TYPES):
        raise BadInput(
            f"{file.path}: {tensor.name} has the type {tensor.type}, which is not supported. "
            "Use another quantization of the model, such as Q4_K_M or Q8_0."
        )
    return tensor
