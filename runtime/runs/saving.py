"""Begins a run file for an engine's request, and goes on with one."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.identity import changed_note
from longdraft.gguf_loader.progress import note, note_once
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.config.names import recorded_flags
from longdraft.runtime.config.options import DraftOptions
from longdraft.runtime.generation.events import Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.request import Request
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.runs.reading import TokenTexts
from longdraft.runtime.storage.arithmetic import release_number
from longdraft.runtime.storage.fingerprint import Fingerprint
from longdraft.runtime.storage.provenance import Provenance
from longdraft.runtime.storage.run_file import RunFile, resume_command
from longdraft.runtime.storage.run_header import Header, RecordedPlacement
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.worker.job import Job


def flags_of(engine: LLMEngine, draft: DraftOptions | None = None) -> dict[str, Any]:
    """The flags that load the same files again, with no download. `draft` replaces the engine's own draft options."""
    options, drafter = engine.options, engine.drafts.model
    draft = draft or options.draft
    if drafter and drafter.file is not engine.target.file:
        draft = replace(draft, path=drafter.file.path)
    return recorded_flags(replace(options, source=replace(options.source, path=engine.target.file.path), draft=draft))


def make_header(
    engine: LLMEngine, request: Request, parsing: ParseSettings, batch: dict[str, Any] | None = None
) -> Header:
    placed, offered = engine.setup.plan.target, engine.offered
    units = {stage.device: len(stage.units) for stage in placed.stages}
    # Different cards get their shares by free memory, unless the shares are pinned.
    are_cards = len({device for device in offered if device.backend == "cuda"}) == len(offered)
    shares = [units.get(device, 0) for device in offered] if are_cards else []
    provenance = Provenance.of(placed)
    return Header(
        model=provenance.model,
        arithmetic=provenance.arithmetic,
        placement=RecordedPlacement(provenance.devices, placed.offloaded, shares, sorted(placed.hosted)),
        flags=flags_of(engine),
        request=request,
        reading=parsing.stored(),
        batch=batch,
        triton=provenance.triton,
        stamp=engine.stamp,
        release=release_number(),
        reported_provenance=engine.provenance,
    )


def recording(job: Job, collector: ReplyCollector, run_file: RunFile) -> Job:
    """Have the collector write the reply to the file. Return the job that keeps its state beside that."""
    collector.on_event = partial(run_file.append, collector.piece)
    return replace(job, state=run_file.state_path)


def parsing_of(engine: LLMEngine, header: Header) -> ParseSettings:
    """A file of version 1 does not say how its template closes a thought, so the model's own template does."""
    reading = header.reading
    if "before_closing" not in reading and (prompter := engine.builder().prompter):
        reading = reading | {"before_closing": prompter.plain.before_thought_closing}
    return ParseSettings.restored(reading)


def with_limit(record: RunRecord, max_tokens: int | None) -> Request:
    """A negative limit is none. The recorded one never hides tokens that the file holds."""
    request = record.header.request
    if max_tokens is not None:
        return replace(request, max_tokens=max_tokens if max_tokens >= 0 else None)
    if request.max_tokens is None:
        return request
    return replace(request, max_tokens=max(request.max_tokens, len(record.tokens)))


def continuing(engine: LLMEngine, request: Request, parsing: ParseSettings, tokens: list[Token]) -> Job:
    """The job that goes on from these tokens."""
    done = tuple(tokens[: request.max_tokens])
    request.check(engine.longest, len(done))
    # The worker cannot tell that a reply has ended at a stop string, and would prefill it for nothing.
    has_stops = bool(request.segments[-1].answer_stops)
    has_stopped = has_stops and collected(engine, request, parsing, done).stop_string is not None
    return Job(request, engine.drafts.drafting, done, has_stopped)


def collected(engine: LLMEngine, request: Request, parsing: ParseSettings, tokens: Iterable[Token]) -> ReplyCollector:
    """A collector that has taken these tokens."""
    collector = ReplyCollector(request, parsing, engine.tokenizer.piece)
    for token in map(TokenTexts(request, engine.tokenizer.piece).with_text, tokens):
        collector.take(token)
    return collector


def check_run(engine: LLMEngine, record: RunRecord) -> None:
    if record.damage:
        note(record.damage)
    check_model(engine, record)
    check_ids(engine, record, record.ids)


def check_model(engine: LLMEngine, record: RunRecord) -> None:
    header, path = record.header, engine.target.file.path
    earlier = Fingerprint.of(header)
    difference = Fingerprint.of(replace(header, model=engine.identity, flags=flags_of(engine))).difference(earlier)
    if difference == "cache":
        raise BadInput(f"The run was made with {earlier.cache}. Another cache type would change its text.")
    if difference == "model":
        recorded = header.flags.get("--lora-scaled")
        if recorded or engine.options.source.adapters:
            raise BadInput(
                f"{record.path} was made with another model than {path}, or with other adapters or scales. "
                f"It had {f'--lora-scaled {recorded}' if recorded else 'no adapter'}."
            )
        raise BadInput(
            f"{record.path} was made with another model than {path}, or with other RoPE or metadata settings. "
            f"Its model was {model_name(header)}. Name that model with -m."
        )


def model_name(header: Header) -> str:
    return f"{Path(str(header.flags.get('-m'))).name}, with the identity {header.model}"


def check_ids(engine: LLMEngine, record: RunRecord, reply: list[int]) -> None:
    """Refuse a token id outside the vocabulary, in the run's request or in `reply`."""
    request = record.header.request
    ids = [*request.prompt, *reply]
    for segment in request.segments:
        ids += [*segment.inserted, *segment.sampling.banned, *dict(segment.sampling.biases)]
        for budget in filter(None, (segment.budget, segment.answer_now)):
            ids += [*budget.message, *budget.extension, budget.closing]
    if not all(0 <= token < engine.target.architecture.vocabulary for token in ids):
        raise BadInput(f"{record.path} is damaged: it holds a token id that the model does not have.")


def note_other_numbers(earlier: Header, now: Header) -> None:
    """Say so if the logits may not be the same bits as before."""
    if cause := now.provenance.difference(earlier.provenance):
        note_once(f"the run was made with another {cause}: its text so far is kept, but the rest may differ")
    if earlier.stamp not in (None, now.stamp):
        note_once(changed_note("since the run was saved, the model's file"))


def record_resume(run_file: RunFile, now: Header) -> None:
    note_other_numbers(run_file.record.header, now)
    run_file.go_on(now)


def resume_hint(engine: LLMEngine, path: Path, more_flags: str = "") -> str:
    command = resume_command(path) + more_flags
    return f"{command} --distributed (under torchrun, on each host)" if engine.ranks else command
