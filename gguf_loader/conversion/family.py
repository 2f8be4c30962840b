"""What the converter needs to know about a model family."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longdraft.gguf_loader.conversion.shards import Stored
from longdraft.gguf_loader.errors import BadInput

Config = dict[str, Any]  # the text model's part of config.json, with defaults filled in
Metadata = dict[str, Any]  # keys without the architecture's prefix; a value's Python type gives its GGUF type
Vectors = dict[str, NDArray[np.float32]]
Layout = Callable[[Tensor, Config], Tensor]

# A GGUF name, or several that are each made by a layout. A name takes the checkpoint's `.weight` or `.bias`,
# unless it has an ending of its own. A layout of experts' weights is given one expert at a time.
Targets = str | Mapping[str, Layout]

MODEL_TENSORS: dict[str, Targets] = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}


def _no_vectors(config: Config) -> Vectors:
    return {}


def _as_stored(tensors: dict[str, Stored], config: Config) -> tuple[dict[str, Stored], Config]:
    return tensors, config


def _unchanged(family: "Family", config: Config) -> tuple["Family", Config]:
    return family, config


@dataclass(frozen=True)
class Family:
    architecture: str
    metadata: Callable[[Config], Metadata]  # raises BadInput for a setting that it cannot express
    block_tensors: Mapping[str, Targets]  # by the name after `model.layers.N.`; `E` stands for an expert's number
    model_tensors: Mapping[str, Targets] = field(default_factory=MODEL_TENSORS.copy)  # by the name after `model.`
    defaults: Config = field(default_factory=dict)  # what transformers assumes for a key that config.json omits
    accepted: Mapping[str, Sequence[object]] = field(default_factory=dict)  # a setting may also be absent or null
    layer_types: Sequence[str] = ("full_attention",)
    vectors: Callable[[Config], Vectors] = _no_vectors  # tensors that are computed from the settings
    split_rule: str = ""  # the `tokenizer.ggml.pre` to prefer, where several split text alike
    turn_ends: Sequence[str] = ()  # tokens that end a turn, even if the checkpoint does not list them
    # Gives settings their usual names, and picks the architecture where it depends on them.
    adapt: Callable[["Family", Config], tuple["Family", Config]] = _unchanged
    # Joins tensors that GGUF keeps as one, and moves those that become metadata into the settings.
    regroup: Callable[[dict[str, Stored], Config], tuple[dict[str, Stored], Config]] = _as_stored


def refusal(key: str, value: object, supported: str) -> BadInput:
    return BadInput(
        f"This checkpoint has {key} = {value!r:.60}, which cannot be converted. Supported: {supported}. "
        "Name a repository that has GGUF files."
    )


def require(settings: Mapping[str, Any], key: str, *accepted: object) -> None:
    """Refuse a setting that is given and has none of the accepted values."""
    if settings.get(key) not in (None, *accepted):
        raise refusal(key, settings[key], ", ".join(f"{value!r:.60}" for value in accepted) or "none")
