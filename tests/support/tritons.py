"""Every version of Triton that an accepted torch brings. The slow tests install the others with pip."""

import os
import subprocess
import sys
from importlib.metadata import version

from filelock import FileLock

from tests.support.ptx.library import CACHE

ACCEPTED = ["3.6.0", "3.7.0", "3.7.1", "3.8.0", "3.9.0"]
OTHERS = [each for each in ACCEPTED if each != version("triton")]


def environment_with(triton):
    """For a process that imports this version."""
    folder = CACHE / "tritons" / sys.implementation.cache_tag / triton
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if not folder.exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
            subprocess.run([*install, f"triton=={triton}"], check=True)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    show = [sys.executable, "-c", "import triton; print(triton.__version__)"]
    assert subprocess.check_output(show, env=environment, text=True).strip() == triton
    return environment
