"""Reads the flags of a batch, and reports its progress."""

from collections import Counter
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

import typer

from cli.batch.items import read_items
from cli.batch.work import Defaults, Work
from cli.flags import (
    DeviceFlags,
    DraftFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
    StopFlags,
    flag,
)
from cli.keeping_flags import TURN_SNAPSHOTS, CacheFlags, RecoveryFlags
from cli.messages import FAILED, note, say
from cli.parsing import with_flag_groups
from cli.prepared import EngineFlags, Prepared
from cli.prompt import read_question
from cli.reply import ENDINGS
from cli.text_files import STANDARD_STREAM
from gguf_loader.errors import BadInput
from gguf_loader.progress import progress_bar
from runtime.runs.results import Results


@dataclass(frozen=True)
class BatchFlags:
    items: Annotated[
        Path,
        typer.Argument(
            help="JSON lines, or a CSV or TSV table. - is standard input.", metavar="IN", show_default=False
        ),
    ]
    out: Annotated[
        Path, flag("-o --output --output-file", "The results. Run again to go on. - is standard output.", value="OUT")
    ]
    verbose: Annotated[bool, flag("-v --verbose --log-verbose", "Show a traceback on errors.")] = False


@with_flag_groups
def batch(
    own: BatchFlags,
    source: ModelFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    draft: DraftFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    cache: CacheFlags,
    recovery: RecoveryFlags,
    logprobs: LogprobFlags,
) -> None:
    """Answer many prompts with one load. The flags are the defaults of each line."""
    if prompt.prompt is not None or prompt.file:
        raise BadInput(f"A batch takes its prompts from {own.items}. For text that they all share, use -sys or -sysf.")
    items = read_items(own.items)
    defaults = Defaults(read_question(prompt, needs_text=False), prompt, stop, sampling, logprobs.logprobs)
    with (
        Prepared(EngineFlags(source, draft, memory, devices), recovery.recovers) as prepared,
        nullcontext() if own.out == STANDARD_STREAM else closing(Results(own.out)) as results,
    ):
        work, endings = Work(prepared, defaults, results, cache.resolved()), Counter[str]()
        if left := work.remaining(items):
            prepared.settle(prepared.plan_request(snapshots=TURN_SNAPSHOTS), work.seed)
            prepared.load()
            left = [item for item in left if not work.is_done(item, prepared.context)]
        if results:
            results.reopen({item.key for item in left if not item.fault})
        with progress_bar("answering", len(left), "item", delay=0) as bar:
            for item, following in zip_longest(left, left[1:]):
                outcome = work.do(item, following)
                endings.update(outcome.stop_reasons)
                if outcome.error is not None:
                    endings["error"] += 1
                    with bar.external_write_mode():
                        say(f"error: line {item.line}: {outcome.error}")
                bar.update()
    for reason in ("length", "loop", "context"):
        if endings[reason]:
            note(f"{endings[reason]} answers were cut off: {ENDINGS[reason]}")
    errors = endings["error"]
    say(f"{len(left) - errors} answered | {len(items) - len(left)} done before | {errors} failed | seed {work.seed}")
    if errors:
        raise typer.Exit(FAILED)
