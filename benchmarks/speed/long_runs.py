"""`verify` beside plain decoding and prefill, and a run of ten times its context.

python -m benchmarks.speed.long_runs MODEL.gguf
"""

import tempfile
import time
from pathlib import Path

import psutil
import typer

from longdraft import LLM

_PROMPT, _CONTEXTS = "Write a very long story.", 10


def _resident_mebibytes() -> float:
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(each.memory_info().rss for each in processes) / 2**20


def _verify(model: Path, tokens: int, path: Path) -> None:
    with LLM(model, context=tokens + 256, slots=1, spec_type="none", disk_cache=False) as llm:
        start = time.perf_counter()
        reply = llm.generate(_PROMPT, seed=1, max_tokens=tokens, ignore_eos=True, save=path)
        decoding, start = time.perf_counter() - start, time.perf_counter()
        assert llm.verify(path).first_difference is None
        verifying, start = time.perf_counter() - start, time.perf_counter()
        read = len(llm.generate(reply.raw_text, raw=True, max_tokens=1).prompt_tokens)
        prefilling = (time.perf_counter() - start) * tokens / read
    print(f"verify has {decoding / verifying:.1f} times the speed of plain decoding,", end=" ")
    print(f"and {prefilling / verifying:.2f} of the speed of prefill.")


def _shift(model: Path, context: int) -> None:
    print("| tokens so far | tokens/s since the row before | MiB in all processes |\n|---|---|---|")
    with LLM(model, context=context, slots=1, spec_type="none") as llm, tempfile.TemporaryDirectory() as folder:
        path, start, count = Path(folder, "run"), time.perf_counter(), 0
        keywords = {"seed": 1, "max_tokens": _CONTEXTS * context + 1, "ignore_eos": True, "context_shift": True}
        for number, _ in enumerate(llm.stream(_PROMPT, save=path, keep=-1, **keywords)):  # type: ignore[arg-type]
            if number % 16 == 0 and (now := path.read_bytes().count(b"\n") - 1) >= count + 2 * context - 32:
                print(
                    f"| {now:,} | {(now - count) / (time.perf_counter() - start):.0f} | {_resident_mebibytes():.0f} |"
                )
                start, count = time.perf_counter(), now


def main(model: Path, tokens: int = 1000, context: int = 512) -> None:
    """0 for either size skips that part."""
    if tokens:
        with tempfile.TemporaryDirectory() as folder:
            _verify(model, tokens, Path(folder, "run"))
    if context:
        _shift(model, context)


if __name__ == "__main__":
    typer.run(main)
