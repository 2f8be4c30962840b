"""Where the hub's library, llama.cpp, LM Studio and Ollama keep models."""

import glob
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from platformdirs import user_cache_path


def hub_cache() -> Path:
    """Downloads go here, as llama.cpp's do."""
    return Path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE).expanduser()


def hub_caches() -> list[Path]:
    """The hub's library ignores LLAMA_CACHE, so there can be two."""
    return _distinct([hub_cache(), Path(constants.HF_HUB_CACHE)])


def commit_of(repository: Path, revision: str) -> str:
    """The commit that a branch or a tag had at its last download. Any other revision is taken as a commit."""
    with suppress(OSError, ValueError):
        return (repository / "refs" / revision).read_text().strip()
    return revision


def pinned_commits(repository: Path) -> set[str]:
    """The commits that were downloaded as another revision than `main`."""
    return {commit_of(repository, name) for name in glob.glob("*", root_dir=repository / "refs") if name != "main"}


def snapshots(repository: Path) -> list[Path]:
    """A folder for each revision, oldest first. The one that the hub last named is the newest, whatever its time."""
    main = commit_of(repository, "main")
    folders = filter(os.path.isdir, (repository / name for name in glob.glob("snapshots/*", root_dir=repository)))
    return sorted(folders, key=lambda folder: (folder.name == main, os.path.getmtime(folder)))


def llama_cpp_folders() -> list[Path]:
    """They hold what llama.cpp downloaded from a URL, and all that it downloaded before it used the hub cache."""
    chosen = [hub_cache()] if os.environ.get("LLAMA_CACHE") else []
    return _distinct([*chosen, user_cache_path("llama.cpp")])


def lm_studio_folders() -> list[Path]:
    user = Path(os.path.expanduser("~"))
    homes = [user / ".lmstudio", user / ".cache" / "lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((user / ".lmstudio-home-pointer").read_text("utf-8").strip()))
    folders = []
    for home in homes:
        with suppress(OSError, ValueError, LookupError, TypeError):
            folders.append(Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
        folders.append(home / "models")
    return _distinct(folder for folder in folders if folder.is_absolute())


def ollama_folders() -> list[Path]:
    """The last is that of the service which Ollama's installer sets up on Linux."""
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return _distinct([Path(chosen)])
    return _distinct([Path(os.path.expanduser("~/.ollama/models")), Path("/usr/share/ollama/.ollama/models")])


def own_folders(folders: Iterable[Path]) -> list[Path]:
    """Those of the setting `models-dir`."""
    return _distinct(folder.expanduser().absolute() for folder in folders)


def _distinct(folders: Iterable[Path]) -> list[Path]:
    """Those that exist, each once."""
    found: dict[str, Path] = {}
    for folder in filter(os.path.isdir, folders):
        found.setdefault(os.path.realpath(folder), folder)
    return list(found.values())
