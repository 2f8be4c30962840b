"""`longdraft resume`: goes on with a saved run."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from longdraft.cli.commands.run import see_through
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import DeviceFlags, DraftFlags, MemoryFlags, ModelFlags, OutputFlags, StrictFlags
from longdraft.cli.flags.load import EngineFlags
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.saving import RUN_SNAPSHOTS, RecoveryFlags
from longdraft.cli.terminal.messages import note, say
from longdraft.cli.terminal.printer import Reply
from longdraft.cli.terminal.tables import counted
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.doctor.card_check import CardFailed
from longdraft.runtime.llm_engine import Prepared
from longdraft.runtime.planning.planner import PlanRequest, make_plan
from longdraft.runtime.storage.run_file import RecordedPlacement, RunFile
from longdraft.runtime.storage.saved_runs import check_model, compared, make_header, merged_flags
from longdraft.runtime.worker.job import Job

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
    with joined(rank_flags, given) as ranks, closing(_opened(own)) as record:
        header, request = record.header, record.header.request
        flags = merged_flags(header, given, typed)
        request = replace(request, max_tokens=_limit(own.predict if "predict" in typed else None, record))
        done, parsing = tuple(record.tokens[: request.max_tokens]), ParseSettings.restored(header.reading)
        with Prepared(flags, recovery.recovers, ranks=ranks) as prepared:
            check_model(record, prepared)
            request.check(prepared.longest, len(done))
            plan_request = _plan_request(
                prepared, len(request.prompt) + len(done) + 1, None if typed & _PLACING else header.placement
            )
            prepared.settle(plan_request, request.sampling.seed)
            now = make_header(prepared, request, parsing, header.batch)
            reply = Reply(request, parsing, prepared, output, typed.settings.origins(omit_command_line=True))
            job = Job(request, prepared.drafts.drafting, done)
            if _is_preview(own, record):
                whole = counted(len(record.tokens), "token")
                note(f"-n shows {len(done):,} of the {whole} in {own.path}, which stays as it is")
                say(reply.summary(reply.take(map(record.with_logprobs, prepared.events(job)))))
                return
            record.go_on(compared(now, header))
            see_through(prepared, job, reply, strictness, record)


def _is_preview(own: ResumeFlags, record: RunFile) -> bool:
    return 0 <= own.predict <= len(record.tokens)


def _opened(own: ResumeFlags) -> RunFile:
    """A preview writes nothing, so it also works on a read-only disk."""
    if own.predict >= 0:
        record = RunFile.open(own.path, is_read_only=True)
        if _is_preview(own, record):
            return record
        record.close()
    return RunFile.open(own.path)


def _limit(typed: int | None, record: RunFile) -> int | None:
    """A recorded limit never hides tokens that the file holds."""
    if typed is not None:
        return typed if typed >= 0 else None
    recorded = record.header.request.max_tokens
    return None if recorded is None else max(recorded, len(record.tokens))


def _plan_request(prepared: Prepared, length: int, recorded: RecordedPlacement | None) -> PlanRequest:
    """Layers stay where they were, if this machine allows."""
    try:
        plan_request = prepared.plan_request(length, RUN_SNAPSHOTS)
    except BadInput as error:
        if not recorded or isinstance(error, CardFailed):
            raise
        flags = prepared.flags
        devices = DeviceFlags(threads=flags.devices.threads, disable_graphs=flags.devices.disable_graphs)
        prepared.use_flags(flags._replace(devices=devices, draft=replace(flags.draft, draft_devices=None)))
        plan_request = prepared.plan_request(length, RUN_SNAPSHOTS)
    if not recorded or (prepared.ranks and recorded.offloaded < len(prepared.target.units)):
        return plan_request
    split = replace(plan_request.target, offloaded=recorded.offloaded, hosted=frozenset(recorded.experts_on_cpu))
    if any(recorded.shares) and len(recorded.shares) == len(split.devices):
        split = replace(split, shares=tuple(recorded.shares))
    pinned = replace(plan_request, target=split)
    return pinned if make_plan(pinned).fits() else plan_request
