"""`longdraft resume`: goes on with a saved run."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from longdraft.cli.commands.run import print_reply
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import DeviceFlags, DraftFlags, MemoryFlags, ModelFlags, OutputFlags, StrictFlags
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.saving import RecoveryFlags, merged_flags
from longdraft.cli.terminal.messages import note, say
from longdraft.cli.terminal.printer import ReplyPrinter
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.llm_engine import RUN_SNAPSHOTS, Workload
from longdraft.runtime.saved_runs import make_header, record_resume, resumed_job
from longdraft.runtime.storage.run_file import RunFile
from longdraft.runtime.wording import counted

_PLACING = {"backend", "devices", "split_mode", "main_gpu", "shares", "gpu_layers"}
_PLACING |= {"cpu_moe", "n_cpu_moe", "tensor_places"}


@dataclass(frozen=True)
class ResumeFlags:
    path: Annotated[Path, typer.Argument(help="A file from --save.", metavar="RUN", show_default=False)]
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
    given = EngineFlags(source, draft, memory, devices)
    limit = own.predict if "predict" in typed else None
    with joined(rank_flags, given) as ranks, closing(_opened(own.path, limit)) as run_file:
        header = run_file.header
        with engine_for(merged_flags(header, given, typed), recovery.recovers, ranks=ranks) as engine:
            job, parsing = resumed_job(engine, run_file, limit), ParseSettings.restored(header.reading)
            request, placement = job.request, None if typed & _PLACING else header.placement
            length = len(request.prompt) + len(job.done) + 1
            engine.plan_memory(Workload(length, snapshots=RUN_SNAPSHOTS, placement=placement), request.sampling.seed)
            origins = typed.settings.origins(omit_command_line=True)
            printer = ReplyPrinter(engine.collector(request, parsing), output, origins)
            if run_file.covers(limit):
                whole = counted(len(run_file.tokens), "token")
                note(f"-n shows {len(job.done):,} of the {whole} in {own.path}, which stays as it is")
                printer.collector.on_event = run_file.with_logprobs
                say(printer.summary(printer.take(engine.events(job, printer.collector))))
                return
            record_resume(run_file, make_header(engine, request, parsing, header.batch))
            print_reply(engine, job, printer, strictness, run_file)


def _opened(path: Path, limit: int | None) -> RunFile:
    """A preview writes nothing, so it also works on a read-only disk."""
    if limit is not None:
        run_file = RunFile.open(path, is_read_only=True)
        if run_file.covers(limit):
            return run_file
        run_file.close()
    return RunFile.open(path)
