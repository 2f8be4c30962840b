"""Works out the KV cache's types from llama.cpp's flags, or from vLLM's."""

from typing import NamedTuple

from longdraft.cli.flags.groups import MemoryFlags
from longdraft.cli.terminal.messages import note_once
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.cache_types import CACHE_TYPES

CACHE_FLAGS = "-ctk", "-ctv", "--kv-cache-dtype", "--kv-tail-tokens"
# The nearest types for keys and values.
_VLLM_TYPES = {
    "float16": ("f16", "f16"),
    "bfloat16": ("bf16", "bf16"),
    "fp8": ("f8_e4m3", "f8_e4m3"),
    "fp8_e4m3": ("f8_e4m3", "f8_e4m3"),
    "turboquant_k8v4": ("f8_e4m3", "turbo4"),
    "turboquant_4bit_nc": ("turbo4", "turbo4"),
    "turboquant_k3v4_nc": ("turbo3", "turbo4"),
    "turboquant_3bit_nc": ("turbo3", "turbo3"),
}


class CacheChoice(NamedTuple):
    key_type: str
    value_type: str
    exact_tail: int | None  # None if it is the types' own

    def __str__(self) -> str:
        tail = "" if self.exact_tail is None else f" --kv-tail-tokens {self.exact_tail}"
        return f"-ctk {self.key_type} -ctv {self.value_type}{tail}"


def cache_choice(flags: MemoryFlags) -> CacheChoice:
    names = flags.key_type, flags.value_type
    if (dtype := flags.cache_dtype.lower()) != "auto":
        if dtype not in _VLLM_TYPES:
            raise BadInput(
                f"--kv-cache-dtype {flags.cache_dtype} is not supported. Choose from: auto, {', '.join(_VLLM_TYPES)}."
            )
        if any(name.lower() not in ("f16", own) for name, own in zip(names, _VLLM_TYPES[dtype], strict=True)):
            raise BadInput(f"--kv-cache-dtype {dtype} contradicts -ctk or -ctv. Give only one of them.")
        names = _VLLM_TYPES[dtype]
        note_once(f"--kv-cache-dtype {dtype} uses the nearest types here: -ctk {names[0]} -ctv {names[1]}")
    own_tail = max((CACHE_TYPES[name.lower()].tail for name in names if name.lower() in CACHE_TYPES), default=0)
    return CacheChoice(*names, None if flags.exact_tail == own_tail else flags.exact_tail)
