"""Downloads one file into the hub's cache, going on from where an earlier download stopped.

The hub's library throws a partial file away. So the weights are fetched here, and the library then links them.
"""

import glob
import hashlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers

from longdraft.gguf_loader.hub import download_record

T = TypeVar("T")

_BUSY_STATUSES = 429, 500, 502, 503, 504
_RETRY_SECONDS = 1, 3  # before each new try, unless the hub names a time
_LONGEST_WAIT_SECONDS = 15
_SHA256 = re.compile(r"[0-9a-f]{64}")


def is_busy(error: Exception) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _BUSY_STATUSES


def with_retries(request: Callable[[], T]) -> T:
    """Ask a busy hub again. A hub that is out of reach fails at once, so that a cached model can take over."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if not is_busy(error):
                raise
            named = error.response.headers.get("Retry-After", "")
            time.sleep(min(int(named), _LONGEST_WAIT_SECONDS) if named.isdecimal() else seconds)
    return request()


def download(api: hub.HfApi, repo: str, name: str, commit: str, cache: Path) -> Path:
    folder = cache / repo_folder_name(repo_id=repo, repo_type="model")
    # Where a disk has no links, the snapshots hold the files themselves.
    held = {os.path.realpath(path) for path in (*folder.glob("blobs/*"), *folder.glob("snapshots/**/*"))}
    unchecked_etag = None
    if name.endswith((".gguf", ".safetensors")):
        unchecked_etag = _fetch_blob(api, repo, name, commit, cache, held)
    path = Path(with_retries(lambda: api.hf_hub_download(repo, name, revision=commit, cache_dir=cache)))
    if unchecked_etag and not _matches(path, unchecked_etag):
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise OSError(f"the SHA-256 of {name} is not the hub's, so the download was deleted.")
    if os.path.realpath(path) not in held:
        download_record.record(path)
    return path


def _fetch_blob(api: hub.HfApi, repo: str, name: str, commit: str, cache: Path, held: set[str]) -> str | None:
    """Put the file where the library looks before it downloads.

    A very large or unusual file is left to the library, and its ETag is returned.
    If another process fetches the file meanwhile, its real path is added to `held`.
    """
    if isinstance(hub.try_to_load_from_cache(repo, name, cache, commit), str):
        return None
    url = hub.hf_hub_url(repo, name, revision=commit, endpoint=api.endpoint)
    metadata = with_retries(lambda: api.get_hf_file_metadata(url=url))
    etag, size = metadata.etag or "", metadata.size or 0
    if not re.fullmatch(r"[\w-]+", etag) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return etag
    folder = repo_folder_name(repo_id=repo, repo_type="model")
    blob, lock = cache / folder / "blobs" / etag, cache / ".locks" / folder / f"{etag}.lock"
    for path in (blob, lock):
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):  # the library takes the same lock
        if blob.exists():
            held.add(os.path.realpath(blob))
            return None
        partial = _partial_file(blob, name)
        if partial.exists() and partial.stat().st_size > size:
            partial.unlink()
        for _ in range(2):  # a crash can leave wrong bytes in a partial file, and so can a faulty network
            with_retries(lambda: _fetch_rest(api, url, name, partial, size))
            if _matches(partial, etag):
                break
            partial.unlink()
        else:
            raise OSError(f"{name} was downloaded twice, and its SHA-256 was not the hub's either time.")
        partial.replace(blob)
        download_record.record(blob)  # Ctrl-C may come before the library links it.
    return None


def bytes_held(repo: str, etag: str, cache: Path) -> int:
    """How much of the file with this ETag is in the cache already, whole or as a partial download."""
    blobs = cache / repo_folder_name(repo_id=repo, repo_type="model") / "blobs"
    return max((path.stat().st_size for path in blobs.glob(f"{glob.escape(etag)}*")), default=0) if etag else 0


def _partial_file(blob: Path, name: str) -> Path:
    """Name it, and remove those of no further use: the library's own, and those of the file's earlier revisions."""
    suffix = f".{hashlib.sha256(name.encode()).hexdigest()[:16]}.incomplete"
    partial = blob.with_name(blob.name + suffix)
    for other in blob.parent.glob("*.incomplete"):
        if other != partial and (other.name.startswith(f"{blob.name}.") or other.name.endswith(suffix)):
            other.unlink(missing_ok=True)
    return partial


def _fetch_rest(api: hub.HfApi, url: str, name: str, partial: Path, size: int) -> None:
    headers = build_hf_headers(token=api.token) | {"Accept-Encoding": "identity"}
    with partial.open("ab") as file:
        http_get(url, file, resume_size=file.tell(), headers=headers, expected_size=size, displayed_filename=name)
    if partial.stat().st_size != size:  # on some network file systems a lock does not keep a second writer out
        partial.unlink()
        raise OSError(f"another process wrote to the download of {name}.")


def _matches(path: Path, etag: str) -> bool:
    """The hub's ETag for a large file is its SHA-256. Any other ETag cannot be checked."""
    if not _SHA256.fullmatch(etag):
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == etag
