"""Writes a chat after each turn."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from longdraft.cli.commands.chat.history import new_chat_path, write_chat
from longdraft.cli.commands.chat.session import ChatSession
from longdraft.cli.flags.fields import changed_flags
from longdraft.cli.flags.load import draft_options
from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.progress import note_once
from longdraft.runtime.runs.saving import flags_of

# The messages themselves hold what these flags gave.
_IN_THE_MESSAGES: dict[str, Any] = dict.fromkeys(("prompt", "file", "system", "system_file", "messages", "tools"))


class Autosave:
    def __init__(self, session: ChatSession, history_path: Path | None, save_path: Path | None) -> None:
        """`history_path` is in the folder of chats, and `save_path` is the file of --save."""
        self._session = session
        self._path = history_path
        self._save_path = save_path and save_path.resolve()
        self._written = session.conversation
        self._changed_at = _changed_at(history_path)

    def keep(self) -> None:
        session, before = self._session, self._written
        if session.conversation is before:
            return
        self._written = session.conversation
        # /clear and /load start another chat, and another process may have continued this one.
        if self._path and (session.is_another_chat or self._changed_at != _changed_at(self._path)):
            self._path = new_chat_path()
        if session.is_another_chat and self._save_path and os.path.exists(self._save_path):
            note(f"{self._save_path} keeps the earlier chat; use /save for this one")
            self._save_path = None
        session.is_another_chat = False
        if self._path and (session.conversation.turns or os.path.exists(self._path)):
            more = {"flags": self._flags(), "dropped": session.conversation.dropped}
            if session.conversation.trims:
                more["trims"] = session.conversation.trims
            _write(self._path, session.saved() | {"continue": more}, is_private=True)
        if self._save_path and session.conversation.turns:
            _write(self._save_path, session.saved())
        self._changed_at = _changed_at(self._path)

    def _flags(self) -> dict[str, Any]:
        settings, engine = self._session.settings, self._session.engine
        own = changed_flags(replace(settings.prompt, **_IN_THE_MESSAGES), settings.sampling, settings.stop)
        paths = {name: os.path.abspath(value) for name, value in own.items() if isinstance(value, Path)}
        return flags_of(engine, draft_options(settings.draft)) | own | paths


def _write(path: Path, fields: dict[str, Any], is_private: bool = False) -> None:
    try:
        write_chat(path, fields, is_private)
    except (OSError, UnicodeError) as error:
        note_once(f"the chat could not be kept: {error}")


def _changed_at(path: Path | None) -> int | None:
    return path.stat().st_mtime_ns if path and os.path.exists(path) else None
