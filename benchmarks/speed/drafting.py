"""Decoding with the default settings, as a ratio to ik_llama.cpp's best setting for each prompt.

    python -m benchmarks.speed.drafting PATH/llama-server MODEL.gguf DRAFTER.gguf --plot drafts.png

The first round tries each of the peer's settings, and the fastest of them again without repacked weights. Later rounds
use only the winner. The two programs take turns, and get the same prompt tokens. Their replies differ, so each round
has a new seed. For the editing prompt longdraft uses n-grams alone.
"""

import json
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    MemoryFlags,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.prompt import read_question
from longdraft.cli.flags.request import FlagRequests
from longdraft.runtime.bench.figures import figure, shown
from longdraft.runtime.bench.peer import running
from longdraft.runtime.bench.prompts import PROMPTS
from longdraft.runtime.generation.events import Finished, Token
from longdraft.runtime.llm_engine import LLMEngine, Workload
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.request import Request
from longdraft.runtime.worker.job import Job

_CONTEXT = 1024
_BY_MODEL = "--spec-type draft:"
_PEER_SETTINGS = {
    "no drafts": "",
    "3 drafts": f"{_BY_MODEL}n_max=3,p_min=0",
    "7 confident drafts": f"{_BY_MODEL}n_max=7,p_min=0.75",
    "n-grams": "--spec-type ngram-simple",
}
_FOR_EDITING = {
    f"n-grams of {size}, {drafts} drafts": (
        f"--spec-type ngram-simple:ngram_size_n={size},ngram_size_m={drafts},n_max={drafts}"
    )
    for size, drafts in ((2, 3), (3, 7), (4, 15))
}
_NOT_REPACKED = ", without `-rtr`"

Speed = Callable[[Request], float]  # tokens per second, after the first


class Case(NamedTuple):
    prompt: str
    temperature: float
    ours: list[float]
    setting: str
    theirs: list[float]


@contextmanager
def _serving(*command: object) -> Iterator[Speed]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url, opener = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def speed(request: Request) -> float:
        sampling = {
            name: getattr(request.sampling, name) for name in ("seed", "temperature", "top_k", "top_p", "min_p")
        }
        body = {"prompt": request.prompt, "n_predict": request.max_tokens} | sampling
        timings = json.load(opener.open(f"{url}/completion", json.dumps(body).encode()))["timings"]
        return 1e3 * (timings["predicted_n"] - 1) / timings["predicted_ms"]

    with running(*command, "--port", port, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            try:
                opener.open(f"{url}/health").close()
                break
            except OSError:
                time.sleep(0.2)
        else:
            raise SystemExit(f"This command ended before it served anything: {' '.join(map(str, command))}")
        yield speed


def _ours(engine: LLMEngine, request: Request, uses_model: bool) -> float:
    drafting = engine.drafts.drafting
    *events, finished = engine.events(Job(request, replace(drafting, model=drafting.model * uses_model), is_fresh=True))
    assert isinstance(finished, Finished)
    return (sum(isinstance(event, Token) for event in events) - 1) / finished.stats.generate_seconds


def _cases(
    engine: LLMEngine, peer: Callable[[str], Speed], prompts: list[str], tokens: int, rounds: int
) -> Iterator[Case]:
    requests = FlagRequests(engine, PromptFlags())
    for name, temperature in product(prompts, (0, 0.8)):
        question, tried = read_question(PromptFlags(PROMPTS[name], escape=False)), [*_PEER_SETTINGS]
        tried += list(_FOR_EDITING) * (name == "editing")
        ours, theirs = list[float](), list[float]()
        for seed in range(1, rounds + 1):
            request, _ = requests.build(question, StopFlags(tokens), SamplingFlags(seed=seed, temperature=temperature))
            ours.append(_ours(engine, request, name != "editing"))
            speed, best = max((peer(setting)(request), setting) for setting in tried)
            if seed == 1:
                speed, best = max((speed, best), (peer(best + _NOT_REPACKED)(request), best + _NOT_REPACKED))
            theirs, tried = [*theirs, speed], [best]
        yield Case(name, temperature, ours, tried[0], theirs)


def _plot(cases: list[Case], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (picture := Figure((7, 4), layout="constrained")).subplots()
    for shift, side, label in (
        (-0.2, "ours", "longdraft, default settings"),
        (0.2, "theirs", "ik_llama.cpp, best setting"),
    ):
        speeds = [statistics.median(getattr(case, side)) for case in cases]
        axes.bar_label(axes.barh([i + shift for i in range(len(cases))], speeds, 0.4, label=label), fmt=" %.1f")
    axes.set_yticks(range(len(cases)), [f"{case.prompt}, temperature {case.temperature}" for case in cases])
    axes.set(xlabel="tokens/s", title=title, xmargin=0.1)
    axes.invert_yaxis()
    picture.legend(loc="outside lower center", ncols=2)
    picture.savefig(path)


def main(
    llama_server: Path,
    model: Path,
    drafter: Path,
    prompts: str = ",".join(PROMPTS),
    tokens: int = 100,
    rounds: int = 3,
    threads: int = default_threads(),
    plot: Annotated[Path | None, typer.Option(help="Draw the speeds.")] = None,
) -> None:
    flags = ModelFlags(model), DraftFlags(draft_model=drafter), MemoryFlags(_CONTEXT), DeviceFlags(threads=threads)
    common = llama_server, "-m", model, "-c", _CONTEXT, "-t", threads, "-np", 1, "--cache-ram", 0
    cases = []

    @cache
    def peer(name: str) -> Speed:
        setting = (_PEER_SETTINGS | _FOR_EDITING)[name.removesuffix(_NOT_REPACKED)]
        own = ("-md", drafter) if setting.startswith(_BY_MODEL) else ()
        repacking = () if name.endswith(_NOT_REPACKED) else ("-rtr",)
        return held.enter_context(_serving(*common, *setting.split(), *own, *repacking))

    with ExitStack() as held:
        engine = held.enter_context(engine_for(EngineFlags(*flags), recovers=False))
        engine.plan_memory(Workload(), 1)
        print("| prompt | temperature | longdraft, tokens/s | ik_llama.cpp, tokens/s | its setting | ratio (range) |")
        print("|---" * 6 + "|")
        for case in _cases(engine, peer, prompts.split(","), tokens, rounds):
            speeds = (f"{statistics.median(side):.1f}" for side in (case.ours, case.theirs))
            ratio = shown(figure(a / b for a, b in zip(case.ours, case.theirs, strict=True)), 2)
            print(
                f"| {case.prompt} | {case.temperature} | {' | '.join(speeds)} | {case.setting} | {ratio} |", flush=True
            )
            cases.append(case)
    if plot:
        _plot(cases, model.stem, plot)


if __name__ == "__main__":
    typer.run(main)
