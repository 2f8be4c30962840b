"""Text on stdout, notes and errors on stderr, and the exit codes that go with them."""

import os
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer
from tqdm import tqdm

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import Notice, Progress, note_once
from longdraft.runtime import progress_bars
from longdraft.runtime.errors import describe
from longdraft.runtime.wording import defused

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def write(text: str) -> None:
    """Stdout is UTF-8 in any locale."""
    try:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail again
        if isinstance(error, BrokenPipeError):
            raise
        raise OSError(f"Cannot write to standard output: {error.strerror}.") from error


def say(line: str) -> None:
    with tqdm.external_write_mode(sys.stderr, nolock=True):  # a progress bar is drawn again below the line
        print(defused(line), file=sys.stderr, flush=True)


def stderr_columns() -> int:
    """Text that does not go to a terminal is never wrapped."""
    return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) if sys.stderr.isatty() else sys.maxsize


def say_wrapped(text: str, label: str = "") -> None:
    """On a terminal, lines break between words, and go on under the text's start if there is room."""
    columns = stderr_columns()
    indent = " " * len(label) if 2 * len(label) < columns else ""
    say(textwrap.fill(text, columns, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False))


def say_in_parts(parts: list[str]) -> None:
    """A status line. On a terminal, it breaks only between its parts."""
    lines = [f"[{parts[0]}"]
    for part in parts[1:]:
        if len(lines[-1]) + len(f" | {part}]") > stderr_columns():
            lines.append(f" {part}")
        else:
            lines[-1] += f" | {part}"
    say("\n".join(lines) + "]")


def note(text: str) -> None:
    say(f"note: {text}")


def show(event: Progress | Notice) -> None:
    """The listener for all that the runtime reports."""
    if isinstance(event, Progress):
        progress_bars.draw(event)
    else:
        (note if event.is_note else say)(event.text)


@contextmanager
def reporting_errors(verbose: bool, explained: Callable[[str], str] = str) -> Iterator[None]:
    """`explained` may add to the message of a `BadInput`."""
    note_once.cache_clear()
    try:
        yield
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        say("interrupted")
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:  # the reader has gone, so Python must not flush to it on the way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(FAILED) from None
    except Exception as error:
        if verbose:
            say(traceback.format_exc().rstrip())
        say(f"error: {explained(str(error)) if isinstance(error, BadInput) else describe(error)}")
        raise typer.Exit(BAD_INPUT if isinstance(error, BadInput) else FAILED) from None
