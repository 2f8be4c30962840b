"""Metadata that changes a model's maths, adds no tensor, and is not implemented. Ignoring it would give wrong text."""

from collections.abc import Mapping

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile

_PREFIXES = ("prism.",)  # weights that were rotated before they were quantized
# Under the architecture's prefix, with the values that ask for nothing.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attn_logit_softcapping": (0,),
    "router_logit_softcapping": (0,),
    "residual_scale": (0, 1),
    "use_parallel_residual": (False,),
}
_ROUTED_BY_KEYS = "glm4moe", "deepseek2", "deepseek4", "nemotron_h", "nemotron_h_moe"
# Keys that only some architectures read. Each has those, and the values that ask for nothing in the others.
_READ_BY_SOME: dict[str, tuple[tuple[str, ...], tuple[object, ...]]] = {
    "attention.temperature_scale": (("mistral3",), (0,)),
    "attention.value_scale": ((), (0, 1)),
    "expert_gating_func": (_ROUTED_BY_KEYS, (0, 1)),
    "expert_weights_norm": (_ROUTED_BY_KEYS, (True,)),
    "expert_weights_scale": ((*_ROUTED_BY_KEYS, "qwen4exp"), (0, 1)),
    "hidden_activation": ((), ("silu", "swish")),
    "swiglu_clamp_exp": (("deepseek4",), (0,)),
}
_GELU = {"hidden_activation": ("gelu", "gelu_pytorch_tanh")}
_SQUARED_RELU = {"hidden_activation": ("relu2",)}
_PLAIN_MAGNITUDE = dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), (0, 1))
# What one architecture has built in, or lacks.
_OWN_VALUES: dict[str, Mapping[str, tuple[object, ...]]] = {
    "gemma3": _GELU,
    "gemma4": _GELU,
    "gemma4-assistant": _GELU,
    "nemotron_h": _SQUARED_RELU,
    "nemotron_h_moe": _SQUARED_RELU,
    "gpt-oss": {"swiglu_clamp_exp": (7,), "expert_gating_func": (0, 1, 3), "hidden_activation": ("silu", "swigluoai")},
    "deepseek2": {**_PLAIN_MAGNITUDE, "attention.sliding_window": (0,)},
    "deepseek4": _PLAIN_MAGNITUDE,
    "qwen4exp": {"attention.sliding_window": (0,)},
}
# A DFlash sidecar obeys these, unless it has DeepSeek-V4's layers.
_DFLASH_OPTIONS: dict[str, tuple[object, ...]] = {
    "attention.rope_pattern": (1,),
    "attention.scale": (0,),
    "attention.value_scale": (0, 1),
    "hidden_activation": ("silu",),
}


def _harmless_values(file: ModelFile) -> dict[str, tuple[object, ...]]:
    if file.architecture != "dflash":
        unread = {key: values for key, (readers, values) in _READ_BY_SOME.items() if file.architecture not in readers}
        return {**_HARMLESS, **unread, **_OWN_VALUES.get(file.architecture, {})}
    harmless = _HARMLESS | {"attention.causal": (False, True)}
    if "dflash.hyper_connection.count" in file.metadata:
        return harmless | _DFLASH_OPTIONS
    return {name: values for name, values in harmless.items() if name not in _DFLASH_OPTIONS}


def _is_among(value: object, allowed: tuple[object, ...]) -> bool:
    """A list has a value for each layer."""
    return all(each in allowed for each in (value if isinstance(value, list) else [value]))


def refuse_unsupported_keys(file: ModelFile) -> None:
    keys = [key for key in file.metadata if key.startswith(_PREFIXES)]
    own = {f"{file.architecture}.{name}": values for name, values in _harmless_values(file).items()}
    keys += [key for key, values in own.items() if not _is_among(file.metadata.get(key, []), values)]
    if keys:
        raise BadInput(
            f"{file.path} is an unsupported variant of {file.architecture}: "
            f"it sets {keys[0]:.80} to {file.metadata[keys[0]]!r:.40}."
        )
