"""The server's log on stderr. It has no key, and no text of a request or of its reply."""

from datetime import datetime

from longdraft.gguf_loader.progress import say


def log(*parts: str) -> None:
    say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {' | '.join(parts)}")


def timed(tokens: int, seconds: float) -> str:
    """To follow a count of tokens."""
    return f" in {seconds:.2f} s ({tokens / seconds:,.1f} tokens/s)" if tokens > 0 and seconds > 0 else ""
