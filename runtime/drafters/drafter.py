"""What the loop asks of a drafter, and how several are combined."""

from dataclasses import dataclass
from typing import Protocol


class Drafter(Protocol):
    """Each call gets the whole history, which extends that of the call before.

    The target has been fed all of it but the last token. One of the two is called after each of the target's steps.
    """

    def follow(self, tokens: list[int]) -> None:
        """Take in the history, without guessing."""

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """Guess at most `limit` tokens that follow. No guess is a valid answer, and the limit may be 0."""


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
