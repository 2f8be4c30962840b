"""Chooses among a repository's files by their names."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from longdraft.gguf_loader.model_file import shard_names

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # in order of preference
# user/model[@revision][:quant], with or without the hub's address
REPOSITORY_SPEC = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>\w[\w.-]*))?(?::(?P<quant>[\w.-]+))?"
)

_QUANT = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F16|F32|MXFP4(?:_MOE)?|NVFP4))(?=[-./]|$)")
_FOUR_BITS_OR_MORE = re.compile(r"Q[4-8]|MXFP4")
_ENDING = re.compile(r"(-\d{5}-OF-\d{5})?\.GGUF$")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(?:^|/)(?:mtp|dflash\d?|dspark|lilicorr|eagle3)[-_.][^/]*$", re.I)
_SIDECAR_WORD = re.compile(r"(?:^|[-_./])(?:mtp|dflash\d?|dspark|lilicorr|eagle3)[-_./]", re.I)


def normalized(text: str) -> str:
    """Upper case, with FP16 and FP32 spelled as F16 and F32."""
    return re.sub(r"(?<![A-Z0-9])FP(16|32)", r"F\1", text.upper())


def main_models(files: Iterable[str]) -> list[str]:
    """The first shard of each main model."""
    firsts = {shard_names(name)[0] for name in files if name.endswith(".gguf") and not _NOT_A_MODEL.search(name)}
    # A whole model can have MTP in its name too. Such a file counts as a sidecar only beside one that has not.
    return sorted({name for name in firsts if not _SIDECAR_WORD.search(name)} or firsts)


def tag_of(name: str) -> str:
    """The quantization in a file's name, with any suffix: Q4_K_M-XL for `model-Q4_K_M-XL.gguf`."""
    stem = _ENDING.sub("", normalized(name))
    if found := list(_QUANT.finditer(stem)):
        return stem[found[-1].start(1) :].partition("/")[0]
    return PurePosixPath(stem).name


def with_tag(models: list[str], quant: str) -> str | None:
    matches = (name for wanted in (quant, f"UD-{quant}") for name in models if tag_of(name) == wanted)
    return next(matches, None)


def with_quant(models: list[str], quant: str) -> str | None:
    """The file with exactly this tag, or else one with a suffix too. A label that is no type may stand anywhere."""
    word = re.compile(rf"(?:^|[-./]){re.escape(quant)}(?:[-./]|$)")
    searched = tag_of if _QUANT.fullmatch(quant) else normalized
    return with_tag(models, quant) or next((name for name in models if word.search(searched(name))), None)


def choose_model(models: list[str], quant: str) -> str | None:
    """With no `quant`, unquantized weights are chosen only if nothing of four bits or more exists."""
    if quant:
        return with_quant(models, quant)
    preferred = [with_quant(models, default) for default in DEFAULT_QUANTS]
    quantized = [name for name in models if _FOUR_BITS_OR_MORE.search(tag_of(name))]
    return next(filter(None, (*preferred, *quantized, *models)), None)


def choose_sidecar(files: Iterable[str], kinds: Iterable[str], quant: str) -> str | None:
    """A file whose name has the first of the kinds that any has. Of several: the model's type, then Q8_0."""
    files = [name for name in files if name.endswith(".gguf")]
    firsts = sorted({shard_names(name)[0] for name in files} - set(main_models(files)))
    for kind in kinds:
        pattern = re.compile(rf"(?:^|[-_./]){kind}[-_./]", re.I)
        if names := list(filter(pattern.search, firsts)):
            return with_tag(names, quant) or with_quant(names, "Q8_0") or names[0]
    return None
