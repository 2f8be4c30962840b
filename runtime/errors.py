"""The errors that the runtime raises, and how they are put to the user."""

import traceback

from longdraft.gguf_loader.errors import BadInput


class TooLong(BadInput):
    """The text does not fit the context."""

    def __init__(self, message: str, tokens: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens  # of the prompt, if it was encoded


class RunFailure(Exception):
    """A guard tripped or a device failed. The message says where, and what was expected."""


class LastingFailure(RunFailure):
    """It follows from the model and the text, so another try would meet it again."""


class RanksLost(RunFailure):
    """A rank of a model that is split over hosts has failed. Only starting all the ranks again mends that."""


# These errors follow from one request, and end it alone. After any other, an engine cannot be trusted.
REQUEST_ERRORS = BadInput, LastingFailure


def describe(error: BaseException) -> str:
    if isinstance(error, BadInput | RunFailure | OSError):
        return str(error)
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return f"Out of memory: {error}\nLower -c or -ub, or use a smaller quantization."
    return f"{type(error).__name__}: {error}\nThis is a fault in longdraft. Please report it, with the output of -v."


def plain_error(error: Exception) -> Exception:
    """A copy that another process can unpickle without importing torch."""
    kind = next((kind for kind in (BadInput, LastingFailure) if isinstance(error, kind)), RunFailure)
    copy = kind(describe(error))
    copy.add_note("In the other process: " + "".join(traceback.format_exception(error)))
    return copy
