"""What is said about metadata keys that longdraft does not implement."""

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.progress import note_once

_MOST_NAMED = 5


def unsupported_key(file: ModelFile, key: str) -> BadInput:
    """For a key that may change the text."""
    return BadInput(
        f"{file.path} is an unsupported variant of {file.architecture:.60}: "
        f"it sets {_shown(key)} to {file.metadata[key]!r:.40}. Ignoring that could give wrong text. "
        "Use another GGUF file of the model, or a newer longdraft."
    )


def note_unknown_keys(file: ModelFile, keys: list[str]) -> None:
    if keys:
        more = f" and {len(keys) - _MOST_NAMED:,} more" if len(keys) > _MOST_NAMED else ""
        names = ", ".join(map(_shown, keys[:_MOST_NAMED]))
        note_once(f"{file.path.name} has metadata that longdraft does not know, and ignores: {names}{more}")


def _shown(key: str) -> str:
    """Control characters are escaped."""
    return repr(key)[1:-1][:80]
