"""`longdraft fork`: a new run that keeps the first tokens of a saved one."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from longdraft.cli.commands.one_reply import print_reply
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    SamplingFlags,
    StopFlags,
    StrictFlags,
)
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.request import typed_fields
from longdraft.cli.flags.saved_run import RunArgument, plan_saved_run
from longdraft.cli.flags.saving import RecoveryFlags, merged_flags
from longdraft.cli.terminal.printer import ReplyPrinter
from longdraft.runtime.runs.forking import Changes, Fork, check_index
from longdraft.runtime.storage.run_file import refuse_existing
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.text_files import typed_text


@dataclass(frozen=True)
class ForkFlags:
    path: RunArgument
    at: Annotated[int, flag("--at", "Keep this many tokens of the reply.", show_default=False)]
    save: Annotated[Path, flag("--save", "The new run file.", value="NEW", show_default=False)]
    insert: Annotated[str, flag("--insert", r"Put this text there. Escapes such as \n are expanded.", value="TEXT")] = (
        ""
    )
    answer_now: Annotated[bool, flag("--answer-now", "Close the thought there, and answer.")] = False


@with_flag_groups
def fork(
    own: ForkFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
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
    """Keep the first tokens of a saved run, and go on in a new file. A flag that is not given stays as it was."""
    given = EngineFlags(source, draft, memory, devices)
    inserted = typed_text("--insert", own.insert, escapes=True)
    changes = Changes(typed_fields(stop, sampling, typed), inserted, own.answer_now)
    with ExitStack() as held:
        ranks = held.enter_context(joined(rank_flags, given))
        record = RunRecord.read(own.path)
        check_index(record, own.at)
        refuse_existing(own.save)
        header = record.header
        engine = held.enter_context(engine_for(merged_flags(header, given, typed), recovery.recovers, ranks=ranks))
        forked = Fork(engine, record, own.at, changes)
        plan_saved_run(engine, header, forked.segment, forked.shortest_context, typed)
        job = forked.job_beside_original()
        run_file = held.enter_context(closing(forked.create_file(own.save, job.request)))
        printer = ReplyPrinter(engine.collector(job.request, forked.parsing), output, {})
        print_reply(engine, job, printer, strictness, run_file)
