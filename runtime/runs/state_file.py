"""A sequence's state on disk: a zip file, whose checksums show any damage. It can always be made again."""

import json
import zipfile
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.execution.plan import Plan
from runtime.execution.sequence import Sequence
from runtime.execution.snapshots import Mark
from runtime.execution.stage_loader import StageLoader
from runtime.models.draft_head import DraftHead
from runtime.request import shared_length
from runtime.runs.arithmetic import arithmetic_version, device_kinds
from runtime.runs.files import STATE_INDEX, is_state_file, replacing

_LAYOUT = 1  # rises when a back end's caches or rings change their order
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, NotImplementedError, RuntimeError


class Unusable(Exception):
    """The message says why, to follow the file's name."""


class StateFiles:
    def __init__(self, plan: Plan, sequence: Sequence, loaders: list[StageLoader]) -> None:
        """`loaders` are the target's, and then those of a draft head."""
        self._plan, self._sequence, self._loaders = plan, sequence, loaders

    @cached_property
    def _key(self) -> dict[str, Any]:
        """What must be the same for the numbers to be. Each name completes 'it was made with another ...'."""
        target, drafter = self._plan.target, self._plan.drafter
        return {
            "model": target.model.file.identity,
            "cache type": list(map(str, target.settings.cache_types)),
            "placement": device_kinds(target),
            "release": [_LAYOUT, arithmetic_version(target)],
        } | (
            {"drafter": [drafter.model.file.identity, *map(str, drafter.settings.cache_types), device_kinds(drafter)]}
            if drafter and isinstance(drafter.model, DraftHead)
            else {}
        )

    def _members(self, length: int, slots: dict[int, int]) -> dict[str, Tensor]:
        """`slots` gives the place in memory of each snapshot in the file."""
        members = {loader.owner + name: x for loader in self._loaders for name, x in loader.grown(length).items()}
        for stored, slot in slots.items():
            members |= {f"snapshot {stored}/{name}": x for name, x in self._sequence.snapshots.tensors(slot).items()}
        return members

    def write(self, path: Path) -> None:
        if path.exists() and path.stat().st_size and not is_state_file(path):
            raise Unusable("it is not a state file, and would be lost")
        self._sequence.snapshot()
        tokens, marks = self._sequence.tokens, self._sequence.snapshots.marks
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(STATE_INDEX, json.dumps({"key": self._key, "tokens": tokens, "marks": marks}))
            for name, tensor in self._members(len(tokens), {mark.slot: mark.slot for mark in marks}).items():
                with archive.open(name, "w", force_zip64=True) as member:
                    member.write(tensor.cpu().contiguous().view(torch.uint8).numpy().data)

    def read(self, path: Path, wanted: list[int]) -> int:
        """Take its state if that is closer to `wanted` than the sequence is. Return how many tokens it shares."""
        try:
            with zipfile.ZipFile(path) as archive:
                index = json.loads(archive.read(STATE_INDEX))
                if other := next((name for name, value in self._key.items() if index["key"].get(name) != value), None):
                    raise Unusable(f"it was made with another {other}")
                shared = shared_length(index["tokens"], wanted)
                if shared > shared_length(self._sequence.tokens, wanted):
                    self._load(archive, index["tokens"], [Mark(*mark) for mark in index["marks"]], shared)
                return shared
        except _DAMAGE as error:
            raise Unusable(f"it is damaged, or not a state file ({error!s:.80})") from error

    def _load(self, archive: zipfile.ZipFile, tokens: list[int], marks: list[Mark], shared: int) -> None:
        sequence, snapshots = self._sequence, self._sequence.snapshots
        sequence.rewind(0)
        marks = sorted((mark for mark in marks if mark.state_at <= shared), key=lambda mark: -mark.length)
        slots = {mark.slot: slot for slot, mark in enumerate(marks[: snapshots.slots])}
        marks = [mark._replace(slot=slots[mark.slot]) for mark in marks if mark.slot in slots]
        for name, tensor in self._members(shared, slots).items():
            stored = torch.frombuffer(bytearray(archive.read(name)), dtype=tensor.dtype)
            tensor.copy_(stored.view(-1, *tensor.shape[1:])[: len(tensor)])
        for loader in self._loaders:
            loader.send_tokens(0, tokens[:shared])  # the penalties read them
        sequence.tokens[:], snapshots.marks = tokens[:shared], marks
        snapshots.forget_after(shared)
        sequence.abandon_step()
