"""`longdraft resume`: goes on with a saved run."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from longdraft.cli.commands.one_reply import print_reply
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import DeviceFlags, DraftFlags, MemoryFlags, ModelFlags, OutputFlags, StrictFlags
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.saved_run import plan_saved_run
from longdraft.cli.flags.saving import RecoveryFlags, merged_flags
from longdraft.cli.terminal.messages import note, say
from longdraft.cli.terminal.printer import ReplyPrinter
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.runs.autosave import last_run
from longdraft.runtime.runs.forking import Fork
from longdraft.runtime.runs.saving import make_header, record_resume
from longdraft.runtime.storage.run_file import RunFile
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.wording import counted


@dataclass(frozen=True)
class ResumeFlags:
    path: Annotated[Path | None, typer.Argument(help="A file from --save.", metavar="[RUN]", show_default=False)] = None
    last: Annotated[bool, flag("--last", "Go on with the run that was last saved or interrupted.")] = False
    answer_now: Annotated[bool, flag("--answer-now", "Close the thought where the run stopped, and answer.")] = False
    predict: Annotated[
        int, flag("-n --predict --n-predict", "Tokens in the whole reply; -1 has no limit.", min=-2)
    ] = -1


@with_flag_groups
def resume(
    own: ResumeFlags,
    source: ModelFlags,
    draft: DraftFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    rank_flags: RankFlags,
    recovery: RecoveryFlags,
    output: OutputFlags,
    strictness: StrictFlags,
    config: ConfigFlags,
    typed: Typed,
) -> None:
    """Go on with a saved run, and print its whole reply. A flag that is not given stays as it was recorded."""
    if own.last == bool(own.path):
        raise BadInput("Name one run to go on with: its file, or --last.")
    path, given = own.path or last_run(), EngineFlags(source, draft, memory, devices)
    limit = own.predict if "predict" in typed else None
    with ExitStack() as held:
        ranks = held.enter_context(joined(rank_flags, given))
        # A preview writes nothing, so it also works on a read-only disk.
        if limit is not None and (record := RunRecord.read(path)).covers(limit):
            run_file = None
        else:
            run_file = held.enter_context(closing(RunFile.open(path)))
            record = run_file.record
        header = record.header
        engine = held.enter_context(engine_for(merged_flags(header, given, typed), recovery.recovers, ranks=ranks))
        fork = Fork.at_end(engine, record, limit, own.answer_now)
        plan_saved_run(engine, header, header.request.segments[-1], fork.shortest_context, typed)
        job = fork.job()
        origins = typed.settings.origins(omit_command_line=True)
        printer = ReplyPrinter(engine.collector(job.request, fork.parsing), output, origins)
        if not run_file:
            whole = counted(len(record.tokens), "token")
            note(f"-n shows {len(job.done):,} of the {whole} in {path}, which stays as it is")
            say(printer.summary(printer.take(engine.events(job, printer.collector))))
            return
        record_resume(run_file, make_header(engine, job.request, fork.parsing, header.batch))
        print_reply(engine, job, printer, strictness, run_file)
