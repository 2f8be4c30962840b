"""The time from the end of the imports to the first token, and the peak memory above the imports. Linux only.

python -m benchmarks.speed.peak_memory -m MODEL.gguf -p TEXT [any other flag of `longdraft run`]
"""

import importlib
import sys
import time
from pathlib import Path
from unittest import mock

from longdraft.cli import app
from longdraft.cli.terminal import screen
from longdraft.cli.terminal.messages import say

_IMPORTS = (
    "longdraft.cli.commands.run",
    "longdraft.gguf_loader.hub.hub",
    "longdraft.runtime.worker.loaded_models",
    "longdraft.runtime.backends.cpu.backend",
)


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def main() -> None:
    for name in _IMPORTS:
        importlib.import_module(name)
    imported, start = _megabytes("VmRSS"), time.perf_counter()
    writes: list[float] = []
    sys.argv[1:1] = "run", "--no-recover"  # so that the model is in this process
    with mock.patch.object(screen, "write", lambda _: writes.append(time.perf_counter())):
        try:
            app.main()
        finally:
            if writes:
                peak = _megabytes("VmHWM") - imported
                say(f"first token {writes[0] - start:.2f} s; peak {peak:,.0f} MB above the imports")


if __name__ == "__main__":
    main()
