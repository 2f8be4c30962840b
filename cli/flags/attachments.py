"""Text that goes before a prompt: attached files, and piped input."""

import os
import select
import stat
import sys
from collections import Counter
from pathlib import Path

from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.text_files import MAX_CHARACTERS, file_or_stdin, read_text

_QUIET_SECONDS = 3


def read_attachments(flag: str, paths: list[Path]) -> list[str]:
    """Each file's text, under its name. Files with the same name get their whole paths."""
    names, texts, length = Counter(path.name for path in paths), [], 0
    for path in paths:
        source = file_or_stdin(path)
        name = "standard input" if source is None else path.name if names[path.name] == 1 else str(path)
        texts.append(f"{name.encode(errors='replace').decode()}:\n{read_text(flag, source)}")
        length += len(texts[-1])
        if length > MAX_CHARACTERS:
            raise BadInput(f"With {name}, the attachments pass the limit of {MAX_CHARACTERS:,} characters.")
    return texts


def read_pipe() -> str:
    """A program that starts longdraft may leave a pipe open by accident, so a long wait gets a note."""
    if not select.select([sys.stdin], [], [], _QUIET_SECONDS)[0]:
        note("waiting for piped input; if there is none, give the prompt with -p, or add </dev/null")
    return read_text(None, None)


def is_anything_piped() -> bool:
    """Whether standard input holds text, or may yet. It neither reads nor waits."""
    descriptor = sys.stdin.fileno()
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode):
        return status.st_size > os.lseek(descriptor, 0, os.SEEK_CUR)
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    if stat.S_ISFIFO(status.st_mode):
        return poll.poll(0) != [(descriptor, select.POLLHUP)]  # which means an empty pipe that has been closed
    return stat.S_ISSOCK(status.st_mode) and bool(poll.poll(0))  # some programs give a socket to all that they start
