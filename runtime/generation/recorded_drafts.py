"""Offers a recorded reply as the draft of every step. That is how a run is verified."""

from longdraft.runtime.generation.generation import Generation


class RecordedDrafts:
    """A `Lookup`. It goes by the index in the reply, so it also holds across context shifts."""

    def __init__(self, generation: Generation, recorded: tuple[int, ...]) -> None:
        self._generation = generation
        self._recorded = recorded

    def follow(self, tokens: list[int], length: int) -> None:
        """There is nothing to index."""

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        start = len(self._generation.reply)
        return list(self._recorded[start : start + limit])

    def match(self, tokens: list[int], limit: int) -> tuple[int, list[int]]:
        return len(tokens), self.propose(tokens, limit)
