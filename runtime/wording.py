"""Words for counts and sizes, and text that is safe to print."""

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n\r"}


def defused(text: str) -> str:
    """Spell out the characters that a terminal would take as commands."""
    return text.translate(_CONTROLS)


def counted(count: int, noun: str) -> str:
    """For example "1 layer" or "4,096 tokens"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f}" if size >= 10 << 20 or not size else f"{size / 2**20:.1f}"
