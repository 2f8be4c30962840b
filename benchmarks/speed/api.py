"""The Python API's rate as a ratio to the command's: `generate` to `run`, and `generate_many` to `batch`.

    python -m benchmarks.speed.api MODEL.gguf

Each side is timed as a whole process, with its start. The sides take turns, and must give the same tokens.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

_SCRIPT = """
import json, sys
from longdraft import LLM
with LLM(sys.argv[1], context=2048, disk_cache=False) as llm:
    prompts, keywords = json.load(sys.stdin), {"seed": 1, "max_tokens": int(sys.argv[2]), "ignore_eos": True}
    replies = llm.generate_many(prompts, **keywords) if prompts[1:] else [llm.generate(prompts[0], **keywords)]
for reply in replies:
    print(json.dumps({"tokens": reply.tokens}))
"""


def timed(arguments: list[str], given: str) -> tuple[float, list[list[int]]]:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], input=given, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, [json.loads(line)["tokens"] for line in done.stdout.splitlines()]


def compare(model: str, count: int, tokens: int, rounds: int) -> str:
    prompts = [f"Write a story about the number {number}." for number in range(count)]
    flags = ["-m", model, "-c", "2048", "-n", str(tokens), "--ignore-eos", "--no-disk-cache"]
    if count == 1:
        command, given = ["run", "--json", "-s", "1", *flags], prompts[0]
    else:
        lines = (json.dumps({"id": index, "prompt": prompt, "seed": 1}) for index, prompt in enumerate(prompts))
        command, given = ["batch", "-", "-o", "-", *flags], "\n".join(lines)
    ratios = []
    for _ in range(rounds + 1):
        command_seconds, expected = timed(["-m", "longdraft", *command], given)
        api_seconds, replies = timed(["-c", _SCRIPT, model, str(tokens)], json.dumps(prompts))
        assert replies == expected
        ratios.append(command_seconds / api_seconds)
    ratios = ratios[1:]  # the first round fills the caches
    return f"API / {command[0]}: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=1500, help="of one reply. Each of 32 at once has a tenth.")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    print(compare(flags.model, 1, flags.tokens, flags.rounds), flush=True)
    print(compare(flags.model, 32, flags.tokens // 10, flags.rounds))


if __name__ == "__main__":
    main()
