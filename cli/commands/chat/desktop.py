"""The user's editor and clipboard."""

import base64
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.text_files import read_text


def written_in_editor(draft: str) -> str:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    with tempfile.TemporaryDirectory(prefix="longdraft-") as folder:
        path = Path(folder, "message.md")
        path.write_text(draft, "utf-8")
        code = subprocess.run(f"{editor} {shlex.quote(str(path))}", shell=True, stdout=sys.stderr).returncode
        if code:
            raise BadInput(f"`{editor}` ended with code {code}, so nothing was sent. $EDITOR chooses the editor.")
        return read_text("/edit", path)


def copy(text: str) -> str:
    """Return what was done. With no desktop, as over SSH, the terminal is asked to copy (OSC 52)."""
    import pyperclip

    try:
        pyperclip.copy(text)
    except pyperclip.PyperclipException as error:
        if not sys.stderr.isatty():
            raise BadInput("There is no clipboard. Install wl-clipboard or xclip.") from error
        print(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a", end="", file=sys.stderr, flush=True)
        return "was sent to the terminal's clipboard; if the terminal ignores that, install wl-clipboard or xclip"
    return "is on the clipboard"
