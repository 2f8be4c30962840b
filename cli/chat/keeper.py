"""Writes a chat after each turn, and its KV cache when it ends."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from cli.chat.history import new_chat_path, state_path, write_chat
from cli.chat.talk import Talk
from cli.flags import PromptFlags, changed_flags
from cli.messages import note, note_once
from cli.saving import recorded_flags
from gguf_loader.errors import BadInput
from runtime.errors import RunFailure, describe
from runtime.generation.events import Note
from runtime.runs.job import Job, PromptCache

# The messages themselves hold what these flags gave.
_IN_THE_MESSAGES: dict[str, Any] = dict.fromkeys(("prompt", "file", "system", "system_file", "messages", "tools"))


class Keeper:
    def __init__(self, talk: Talk, prompt: PromptFlags, path: Path | None, copy: Path | None) -> None:
        """`path` is in the folder of chats, and `copy` is the file of --save. Either may be None."""
        self._talk = talk
        self._prompt = replace(prompt, **_IN_THE_MESSAGES)
        self._path, self._copy = path, copy and copy.resolve()
        self._written = talk.conversation
        self._changed_at = _changed_at(path)

    def keep(self) -> None:
        talk, before = self._talk, self._written
        if talk.conversation is before:
            return
        self._written = talk.conversation
        # /clear and /load start another chat, and another process may have continued this one.
        if self._path and (talk.is_another_chat or self._changed_at != _changed_at(self._path)):
            self._path = new_chat_path()
        talk.is_another_chat = False
        try:
            if self._copy and talk.conversation.turns:
                write_chat(self._copy, talk.saved())
            if self._path and (talk.conversation.turns or self._path.exists()):
                more = {"flags": self._flags(), "dropped": talk.conversation.dropped}
                write_chat(self._path, talk.saved() | {"continue": more}, is_private=True)
        except (OSError, UnicodeError) as error:
            note_once(f"the chat could not be kept: {error}")
        self._changed_at = _changed_at(self._path)

    def keep_state(self) -> None:
        """The model has already read these tokens, so this only writes the file."""
        talk, path = self._talk, state_path()
        if not (self._path and self._path.exists() and talk.last_read):
            return
        job = Job(talk.last_read, talk.settings.drafts.drafting, prompt_cache=PromptCache(path))
        path.unlink(missing_ok=True)
        try:
            for event in talk.prepared.events(job):
                if isinstance(event, Note):
                    note(event.text)
            path.chmod(0o600)
        except (OSError, BadInput, RunFailure) as error:
            note(f"--continue will have to read the chat again: {describe(error)}")

    def _flags(self) -> dict[str, Any]:
        settings, prepared = self._talk.settings, self._talk.prepared
        own = changed_flags(self._prompt, settings.sampling, settings.stop)
        paths = {name: os.path.abspath(value) for name, value in own.items() if isinstance(value, Path)}
        return recorded_flags(prepared, prepared.flags._replace(draft=settings.draft)) | own | paths


def _changed_at(path: Path | None) -> int | None:
    return path.stat().st_mtime_ns if path and os.path.exists(path) else None
