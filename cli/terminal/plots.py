"""The check of a `--plot` file, which comes before any work."""

from importlib.util import find_spec
from pathlib import Path

from longdraft.gguf_loader.errors import BadInput


def check_plot(path: Path | None) -> None:
    if path and not (path.suffix.lower() in (".png", ".svg", ".pdf") and path.parent.is_dir()):
        raise BadInput(f"--plot {path} must be in a folder that exists, and end in .png, .svg or .pdf.")
    if path and not find_spec("matplotlib"):
        raise BadInput("--plot needs matplotlib. Install it with `pip install matplotlib`.")
