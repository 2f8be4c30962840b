"""Prints the one reply of `run`, `resume` or `fork`, and says how to go on with a run that has stopped early."""

import shlex
from pathlib import Path

import typer

from longdraft.cli.flags.groups import StrictFlags
from longdraft.cli.process import on_ctrl_c
from longdraft.cli.terminal.messages import FAILED, INTERRUPTED, note, say
from longdraft.cli.terminal.printer import ReplyPrinter
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation.events import StopReason
from longdraft.runtime.generation.loop_guard import last_loop
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.options import SEEDS
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.runs.autosave import mark_as_last, rescue, save_stopped
from longdraft.runtime.runs.saving import recording, resume_hint
from longdraft.runtime.sampling import Sampling
from longdraft.runtime.storage.run_file import RunFile
from longdraft.runtime.worker.job import Job


def print_reply(
    engine: LLMEngine,
    job: Job,
    printer: ReplyPrinter,
    strictness: StrictFlags,
    run_file: RunFile | None = None,
    saves_stopped: bool = False,
) -> None:
    """With `saves_stopped`, a run that has no file gets one if it is interrupted or ends in a loop."""
    reply, request = printer.collector, job.request
    room = engine.context - request.context_needed(len(job.done)) + len(job.done)
    if room < (request.max_tokens or 0) and not request.segments[-1].shift:
        note(f"the context has room for {room} tokens, fewer than -n; raise -c to get them all")
    if run_file:
        job = recording(job, reply, run_file)
        mark_as_last(run_file.path)  # now, since a process that is killed could not
    try:
        with on_ctrl_c(engine.executor.interrupt):
            finished = printer.take(engine.events(job, reply))
        if run_file:
            run_file.sync()
    except (RunFailure, OSError, KeyboardInterrupt) as error:
        if run_file and not isinstance(error, BrokenPipeError):
            note(f"the run is saved; go on with: {resume_hint(engine, run_file.path)}")
        elif isinstance(error, RunFailure) and reply.tokens:
            mark_as_last(rescue(engine, reply.request, reply.parsing, reply.tokens))
        raise
    path = run_file.path if run_file else None
    if run_file and finished.reason not in job.resumable:
        run_file.drop_state()
    if not run_file and saves_stopped and finished.reason in ("interrupt", "loop"):
        mark_as_last(path := save_stopped(engine, reply.request, reply.parsing, reply.tokens))
    if path:
        _say_how_to_go_on(engine, reply, path, finished.reason, path.parent if run_file else Path())
    say(printer.summary(finished))
    if finished.reason == "interrupt":
        raise typer.Exit(INTERRUPTED)
    if strictness.strict and reply.schema_fault:
        raise typer.Exit(FAILED)


def _say_how_to_go_on(engine: LLMEngine, reply: ReplyCollector, path: Path, reason: StopReason, folder: Path) -> None:
    """A fork is to be saved in `folder`."""
    more_flags = {
        "interrupt": "",
        "length": f" -n {max(2 * len(reply.tokens), 1000)}",
        "context": f" -c {2 * engine.context}",
    }
    if reason in more_flags:
        note(f"go on with: {resume_hint(engine, path, more_flags[reason])}")
    elif reason == "loop":
        note(f"fork before the loop with: {_fork_command(reply, path, folder)}")


def _fork_command(reply: ReplyCollector, path: Path, folder: Path) -> str:
    """With the same settings, the fork would run into the same loop. So it has the next seed, and DRY."""
    passage, length = last_loop(reply.ids)
    start, sampling = len(reply.tokens) - length, reply.request.segments[-1].sampling
    new = folder / f"{path.stem}-at-{start}{path.suffix}"
    words = ["longdraft", "fork", path, "--at", start, "--save", new, "-s", (sampling.seed + 1) % SEEDS]
    words += ["--dry-multiplier", f"{max(2 * sampling.dry_multiplier, 0.8):g}"]
    if 2 * passage > min(sampling.dry_last_n, Sampling.dry_last_n):
        words += ["--dry-penalty-last-n", max(2 * passage, Sampling.dry_last_n, sampling.dry_last_n)]
    return shlex.join(map(str, words))
