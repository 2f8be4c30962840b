"""What a run file records of the command line. Flags are stored by their spelling, which later releases keep."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from cli.flags import DeviceFlags, DraftFlags, MemoryFlags, ModelFlags, spellings
from cli.loadout import EngineFlags, Loadout
from cli.messages import note
from gguf_loader.errors import BadInput
from runtime.chat.transcript import Reading
from runtime.generation.request import Request
from runtime.runs.arithmetic import ARITHMETIC, device_kinds
from runtime.runs.run_file import Header, Placement, RunFile

_PATHS = "model", "draft_model"
_NOT_RECORDED = "hf_repo", "hf_file", "hf_token", "draft_repo", "disable_graphs"


def _recorded_flags(loadout: Loadout) -> dict[str, Any]:
    (source, draft, *others), drafter = loadout.flags, loadout.drafts.model
    shards = ",".join(os.path.abspath(name) for name in source.shards.split(",") if name)
    source = dataclasses.replace(source, model=loadout.target.file.path, shards=shards)
    if drafter and drafter.file is not loadout.target.file:
        draft = dataclasses.replace(draft, draft_model=drafter.file.path)
    return {
        spellings(field)[0]: os.path.abspath(value) if field.name in _PATHS else value
        for group in (source, draft, *others)
        for field in dataclasses.fields(group)  # type: ignore[arg-type]
        if (value := getattr(group, field.name)) not in (field.default, []) and field.name not in _NOT_RECORDED
    }


def restored_flags(recorded: dict[str, Any]) -> EngineFlags:
    def restored(group: Any) -> Any:
        names = {spellings(field)[0]: field.name for field in dataclasses.fields(group)}
        values = {names[flag]: value for flag, value in recorded.items() if flag in names}
        return group(**{name: Path(value) if name in _PATHS else value for name, value in values.items()})

    return EngineFlags(*map(restored, (ModelFlags, DraftFlags, MemoryFlags, DeviceFlags)))


def make_header(loadout: Loadout, request: Request, reading: Reading, batch: dict[str, Any] | None = None) -> Header:
    placed = loadout.setup.plan.target
    units = {stage.device: len(stage.units) for stage in placed.stages}
    cards = [units.get(device, 0) for device in loadout.offered] if _are_cards(loadout) else []
    placement = Placement(device_kinds(placed), placed.offloaded, cards, sorted(placed.hosted))
    tools = reading.tools.described if reading.tools else None
    fields = {"format": reading.format, "thinking": reading.thinking, "tools": tools}
    return Header(loadout.identity, ARITHMETIC, placement, _recorded_flags(loadout), request, fields, batch)


def _are_cards(loadout: Loadout) -> bool:
    """Whether the devices are different cards, whose shares go by free memory unless they are pinned."""
    return len({device for device in loadout.offered if device.backend == "cuda"}) == len(loadout.offered)


def compared(now: Header, recorded: Header) -> Header:
    """Return the first, with a note if its logits may not be the same bits."""
    if now.placement.kinds != recorded.placement.kinds or now.arithmetic != recorded.arithmetic:
        cause = "release" if now.arithmetic != recorded.arithmetic else "kind of device"
        note(f"the run was made with another {cause}: its text so far is kept, but the rest may differ")
    return now


def restored_reading(header: Header) -> Reading:
    from runtime.chat.tools import Tools  # its validator is slow to import

    fields = header.reading
    return Reading(fields["format"], fields["thinking"], fields["tools"] and Tools(fields["tools"], "the run file"))


def rescue(header: Header, tokens: list[int]) -> None:
    """Save a failed run that had no --save."""
    folder = user_state_path("longdraft")
    path = folder / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{header.request.sampling.seed}.jsonl"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        RunFile.create(path, header, tokens).close()
    except (OSError, BadInput) as error:
        note(f"the run could not be saved: {error}")
    else:
        note(f"the run is saved; go on with: longdraft resume {path}")
