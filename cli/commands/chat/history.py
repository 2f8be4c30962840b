"""Keeps each chat as it goes, for --continue. Only the user can read the files.

A kept chat is a saved chat with one more field, `continue`, which holds its flags and how many turns no longer fit.
"""

import json
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from longdraft.cli.flags.config import Keys
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note_once
from longdraft.runtime.storage.files import replacing
from longdraft.runtime.text_files import as_json, read_text

_MAX_CHARACTERS = 1 << 30
_LAST_NAME = "last.name"  # this file holds the name of the chat that changed last


def chats_folder() -> Path:
    return user_state_path("longdraft") / "chats"


def new_chat_path() -> Path:
    return chats_folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.json"


def typed_lines_path() -> Path:
    return chats_folder().with_name("history")


def kept_chats() -> list[Path]:
    """Oldest first."""
    return sorted(chats_folder().glob("*.json"))


def delete_chats(paths: list[Path], with_typed_lines: bool) -> None:
    for path in (*paths, *([typed_lines_path()] if with_typed_lines else [])):
        path.unlink(missing_ok=True)


def last_chat() -> Path:
    """The files' times decide only if the last chat's name is missing, since a clock can go back."""
    paths = kept_chats()
    if not paths:
        raise BadInput(f"There is no chat to continue, since {chats_folder()} holds none.")
    last_name = ""
    with suppress(OSError):
        last_name = (chats_folder() / _LAST_NAME).read_text(errors="replace")
    return max(paths, key=lambda path: (path.name == last_name, path.stat().st_mtime_ns))


def read_chat(path: Path) -> tuple[dict[str, Any], dict[str, Any], int]:
    """Return all its fields, its flags, and how many of its first turns the model no longer sees."""
    match saved := as_json(path, read_text(None, path, _MAX_CHARACTERS)):
        case {"continue": {"flags": dict(flags), "dropped": int(dropped)}}:
            return saved, flags, dropped
        case dict():
            return saved, {}, 0
    raise BadInput(f"{path} is not a saved chat. Move it out of that folder.")


def last_chat_flags() -> list[Keys]:
    path = last_chat()
    flags = read_chat(path)[1]
    if "-md" in flags and not os.path.exists(str(flags["-md"])):
        note_once(f"{flags.pop('-md')} is gone, so the chat goes on without it; -md names a drafter")
        flags.pop("--spec-type", None)
    return [Keys(flags, path, "", "chat")]


def write_chat(path: Path, fields: dict[str, Any], is_private: bool = False) -> None:
    if is_private:
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
    with replacing(path, 0o600 if is_private else 0o666) as file:
        file.write(json.dumps(fields, indent=1, ensure_ascii=False).encode() + b"\n")
    if is_private:
        with open(os.open(path.with_name(_LAST_NAME), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as marker:
            marker.write(path.name)
