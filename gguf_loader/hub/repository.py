"""One repository on the hub, at one revision: its list of files, its downloads, and what the cache holds of it."""

import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from longdraft.gguf_loader.cache import private_folder
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub.download import bytes_held, download, is_busy, with_retries
from longdraft.gguf_loader.hub.folders import commit_of, hub_cache, pinned_commits, snapshots
from longdraft.gguf_loader.hub.hub_names import REPOSITORY_SPEC, normalized
from longdraft.gguf_loader.hub.remote_header import copy_header
from longdraft.gguf_loader.model_file import shard_names

FAILURES = errors.HTTPError, errors.HFValidationError, errors.EntryNotFoundError, OSError
_TIMEOUT_SECONDS = 30


class Repository:
    def __init__(self, spec: str, token: str | None, offline: bool, updates: bool = False) -> None:
        match = REPOSITORY_SPEC.fullmatch(spec)
        if not match:
            raise BadInput(f"{spec!r} is not a repository name. Write user/model, user/model:Q8_0 or user/model@TAG.")
        self.name, self.quant = match["name"], normalized(match["quant"] or "")
        self.updates = updates
        self._spec, self._token, self._offline = spec, token, offline
        self._revision = match["revision"] or "main"
        self._commit: str | None = None  # that the revision had when the hub was first asked. All files come from it.
        self._folder = hub_cache() / f"models--{self.name.replace('/', '--')}"
        # Our own files are named after this.
        self.label = self.name if self._revision == "main" else f"{self.name}@{self._revision}"
        self._listing = private_folder("listings") / f"{self.label}.txt"

    @cached_property
    def _api(self) -> hub.HfApi:
        if self._offline:
            raise OSError("it is not in the cache, and --offline is set.")
        return hub.HfApi(os.environ.get("MODEL_ENDPOINT"), self._token)

    def files(self) -> list[str]:
        revision = None if self._revision == "main" else self._revision
        # Unlike the listing calls, this one does not retry a connection, so an offline machine finds out at once.
        info = with_retries(lambda: self._api.model_info(self.name, revision=revision, timeout=_TIMEOUT_SECONDS))
        self._commit = self._commit or info.sha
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

    def cached_models(self) -> dict[str, Path]:
        """Files with their whole set in the cache. The hub's library shows a file there only once it is whole."""
        found, commit = {}, commit_of(self._folder, self._revision)
        pinned = pinned_commits(self._folder)
        for snapshot in snapshots(self._folder):
            if snapshot.name.startswith(commit) or (self._revision == "main" and snapshot.name not in pinned):
                for name in (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")):
                    if all((snapshot / shard).exists() for shard in shard_names(name)):
                        found[name] = snapshot / name
        return found

    def download(self, names: Iterable[str]) -> list[Path]:
        if not sys.stderr.isatty():
            disable_progress_bars()
        paths = [download(self._api, self.name, name, self._pinned(name), hub_cache()) for name in names]
        if self._commit:  # the library notes this only when it is given a branch or a tag
            (self._folder / "refs").mkdir(exist_ok=True)
            (self._folder / "refs" / self._revision).write_text(self._commit)
        return paths

    def copy_headers(self, names: Iterable[str], folder: Path) -> list[Path]:
        """Sparse files under `folder`, which have the headers of these GGUF files."""
        paths = []
        for name in names:
            paths.append(path := folder / self.name / name)
            if not path.resolve().is_relative_to(folder.resolve()):
                raise OSError(f"the file name {name!r:.80} leads out of the repository.")
            url = self._url(name, self._pinned(name))
            copy_header(self._api, url, self._metadata(url).size or 0, path)
        return paths

    def disk_shortage(self, names: Iterable[str]) -> str | None:
        """A message, if the cache's disk has no room for what is missing of these files."""
        found = [self._metadata(self._url(name, self._pinned(name))) for name in names]
        needed = sum((each.size or 0) - bytes_held(self.name, each.etag or "", hub_cache()) for each in found)
        free = shutil.disk_usage(next(filter(Path.exists, (hub_cache(), *hub_cache().absolute().parents)))).free
        if needed <= free:
            return None
        return (
            f"The limit is the disk: {self._spec} needs {needed >> 20:,} MiB in {hub_cache()}, which has "
            f"{free >> 20:,} MiB free. Free some space, or set HF_HUB_CACHE to a folder on another disk."
        )

    def failure(self, error: Exception, what: str = "") -> BadInput:
        advice = "Check the name, the connection and the disk; set HF_TOKEN for a gated model."
        if is_busy(error):
            advice = "The hub is busy. Try again in a few minutes; HF_TOKEN raises its rate limit."
        return BadInput(f"Cannot get {what}{self._spec}: {cause_of(error)}\n{advice}")

    def _pinned(self, name: str) -> str:
        """The commit. If no listing has given it, the answer about this file does."""
        if not self._commit:
            self._commit = self._metadata(self._url(name, self._revision)).commit_hash
        return self._commit or self._revision

    def _url(self, name: str, revision: str) -> str:
        return hub.hf_hub_url(self.name, name, revision=revision, endpoint=self._api.endpoint)

    def _metadata(self, url: str) -> hub.HfFileMetadata:
        return with_retries(lambda: self._api.get_hf_file_metadata(url=url))


def cause_of(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
