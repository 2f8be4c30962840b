"""Notes the keys that longdraft and llama.cpp treat differently, since users compare the two.

longdraft follows what such a key says. `tests/runtime/models/test_llama_cpp_answers.py` keeps this list complete.
"""

from collections.abc import Iterator

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.progress import note_once
from longdraft.runtime.models.key_check import is_among
from longdraft.runtime.models.shape import Shape

_GRANITES = "granite", "granitemoe", "granitehybrid"
_GEMMAS = "gemma3", "gemma4"
# Each key has its no-op values, and the architectures in which llama.cpp follows it.
_FOLLOWED_BY_SOME: dict[str, tuple[tuple[object, ...], tuple[str, ...]]] = {
    "attention.rope_pattern": ((1,), ()),
    "attention.sliding_window": ((0,), (*_GEMMAS, "gpt-oss", "deepseek4", "muse-glimmer", "lfm2")),
    "embedding_scale": ((0, 1), _GRANITES),
    "expert_weights_scale": ((0, 1), ("glm4moe", "deepseek2", "deepseek4", "nemotron_h_moe")),
    "final_logit_softcapping": ((0,), (*_GEMMAS, "muse-glimmer")),
    "logit_scale": ((0, 1), (*_GRANITES, "muse-glimmer")),
}
_YARN_DEFAULTS = {
    "attn_factor": (0, 1),
    "beta_fast": (32,),
    "beta_slow": (1,),
    "ext_factor": (-1, 1),
}


def note_differences(file: ModelFile, shape: Shape) -> None:
    for key in _keys(file, shape):
        note_once(f"llama.cpp treats {file.architecture}.{key} differently, so its text may differ from longdraft's")


def _keys(file: ModelFile, shape: Shape) -> Iterator[str]:
    architecture = file.architecture

    def get(key: str, default: object = None) -> object:
        return file.metadata.get(f"{architecture}.{key}", default)

    def has_effect(key: str, neutral: tuple[object, ...]) -> bool:
        """Whether longdraft has read the key, and its value is not a no-op."""
        return f"{architecture}.{key}" in file.keys_read and not is_among(get(key, []), neutral)

    for key, (neutral, followers) in _FOLLOWED_BY_SOME.items():
        if (
            architecture not in followers
            and has_effect(key, neutral)
            and not _changes_nothing(architecture, key, get(key), shape)
        ):
            yield key
    if get("rope.scaling.type") == "yarn":
        keys = {f"rope.scaling.yarn_{key}": usual for key, usual in _YARN_DEFAULTS.items()}
        yield from (key for key, usual in keys.items() if has_effect(key, usual))
    elif architecture in ("deepseek2", "muse-glimmer"):  # llama.cpp has no plain linear scaling for these
        yield from (key for key in ("rope.scaling.factor", "rope.scale_linear") if has_effect(key, (0, 1)))
    if architecture == "nemotron_h_moe" and has_effect(
        "expert_gating_func", (0, 2)
    ):  # llama.cpp always takes the sigmoid
        yield "expert_gating_func"
    if architecture == "granitemoe" and has_effect("rope.scaling.finetuned", (True,)):
        yield "rope.scaling.finetuned"
    if get("nextn_predict_layers") and shape.layers == get("block_count"):  # llama.cpp takes the last layer for MTP's
        yield "nextn_predict_layers"
    if architecture == "gemma4" and get("final_logit_softcapping") is None:  # llama.cpp then takes 30
        yield "final_logit_softcapping"


def _changes_nothing(architecture: str, key: str, value: object, shape: Shape) -> bool:
    if key == "attention.sliding_window":
        return isinstance(value, int) and value >= shape.context
    every_fourth = [(layer + 1) % 4 > 0 for layer in range(shape.layers)]  # llama.cpp has this built in
    return (architecture, key, value) == ("smollm3", "attention.rope_pattern", every_fourth)
