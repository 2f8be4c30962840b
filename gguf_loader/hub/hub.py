"""Turns `user/model[:quant]` into a local GGUF file, by download or by conversion."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from longdraft.gguf_loader.cache import private_folder
from longdraft.gguf_loader.conversion.shard_index import weight_files
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub.checkpoints import (
    CONVERTED_TYPES,
    SMALL_FILES,
    check_convertible,
    convert_once,
    is_checkpoint,
    is_usable,
)
from longdraft.gguf_loader.hub.download import download, is_busy, with_retries
from longdraft.gguf_loader.hub.folders import hub_cache, snapshots
from longdraft.gguf_loader.hub.hub_names import (
    DEFAULT_QUANTS,
    REPOSITORY_SPEC,
    choose_model,
    choose_sidecar,
    main_models,
    normalized,
    tag_of,
    with_tag,
)
from longdraft.gguf_loader.model_file import shard_names

SIDECAR_KINDS = ("mtp", "dspark", "dflash", "eagle3")  # in order of preference

_TIMEOUT_SECONDS = 30
_FAILURES = errors.HTTPError, errors.HFValidationError, errors.EntryNotFoundError, OSError


class _Repository:
    def __init__(self, spec: str, token: str | None, offline: bool, updates: bool = False) -> None:
        match = REPOSITORY_SPEC.fullmatch(spec)
        if not match:
            raise BadInput(f"{spec!r} is not a repository name. Write user/model or user/model:Q8_0.")
        self.name, self.quant = match[1], normalized(match[2] or "")
        self._spec, self._token, self._offline = spec, token, offline
        self.updates = updates
        self._listing = private_folder("listings") / f"{self.name}.txt"

    @cached_property
    def _api(self) -> hub.HfApi:
        if self._offline:
            raise OSError("it is not in the cache, and --offline is set.")
        return hub.HfApi(os.environ.get("MODEL_ENDPOINT"), self._token)

    def files(self) -> list[str]:
        # Unlike the listing calls, this one does not retry a connection, so an offline machine finds out at once.
        info = with_retries(lambda: self._api.model_info(self.name, timeout=_TIMEOUT_SECONDS))
        names = [file.rfilename for file in info.siblings or ()]
        with suppress(OSError):
            self._listing.parent.mkdir(parents=True, exist_ok=True)
            self._listing.write_text("\n".join(names), "utf-8")
        return names

    def known_files(self) -> list[str]:
        """What `files` last returned, so that a later run makes the same choice without asking the hub."""
        try:
            return self._listing.read_text("utf-8", "replace").splitlines()
        except OSError:
            return []

    def download(self, names: Iterable[str]) -> list[Path]:
        if not sys.stderr.isatty():
            disable_progress_bars()
        return [download(self._api, self.name, name, hub_cache()) for name in names]

    def failure(self, error: Exception, what: str = "") -> BadInput:
        advice = "Check the name, the connection and the disk; set HF_TOKEN for a gated model."
        if is_busy(error):
            advice = "The hub is busy. Try again in a few minutes; HF_TOKEN raises its rate limit."
        return BadInput(f"Cannot get {what}{self._spec}: {_cause(error)}\n{advice}")


def fetch_model(
    spec: str,
    exact_file: str | None = None,
    token: str | None = None,
    offline: bool = False,
    note: Callable[[str], None] = lambda _: None,
    updates: bool = False,
) -> Path:
    """Return the first file of the model. One that is whole in the cache is used without asking the hub.

    With `updates`, the hub is asked all the same, and a newer revision is fetched.
    """
    source = _Repository(spec, token, offline, updates)
    if exact_file:
        return _fetch_exact(source, exact_file)
    repo, quant = source.name, source.quant
    type_name = quant or CONVERTED_TYPES[0]
    converted = private_folder("models") / f"{repo}-{type_name}.gguf"
    is_converted = is_usable(converted)
    if is_converted and not updates:
        return converted
    cached = _cached_models(repo)
    name = with_tag(main_models(cached), quant or DEFAULT_QUANTS[0])
    name = name or choose_model(main_models(source.known_files()), quant)
    if name and name in cached and not updates:
        return cached[name]
    try:
        files = source.files()
        if is_converted or not (models := main_models(files)):
            return _convert(source, files, converted, type_name, note, is_converted)
        if not (name := choose_model(models, quant)):
            raise BadInput(f"{repo} has no {quant} file. It has: {', '.join(sorted(set(map(tag_of, models))))}.")
        return source.download(shard_names(name))[0]
    except _FAILURES as error:
        name = choose_model(main_models(cached), quant)
        if not name and not is_converted:
            raise source.failure(error) from error
        path = converted if is_converted or not name else cached[name]
        cause = "--offline is set" if offline else f"the download failed: {_cause(error):.200}"
        note(f"{spec} uses the cached {name or path.name}, because {cause}")
        return path


def fetch_sidecar(spec: str, kind: str, token: str | None = None, offline: bool = False) -> Path | None:
    """The file whose name starts with `kind`. Of several: a cached one, then the model's type, then Q8_0."""
    source = _Repository(spec, token, offline)
    return _fetch_sidecar(source, [kind], source.files, f"the {kind} sidecar of ")


def find_sidecar(spec: str, token: str | None, offline: bool, may_list: bool, updates: bool = False) -> Path | None:
    """A sidecar of any kind. The hub is asked for the repository's files only if `may_list` and they are not known."""
    source = _Repository(spec, token, offline, updates)

    def files() -> list[str]:
        if offline:
            return []
        names = source.known_files()
        if may_list and not names:
            with suppress(*_FAILURES):  # fetching the main model in its place reports the failure
                names = source.files()
        return names

    return _fetch_sidecar(source, SIDECAR_KINDS, files, "the sidecar of ")


def has_main_model(spec: str) -> bool:
    """As far as is known without asking the hub."""
    source = _Repository(spec, None, offline=True)
    files = [*source.known_files(), *_cached_models(source.name)]
    return bool(main_models(files)) or is_checkpoint(files)


def _fetch_exact(source: _Repository, name: str) -> Path:
    shards = shard_names(name)
    cached = _cached_models(source.name).get(shards[0])
    if cached and not source.updates:
        return cached
    try:
        path = source.download(shards)[0]
    except _FAILURES as error:
        raise source.failure(error) from error
    with suppress(*_FAILURES):
        source.files()  # so that `find_sidecar` knows them
    return path


def _fetch_sidecar(source: _Repository, kinds: Sequence[str], files: Callable[[], list[str]], what: str) -> Path | None:
    cached = _cached_models(source.name)
    name = choose_sidecar(cached, kinds, source.quant)
    if name and not source.updates:
        return cached[name]
    try:
        name = name or choose_sidecar(files(), kinds, source.quant)
        return source.download(shard_names(name))[0] if name else None
    except _FAILURES as error:
        raise source.failure(error, what) from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _cached_models(repo: str) -> dict[str, Path]:
    """Files with their whole set in the cache. The hub's library shows a file there only once it is whole."""
    found = {}
    for snapshot in snapshots(hub_cache() / f"models--{repo.replace('/', '--')}"):
        for name in (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")):
            if all((snapshot / shard).exists() for shard in shard_names(name)):
                found[name] = snapshot / name
    return found


def _convert(
    source: _Repository, files: list[str], target: Path, type_name: str, note: Callable[[str], None], is_converted: bool
) -> Path:
    if not is_checkpoint(files):
        raise BadInput(f"{source.name} holds neither a GGUF model nor a safetensors checkpoint.")
    if type_name not in CONVERTED_TYPES:
        raise BadInput(f"{source.name} has no GGUF files, and it can be converted to: {', '.join(CONVERTED_TYPES)}.")
    small = source.download(filter(SMALL_FILES.fullmatch, files))
    folder = small[0].parent
    check_convertible(folder)
    weights = source.download(weight_files(folder, files))
    # A file that a new revision leaves as it was keeps its time.
    if is_converted and all(path.stat().st_mtime <= target.stat().st_mtime for path in (*small, *weights)):
        return target
    return convert_once(folder, target, type_name, note)
