"""Which drafters a job uses, and their limits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DraftSettings:
    ngram: int = 0  # its longest draft
    ngram_size: int = 12
    model: int = 0  # the longest draft of the loaded drafter
    shortest: int = 0
    min_probability: float = 0
    tunes: bool = False  # whether the lengths are only ceilings
    ngram_min: int | None = None  # the shortest match. If it is set, every match drafts up to the limit.
