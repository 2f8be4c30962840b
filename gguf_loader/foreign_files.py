"""Recognises the files that people pass by mistake for a GGUF file."""

import re
from pathlib import Path

_START_BYTES = 512
_CONVERT = "Use a GGUF version of the model, or convert it with llama.cpp's convert_hf_to_gguf.py."
_NAME_THE_FOLDER = "For a safetensors checkpoint, name its folder, and longdraft converts it."
_TEXT_START = rb"(\xef\xbb\xbf)?\s*"

# A pattern for the first bytes, what the file then is, and the remedy. The first match counts.
_KINDS = (
    (rb"\Z", "empty", "Download it again, and check that the disk has room."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull`, or download the model with -hf."),
    (rb'....\0\0\0\0\{\s*"', "a safetensors file", _NAME_THE_FOLDER),
    (rb"PK\x03\x04.*\.pkl|\x80[\x02-\x05]", "a PyTorch checkpoint", _CONVERT),
    (rb"PK\x03\x04", "a zip archive", "Unpack it, and name the GGUF file inside."),
    (rb"lmgg|fmgg|tjgg|algg", "in the old GGML format", "Use a GGUF version of the model."),
    (rb"\x1f\x8b", "compressed with gzip", "Unpack it first."),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", "Unpack it first."),
    (rb"\xfd7zXZ", "compressed with xz", "Unpack it first."),
    (rb"BZh\d", "compressed with bzip2", "Unpack it first."),
    (rb"7z\xbc\xaf|Rar!|.{257}ustar", "an archive", "Unpack it, and name the GGUF file inside."),
    (
        _TEXT_START + rb"<(?i:!doctype|html|head|body|\?xml|!--)",
        "a web page (HTML or XML)",
        "Download the file itself: use -hf, or a link with /resolve/ in place of /blob/.",
    ),
    (_TEXT_START + rb'[{\[]\s*["{\[\]}]', "JSON", f"It may be a server's error message. {_NAME_THE_FOLDER}"),
    (rb"\0+\Z", "an unfinished download, since it starts with zeros", "Download it again."),
)


def why_not_gguf(path: Path) -> str | None:
    """A message, unless the file starts as a GGUF file does."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if start.startswith(b"GGUF"):
        return None
    for pattern, kind, remedy in _KINDS:
        if re.match(pattern, start, re.DOTALL):
            return f"{path} is not a GGUF file: it seems to be {kind}. {remedy}"
    return f"{path} is not a GGUF file: it starts with {start[:24]!r}. Check the path, or download it again."
