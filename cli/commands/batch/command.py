"""Reads the flags of a batch, and reports its progress."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm import tqdm

from longdraft.cli.commands.batch.experiments import ExperimentFlags, accuracy_table, plot_accuracy
from longdraft.cli.commands.batch.flags import RayFlags
from longdraft.cli.commands.batch.progress import BatchProgress
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.departures import departures
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    PromptFlags,
    SampleFlags,
    SamplingFlags,
    SlotFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.prompt import read_question
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.request import FlagRequests
from longdraft.cli.flags.saving import CacheFlags, RecoveryFlags
from longdraft.cli.process import on_ctrl_c
from longdraft.cli.terminal.messages import FAILED, note, say, write
from longdraft.cli.terminal.printer import ENDINGS
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.sizes import MAX_SLOTS
from longdraft.runtime.batch.batch_run import BatchRun
from longdraft.runtime.batch.feeder import Answer, SlotFeeder
from longdraft.runtime.batch.items import Item, Items
from longdraft.runtime.batch.ray.replica import Assignment
from longdraft.runtime.batch.ray.starting import Cluster, started
from longdraft.runtime.batch.results import Results
from longdraft.runtime.batch.samples import Defaults
from longdraft.runtime.batch.scores import Scores
from longdraft.runtime.llm_engine import TURN_SNAPSHOTS, Workload
from longdraft.runtime.requests.fields import names_for_errors, with_fields
from longdraft.runtime.text_files import STANDARD_STREAM
from longdraft.runtime.wording import defused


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
    experiment: ExperimentFlags,
    sample_flags: SampleFlags,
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
    typed: Typed,
) -> None:
    """Answer many prompts with one load. The flags are the defaults of each line."""
    if prompt.prompt is not None or prompt.file:
        raise BadInput(f"A batch takes its prompts from {own.items}. For text that they all share, use -sys or -sysf.")
    ray.check()
    experiment.check()
    sweep, sample_fields = experiment.sweep(typed), sample_flags.fields()
    if experiment.extend and own.out == STANDARD_STREAM:
        raise BadInput("--extend goes on with the results in a file, so -o must name one.")
    if ray.ray_address and rank_flags.distributed:
        raise BadInput("--ray gives each replica the whole model, and --distributed splits one. Use one of them.")
    if ray.ray_address and cache.prompt_cache:
        note("--prompt-cache has no effect with --ray: each replica reads a shared prefix once")
    flags = EngineFlags(source, draft, memory, devices)
    with ExitStack() as held:
        ranks = held.enter_context(joined(rank_flags, flags))
        items = held.enter_context(closing(Items(own.items, sweep, experiment.columns())))
        shared = read_question(prompt)
        engine = held.enter_context(
            engine_for(flags, recovery.recovers, ranks=ranks, must_fit_here=not ray.ray_address)
        )
        requests = FlagRequests(engine, prompt, logprobs.logprobs, shared, typed)
        options = with_fields(requests.options(stop, sampling), sample_fields)
        for point in sweep:  # this refuses a bad value before any item does
            requests.builder.sampling(with_fields(options, point.fields), names_for_errors())
        engine.departures = departures(engine, requests.sampling(sampling, stop), prompt, typed)
        defaults = Defaults(shared, options, requests.template)
        scores = held.enter_context(closing(Scores(items, experiment.expect))) if experiment.expect else None
        results = None
        if own.out != STANDARD_STREAM:
            results = held.enter_context(closing(Results(own.out, experiment.extend)))
        run = BatchRun(engine, defaults, results or partial(_print_record, scores), cache.resolved())
        held.callback(run.sync)
        run.check_earlier_work(items)
        samples = _samples_up_to(MAX_SLOTS, run.remaining(items, engine.longest), options.samples)
        local, workload = None, Workload(snapshots=TURN_SNAPSHOTS, slots=slots.wanted, most_slots=samples)
        if not samples:
            left, answers = run.reopen(()), iter(list[Answer]())
        elif ray.ray_address:
            assignment = Assignment.of(engine, workload, run.defaults, saves=results is not None)
            cluster = Cluster(ray.ray_address, ray.replicas, ray.replica_gpus, ray.allows_mixing)
            driver = held.enter_context(started(cluster, assignment, samples if samples < MAX_SLOTS else None))
            held.enter_context(on_ctrl_c(driver.interrupt))
            left = run.reopen(run.remaining(items, driver.context()))
            answers = driver.answers(run.remaining(items, driver.context()), run.sync_if_due, run.unfinished)
        else:
            engine.plan_memory(replace(workload, on_disk="prompts" if results else None), run.seed)
            engine.load()
            left = run.reopen(run.remaining(items, engine.context))
            next_item = partial(next, run.remaining(items, engine.context), None)
            local = held.enter_context(closing(SlotFeeder(engine, run.samples, next_item)))
            answers = local.in_order()
            held.enter_context(on_ctrl_c(engine.executor.interrupt))
        progress = held.enter_context(closing(BatchProgress(left)))
        if local:
            local.on_tokens = partial(_after_step, run, progress)
        endings = _write_all(run, answers, progress)
        progress.close()
        if results:
            results.drop_outdated()
        if scores:
            _report_accuracy(scores, results, experiment.plot, engine.target.file.path.name)
    for reason in ("length", "loop", "context"):
        if endings[reason]:
            how_many = "1 answer was" if endings[reason] == 1 else f"{endings[reason]} answers were"
            note(f"{how_many} cut off: {ENDINGS[reason]}")
    errors = endings["error"]
    date = f" | date {run.date}" if run.date else ""
    say(f"{left - errors} answered | {len(items) - left} done before | {errors} failed | seed {run.seed}{date}")
    if errors:
        raise typer.Exit(FAILED)


def _report_accuracy(scores: Scores, results: Results | None, plot: Path | None, title: str) -> None:
    """The results of earlier commands count too. Without a file of results, standard output holds those."""
    for record in results.answers() if results else ():
        scores.add(record)
    if not scores.points:
        note("--expect found no result to score; results in OpenAI's format are left out")
        return
    if results:
        write(defused(accuracy_table(scores.points)) + "\n")
    else:
        say(accuracy_table(scores.points))
    if plot:
        plot_accuracy(scores.points, title, plot)


def _print_record(scores: Scores | None, record: dict[str, Any]) -> None:
    if scores:
        scores.add(record)
    with tqdm.external_write_mode(sys.stdout, nolock=True):  # a progress bar is drawn again below the line
        write(json.dumps(record) + "\n")


def _after_step(run: BatchRun, progress: BatchProgress, tokens: int) -> None:
    progress.count_tokens(tokens)
    run.sync_if_due()


def _samples_up_to(limit: int, items: Iterator[Item], default: int) -> int:
    count = 0
    for item in islice(items, limit):
        samples = item.fields.get("n", default)
        count += max(samples, 1) if type(samples) is int else 1  # a bad value is reported in its own turn
    return min(count, limit)


def _write_all(run: BatchRun, answers: Iterator[Answer], progress: BatchProgress) -> Counter[str]:
    """Return how many replies ended for each reason, and how many items failed."""
    endings = Counter[str]()
    for answer in answers:
        run.write(answer)
        if answer.error:
            endings["error"] += 1
            say(f"error: line {answer.item.line}: {answer.error}")
        else:
            endings.update(reply["stop_reason"] for reply in answer.replies)
        progress.count_answer(answer)
    return endings
