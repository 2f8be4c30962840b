"""Times a build of llama.cpp on the same file."""

import json
import subprocess
from pathlib import Path

from gguf_loader.errors import BadInput


def find_peer(path: Path) -> Path:
    for candidate in (path, path / "llama-bench", path / "bin" / "llama-bench", path / "build" / "bin" / "llama-bench"):
        if candidate.is_file():
            return candidate.absolute()
    raise BadInput(f"--peer {path} is not llama-bench, or a folder that holds it.")


def peer_speeds(llama_bench: Path, model: Path, prompt: int, decode: int, depth: int, *more: object) -> list[float]:
    """Tokens per second: of reading the prompt, unless that is 0, and of decoding."""
    command = [llama_bench, "-m", model, "-p", prompt, "-n", decode, "-d", depth, "-r", 1, "-o", "json", *more]
    try:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
        speeds = [float(result["avg_ts"]) for result in json.loads(done.stdout)]
        if len(speeds) != 1 + bool(prompt) or min(speeds) <= 0:
            raise ValueError(f"it reported {speeds}")
    except subprocess.CalledProcessError as error:
        raise BadInput(f"{llama_bench} failed on {model}: {error.stderr.strip()[-300:]}") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{llama_bench} does not work as llama-bench: {error}") from error
    return speeds
