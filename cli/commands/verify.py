"""`longdraft verify`: checks that a saved run's tokens are those that the model gives."""

import json
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from typing import Annotated

import typer

from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import DeviceFlags, DraftFlags, MemoryFlags, ModelFlags, OutputFlags
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.saved_run import RunArgument, plan_saved_run
from longdraft.cli.flags.saving import RecoveryFlags, merged_flags
from longdraft.cli.terminal.messages import FAILED, note, write
from longdraft.runtime.generation.events import Note, Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.options import MAX_LOGPROBS
from longdraft.runtime.progress_bars import progress_bar
from longdraft.runtime.runs.verifying import Verification, Verifier
from longdraft.runtime.storage.run_file import RunFile
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.wording import counted, defused


@dataclass(frozen=True)
class VerifyFlags:
    path: RunArgument
    logprobs: Annotated[
        int | None,
        flag(
            "--logprobs",
            "Write each token's log probability, and the K likeliest, into a sound run.",
            value="K",
            min=0,
            max=MAX_LOGPROBS,
        ),
    ] = None


@with_flag_groups
def verify(
    own: VerifyFlags,
    source: ModelFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    rank_flags: RankFlags,
    recovery: RecoveryFlags,
    output: OutputFlags,
    config: ConfigFlags,
    typed: Typed,
) -> None:
    """Check every token of a saved run against the model. Exit with code 1 if one differs."""
    given = EngineFlags(source, DraftFlags(["none"]), memory, devices)
    with ExitStack() as held:
        ranks = held.enter_context(joined(rank_flags, given))
        run_file = None if own.logprobs is None else held.enter_context(closing(RunFile.open(own.path)))
        record = run_file.record if run_file else RunRecord.read(own.path)
        flags = merged_flags(record.header, given, typed | {"spec_types", "draft_model"})  # The run is its own draft.
        engine = held.enter_context(engine_for(flags, recovery.recovers, ranks=ranks))
        verifier = Verifier(engine, record, own.logprobs)
        plan_saved_run(engine, record.header, record.header.request.segments[-1], verifier.context, typed)
        found = verified(engine, verifier)
        if run_file and found.first_difference is None:
            verifier.add_logprobs(run_file)
            note(f"{own.path} now has logprobs")
        write((json.dumps(asdict(found)) if output.json or output.jsonl else defused(in_words(engine, found))) + "\n")
    if found.first_difference is not None:
        raise typer.Exit(FAILED)


def verified(engine: LLMEngine, verifier: Verifier) -> Verification:
    job = verifier.job()
    with progress_bar("verifying", verifier.length, "token") as bar:
        for event in engine.events(job, verifier):
            verifier.take(event)
            bar.update(isinstance(event, Token))
            if isinstance(event, Note):
                note(event.text)
    return verifier.result()


def in_words(engine: LLMEngine, found: Verification) -> str:
    def named(token: int) -> str:
        if not 0 <= token < engine.target.architecture.vocabulary:
            return f"{token}, which is outside the vocabulary"
        return f"{token} ({engine.tokenizer.piece(token).decode(errors='replace')!r})"

    if found.first_difference is None:
        return f"The run is sound: the model gives its {counted(found.tokens, 'token')}."
    if found.recorded is None:
        recorded = "The file's line for it cannot be read"
    elif found.recorded == found.expected:
        recorded = "The file has another text for it"
    else:
        recorded = f"The file has {named(found.recorded)}"
    expected = "the reply ends before it" if found.expected is None else f"the model gives {named(found.expected)}"
    return f"The run differs at token {found.first_difference}. {recorded}, and {expected}."
