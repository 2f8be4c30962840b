"""Reads the flags of a benchmark, loads the model once, and prints the results."""

import json
import re
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from longdraft.cli.commands.bench.report import as_text, plot
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    PromptFlags,
    SamplingFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.prompt import read_question
from longdraft.cli.flags.request import FlagRequests
from longdraft.cli.flags.saving import RecoveryFlags
from longdraft.cli.terminal.messages import note, say, write
from longdraft.cli.terminal.plots import check_plot
from longdraft.gguf_loader.cache import cache_folder
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.bench.peer import find_peer
from longdraft.runtime.bench.prompts import PROMPTS
from longdraft.runtime.llm_engine import LLMEngine, Workload
from longdraft.runtime.models.synthetic import synthetic
from longdraft.runtime.planning import plan_report
from longdraft.runtime.planning.limits import free_host_memory
from longdraft.runtime.planning.settings import USUAL_CHUNK
from longdraft.runtime.request import Request
from longdraft.runtime.wording import defused

_SMALLEST_GOOD_CHUNK = 64
_TOKENS, _ROOM = 128, 64  # in a reply; past the greatest depth, for the steps that are timed there


@dataclass(frozen=True)
class BenchFlags:
    shapes: Annotated[
        str | None,
        flag("--synthetic", f"Time random weights in the shapes of one of: {', '.join(synthetic.REAL)}.", value="NAME"),
    ] = None
    layers: Annotated[
        int | None, flag("--layers", "Layers of the --synthetic model. Default: as many as fit.", min=1, max=999)
    ] = None
    experts: Annotated[
        int | None, flag("--experts", "Experts in each layer of the --synthetic model.", min=8, max=1024)
    ] = None
    depths: Annotated[
        str, flag("--depths", "Time decoding with this many tokens already in the context.", value="N,...")
    ] = "0,1024,4096"
    rounds: Annotated[int, flag("--rounds", "How many times to repeat each measurement.", min=1, max=1000)] = 3
    peer: Annotated[
        Path | None, flag("--peer", "Compare with this llama-bench, or the one in this build folder.", value="PATH")
    ] = None
    plot: Annotated[
        Path | None, flag("--plot", "Plot speed against draft length in a .png, .svg or .pdf file.", value="FILE")
    ] = None


@with_flag_groups
def bench(
    source: ModelFlags,
    own: BenchFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    draft: DraftFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    recovery: RecoveryFlags,
    output: OutputFlags,
    config: ConfigFlags,
    typed: Typed,
) -> None:
    """Measure a model's speed, and what each drafter gains and costs. -p or -f replaces the built-in prompts."""
    if not re.fullmatch(r"[0-9]{1,8}(,[0-9]{1,8})*", own.depths):
        raise BadInput(f"--depths must be numbers of tokens, such as 0,4096, but it is {own.depths!r}.")
    check_plot(own.plot)
    if own.shapes and (source.model or source.hf_repo):
        raise BadInput("--synthetic makes its own model. Leave out -m and -hf.")
    if (source.lora or source.lora_scaled) and (own.shapes or own.peer):
        raise BadInput("--synthetic and --peer time a model without adapters. Leave out --lora and --lora-scaled.")
    if not own.shapes and (own.layers or own.experts):
        note("--layers and --experts have no effect without --synthetic")
    if (chunk := min(filter(None, (memory.chunk, memory.batch)), default=USUAL_CHUNK)) < _SMALLEST_GOOD_CHUNK:
        note(f"-ub {chunk} makes prefill slow, since each step reads all the weights; the default is {USUAL_CHUNK}")
    own = replace(own, peer=find_peer(own.peer) if own.peer else None)
    stop = replace(stop, predict=max(stop.predict, 2) if stop.predict >= 0 else _TOKENS)
    with ExitStack() as held:
        if own.shapes:
            if (prompt, sampling, draft) != (PromptFlags(), SamplingFlags(), DraftFlags()):
                note("--synthetic generates no text, so the prompt, sampling and draft flags have no effect")
            source, draft = ModelFlags(_synthetic(own, held)), DraftFlags(["none"])
        engine = held.enter_context(
            engine_for(EngineFlags(source, draft, memory, devices), recovers=False, must_fit_here=False)
        )
        seeded = sampling if "seed" in typed else replace(sampling, seed=1)
        results, placement = _measure(engine, own, {} if own.shapes else _requests(engine, prompt, stop, seeded))
    write((json.dumps(results) if output.json or output.jsonl else defused(as_text(results, placement))) + "\n")
    if own.plot:
        plot(results, own.plot)


def _synthetic(own: BenchFlags, held: ExitStack) -> Path:
    """The file is removed afterwards. It must fit in memory twice, since the peer holds it too."""
    real, types = synthetic.real_model(str(own.shapes))
    experts = own.experts or (64 if real.architecture == "deepseek4" else real.experts)
    counts = [own.layers] if own.layers else range(real.layers, 0, -1)
    choices = (replace(real, layers=count, experts=experts, mtp=False) for count in counts)
    room = free_host_memory() * (0.8 if own.layers else 0.36)
    if not (sizes := next((each for each in choices if synthetic.file_bytes(each, types) < room), None)):
        raise BadInput(f"--synthetic {own.shapes} does not fit in the free memory. Lower --layers or --experts.")
    say(f"writing a temporary {own.shapes} model with random weights and {sizes.layers} of its {real.layers} layers")
    cache_folder().mkdir(parents=True, exist_ok=True)
    folder = held.enter_context(tempfile.TemporaryDirectory(prefix="synthetic-", dir=cache_folder()))
    return synthetic.write_model(Path(folder, f"{own.shapes}-{sizes.layers}-layers.gguf"), sizes, types)


def _requests(engine: LLMEngine, flags: PromptFlags, stop: StopFlags, sampling: SamplingFlags) -> dict[str, Request]:
    requests, is_own = FlagRequests(engine, flags), flags.prompt is not None or flags.file or flags.messages
    if is_own:
        asked = {"your prompt": flags}
    else:
        note(f"no prompt was given with -p or -f, so bench uses its built-in prompts: {', '.join(PROMPTS)}")
        asked = {name: replace(flags, prompt=text, escape=False) for name, text in PROMPTS.items()}
    built = {name: requests.build(read_question(each), stop, sampling)[0] for name, each in asked.items()}
    return {name: replace(each, stops=each.answer_stops) for name, each in built.items()}  # no reply is parsed here


def _measure(engine: LLMEngine, own: BenchFlags, requests: dict[str, Request]) -> tuple[dict[str, Any], str]:
    """Return the fields of --json, and the model's placement in words."""
    wanted = sorted({0, *map(int, own.depths.split(","))})
    needed = max([wanted[-1] + _ROOM, 512, *(len(x.prompt) + (x.max_tokens or 0) for x in requests.values())])
    engine.plan_memory(Workload(max((len(x.prompt) + 2 for x in requests.values()), default=1), needed), 0)
    depths = [depth for depth in wanted if depth + _ROOM <= engine.context]
    for depth in wanted[len(depths) :]:
        cause = f"it needs a context of {depth + _ROOM:,} tokens, and the context is {engine.context:,}"
        note(f"depth {depth:,} is skipped: {cause}")

    from longdraft.runtime.bench.drafts import measure_drafts, recommendation, settings_of  # these import torch
    from longdraft.runtime.bench.steps import measure_steps
    from longdraft.runtime.worker.loaded_models import LoadedModels

    plan, loaded = engine.setup.plan, LoadedModels()
    (opened,) = loaded.load(engine.setup)
    names = {use.device: opened.descriptions[use.device.name] for use in plan.uses}
    steps = measure_steps(loaded.runner, engine.setup, depths, own.rounds, own.peer)
    added = sum(use.drafter for use in plan.uses)
    drafts = measure_drafts(loaded, requests, settings_of(engine.drafts), own.rounds, added)
    results = {
        "model": engine.target.file.path.name,
        "placement": plan_report.placement(plan.target, names, for_json=True),
        "rounds": own.rounds,
        **steps,
        "drafts": drafts,
        "recommendation": recommendation(drafts) if drafts else None,
    }
    return results, plan_report.placement(plan.target, names)
