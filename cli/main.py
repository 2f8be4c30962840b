"""The entry point. It imports the commands itself, so that an early Ctrl-C prints no traceback."""

import gc
import os
import sys

from longdraft.cli import process
from longdraft.runtime.worker import process as worker_process

_WITHOUT_WORKER = {"inspect", "doctor", "bench", "--no-recover", "--list-devices", "--version", "-h", "--help"}
_WITHOUT_WORKER |= {"--distributed", "--ray"}


def main() -> None:
    gc.set_threshold(50_000)  # Start-up makes many lasting objects, which Python would scan again and again.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin after numpy's import, and no step uses them.
    try:
        process.guard_streams()
        process.end_on_signals()
        if sys.argv[1:] and sys.argv[1] not in ("models", "chats", "show") and not _WITHOUT_WORKER & set(sys.argv):
            worker_process.start_early()
        from longdraft.cli import app

        app.main()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # Python would otherwise search all objects for cycles as it exits.
