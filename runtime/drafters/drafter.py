"""What the loop asks of a drafter, and how several are combined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from runtime.execution.engine import Pick


class Drafter(Protocol):
    """Each call gets the whole history, which extends that of the call before.

    The target has been fed all of it but the last token. One of the two is called after each of the target's steps.
    """

    def follow(self, tokens: list[int]) -> None:
        """Take in the history, without guessing."""

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """Guess at most `limit` tokens that follow. No guess is a valid answer, and the limit may be 0."""


class Guesser(Drafter, Protocol):
    """A drafter with weights, whose guesses take time and come with a confidence."""

    can_stop: bool  # whether it makes its guesses one by one, and asks after each

    def guess(self, tokens: list[int], limit: int, wants_more: Callable[[list[Pick]], bool]) -> list[Pick]: ...

    def pause(self, tokens: list[int]) -> None:
        """Do only what cannot be made up for later."""


@dataclass(frozen=True)
class Chain:
    """Uses the first draft that is long enough to be worth verifying."""

    drafters: list[tuple[Drafter, int]]  # each with its longest draft
    shortest: int = 0

    def follow(self, tokens: list[int]) -> None:
        for drafter, _ in self.drafters:
            drafter.follow(tokens)

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        found: list[int] = []
        for drafter, longest in self.drafters:
            draft = drafter.propose(tokens, 0 if found else min(limit, longest))
            found = found or (draft if len(draft) >= self.shortest else [])
        return found
