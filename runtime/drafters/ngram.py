"""Guesses that the text goes on as it did the last time that it ended this way."""

from array import array
from collections.abc import Iterator
from itertools import cycle, islice

from longdraft.runtime.request import shared_length

SHORTEST_MATCH = 2
_BUCKETS, _CANDIDATES = 1 << 18, 64


class _Chains:
    """Links each place where an n-gram ends to the last one before it that has the same hash."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._latest = array("i", [0]) * _BUCKETS
        self._before = array("i", [0]) * length

    def extend(self, tokens: list[int], length: int) -> None:
        for end in range(len(self._before), length + 1):
            bucket = hash(tuple(tokens[end - self.length : end])) % _BUCKETS
            self._before.append(self._latest[bucket])
            self._latest[bucket] = end

    def ends(self, tokens: list[int]) -> Iterator[int]:
        """The places where the last n-gram of `tokens` may end, latest first."""
        end = self._latest[hash(tuple(tokens[-self.length :])) % _BUCKETS]
        while end:
            yield end
            end = self._before[end]


class NgramDrafter:
    """It looks at a bounded number of places, so a step costs the same however long the text is."""

    def __init__(self, longest_match: int, shortest_match: int | None = None) -> None:
        self._trusts_every_match = shortest_match is not None
        shortest = shortest_match or SHORTEST_MATCH
        self._longest = longest_match
        lengths = {min(shortest << doublings, longest_match) for doublings in range(longest_match.bit_length())}
        self._chains = [_Chains(length) for length in sorted(lengths, reverse=True)]

    def follow(self, tokens: list[int], length: int) -> None:
        for chains in self._chains:
            chains.extend(tokens, length)

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        matched, draft = self.match(tokens, limit)
        if self._trusts_every_match or matched == self._longest:
            return draft
        return draft[: matched - 1]  # a short match is weak evidence

    def match(self, tokens: list[int], limit: int) -> tuple[int, list[int]]:
        self.follow(tokens, len(tokens))
        matched, end = self.best_match(tokens, tokens) if limit else (0, 0)
        if not matched:
            return 0, []
        return matched, list(islice(cycle(tokens[end : end + limit]), limit))

    def best_match(self, tokens: list[int], text: list[int]) -> tuple[int, int]:
        """The length and the end of the longest match for the end of `tokens`, within the `text` that was followed.

        With no match as long as one kind of n-gram, the next shorter kind is tried.
        """
        most, tail = self._longest, tokens[: -self._longest - 1 : -1]
        for chains in self._chains:
            best = 0, 0
            for end in islice((end for end in chains.ends(tokens) if end < len(text)), _CANDIDATES):
                best = max(best, (shared_length(tail, text[max(end - most, 0) : end][::-1]), end))
                if best[0] == most:
                    break
            if best[0] >= chains.length:
                return best
            most = chains.length - 1
        return 0, 0
