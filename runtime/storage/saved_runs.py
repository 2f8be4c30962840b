"""What a run file records of the command line. Flags are stored by their spelling, which later releases keep."""

import csv
import dataclasses
import io
import os
import secrets
import time
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from longdraft.cli.flags.fields import changed_flags, spellings
from longdraft.cli.flags.groups import ModelFlags
from longdraft.cli.flags.load import EngineFlags, adapters, rope_options
from longdraft.cli.terminal.messages import note, note_once
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.identity import changed_note
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.config.cache_choice import cache_choice
from longdraft.runtime.generation.events import Token
from longdraft.runtime.llm_engine import Prepared
from longdraft.runtime.request import Request
from longdraft.runtime.storage.arithmetic import release_number
from longdraft.runtime.storage.provenance import Provenance
from longdraft.runtime.storage.run_file import Header, RecordedPlacement, RunFile, resume_command

_PATHS, _NOT_RECORDED = ("-m", "-md"), ("-hf", "-hff", "-hft", "-hfd", "--disable-graphs", "--no-mmap", "--mmap-limit")
_ROPE_FACTORS = {"rope_scale", "rope_freq_scale"}  # two ways to give one setting
_ADAPTERS = {"lora", "lora_scaled"}  # together they give one list


def _with_absolute_adapters(source: ModelFlags) -> ModelFlags:
    """All adapters are recorded under --lora-scaled."""
    items = [f"{os.path.abspath(path)}:{scale}" for path, scale in adapters(source)]
    csv.writer(listed := io.StringIO(), lineterminator="").writerow(items)
    return dataclasses.replace(source, lora="", lora_scaled=listed.getvalue())


def recorded_flags(prepared: Prepared, flags: EngineFlags) -> dict[str, Any]:
    (source, draft, *others), drafter = flags, prepared.drafts.model
    shards = ",".join(os.path.abspath(name) for name in source.shards.split(",") if name)
    source = dataclasses.replace(_with_absolute_adapters(source), model=prepared.target.file.path, shards=shards)
    if drafter and drafter.file is not prepared.target.file:
        draft = dataclasses.replace(draft, draft_model=drafter.file.path)
    changed = changed_flags(source, draft, *others)
    return {
        flag: os.path.abspath(x) if flag in _PATHS else x for flag, x in changed.items() if flag not in _NOT_RECORDED
    }


def merged_flags(header: Header, given: EngineFlags, typed: frozenset[str]) -> EngineFlags:
    """The recorded flags, with those that were typed in their place."""
    recorded = {flag: Path(value) if flag in _PATHS else value for flag, value in header.flags.items()}
    if typed & {"draft_model", "draft_repo"}:
        recorded.pop("--spec-type", None)
    elif "-md" in recorded and not recorded["-md"].exists():
        note(f"{recorded.pop('-md')} is gone, so the run goes on without it; -md names a drafter")
        recorded.pop("--spec-type", None)

    def merged(group: Any, typed: frozenset[str]) -> Any:
        kept = (field for field in dataclasses.fields(group) if field.name not in typed)
        return dataclasses.replace(
            group, **{each.name: recorded.get(spellings(each)[0], each.default) for each in kept}
        )

    for setting in (_ROPE_FACTORS, _ADAPTERS):
        if typed & setting:
            typed |= setting
    flags = EngineFlags(*(merged(group, typed) for group in given))
    if rope_options(flags.source) != rope_options(merged(given.source, frozenset())):
        raise BadInput("The run was made with other RoPE flags. These would change its text, so leave them out.")
    before = str(cache_choice(merged(given.memory, frozenset()))).lower()
    if before != str(cache_choice(flags.memory)).lower():
        raise BadInput(f"The run was made with {before}. Another cache type would change its text, so leave it out.")
    return flags


def check_model(record: RunFile, prepared: Prepared) -> None:
    request, path = record.header.request, prepared.target.file.path
    if record.damage:
        note(record.damage)
    if prepared.identity != record.header.model:
        recorded = record.header.flags.get("--lora-scaled")
        if recorded or adapters(prepared.flags.source):
            raise BadInput(
                f"{record.path} was made with another model than {path}, or with other adapters or scales. "
                f"It had {f'--lora-scaled {recorded}' if recorded else 'no adapter'}."
            )
        raise BadInput(f"{record.path} was made with another model than {path}. Name that one with -m.")
    ids = *request.prompt, *record.tokens, *request.sampling.banned, *dict(request.sampling.biases)
    if not all(0 <= token < prepared.target.architecture.vocabulary for token in ids):
        raise BadInput(f"{record.path} is damaged: it holds a token id that the model does not have.")


def make_header(
    prepared: Prepared, request: Request, parsing: ParseSettings, batch: dict[str, Any] | None = None
) -> Header:
    placed = prepared.setup.plan.target
    units = {stage.device: len(stage.units) for stage in placed.stages}
    cards = [units.get(device, 0) for device in prepared.offered] if _are_cards(prepared) else []
    provenance = Provenance.of(placed)
    return Header(
        model=provenance.model,
        arithmetic=provenance.arithmetic,
        placement=RecordedPlacement(provenance.devices, placed.offloaded, cards, sorted(placed.hosted)),
        flags=recorded_flags(prepared, prepared.flags),
        request=request,
        reading=parsing.stored(),
        batch=batch,
        triton=provenance.triton,
        stamp=prepared.stamp,
        release=release_number(),
    )


def _are_cards(prepared: Prepared) -> bool:
    """Whether the devices are different cards, whose shares go by free memory unless they are pinned."""
    return len({device for device in prepared.offered if device.backend == "cuda"}) == len(prepared.offered)


def compared(now: Header, recorded: Header) -> Header:
    """Return the first, with a note if its logits may not be the same bits."""
    if cause := _provenance(now).difference(_provenance(recorded)):
        note_once(f"the run was made with another {cause}: its text so far is kept, but the rest may differ")
    if recorded.stamp not in (None, now.stamp):
        note_once(changed_note("since the run was saved, the model's file"))
    return now


def _provenance(header: Header) -> Provenance:
    """A run cannot go on with other cache types at all, so its flags are compared for those."""
    return Provenance(header.model, [], header.placement.kinds, header.arithmetic, header.triton)


def resume_hint(prepared: Prepared, path: Path, more_flags: str = "") -> str:
    command = resume_command(path) + more_flags
    return f"{command} --distributed (under torchrun, on each host)" if prepared.ranks else command


def rescue(prepared: Prepared, header: Header, tokens: list[Token], folder: Path | None = None) -> None:
    """Save a failed run that had no --save."""
    folder = folder or user_state_path("longdraft")
    path = folder / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        RunFile.create(path, header, tokens).close()
    except (OSError, BadInput) as error:
        note(f"the run could not be saved: {error}")
    else:
        note(f"the run is saved; go on with: {resume_hint(prepared, path)}")
