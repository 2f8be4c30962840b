"""Reads the flags of a batch, and reports its progress."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

import typer

from cli.batch.items import read_items
from cli.batch.work import Defaults, Work
from cli.flags import DeviceFlags, DraftFlags, MemoryFlags, ModelFlags, PromptFlags, SamplingFlags, StopFlags, flag
from cli.keeping_flags import TURN_SNAPSHOTS, CacheFlags, RecoveryFlags
from cli.messages import FAILED, note, say
from cli.parsing import with_flag_groups
from cli.prepared import EngineFlags, Prepared
from cli.prompt import read_question
from cli.reply import ENDINGS
from gguf_loader.errors import BadInput
from gguf_loader.progress import progress_bar
from runtime.runs.results import Results


@dataclass(frozen=True)
class BatchFlags:
    items: Annotated[Path, typer.Argument(help="One JSON object on each line.", metavar="IN", show_default=False)]
    out: Annotated[Path, flag("-o --output --output-file", "The results. Run again to go on.", value="OUT")]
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
) -> None:
    """Answer many prompts with one load. The flags are the defaults of each line."""
    if prompt.prompt is not None or prompt.file:
        raise BadInput(f"A batch takes its prompts from {own.items}. For text that they all share, use -sys or -sysf.")
    items, defaults = read_items(own.items), Defaults(read_question(prompt, needs_text=False), prompt, stop, sampling)
    with (
        Prepared(EngineFlags(source, draft, memory, devices), recovery.recovers) as prepared,
        closing(Results(own.out)) as results,
    ):
        work, endings = Work(prepared, defaults, results, cache.resolved()), Counter[str]()
        if left := work.remaining(items):
            prepared.settle(prepared.plan_request(snapshots=TURN_SNAPSHOTS), work.seed)
            prepared.load()
            left = [item for item in left if not work.is_done(item, prepared.context)]
        results.reopen({item.key for item in left if not item.fault})
        with progress_bar("answering", len(left), "item", delay=0) as bar:
            for item, following in zip_longest(left, left[1:]):
                fields = work.do(item, following)
                endings[fields.get("stop_reason", "error")] += 1
                if "error" in fields:
                    with bar.external_write_mode():
                        say(f"error: line {item.line}: {fields['error']}")
                bar.update()
    for reason in ("length", "loop", "context"):
        if endings[reason]:
            note(f"{endings[reason]} answers were cut off: {ENDINGS[reason]}")
    errors = endings["error"]
    say(f"{len(left) - errors} answered | {len(items) - len(left)} done before | {errors} failed | seed {work.seed}")
    if errors:
        raise typer.Exit(FAILED)
