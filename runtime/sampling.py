"""The sampling settings, with llama.cpp's defaults and the model file's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.sampling_rule import SETTINGS
from longdraft.runtime.options import Spell

_LIMIT = 1e6
_GREEDY_CANDIDATES = 10  # a greedy pick's probability is taken among this many


class Setting(NamedTuple):
    """A number that users and model files can set."""

    key: str  # in a model file, under `general.sampling.`
    type: type
    lowest: float
    highest: float


def _setting(default: float, key: str, kind: type, lowest: float, highest: float) -> Any:
    return field(default=default, metadata={"setting": Setting(key, kind, lowest, highest)})


@dataclass(frozen=True)
class Sampling:
    """Run files store these fields by name."""

    seed: int
    temperature: float = _setting(0.8, "temp", float, -_LIMIT, _LIMIT)
    top_k: int = _setting(40, "top_k", int, -math.inf, math.inf)
    top_p: float = _setting(0.95, "top_p", float, 0, 1)
    min_p: float = _setting(0.05, "min_p", float, 0, 1)
    repeat_penalty: float = _setting(1, "penalty_repeat", float, 1 / _LIMIT, _LIMIT)
    frequency_penalty: float = _setting(0, "penalty_freq", float, -_LIMIT, _LIMIT)
    presence_penalty: float = _setting(0, "penalty_present", float, -_LIMIT, _LIMIT)
    repeat_last_n: int = _setting(64, "penalty_last_n", int, 0, 2**31 - 1)
    banned: tuple[int, ...] = ()
    biases: tuple[tuple[int, float], ...] = ()
    dry_multiplier: float = _setting(0, "dry_multiplier", float, 0, _LIMIT)
    dry_base: float = _setting(1.75, "dry_base", float, 1, _LIMIT)
    dry_allowed_length: int = _setting(2, "dry_allowed_length", int, 0, _LIMIT)
    dry_last_n: int = _setting(64, "dry_penalty_last_n", int, 0, 2**31 - 1)
    dry_breakers: tuple[str, ...] = ("\n", ":", '"', "*")

    @property
    def has_offsets(self) -> bool:
        return bool(self.biases or self.dry_multiplier)

    @classmethod
    def resolve(cls, file: ModelFile, seed: int, given: Mapping[str, float], spell: Spell) -> "Sampling":
        """A given value wins over the file's, and that over the default."""
        values: dict[str, Any] = {}
        for name, (key, kind, lowest, highest) in SAMPLING_SETTINGS.items():
            value, origin = given.get(name), spell(name)
            if value is None:
                value = file.value(f"general.sampling.{key}", kind, getattr(cls, name))
                origin = f"general.sampling.{key} in {file.path}, which {spell(name)} overrides,"
            if not lowest <= value <= highest:
                raise BadInput(f"{origin} must be from {lowest:g} to {highest:g}, but it is {value}.")
            values[name] = value
        return cls(seed, **values)

    def packed(
        self, vocabulary: int, masked: bool = False, has_offsets: bool = False, noise_offset: int = 0
    ) -> np.void:
        """The settings as the `sample` op reads them."""
        banned = [token for token in self.banned if token < vocabulary]
        top_k = self.top_k if self.temperature > 0 else _GREEDY_CANDIDATES
        penalizes = (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)
        record = np.zeros(1, SETTINGS)[0]
        record["seed"], record["temperature"] = self.seed, self.temperature
        record["noise_offset"] = noise_offset
        record["top_k"] = top_k if 0 < top_k < vocabulary else vocabulary
        record["top_p"], record["min_p"] = self.top_p, self.min_p
        record["last_n"], record["repeat"] = self.repeat_last_n * penalizes, self.repeat_penalty
        record["frequency"], record["presence"] = self.frequency_penalty, self.presence_penalty
        record["banned_count"], record["banned"][: len(banned)] = len(banned), banned
        record["masked"], record["has_offsets"] = masked, has_offsets
        return record


SAMPLING_SETTINGS: dict[str, Setting] = {
    each.name: each.metadata["setting"] for each in fields(Sampling) if each.metadata
}


def unsupported_in_file(file: ModelFile) -> list[str]:
    """The file's sampling keys that ask for a sampler that is not here."""
    known = {setting.key for setting in SAMPLING_SETTINGS.values()} | {"xtc_threshold", "mirostat_tau", "mirostat_eta"}
    prefix = "general.sampling."
    return [
        key
        for key, value in file.metadata.items()
        if key.startswith(prefix) and key[len(prefix) :] not in known and value
    ]
