"""What the model costs with no drafter: prompts, decoding at several depths, and each width of a step."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from longdraft.gguf_loader.progress import note
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.bench.figures import figure
from longdraft.runtime.bench.peer import peer_turns
from longdraft.runtime.bench.timing import ReadTimer, StepTimer
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.open_backends import open_backend
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.planning.traffic import bytes_per_token
from longdraft.runtime.progress_bars import progress_bar
from longdraft.runtime.worker.job import Setup

PROMPT, DECODED, _REPEATS = 512, 32, 3
WIDTHS = range(1, MAX_SPAN_ROWS + 1)


def measure_steps(
    runner: ModelRunner, setup: Setup, depths: list[int], rounds: int, peer: Path | None
) -> dict[str, Any]:
    """Each round does everything once, the peer included, so that a noisy machine slows all alike."""
    placed, threads, timer = setup.plan.target, setup.threads or default_threads(), StepTimer(runner)
    prompt, seconds, theirs = min(PROMPT, runner.context), defaultdict(list), defaultdict(list)
    types, layers = placed.settings.cache_types, placed.offloaded * (placed.stages[-1].device.backend == "cuda")
    if peer and any(kind.rule == "norm" for kind in types):
        note("llama.cpp has no turbo cache types, so llama-bench runs with q4_0 in their place")
    key_type, value_type = ("q4_0" if kind.rule == "norm" else kind.name for kind in types)
    options = "-t", threads, "-ctk", key_type, "-ctv", value_type, "-ub", runner.chunk, "-ngl", layers
    uses = [use for use in setup.plan.uses if use.device in placed.devices]
    readers = {use.device: ReadTimer(open_backend(use.device, threads), use.device.free - use.total) for use in uses}
    sizes = {device: bytes_per_token(placed, device) for device in readers}
    timer.reading(prompt)
    timer.stepping(0, MAX_SPAN_ROWS, 2)
    with progress_bar("timing the model", rounds, "round") as bar:
        for _ in range(rounds):
            seconds["prompt", prompt].append(timer.reading(prompt) / prompt)
            seconds["reads", 0].append(sum(reader.seconds_for(sizes[x]) for x, reader in readers.items()))
            for depth in depths:
                seconds["decode", depth].append(timer.stepping(depth, 1, DECODED))
                if peer:
                    reads = prompt * (depth == 0)
                    ((*reading, decoding),) = peer_turns(
                        peer, [placed.model.file.path], [reads], DECODED, depth, *options
                    )
                    theirs["decode", depth].append(decoding)
                    theirs["prompt", prompt] += reading
            for rows in WIDTHS:
                seconds["rows", rows].append(timer.stepping(0, rows, _REPEATS))
            bar.update()

    def speed(*work: Any) -> dict[str, Any]:
        ours = {"tokens_per_second": figure(1 / each for each in seconds[work])}
        ratios = [1 / (own * other) for own, other in zip(seconds[work], theirs[work], strict=False)]
        return ours | ({"peer": figure(theirs[work]), "ratio": figure(ratios)} if ratios else {})

    def width(rows: int) -> dict[str, Any]:
        own, single = seconds["rows", rows], seconds["rows", 1]
        relative = figure(a / b for a, b in zip(own, single, strict=True))
        return {"rows": rows, "milliseconds": figure(1e3 * each for each in own), "relative": relative}

    total, pairs = sum(sizes.values()), zip(seconds["reads", 0], seconds["decode", 0], strict=True)
    memory = {"bytes_per_token": total, "bytes_per_second": figure(total / each for each in seconds["reads", 0])}
    return {
        "prompt": {"tokens": prompt} | speed("prompt", prompt),
        "decode": [{"depth": depth} | speed("decode", depth) for depth in depths],
        "steps": list(map(width, WIDTHS)),
        "bandwidth": memory | {"share": figure(reads / decoding for reads, decoding in pairs)},
    }
