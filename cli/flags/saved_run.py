"""Sets up the engine of a saved run, from its recorded flags and those that were typed."""

from pathlib import Path
from typing import Annotated

import typer

from longdraft.cli.flags.departures import departures
from longdraft.cli.flags.groups import PromptFlags
from longdraft.cli.flags.parsing import Typed
from longdraft.runtime.llm_engine import RUN_SNAPSHOTS, LLMEngine, Workload
from longdraft.runtime.request import Segment
from longdraft.runtime.storage.run_header import Header

RunArgument = Annotated[Path, typer.Argument(help="A file from --save.", metavar="RUN", show_default=False)]

_PLACING = {"backend", "devices", "split_mode", "main_gpu", "shares", "gpu_layers"}
_PLACING |= {"cpu_moe", "n_cpu_moe", "tensor_places"}


def plan_saved_run(engine: LLMEngine, header: Header, segment: Segment, shortest_context: int, typed: Typed) -> None:
    """Each layer goes where it was, unless a typed flag places it. The line of the load describes `segment`."""
    placement = None if typed & _PLACING else header.placement
    engine.departures = departures(engine, segment.sampling, PromptFlags(), typed)
    engine.plan_memory(Workload(shortest_context, snapshots=RUN_SNAPSHOTS, placement=placement), segment.sampling.seed)
