"""The entry point. It imports the commands itself, so that an early Ctrl-C prints no traceback."""

import sys

from cli import process


def main() -> None:
    try:
        process.guard_streams()
        process.end_on_signals()
        from cli import app

        app.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
