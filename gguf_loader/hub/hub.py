"""Turns `user/model[:quant]` into a local GGUF file, by download or by conversion."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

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
from longdraft.gguf_loader.hub.hub_names import (
    DEFAULT_QUANTS,
    choose_model,
    choose_sidecar,
    main_models,
    tag_of,
    with_tag,
)
from longdraft.gguf_loader.hub.repository import FAILURES, Repository, cause_of
from longdraft.gguf_loader.model_file import shard_names

SIDECAR_KINDS = ("mtp", "dspark", "dflash2", "lilicorr", "dflash", "eagle3")  # in order of preference

# It is given a GGUF model's shards, and returns the first one's path.
Downloader = Callable[[Repository, list[str]], Path]


def download_all(source: Repository, names: list[str]) -> Path:
    return source.download(names)[0]


def headers_only(folder: Path, note: Callable[[str], None]) -> Downloader:
    """It makes sparse files under `folder`, and downloads no weights."""

    def get(source: Repository, names: list[str]) -> Path:
        if shortage := source.disk_shortage(names):
            note(shortage)
        return source.copy_headers(names, folder)[0]

    return get


def check_then_download(check: Callable[[Path], None]) -> Downloader:
    """Before the download, `check` is given a sparse file with the model's header, and may refuse it."""

    def get(source: Repository, names: list[str]) -> Path:
        with TemporaryDirectory() as folder:
            try:
                header, shortage = source.copy_headers(names, Path(folder))[0], source.disk_shortage(names)
            except FAILURES:  # the download reports a fault that lasts, and its result is checked anyway
                return download_all(source, names)
            try:
                check(header)
            except BadInput as error:
                error.args = (f"{str(error).replace(f'{folder}/', '')}\nNo weights were downloaded.",)
                raise
        if shortage:
            raise BadInput(shortage)
        return download_all(source, names)

    return get


def fetch_model(
    spec: str,
    exact_file: str | None = None,
    token: str | None = None,
    offline: bool = False,
    note: Callable[[str], None] = lambda _: None,
    updates: bool = False,
    get: Downloader = download_all,
) -> Path:
    """Return the first file of the model. One that is whole in the cache is used without asking the hub.

    With `updates`, the hub is asked all the same, and a newer revision is fetched.
    """
    source = Repository(spec, token, offline, updates)
    if exact_file:
        return _fetch_exact(source, exact_file, get)
    repo, quant = source.name, source.quant
    type_name = quant or CONVERTED_TYPES[0]
    converted = private_folder("models") / f"{source.label}-{type_name}.gguf"
    is_converted = is_usable(converted)
    if is_converted and not updates:
        return converted
    cached = source.cached_models()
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
        return get(source, shard_names(name))
    except FAILURES as error:
        name = choose_model(main_models(cached), quant)
        if not name and not is_converted:
            raise source.failure(error) from error
        path = converted if is_converted or not name else cached[name]
        cause = "--offline is set" if offline else f"the download failed: {cause_of(error):.200}"
        note(f"{spec} uses the cached {name or path.name}, because {cause}")
        return path


def fetch_sidecar(
    spec: str, kind: str, token: str | None = None, offline: bool = False, get: Downloader = download_all
) -> Path | None:
    """The file whose name starts with `kind`. Of several: a cached one, then the model's type, then Q8_0."""
    source = Repository(spec, token, offline)
    return _fetch_sidecar(source, [kind], source.files, f"the {kind} sidecar of ", get)


def find_sidecar(
    spec: str, token: str | None, offline: bool, may_list: bool, updates: bool = False, get: Downloader = download_all
) -> Path | None:
    """A sidecar of any kind. The hub is asked for the repository's files only if `may_list` and they are not known."""
    source = Repository(spec, token, offline, updates)

    def files() -> list[str]:
        if offline:
            return []
        names = source.known_files()
        if may_list and not names:
            with suppress(*FAILURES):  # fetching the main model in its place reports the failure
                names = source.files()
        return names

    return _fetch_sidecar(source, SIDECAR_KINDS, files, "the sidecar of ", get)


def has_main_model(spec: str) -> bool:
    """As far as is known without asking the hub."""
    source = Repository(spec, None, offline=True)
    files = [*source.known_files(), *source.cached_models()]
    return bool(main_models(files)) or is_checkpoint(files)


def _fetch_exact(source: Repository, name: str, get: Downloader) -> Path:
    shards = shard_names(name)
    cached = source.cached_models().get(shards[0])
    if cached and not source.updates:
        return cached
    try:
        path = get(source, shards)
    except FAILURES as error:
        raise source.failure(error) from error
    with suppress(*FAILURES):
        source.files()  # so that `find_sidecar` knows them
    return path


def _fetch_sidecar(
    source: Repository, kinds: Sequence[str], files: Callable[[], list[str]], what: str, get: Downloader
) -> Path | None:
    cached = source.cached_models()
    name = choose_sidecar(cached, kinds, source.quant)
    if name and not source.updates:
        return cached[name]
    try:
        name = name or choose_sidecar(files(), kinds, source.quant)
        return get(source, shard_names(name)) if name else None
    except FAILURES as error:
        raise source.failure(error, what) from error


def _convert(
    source: Repository, files: list[str], target: Path, type_name: str, note: Callable[[str], None], is_converted: bool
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
