"""The decoding rate of two ranks beside that of one process, on a network with and without a delay.

    python -m benchmarks.cluster.ranks MODEL.gguf

Both ranks run on this machine, in namespaces with no route out. The task is to copy a text, which n-grams draft well.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import typer

from longdraft.runtime.bench.figures import figure, shown
from tests.support.hosts import LONGDRAFT, Hosts

_PASSAGE = (
    "The lighthouse keeper climbed the stairs at dusk, trimmed the wick, and wrote the weather in his log. "
    "A north wind had been rising since noon, and two fishing boats were still out beyond the reef. "
    "He wound the clockwork that turned the lens, and sat down by the window to wait for their lamps."
)
_PROMPT = f"Original: {_PASSAGE}\nCopy: The lighthouse keeper"
_DRAFTS = {
    "no drafts": ("--spec-type", "none"),
    "n-gram drafts": ("--spec-type", "ngram-simple", "--spec-draft-n-max", 7),
}
_ONE_PROCESS = "one process"
_DELAYS = {_ONE_PROCESS: 0, "two ranks": 0, "two ranks, 1 ms each way": 0.001, "two ranks, 10 ms each way": 0.01}


def _run(setting: str, flags: tuple[object, ...]) -> tuple[list[int], float]:
    """Return the tokens, and their rate."""
    delay = _DELAYS[setting]
    program = (sys.executable, "-m", "benchmarks.cluster.delayed_rank", delay) if delay else LONGDRAFT
    line = *program, "run", "-p", _PROMPT, "-no-cnv", "--temp", 0, "--ignore-eos", "-c", 512, "--json", *flags
    with Hosts(2) as hosts:
        if setting == _ONE_PROCESS:
            job = hosts[0].start(*line)
        else:
            job, _ = hosts.start_ranks(*[(*line, "--distributed")] * 2)
        result = json.loads(job.output())
    return result["tokens"], (len(result["tokens"]) - 1) / result["stats"]["generate_seconds"]


def main(model: Path, tokens: int = 48, rounds: int = 3) -> None:
    rates = defaultdict[tuple[str, str], list[float]](list)
    texts = set()
    for _ in range(rounds):
        for drafts, flags in _DRAFTS.items():
            for setting in _DELAYS:
                ids, rate = _run(setting, ("-m", model.resolve(), "-n", tokens, *flags))
                texts.add(tuple(ids))
                rates[drafts, setting].append(rate)
                print(f"{drafts}, {setting}: {rate:.1f} tokens/s", file=sys.stderr)
    if len(texts) > 1:
        sys.exit("The runs gave different tokens.")
    print("| drafts | setting | tokens/s | of one process |\n|---|---|---|---|")
    for (drafts, setting), own in rates.items():
        ratios = [rate / alone for rate, alone in zip(own, rates[drafts, _ONE_PROCESS], strict=True)]
        print(f"| {drafts} | {setting} | {shown(figure(own))} | {shown(figure(ratios), 2)} |")


if __name__ == "__main__":
    typer.run(main)
