"""Metadata that changes a model's maths, adds no tensor, and is not implemented. Ignoring it would give wrong text."""

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile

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
# A DFlash sidecar obeys these, unless it has DeepSeek-V4's layers.
_DFLASH_OPTIONS: dict[str, tuple[object, ...]] = {
    "attention.rope_pattern": (1,),
    "attention.scale": (0,),
    "attention.value_scale": (0, 1),
    "hidden_activation": ("silu",),
}


def _harmless_values(file: ModelFile) -> dict[str, tuple[object, ...]]:
    if file.architecture != "dflash":
        return _HARMLESS
    harmless = _HARMLESS | {"attention.causal": (False, True)}
    if "dflash.hyper_connection.count" in file.metadata:
        return harmless | _DFLASH_OPTIONS
    return {name: values for name, values in harmless.items() if name not in _DFLASH_OPTIONS}


def refuse_unsupported_keys(file: ModelFile) -> None:
    keys = [key for key in file.metadata if key.startswith(_PREFIXES)]
    own = {f"{file.architecture}.{name}": values for name, values in _harmless_values(file).items()}
    keys += [key for key, values in own.items() if file.metadata.get(key, values[0]) not in values]
    if keys:
        raise BadInput(
            f"{file.path} is an unsupported variant of {file.architecture}: "
            f"it sets {keys[0]:.80} to {file.metadata[keys[0]]!r:.40}."
        )
