"""Begins a run file for an engine's request, and goes on with one."""

import secrets
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.identity import changed_note
from longdraft.gguf_loader.progress import note, note_once
from longdraft.runtime.chat.transcript import ParseSettings, Transcript
from longdraft.runtime.config.cache_choice import recorded_cache
from longdraft.runtime.config.names import recorded_flags
from longdraft.runtime.config.options import DraftOptions
from longdraft.runtime.generation.events import Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.request import Request
from longdraft.runtime.storage.arithmetic import release_number
from longdraft.runtime.storage.fingerprint import Fingerprint
from longdraft.runtime.storage.provenance import Provenance
from longdraft.runtime.storage.run_file import Header, RecordedPlacement, RunFile, resume_command
from longdraft.runtime.text_stream import TextStream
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
    )


def resumed_job(engine: LLMEngine, run_file: RunFile, max_tokens: int | None) -> Job:
    """Refuse a run that this engine cannot go on with. Without `max_tokens`, the recorded limit holds."""
    _check_model(engine, run_file)
    request, saved = run_file.header.request, len(run_file.tokens)
    if max_tokens is not None:
        request = replace(request, max_tokens=max_tokens if max_tokens >= 0 else None)
    elif request.max_tokens is not None:  # a recorded limit never hides tokens that the file holds
        request = replace(request, max_tokens=max(request.max_tokens, saved))
    done = tuple(run_file.tokens[: request.max_tokens])
    request.check(engine.longest, len(done))
    has_stopped = reaches_a_stop(engine, request, ParseSettings.restored(run_file.header.reading), done)
    return Job(request, engine.drafts.drafting, done, has_stopped)


def reaches_a_stop(engine: LLMEngine, request: Request, parsing: ParseSettings, done: tuple[int, ...]) -> bool:
    """Whether a saved reply has ended at a stop string. The worker cannot tell, and would prefill it for nothing."""
    if not request.answer_stops:
        return False
    transcript, text = Transcript(parsing, request.answer_stops), TextStream(())
    for token in done:
        if token not in request.ends:
            transcript.push(text.push(engine.tokenizer.piece(token)))
    return transcript.stop_string is not None


def _check_model(engine: LLMEngine, run_file: RunFile) -> None:
    header, path = run_file.header, engine.target.file.path
    if run_file.damage:
        note(run_file.damage)
    earlier = Fingerprint.of(header)
    difference = Fingerprint.of(replace(header, model=engine.identity, flags=flags_of(engine))).difference(earlier)
    if difference == "cache":
        raise BadInput(f"The run was made with {earlier.cache}. Another cache type would change its text.")
    if difference == "model":
        recorded = header.flags.get("--lora-scaled")
        if recorded or engine.options.source.adapters:
            raise BadInput(
                f"{run_file.path} was made with another model than {path}, or with other adapters or scales. "
                f"It had {f'--lora-scaled {recorded}' if recorded else 'no adapter'}."
            )
        raise BadInput(
            f"{run_file.path} was made with another model than {path}, or with other RoPE or metadata settings. "
            "Name that model with -m."
        )
    sampling = header.request.sampling
    ids = *header.request.prompt, *run_file.tokens, *sampling.banned, *dict(sampling.biases)
    if not all(0 <= token < engine.target.architecture.vocabulary for token in ids):
        raise BadInput(f"{run_file.path} is damaged: it holds a token id that the model does not have.")


def record_resume(run_file: RunFile, now: Header) -> None:
    """Record the settings that now hold, with a note if the logits may not be the same bits."""
    if cause := _provenance(now).difference(_provenance(run_file.header)):
        note_once(f"the run was made with another {cause}: its text so far is kept, but the rest may differ")
    if run_file.header.stamp not in (None, now.stamp):
        note_once(changed_note("since the run was saved, the model's file"))
    run_file.go_on(now)


def _provenance(header: Header) -> Provenance:
    cache_types: list[str | int] = [str(recorded_cache(header.flags))]
    return Provenance(header.model, cache_types, header.placement.kinds, header.arithmetic, header.triton)


def resume_hint(engine: LLMEngine, path: Path, more_flags: str = "") -> str:
    command = resume_command(path) + more_flags
    return f"{command} --distributed (under torchrun, on each host)" if engine.ranks else command


def rescue(
    engine: LLMEngine, request: Request, parsing: ParseSettings, tokens: list[Token], folder: Path | None = None
) -> None:
    """Save a run that has no run file, and has failed or been stopped."""
    folder = folder or user_state_path("longdraft")
    path = folder / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        RunFile.create(path, make_header(engine, request, parsing), tokens).close()
    except (OSError, BadInput) as error:
        note(f"the run could not be saved: {error}")
    else:
        note(f"the run is saved; go on with: {resume_hint(engine, path)}")
