"""What the prefix cache on disk saves on a long prompt, and what it costs a short one.

python -m benchmarks.speed.disk_cache MODEL.gguf --tokens 8000
"""

import secrets
import subprocess
import tempfile
import time
from pathlib import Path

import typer

from benchmarks.common.served import LONGDRAFT, serving
from longdraft import LLM
from longdraft.runtime.bench.figures import figure, shown

_MANUAL = Path(__file__).parents[2] / "docs"
_REPLY = 16  # tokens that are compared


def _new_document(model: Path, tokens: int) -> str:
    """No cache has it."""
    text = secrets.token_hex(8) + "".join(page.read_text() for page in sorted(_MANUAL.glob("*.md")))
    with LLM(model) as llm:
        sample = text[: 4 * tokens]
        return text[: len(sample) * tokens // len(llm.tokenize(sample))]


def _served(model: Path, prompt: str, context: int) -> tuple[float, list[int]]:
    """The seconds to the first token in a new server, and a longer reply."""
    with serving(*LONGDRAFT, "-m", model, "-c", context) as server:
        body = {"prompt": prompt, "seed": 1, "return_tokens": True}
        start = time.perf_counter()
        server.http.post("/completion", json=body | {"n_predict": 1}).raise_for_status()
        seconds = time.perf_counter() - start
        return seconds, server.http.post("/completion", json=body | {"n_predict": _REPLY}).json()["tokens"]


def _run(model: Path, *flags: object) -> tuple[float, bytes]:
    """The seconds of the whole command, and its output."""
    command, start = (*LONGDRAFT[:-1], "run", "-m", model, "-s", 1, *flags), time.perf_counter()
    output = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    return time.perf_counter() - start, output


def _generated(model: Path, prompt: str, context: int) -> tuple[float, list[int]]:
    with LLM(model, context=context) as llm:
        start = time.perf_counter()
        tokens = llm.generate(prompt, seed=1, max_tokens=1).tokens
        return time.perf_counter() - start, tokens


def main(model: Path, tokens: int = 8000, rounds: int = 11) -> None:
    context = tokens + 1024

    def run(prompt: str) -> tuple[float, bytes]:
        with tempfile.NamedTemporaryFile("w") as file:
            print(prompt, file=file, flush=True)
            return _run(model, "-c", context, "-n", 1, "-f", file.name)

    front_ends = {
        "the server": lambda prompt: _served(model, prompt, context),
        "`run`, with its start": run,
        "Python": lambda prompt: _generated(model, prompt, context),
    }
    print("| front end | first time, s | after a restart, s | ratio | same text |\n|---|---|---|---|---|")
    for name, timed in front_ends.items():
        prompt = _new_document(model, tokens)
        (first, text), (second, text_again) = timed(prompt), timed(prompt)
        print(f"| {name} | {first:.1f} | {second:.2f} | {first / second:.0f} | {text == text_again} |", flush=True)
    short = "-no-cnv", "-p", "Once upon a time", "-n", _REPLY
    ratios = [_run(model, *short)[0] / _run(model, *short, "--no-disk-cache")[0] for _ in range(rounds)]
    print(f"A short prompt takes {shown(figure(ratios), 2)} of its time with --no-disk-cache.")


if __name__ == "__main__":
    typer.run(main)
