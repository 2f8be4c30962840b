"""The entry point. It imports the commands itself, so that an early Ctrl-C prints no traceback."""

import sys


def main() -> None:
    try:
        from cli import app

        app.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
