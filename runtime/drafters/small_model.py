"""Guesses with a smaller model that has the same vocabulary."""

from collections.abc import Callable

from runtime.execution.engine import Pick
from runtime.execution.sequence import Sequence
from runtime.sampling import Sampling


class SmallModelDrafter:
    """It samples with the target's settings and noise, so where the two models agree, so do their picks."""

    can_stop = True

    def __init__(
        self, sequence: Sequence, sampling: Sampling, target_vocabulary: int, min_probability: float = 0
    ) -> None:
        self._sequence, engine = sequence, sequence.engine
        engine.set_sampling(sampling.packed(engine.vocabulary))
        self._shared = min(engine.vocabulary, target_vocabulary)  # either may have more rows of padding
        self._min_probability = min_probability
        self._guesses = list(sequence.tokens)  # the end of the sequence, which the target may not have accepted

    def follow(self, tokens: list[int]) -> None:
        list(self._sequence.read(self._unread(tokens)[:-1], keep_from=len(tokens) - 1, picks=False))

    def pause(self, tokens: list[int]) -> None:
        pass

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        return [pick.token for pick in self.guess(tokens, limit, lambda _: True)] if limit else []

    def guess(self, tokens: list[int], limit: int, wants_more: Callable[[list[Pick]], bool]) -> list[Pick]:
        picks, unread = list[Pick](), self._unread(tokens)
        while len(picks) < limit and (not picks or wants_more(picks)):
            self._guesses = [pick.token for pick in picks]
            *_, (pick,) = self._sequence.read(self._guesses[-1:] or unread, keep_from=len(tokens) - 1)
            if pick.token >= self._shared or pick.probability < self._min_probability:
                break
            picks.append(pick)
        return picks

    def _unread(self, tokens: list[int]) -> list[int]:
        """Forget the rejected guesses, and return the tokens still to be fed. The last always is: it gives the pick."""
        agreed = self._sequence.length - len(self._guesses)
        for guess, token in zip(self._guesses, tokens[agreed:], strict=False):
            if guess != token:
                break
            agreed += 1
        self._sequence.rewind(min(agreed, len(tokens) - 1))
        self._guesses = []
        return [token if token < self._shared else 0 for token in tokens[self._sequence.length :]]
