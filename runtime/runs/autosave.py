"""Saves runs that have no run file of their own, and finds the last one for `resume --last`."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.generation.events import Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.request import Request
from longdraft.runtime.runs.saving import make_header, resume_hint
from longdraft.runtime.storage.run_file import RunFile, state_path_of

_MOST_STOPPED = 10  # older ones are removed
_STOPPED_NAMES = "stopped-????????-??????-????????.jsonl"  # as `_saved` makes them
_LAST_LINK = "last.run"


def _state_folder() -> Path:
    return user_state_path("longdraft")


def _saved(
    engine: LLMEngine, request: Request, parsing: ParseSettings, tokens: list[Token], start: Path
) -> Path | None:
    """The file's name begins as `start` does."""
    path = start.with_name(f"{start.name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        RunFile.create(path, make_header(engine, request, parsing), engine.tokenizer.piece, tokens).close()
    except (OSError, BadInput) as error:
        note(f"the run could not be saved: {error}")
        return None
    return path


def rescue(
    engine: LLMEngine, request: Request, parsing: ParseSettings, tokens: list[Token], folder: Path | None = None
) -> Path | None:
    """Save a run that has failed, or whose server has been stopped. The file stays until the user removes it."""
    if path := _saved(engine, request, parsing, tokens, (folder or _state_folder()) / "run"):
        note(f"the run is saved; go on with: {resume_hint(engine, path)}")
    return path


def save_stopped(engine: LLMEngine, request: Request, parsing: ParseSettings, tokens: list[Token]) -> Path | None:
    """Save a run that was interrupted, or that ended in a loop. Only the latest few are kept."""
    with suppress(OSError):
        earlier = sorted(_state_folder().glob(_STOPPED_NAMES), key=lambda path: path.stat().st_mtime_ns)
        for path in earlier[: max(len(earlier) + 1 - _MOST_STOPPED, 0)]:
            path.unlink()
            state_path_of(path).unlink(missing_ok=True)
    return _saved(engine, request, parsing, tokens, _state_folder() / "stopped")


def mark_as_last(path: Path | None) -> None:
    if path is None:  # it could not be saved
        return
    link = _state_folder() / _LAST_LINK
    with suppress(OSError):
        link.parent.mkdir(0o700, parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(path.absolute())


def last_run() -> Path:
    try:
        return (_state_folder() / _LAST_LINK).readlink()
    except OSError:
        raise BadInput(
            "No run has been saved or interrupted yet, so --last has none to take up. Name a run file."
        ) from None
