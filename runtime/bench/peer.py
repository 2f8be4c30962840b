"""Times a build of llama.cpp on the same file."""

import json
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from longdraft.gguf_loader.errors import BadInput


def find_peer(path: Path) -> Path:
    for candidate in (path, path / "llama-bench", path / "bin" / "llama-bench", path / "build" / "bin" / "llama-bench"):
        if candidate.is_file():
            return candidate.absolute()
    raise BadInput(f"--peer {path} is not llama-bench, or a folder that holds it.")


def peer_turns(
    llama_bench: Path, models: Sequence[Path], prompts: Sequence[int], decode: int, depth: int, *more: object
) -> Iterator[list[float]]:
    """For each model in turn, tokens per second: of reading each prompt that is not 0, and of decoding.

    One process takes all turns, so it reads the depth only once. It is stopped while the caller has its own turn.
    """
    sizes = "-p", ",".join(map(str, prompts)), "-n", decode, "-d", depth
    command = llama_bench, "-m", ",".join(map(str, models)), *sizes, "-r", 1, "-o", "jsonl", *more
    try:
        with (
            TemporaryFile("w+", errors="replace") as log,
            running(*command, stdout=subprocess.PIPE, stderr=log) as peer,
        ):
            assert peer.stdout
            for model in models:
                peer.send_signal(signal.SIGCONT)
                lines = [peer.stdout.readline() for count in (*prompts, decode) if count]
                peer.send_signal(signal.SIGSTOP)
                if not all(lines):
                    log.seek(0)
                    raise BadInput(f"{llama_bench} failed on {model}: {log.read().strip()[-300:]}")
                if min(speeds := [float(json.loads(line)["avg_ts"]) for line in lines]) <= 0:
                    raise ValueError(f"it reported {speeds}")
                yield speeds
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{llama_bench} does not work as llama-bench: {error}") from error


@contextmanager
def running(*command: object, **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(list(map(str, command)), **streams) as process:
        try:
            yield process
        finally:
            process.kill()
