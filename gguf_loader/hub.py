"""Turns `user/model[:quant]` into a local GGUF file, by download or by conversion."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars

from gguf_loader.cache import cache_folder, make_once
from gguf_loader.errors import BadInput
from gguf_loader.model_file import shard_names

DEFAULT_QUANT = "Q4_K_M"
CONVERTED_TYPES = ("Q8_0", "Q4_0", "F16")  # the first is the default

_TIMEOUT_SECONDS = 30
_FAILURES = errors.HTTPError, errors.HFValidationError, errors.EntryNotFoundError, OSError
_SPEC = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_QUANT = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F16|F32|MXFP4(?:_MOE)?))(?=[-./])", re.I)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(?:^|/)(?:mtp|dflash\d?|dspark|eagle3)[-_.][^/]*$", re.I)
_CHECKPOINT_FILE = re.compile(r"model[^/]*\.safetensors|[^/]*\.json|tokenizer\.model|chat_template\.jinja")


class _Repository:
    def __init__(self, spec: str, token: str | None, offline: bool) -> None:
        match = _SPEC.fullmatch(spec)
        if not match:
            raise BadInput(f"{spec!r} is not a repository name. Write user/model or user/model:Q8_0.")
        self.name, self.quant = match[1], (match[2] or "").upper()
        self._spec, self._token, self._offline = spec, token, offline

    @cached_property
    def _api(self) -> hub.HfApi:
        if self._offline:
            raise OSError("it is not in the cache, and --offline is set.")
        return hub.HfApi(os.environ.get("MODEL_ENDPOINT"), self._token)

    def files(self) -> list[str]:
        # Unlike the listing calls, this one does not retry, so a machine that is offline finds out at once.
        return [file.rfilename for file in self._api.model_info(self.name, timeout=_TIMEOUT_SECONDS).siblings or ()]

    def download(self, names: Iterable[str]) -> list[Path]:
        if not sys.stderr.isatty():
            disable_progress_bars()
        return [Path(self._api.hf_hub_download(self.name, name, cache_dir=_hub_cache())) for name in names]

    def failure(self, error: Exception, what: str = "") -> BadInput:
        cause = " ".join(str(error).split()) or type(error).__name__
        advice = "Check the name, the connection and the disk; set HF_TOKEN for a gated model."
        return BadInput(f"Cannot get {what}{self._spec}: {cause}\n{advice}")


def fetch_model(spec: str, exact_file: str | None = None, token: str | None = None, offline: bool = False) -> Path:
    """Return the first file of the model. One that is whole in the cache is used without asking the hub."""
    source = _Repository(spec, token, offline)
    repo, quant = source.name, source.quant
    type_name = quant or CONVERTED_TYPES[0]
    converted = cache_folder() / "models" / f"{repo}-{type_name}.gguf"
    if converted.exists() and not exact_file:
        return converted
    cached = _cached_models(repo)
    name = shard_names(exact_file)[0] if exact_file else _with_quant(_models(cached), quant or DEFAULT_QUANT)
    if name and name in cached:
        return cached[name]
    try:
        if exact_file:
            return source.download(shard_names(exact_file))[0]
        if models := _models(files := source.files()):
            return source.download(shard_names(_choose(repo, models, quant)))[0]
        return _convert(repo, files, converted, type_name, source.download)
    except _FAILURES as error:
        if _models(cached) and not quant and not exact_file:
            return cached[_models(cached)[0]]
        raise source.failure(error) from error


def fetch_sidecar(spec: str, kind: str, token: str | None = None, offline: bool = False) -> Path | None:
    """The file whose name starts with `kind`. Of several: a cached one, then the model's type, then Q8_0."""
    source = _Repository(spec, token, offline)

    def best(files: Iterable[str]) -> str | None:
        pattern = re.compile(rf"(?:^|/){kind}(?:[-_.][^/]*)?\.gguf$", re.I)
        names = sorted({shard_names(name)[0] for name in files if pattern.search(name)})
        return _with_quant(names, source.quant) or _with_quant(names, "Q8_0") or next(iter(names), None)

    if name := best(cached := _cached_models(source.name)):
        return cached[name]
    try:
        name = best(source.files())
        return source.download(shard_names(name))[0] if name else None
    except _FAILURES as error:
        raise source.failure(error, f"the {kind} sidecar of ") from error


def _hub_cache() -> Path:
    return Path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE)


def _models(files: Iterable[str]) -> list[str]:
    """The first shard of each main model."""
    return sorted({shard_names(name)[0] for name in files if name.endswith(".gguf") and not _NOT_A_MODEL.search(name)})


def _quant_of(name: str) -> str:
    found = _QUANT.findall(name)
    return found[-1].upper() if found else Path(name).stem.upper()


def _with_quant(models: Iterable[str], quant: str) -> str | None:
    matches = (name for wanted in (quant, f"UD-{quant}") for name in models if _quant_of(name) == wanted)
    return next(matches, None)


def _choose(repo: str, models: list[str], quant: str) -> str:
    name = _with_quant(models, quant or DEFAULT_QUANT)
    if quant and not name:
        raise BadInput(f"{repo} has no {quant} file. It has: {', '.join(sorted(set(map(_quant_of, models))))}.")
    return name or models[0]


def _cached_models(repo: str) -> dict[str, Path]:
    """Files with their whole set in the cache. The hub's library shows a file there only once it is whole."""
    found = {}
    for snapshot in sorted(_hub_cache().glob(f"models--{repo.replace('/', '--')}/snapshots/*"), key=os.path.getmtime):
        for name in (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")):
            if all((snapshot / shard).exists() for shard in shard_names(name)):
                found[name] = snapshot / name
    return found


def _convert(
    repo: str, files: list[str], target: Path, type_name: str, download: Callable[[Iterable[str]], list[Path]]
) -> Path:
    from gguf_loader import convert  # it imports torch

    if "config.json" not in files or not any(re.fullmatch(r"model[^/]*\.safetensors", name) for name in files):
        raise BadInput(f"{repo} holds neither a GGUF model nor a safetensors checkpoint.")
    if type_name not in CONVERTED_TYPES:
        raise BadInput(f"{repo} has no GGUF files, and it can be converted to: {', '.join(CONVERTED_TYPES)}.")
    folder = download(["config.json"])[0].parent
    convert.read_config(folder)  # refuse another architecture before fetching its weights
    download(filter(_CHECKPOINT_FILE.fullmatch, files))
    return make_once(target, lambda partial: convert.convert(folder, partial, type_name))
