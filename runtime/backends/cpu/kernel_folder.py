"""Removes compiled kernels from the cache. Each release has a folder there, which a hash of its code names."""

import shutil
from pathlib import Path


def remove_kernels(folder: Path, sparing: Path | None = None) -> None:
    """A process that has loaded a kernel keeps it. Anything else in the folder is the user's, and stays."""
    for release in folder.glob("[0-9a-f]" * 16):
        if release != sparing:
            shutil.rmtree(release, ignore_errors=True)
