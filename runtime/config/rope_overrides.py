"""Writes the RoPE options into an opened file's metadata. So they reach the worker, and count in the identity."""

from typing import Any

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.config.options import Frontend, RopeOptions

_KEYS = {
    "scaling": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "base": "rope.freq_base",
    "original_context": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}


def override_rope(file: ModelFile, rope: RopeOptions) -> None:
    if rope == RopeOptions():
        return
    changes: dict[str, Any] = {key: value for name, key in _KEYS.items() if (value := getattr(rope, name)) is not None}
    scaling = _scaling(file, rope)
    if scaling != _value(file, "rope.scaling.type", str, "linear") or rope.scaling:
        changes["rope.scaling.type"] = scaling
    if rope.attention_factor is not None:
        changes["rope.scaling.attn_factor"] = rope.attention_factor * _number(file, "rope.scaling.attn_factor")
    if scaling == "yarn" and rope.factor not in (None, _factor(file)):
        # As in llama.cpp, the stretched context then counts as the trained one.
        trained = _value(file, "context_length", int)
        original = rope.original_context or _value(file, _KEYS["original_context"], int, trained)
        changes[_KEYS["original_context"]] = original
        changes["context_length"] = max(round(original * changes[_KEYS["factor"]]), 1)
    file.metadata.update({f"{file.architecture}.{key}": value for key, value in changes.items()})


def note_idle_rope_options(file: ModelFile, rope: RopeOptions, frontend: Frontend) -> None:
    """`file` has been overridden already."""
    if rope == RopeOptions():
        return
    note, spell = frontend
    scaling = _scaling(file, rope)
    if scaling == "none" and rope.factor is not None:
        note(f"{spell('rope.factor')} has no effect without {spell('rope.scaling')} linear or yarn")
    if rope.scaling in ("linear", "yarn") and _factor(file) == 1:
        note(f"{spell('rope.scaling')} {rope.scaling} has no effect without a {spell('rope.factor')} other than 1")
    for name in ("original_context", "beta_fast", "beta_slow"):
        if scaling != "yarn" and getattr(rope, name) is not None:
            note(f"{spell(f'rope.{name}')} has no effect without {spell('rope.scaling')} yarn")


def _scaling(file: ModelFile, rope: RopeOptions) -> str:
    scaling = rope.scaling or _value(file, "rope.scaling.type", str, "linear")
    if rope.extrapolates is None or scaling not in ("linear", "yarn"):
        return scaling
    return "yarn" if rope.extrapolates else "linear"  # YaRN without its extrapolation is linear scaling


def _factor(file: ModelFile) -> float:
    return _number(file, "rope.scaling.factor", _number(file, "rope.scale_linear"))


def _number(file: ModelFile, key: str, default: float = 1) -> float:
    return _value(file, key, float, default) or default


def _value(file: ModelFile, key: str, kind: type, default: Any = None) -> Any:
    return file.value(f"{file.architecture}.{key}", kind, default)
