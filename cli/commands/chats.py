"""`longdraft chats`: lists and deletes the chats that are kept for --continue."""

import json
import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from longdraft.cli.commands.chat.history import chats_folder, delete_chats, kept_chats, read_chat
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.parsing import with_flag_groups
from longdraft.cli.terminal.messages import say, write
from longdraft.cli.terminal.tables import size_text, table
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.wording import counted, defused

_SYNONYMS = {"ls": "list", "remove": "rm"}
_EXCERPT = 50  # characters of a chat's first message


@dataclass(frozen=True)
class ChatsFlags:
    action: Annotated[str, typer.Argument(help="list or rm.", metavar="ACTION")] = "list"
    names: Annotated[list[str] | None, typer.Argument(help="For rm, names from the list.", metavar="NAME")] = None
    every: Annotated[bool, flag("--all", "Remove every chat, and the history of typed lines.")] = False
    json: Annotated[bool, flag("--json", "Print the list as one JSON object.")] = False
    verbose: Annotated[bool, flag("-v --verbose", "Show a traceback on errors.")] = False


@with_flag_groups
def chats(flags: ChatsFlags) -> None:
    """List or remove the chats that are kept for --continue."""
    action = _SYNONYMS.get(flags.action, flags.action)
    if action not in ("list", "rm"):
        raise BadInput(f"`longdraft chats` has no action {flags.action!r}. Choose from: list, rm.")
    if action == "list" and (flags.names or flags.every):
        raise BadInput("`longdraft chats list` takes neither names nor --all.")
    if action == "rm" and flags.json:
        raise BadInput("--json is only for `longdraft chats list`.")
    if action == "list":
        _list(flags.json)
    else:
        _remove(flags.names or [], flags.every)


def _fields(path: Path) -> dict[str, Any]:
    status = path.stat()
    changed = datetime.fromtimestamp(status.st_mtime).isoformat(timespec="seconds")
    fields = {"name": path.stem, "path": str(path), "changed": changed, "bytes": status.st_size}
    try:
        asked = [message["content"] for message in read_chat(path)[0]["messages"] if message["role"] == "user"]
    except (BadInput, LookupError, TypeError):
        return fields | {"turns": None, "start": None}
    return fields | {"turns": len(asked), "start": " ".join(str(asked[0]).split())[:_EXCERPT] if asked else ""}


def _list(as_json: bool) -> None:
    listed = list(map(_fields, kept_chats()))
    if as_json:
        write(json.dumps({"chats": listed}) + "\n")
    elif not listed:
        say(f"{chats_folder()} holds no chat.")
    else:
        rows = [
            {
                "chat": chat["name"],
                "changed": chat["changed"].replace("T", " "),
                "turns": str(chat["turns"] or "-"),
                "size": size_text(chat["bytes"]),
                "first message": "(the file cannot be read)" if chat["start"] is None else chat["start"],
            }
            for chat in listed
        ]
        write(defused(table(rows)) + "\n")


def _remove(names: list[str], every: bool) -> None:
    """If any name is unknown, nothing is removed."""
    if bool(names) == every:
        raise BadInput("Give either the names of chats, or --all. `longdraft chats` lists the names.")
    by_name = {path.stem: path for path in kept_chats()}
    wanted = [os.path.basename(name).removesuffix(".json") for name in names]
    if unknown := [name for name in wanted if name not in by_name]:
        raise BadInput(f"No kept chat is named {unknown[0]!r}. `longdraft chats` lists the names.")
    paths = list(by_name.values()) if every else [by_name[name] for name in dict.fromkeys(wanted)]
    delete_chats(paths, with_typed_lines=every)
    from longdraft.runtime.library.disk_use import remove_cached_prompts  # `longdraft -h` loads this module too

    remove_cached_prompts()  # They hold the text of chats too, and nothing says of which ones.
    write(f"removed {counted(len(paths), 'chat')}\n")
