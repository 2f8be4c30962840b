"""What drawing Markdown costs for each token, at the start and at the end of a long reply.

    python -m benchmarks.speed.rendering MODEL.gguf

The reply is the same 5,000 tokens of this manual, four times over. It is written to a pseudo-terminal.
"""

import pty
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

import typer

from longdraft.cli.terminal.markdown.stream import MarkdownStream
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer

_PARTS = 4


def _seconds(pieces: list[str], markdown: MarkdownStream) -> float:
    start = time.perf_counter()
    for piece in pieces:
        markdown.feed(piece)
    return time.perf_counter() - start


def main(model: Path, tokens: int = 20_000, rounds: int = 5) -> None:
    tokenizer, docs = Tokenizer(ModelFile.open(model)), Path(__file__).parents[2] / "docs"
    text = "".join((docs / name).read_text() for name in ("tour.md", "config.md", "chat.md", "dev/architecture.md"))
    ids = tokenizer.encode(text)[: tokens // _PARTS]
    pieces = [tokenizer.piece(each).decode(errors="replace") for each in ids]
    screen, terminal = pty.openpty()
    reader = subprocess.Popen(["cat"], stdin=screen, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with reader, open(terminal, "w") as out:
        streams = (MarkdownStream(partial(print, end="", file=out, flush=True), lambda: 100) for _ in range(rounds))
        times = [[_seconds([*pieces, "\n\n"], markdown) for _ in range(_PARTS)] for markdown in streams]
    for part, each in enumerate(zip(*times, strict=True)):
        microseconds = 1e6 * statistics.median(each) / len(pieces)
        print(f"tokens {part * len(pieces):,} to {(part + 1) * len(pieces):,}: {microseconds:.0f} µs a token")


if __name__ == "__main__":
    typer.run(main)
