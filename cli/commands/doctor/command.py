"""Reads the doctor's flags, sets up the run as given, and prints what was found."""

import json
import shlex
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from longdraft.cli.commands.doctor.report import as_text
from longdraft.cli.commands.doctor.report_file import check_destination, write_report
from longdraft.cli.commands.verify import in_words, verified
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.departures import departures
from longdraft.cli.flags.fields import changed_flags, flag
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    PromptFlags,
    SamplingFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.prompt import read_question
from longdraft.cli.flags.request import FlagRequests
from longdraft.cli.flags.saving import CacheFlags, RecoveryFlags, SaveFlags, merged_flags
from longdraft.cli.terminal.messages import FAILED, note, say, write
from longdraft.gguf_loader.checksums import forget_verdicts
from longdraft.runtime.bench.prompts import PROMPTS
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.config.cache_choice import CACHE_FLAGS
from longdraft.runtime.doctor.examination import Examination
from longdraft.runtime.doctor.findings import Findings
from longdraft.runtime.doctor.machine import check_machine, describe_devices, note_failed_checks, time_devices, versions
from longdraft.runtime.doctor.trials import Trial
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.llm_engine import RUN_SNAPSHOTS, LLMEngine, Workload
from longdraft.runtime.options import SEEDS
from longdraft.runtime.runs.saving import with_limit
from longdraft.runtime.runs.verifying import OtherArithmetic, Verifier
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.text_files import read_text
from longdraft.runtime.wording import defused
from longdraft.runtime.worker.job import Job

_TOKENS = 512
_BUILT_IN_PROMPT = PROMPTS["prose"]
_PRIVATE = ["-p", "-sys", "-r", "-j", "--chat-template", "--chat-template-kwargs"]
_PRIVATE += ["--reasoning-budget-message", "--reasoning-extend"]


@dataclass(frozen=True)
class DoctorFlags:
    saved: Annotated[
        Path | None,
        typer.Argument(
            help="A run that --save wrote, to check in place of -m and a prompt.", metavar="[RUN]", show_default=False
        ),
    ] = None
    repeat: Annotated[
        int, flag("--repeat", "Test each setting with this many seeds, to catch a rare fault.", min=1, max=10_000)
    ] = 1
    patience: Annotated[
        int, flag("--timeout", "Count a run as hung after this many seconds without progress.", min=1)
    ] = 600
    shows_prompt: Annotated[
        bool, flag("--include-prompt", "Include the prompt and excerpts of the reply in --json.")
    ] = False
    report: Annotated[
        Path | None,
        flag("--report", "Write the versions, the kernel checks and a short benchmark to a file.", value="FILE"),
    ] = None


@with_flag_groups
def doctor(
    own: DoctorFlags,
    source: ModelFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    draft: DraftFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    saving: SaveFlags,
    cache: CacheFlags,
    recovery: RecoveryFlags,
    output: OutputFlags,
    logprobs: LogprobFlags,
    config: ConfigFlags,
    typed: Typed,
) -> None:
    """Find the setting that makes a run crash, hang or change its text. With no model, check this machine."""
    if own.report:
        check_destination(own.report)
    forget_verdicts()
    findings, flags = Findings(versions()), EngineFlags(source, draft, memory, devices)
    is_private = (output.json or output.jsonl) and not own.shows_prompt
    line = changed_flags(*flags, prompt, stop, sampling, saving, cache, recovery, logprobs) | {"-hft": None}
    line |= {name: "..." for name in _PRIVATE if name in line and is_private}
    if own.saved:
        if (prompt, sampling, cache) != (PromptFlags(), SamplingFlags(), CacheFlags()) or replace(
            stop, predict=-1
        ) != StopFlags():
            note("a saved run has its own prompt, sampling and stop rules, so the flags for those have no effect")
        engine, given = _from_saved(findings, own, flags, typed, stop.predict if "predict" in typed else _TOKENS)
        _examine(findings, own, engine, given, None, ["resume", str(own.saved)], changed_flags(*flags) | {"-hft": None})
    elif source.model or source.hf_repo or devices.list_devices:
        limited = stop if "predict" in typed else replace(stop, predict=_TOKENS)
        with engine_for(flags, recovers=False, patience=own.patience, checks_cards=False) as engine:
            question, is_built_in = _question(prompt)
            given, own_template = _from_flags(engine, question, prompt, limited, sampling, cache, typed)
        findings.departures = departures(engine, given.job.request.sampling, prompt, typed)
        if is_built_in:
            line["-p"] = _BUILT_IN_PROMPT  # so that the command in the report repeats this run
        _examine(findings, own, engine, given, own_template, ["run"], line)
    elif line.keys() - {"--backend", "-dev", "-t", "-hft"}:
        note("with no model, only --backend, -dev and -t have an effect")
    threads = devices.threads if devices.threads > 0 else None
    if own.report or not findings.model:
        checked = check_machine(findings, devices.backend, devices.devices, threads, own.patience)
    if is_private and findings.first_difference:
        findings.first_difference |= dict.fromkeys(("before", "plain", "given"))
    write((json.dumps(findings.fields()) if output.json or output.jsonl else defused(as_text(findings))) + "\n")
    if own.report:
        given_names = [*line.values(), own.saved, findings.model and findings.model["file"]]
        write_report(own.report, findings, time_devices(checked, threads, own.patience), given_names)
        say(f"the report is in {own.report}")
    if findings.faults:
        raise typer.Exit(FAILED)


def _question(prompt: PromptFlags) -> tuple[ChatInput, bool]:
    """Return what the model is asked, and whether that is the built-in prompt."""
    question = read_question(prompt)
    if prompt.prompt is not None or prompt.file or prompt.messages:
        return question, False
    piped = "" if sys.stdin.isatty() else read_text("-f", None)
    if not piped:
        note(f'no prompt was given with -p or -f, so doctor uses its built-in prompt: "{_BUILT_IN_PROMPT}"')
    question.messages.append({"role": "user", "content": piped or _BUILT_IN_PROMPT})
    return question, not piped


def _from_flags(
    engine: LLMEngine,
    question: ChatInput,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    cache: CacheFlags,
    typed: Typed,
) -> tuple[Trial, Trial | None]:
    kept, other = cache.resolved(), None
    requests = FlagRequests(engine, prompt, given=question, typed=typed)
    sampling = requests.with_seed(sampling)
    request, parsing = requests.build(question, stop, sampling)
    engine.plan_memory(Workload(len(request.prompt) + 1, snapshots=RUN_SNAPSHOTS if kept else 0), sampling.seed)
    request = request.shifting_at(engine.context)
    job = Job(request, engine.drafts.drafting, prompt_cache=replace(kept, writes=False) if kept else None)
    original = FlagRequests(engine, replace(prompt, template=None, template_file=None))
    if question.tools and (prompt.template or prompt.template_file) and "tools" in original.builder.templates:
        asked, name = original.build(question, stop, sampling), "the file's own template"
        changes = dict.fromkeys(("--chat-template", "--chat-template-file"))
        other = Trial(name, engine.setup, Job(asked[0].shifting_at(engine.context)), asked[1], name, changes)
    return Trial("as given", engine.setup, job, parsing), other


def _from_saved(
    findings: Findings, own: DoctorFlags, flags: EngineFlags, typed: Typed, limit: int
) -> tuple[LLMEngine, Trial]:
    assert own.saved
    record = RunRecord.read(own.saved)
    header, request = record.header, with_limit(record, limit)
    flags = merged_flags(header, flags, typed)
    with engine_for(flags, recovers=False, patience=own.patience, checks_cards=False) as engine:
        verifier = Verifier(engine, record)
        engine.plan_memory(Workload(max(verifier.context, len(request.prompt) + 1)), request.seed)
        _verify(findings, engine, verifier)
    findings.departures = departures(engine, request.segments[-1].sampling, PromptFlags(), typed)
    job = Job(request, engine.drafts.drafting)
    return engine, Trial("as given", engine.setup, job, ParseSettings.restored(header.reading))


def _verify(findings: Findings, engine: LLMEngine, verifier: Verifier) -> None:
    """If the worker fails here, the trials will find the cause."""
    try:
        found = verified(engine, verifier)
    except (OtherArithmetic, RunFailure) as error:
        findings.warn("The run's tokens were not verified.", f"The run's tokens were not verified. {error}")
        return
    findings.verification = asdict(found)
    if found.first_difference is not None:
        findings.add_fault(f"The run differs at token {found.first_difference}.", in_words(engine, found))


def _examine(
    findings: Findings,
    own: DoctorFlags,
    engine: LLMEngine,
    given: Trial,
    own_template: Trial | None,
    start: list[str],
    line: dict[str, Any],
) -> None:
    from longdraft.runtime.doctor.numbers import compare_numbers  # it imports torch

    def command(changes: dict[str, Any]) -> str:
        words = ["longdraft", *start]
        for name, value in (line | changes).items():
            for each in value if isinstance(value, list) else [value] * (value is not None):
                words += [name] if each is True else [name, str(each)]
        return shlex.join(words)

    request, file = given.job.request, engine.target.file
    seeds = [(request.sampling.seed + index) % SEEDS for index in range(own.repeat)]
    findings.model = {"file": file.path.name, "architecture": file.architecture, "identity": engine.identity}
    findings.model |= {"command": command({}), "seeds": seeds, "prompt_length": len(request.prompt)}
    findings.model |= {"prompt_tokens": request.prompt} if own.shows_prompt else {}
    describe_devices(findings, [use.device for use in given.setup.plan.uses])
    if not own.report:  # With --report, `check_machine` adds the failed checks.
        note_failed_checks(findings, [use.device for use in given.setup.plan.uses if use.device.capability])
    if given.job.prompt_cache and not given.job.prompt_cache.path.exists():
        missing = f"{given.job.prompt_cache.path} does not exist"
        findings.warn(f"{missing}, so it was not tried.", f"The prompt cache {missing}, so it was not tested.")
    plain = Examination(findings, seeds, own.patience, engine.tokenizer.piece, command).examine(given, own_template)
    if not plain.faulty:
        compare_numbers(findings, plain.trial, plain.runs[0].tokens, own.patience)
    if {"back end", "cache type"} & {*findings.at_fault}:
        mended = "back end" not in findings.at_fault and findings.at_fault == ["cache type"]
        findings.clean_command = command(dict.fromkeys(CACHE_FLAGS)) if mended else None
