"""What drafters know of a request, and what the runner asks of a drafter that has weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.engine.rows import Pick
from longdraft.runtime.engine.stage_state import StageState
from longdraft.runtime.kv_cache.sequence import Sequence
from longdraft.runtime.sampling import Sampling


class Lookup(Protocol):
    """Drafts from one sequence's text alone. Each call gets the whole history, which extends that of the last call."""

    def follow(self, tokens: list[int], length: int) -> None:
        """Take in the first `length` tokens, without guessing."""

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """Guess at most `limit` tokens that follow. No guess is a valid answer."""

    def match(self, tokens: list[int], limit: int) -> tuple[int, list[int]]:
        """The length of the best match, and what followed it, however weak the match is."""


@dataclass(eq=False)
class DraftState:
    """A running request, as drafters see it."""

    tokens: list[int]  # the prompt and the reply so far. Once it decodes, the target has been fed all but the last.
    sequence: Sequence  # the target's
    sampling: Sampling
    settings: DraftSettings
    most_tokens: int | None = None  # that it may still generate
    lookup: Lookup | None = None
    uses_model: bool = False
    salt: str = ""  # its cache salt
    forced_tokens: Callable[[], list[int]] = list  # the next tokens, if its grammar or its budget leaves no choice
    noise_offset: int = 0

    def sampler_settings(self, vocabulary: int) -> np.void:
        """A drafter samples with the target's noise."""
        return self.sampling.packed(vocabulary, noise_offset=self.noise_offset)


class Ask(NamedTuple):
    request: DraftState
    limit: int  # of its draft


class CommittedRows(NamedTuple):
    """The rows of a request that the target's last step committed."""

    request: DraftState
    position: int
    kept: int
    first_row: int  # among the step's rows
    is_prefill: bool


WantsMore = Callable[[DraftState, list[Pick]], bool]


class DraftModel(Protocol):
    """A drafter with weights. Its guesses take time, and come with a confidence."""

    can_stop: bool  # whether it makes its guesses one by one, and asks after each
    can_catch_up: bool  # whether it can later read tokens that it has skipped
    least_guess_cost: float  # in plain steps, as far as is known before a draft has been timed
    shared_state: StageState | None  # what it keeps in the target's slots and pages

    def observe(self, step: list[CommittedRows]) -> None:
        """Called after each of the target's steps, while the target's hidden states for those rows still exist."""

    def guess(self, asks: list[Ask], wants_more: WantsMore) -> list[list[Pick]]:
        """Each limit is at least 1."""

    def close(self, request: DraftState) -> None: ...

    def forget(self) -> None:
        """Drop all that closed requests have left."""
