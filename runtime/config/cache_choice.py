"""Works out the KV cache's types from llama.cpp's flags, or from vLLM's."""

from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note_once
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


def recorded_cache(flags: dict[str, Any]) -> CacheChoice:
    """From the flags of a run file."""
    key_type, value_type = (flags.get(flag, "f16").lower() for flag in ("-ctk", "-ctv"))
    return cache_choice(key_type, value_type, flags.get("--kv-cache-dtype", "auto"), flags.get("--kv-tail-tokens"))


def cache_choice(key_type: str, value_type: str, vllm_type: str, exact_tail: int | None) -> CacheChoice:
    names = key_type, value_type
    if (dtype := vllm_type.lower()) != "auto":
        if dtype not in _VLLM_TYPES:
            raise BadInput(
                f"--kv-cache-dtype {vllm_type} is not supported. Choose from: auto, {', '.join(_VLLM_TYPES)}."
            )
        if any(name.lower() not in ("f16", own) for name, own in zip(names, _VLLM_TYPES[dtype], strict=True)):
            raise BadInput(f"--kv-cache-dtype {dtype} contradicts -ctk or -ctv. Give only one of them.")
        names = _VLLM_TYPES[dtype]
        note_once(f"--kv-cache-dtype {dtype} uses the nearest types here: -ctk {names[0]} -ctv {names[1]}")
    own_tail = max((CACHE_TYPES[name.lower()].tail for name in names if name.lower() in CACHE_TYPES), default=0)
    return CacheChoice(*names, None if exact_tail == own_tail else exact_tail)
