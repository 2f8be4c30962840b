"""Reads the flags of a batch, and reports its progress."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from longdraft.cli.commands.batch.flags import RayFlags
from longdraft.cli.commands.batch.progress import BatchProgress
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
    SlotFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags
from longdraft.cli.flags.parsing import with_flag_groups
from longdraft.cli.flags.prompt import read_question
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.request import PromptFiles
from longdraft.cli.flags.saving import TURN_SNAPSHOTS, CacheFlags, RecoveryFlags
from longdraft.cli.terminal.messages import FAILED, note, say
from longdraft.cli.terminal.printer import ENDINGS
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.identity import tokenizer_identity
from longdraft.runtime.backends.sizes import MAX_SLOTS
from longdraft.runtime.batch.batch_run import Work
from longdraft.runtime.batch.feeder import Answer, Answering
from longdraft.runtime.batch.items import Item, Items
from longdraft.runtime.batch.ray.replica import Assignment
from longdraft.runtime.batch.ray.starting import started
from longdraft.runtime.batch.results import Results
from longdraft.runtime.batch.samples import Defaults
from longdraft.runtime.llm_engine import Prepared
from longdraft.runtime.requests.fields import sample_count
from longdraft.runtime.text_files import STANDARD_STREAM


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
    ray: RayFlags,
    rank_flags: RankFlags,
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
    config: ConfigFlags,
) -> None:
    """Answer many prompts with one load. The flags are the defaults of each line."""
    if prompt.prompt is not None or prompt.file:
        raise BadInput(f"A batch takes its prompts from {own.items}. For text that they all share, use -sys or -sysf.")
    ray.check()
    if ray.ray_address and rank_flags.distributed:
        raise BadInput("--ray gives each replica the whole model, and --distributed splits one. Use one of them.")
    if ray.ray_address and cache.prompt_cache:
        note("--prompt-cache has no effect with --ray: each replica reads a shared prefix once")
    flags = EngineFlags(source, draft, memory, devices)
    with ExitStack() as held:
        ranks = held.enter_context(joined(rank_flags, flags))
        items = held.enter_context(closing(Items(own.items)))
        shared = read_question(prompt)
        prepared = held.enter_context(Prepared(flags, recovery.recovers, ranks=ranks))
        files = PromptFiles.read(prompt, prepared.target.file)
        defaults = Defaults(shared, prompt, files, stop, sampling, logprobs.logprobs)
        results = None if own.out == STANDARD_STREAM else held.enter_context(closing(Results(own.out)))
        work = Work(prepared, defaults, results, cache.resolved())
        held.callback(work.sync)
        work.check_earlier_work(items)
        samples = _samples_up_to(MAX_SLOTS, work.remaining(items, prepared.longest))
        local = None
        if not samples:
            left, answers = work.reopen(()), iter(list[Answer]())
        elif ray.ray_address:
            file = prepared.target.file
            assignment = Assignment(
                flags=flags,
                folder=Path.cwd(),
                identity=prepared.identity,
                tokenizer_identity=tokenizer_identity(file),
                model_bytes=file.nbytes,
                defaults=work.defaults,
                slots=slots.wanted,
                most_slots=samples,
                recovers=recovery.recovers,
                saves=results is not None,
            )
            driver = held.enter_context(started(ray, assignment, samples if samples < MAX_SLOTS else None))
            left = work.reopen(work.remaining(items, driver.context()))
            answers = driver.answers(work.remaining(items, driver.context()), work.sync_if_due, work.unfinished)
        else:
            prepared.settle(prepared.plan_request(snapshots=TURN_SNAPSHOTS), work.seed, slots.wanted, samples)
            prepared.load()
            left = work.reopen(work.remaining(items, prepared.context))
            next_item = partial(next, work.remaining(items, prepared.context), None)
            local = held.enter_context(closing(Answering(prepared, work.samples, next_item)))
            answers = local.in_order()
            held.enter_context(prepared.interruptible())
        progress = held.enter_context(closing(BatchProgress(left)))
        if local:
            local.on_tokens = partial(_after_step, work, progress)
        endings = _write_all(work, answers, progress)
    for reason in ("length", "loop", "context"):
        if endings[reason]:
            how_many = "1 answer was" if endings[reason] == 1 else f"{endings[reason]} answers were"
            note(f"{how_many} cut off: {ENDINGS[reason]}")
    errors = endings["error"]
    date = f" | date {work.date}" if work.date else ""
    say(f"{left - errors} answered | {len(items) - left} done before | {errors} failed | seed {work.seed}{date}")
    if errors:
        raise typer.Exit(FAILED)


def _after_step(work: Work, progress: BatchProgress, tokens: int) -> None:
    progress.count_tokens(tokens)
    work.sync_if_due()


def _samples_up_to(limit: int, items: Iterator[Item]) -> int:
    count = 0
    for item in islice(items, limit):
        try:
            count += sample_count(item.fields)
        except BadInput:  # it is reported in its own turn
            count += 1
    return min(count, limit)


def _write_all(work: Work, answers: Iterator[Answer], progress: BatchProgress) -> Counter[str]:
    """Return how many replies ended for each reason, and how many items failed."""
    endings = Counter[str]()
    for answer in answers:
        work.write(answer)
        if answer.error:
            endings["error"] += 1
            say(f"error: line {answer.item.line}: {answer.error}")
        else:
            endings.update(reply["stop_reason"] for reply in answer.replies)
        progress.count_answer(answer)
    return endings
