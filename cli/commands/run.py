"""`longdraft run`: one reply to one prompt."""

from contextlib import ExitStack, closing
from dataclasses import replace

import typer

from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    InputFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    PromptFlags,
    SamplingFlags,
    StopFlags,
    StrictFlags,
)
from longdraft.cli.flags.load import EngineFlags, draft_options, engine_for, obey_list_devices
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.prompt import read_question, user_message
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.request import FlagRequests
from longdraft.cli.flags.saving import CacheFlags, RecoveryFlags, SaveFlags
from longdraft.cli.process import on_ctrl_c
from longdraft.cli.terminal.messages import FAILED, INTERRUPTED, note, say
from longdraft.cli.terminal.printer import ReplyPrinter
from longdraft.runtime.chat.sandbox import sandbox
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.llm_engine import RUN_SNAPSHOTS, LLMEngine, Workload
from longdraft.runtime.saved_runs import make_header, rescue, resume_hint
from longdraft.runtime.storage.run_file import RunFile, refuse_existing
from longdraft.runtime.worker.job import Job


@with_flag_groups
def run(
    source: ModelFlags,
    given: InputFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    draft: DraftFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    rank_flags: RankFlags,
    saving: SaveFlags,
    cache: CacheFlags,
    recovery: RecoveryFlags,
    output: OutputFlags,
    strictness: StrictFlags,
    logprobs: LogprobFlags,
    config: ConfigFlags,
    typed: Typed,
) -> None:
    """Write one reply to a prompt. Piped input goes before the prompt."""
    obey_list_devices(devices)  # before standard input is read
    draft_options(draft)  # these refuse what they can before a download
    flags = EngineFlags(source, draft, memory, devices)
    with ExitStack() as held:
        ranks = held.enter_context(joined(rank_flags, flags))
        question, prompt_cache = read_question(prompt, user_message(prompt, given)), cache.resolved()
        if saving.save:
            refuse_existing(saving.save)
        engine = held.enter_context(engine_for(flags, recovery.recovers, ranks=ranks))
        requests = FlagRequests(engine, prompt, logprobs.shown_in(output), question, typed)
        request, parsing = requests.build(question, stop, sampling)
        if strictness.strict and request.schema is None:
            note("--strict has no effect without a JSON schema")
        sandbox.close()  # a run can take hours, and has only this one prompt
        snapshots = RUN_SNAPSHOTS if saving.save or prompt_cache else 0
        engine.plan_memory(Workload(len(request.prompt) + 1, snapshots=snapshots), request.sampling.seed)
        job = Job(request, engine.drafts.drafting, prompt_cache=prompt_cache)
        printer = ReplyPrinter(
            engine.collector(request, parsing), output, typed.settings.origins(omit_command_line=True)
        )
        if saving.save:
            with closing(RunFile.create(saving.save, make_header(engine, request, parsing))) as run_file:
                print_reply(engine, job, printer, strictness, run_file)
            return
        try:
            print_reply(engine, job, printer, strictness)
        except RunFailure:
            if printer.collector.tokens:
                rescue(engine, request, parsing, printer.collector.tokens)
            raise


def print_reply(
    engine: LLMEngine, job: Job, printer: ReplyPrinter, strictness: StrictFlags, run_file: RunFile | None = None
) -> None:
    if (room := engine.context - len(job.request.prompt)) < (job.request.max_tokens or 0):
        note(f"the context has room for {room} tokens, fewer than -n; raise -c to get them all")
    if run_file:
        job, printer.collector.on_event = replace(job, state=run_file.state_path), run_file.append
    try:
        with on_ctrl_c(engine.executor.interrupt):
            finished = printer.take(engine.events(job, printer.collector))
        if run_file:
            run_file.sync()
    except (RunFailure, OSError, KeyboardInterrupt) as error:
        if run_file and not isinstance(error, BrokenPipeError):
            note(f"the run is saved; go on with: {resume_hint(engine, run_file.path)}")
        raise
    if run_file and finished.reason in job.resumable:
        limits = {
            "length": f" -n {max(2 * len(printer.collector.tokens), 1000)}",
            "context": f" -c {2 * engine.context}",
        }
        note(f"go on with: {resume_hint(engine, run_file.path, limits.get(finished.reason, ''))}")
    elif run_file:
        run_file.drop_state()
    say(printer.summary(finished))
    if finished.reason == "interrupt":
        raise typer.Exit(INTERRUPTED)
    if strictness.strict and printer.collector.schema_fault:
        raise typer.Exit(FAILED)
