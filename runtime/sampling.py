"""The sampling settings, with llama.cpp's defaults and the model file's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from runtime.backends.sampling_rule import SETTINGS

_LIMIT = 1e6
# Setting: its flag, its key under `general.sampling.`, its type, and its lowest and highest values.
_RULES: dict[str, tuple[str, str, type, float, float]] = {
    "temperature": ("--temp", "temp", float, -_LIMIT, _LIMIT),
    "top_k": ("--top-k", "top_k", int, -math.inf, math.inf),
    "top_p": ("--top-p", "top_p", float, 0, 1),
    "min_p": ("--min-p", "min_p", float, 0, 1),
    "repeat_penalty": ("--repeat-penalty", "penalty_repeat", float, 1 / _LIMIT, _LIMIT),
    "frequency_penalty": ("--frequency-penalty", "penalty_freq", float, -_LIMIT, _LIMIT),
    "presence_penalty": ("--presence-penalty", "penalty_present", float, -_LIMIT, _LIMIT),
    "repeat_last_n": ("--repeat-last-n", "penalty_last_n", int, 0, 2**31 - 1),
    "dry_multiplier": ("--dry-multiplier", "dry_multiplier", float, 0, _LIMIT),
    "dry_base": ("--dry-base", "dry_base", float, 1, _LIMIT),
    "dry_allowed_length": ("--dry-allowed-length", "dry_allowed_length", int, 0, _LIMIT),
    "dry_last_n": ("--dry-penalty-last-n", "dry_penalty_last_n", int, 0, 2**31 - 1),
}
_GREEDY_CANDIDATES = 10  # a greedy pick's probability is taken among this many


@dataclass(frozen=True)
class Sampling:
    seed: int
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repeat_last_n: int = 64
    banned: tuple[int, ...] = ()
    biases: tuple[tuple[int, float], ...] = ()
    dry_multiplier: float = 0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_last_n: int = 64
    dry_breakers: tuple[str, ...] = ("\n", ":", '"', "*")

    @property
    def has_offsets(self) -> bool:
        return bool(self.biases or self.dry_multiplier)

    @classmethod
    def resolve(cls, file: ModelFile, seed: int, banned: tuple[int, ...], **typed: Any) -> "Sampling":
        """A typed value wins over the file's, and that over the default."""
        values: dict[str, Any] = {}
        for name, (flag, key, kind, lowest, highest) in _RULES.items():
            value, origin = typed.get(name), flag
            if value is None:
                value = file.value(f"general.sampling.{key}", kind, getattr(cls, name))
                origin = f"general.sampling.{key} in {file.path}, which {flag} overrides,"
            if not lowest <= value <= highest:
                raise BadInput(f"{origin} must be from {lowest:g} to {highest:g}, but it is {value}.")
            values[name] = value
        return cls(seed, banned=banned, **values)

    def packed(self, vocabulary: int, masked: bool = False, has_offsets: bool = False) -> np.void:
        """The settings as the `sample` op reads them."""
        banned = [token for token in self.banned if token < vocabulary]
        top_k = self.top_k if self.temperature > 0 else _GREEDY_CANDIDATES
        penalizes = (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)
        record = np.zeros(1, SETTINGS)[0]
        record["seed"], record["temperature"] = self.seed, self.temperature
        record["top_k"] = top_k if 0 < top_k < vocabulary else vocabulary
        record["top_p"], record["min_p"] = self.top_p, self.min_p
        record["last_n"], record["repeat"] = self.repeat_last_n * penalizes, self.repeat_penalty
        record["frequency"], record["presence"] = self.frequency_penalty, self.presence_penalty
        record["banned_count"], record["banned"][: len(banned)] = len(banned), banned
        record["masked"], record["has_offsets"] = masked, has_offsets
        return record


def unsupported_in_file(file: ModelFile) -> list[str]:
    """The file's sampling keys that ask for a sampler that is not here."""
    known = {key for _, key, *_ in _RULES.values()} | {"xtc_threshold", "mirostat_tau", "mirostat_eta"}
    prefix = "general.sampling."
    return [
        key
        for key, value in file.metadata.items()
        if key.startswith(prefix) and key[len(prefix) :] not in known and value
    ]
