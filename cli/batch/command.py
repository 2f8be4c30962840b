"""Reads the flags of a batch, and reports its progress."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from cli.batch.answering import Answering
from cli.batch.items import Item, Items
from cli.batch.work import Defaults, Work
from cli.flags import (
    DeviceFlags,
    DraftFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
    SlotFlags,
    StopFlags,
    flag,
)
from cli.json_options import sample_count
from cli.keeping_flags import TURN_SNAPSHOTS, CacheFlags, RecoveryFlags
from cli.load_flags import EngineFlags
from cli.messages import FAILED, note, say
from cli.parsing import with_flag_groups
from cli.prepared import Prepared
from cli.prompt import read_question
from cli.reply import ENDINGS
from cli.text_files import STANDARD_STREAM
from gguf_loader.errors import BadInput
from gguf_loader.progress import progress_bar
from runtime.backends.sizes import MAX_SLOTS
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
    slots: SlotFlags,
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
    with ExitStack() as held:
        items = held.enter_context(closing(Items(own.items)))
        defaults = Defaults(read_question(prompt, needs_text=False), prompt, stop, sampling, logprobs.logprobs)
        prepared = held.enter_context(Prepared(EngineFlags(source, draft, memory, devices), recovery.recovers))
        results = None if own.out == STANDARD_STREAM else held.enter_context(closing(Results(own.out)))
        work = Work(prepared, defaults, results, cache.resolved())
        work.check_earlier_work(items)
        context = prepared.longest
        if samples := _samples_up_to(MAX_SLOTS, work.remaining(items, context)):
            plan_request = prepared.plan_request(snapshots=TURN_SNAPSHOTS)
            prepared.settle(plan_request, work.seed, slots.wanted, most_slots=samples)
            prepared.load()
            context = prepared.context
        work.reopen(work.remaining(items, context))
        left = sum(1 for _ in work.remaining(items, context))
        endings = _answer(prepared, work, work.remaining(items, context), left) if left else Counter[str]()
    for reason in ("length", "loop", "context"):
        if endings[reason]:
            note(f"{endings[reason]} answers were cut off: {ENDINGS[reason]}")
    errors = endings["error"]
    say(f"{left - errors} answered | {len(items) - left} done before | {errors} failed | seed {work.seed}")
    if errors:
        raise typer.Exit(FAILED)


def _samples_up_to(limit: int, items: Iterator[Item]) -> int:
    count = 0
    for item in islice(items, limit):
        try:
            count += sample_count(item.fields)
        except BadInput:  # it is reported in its own turn
            count += 1
    return min(count, limit)


def _answer(prepared: Prepared, work: Work, items: Iterator[Item], count: int) -> Counter[str]:
    """Write a record for each item. Return how many replies ended for each reason, and how many items failed."""
    endings = Counter[str]()
    with (
        progress_bar("answering", count, "item", delay=0) as bar,
        closing(Answering(prepared, work, items)) as answers,
        prepared.interruptible(),
    ):
        for answer in answers:
            if answer.error:
                work.write_error(answer.item, answer.error)
                endings["error"] += 1
                with bar.external_write_mode():
                    say(f"error: line {answer.item.line}: {answer.error}")
            else:
                work.write_answer(answer.item, answer.replies)
                endings.update(reply["stop_reason"] for reply in answer.replies)
            bar.update()
    return endings
