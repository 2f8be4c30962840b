"""Guesses that the text goes on as it did the last time that it ended this way."""

import sys
from itertools import cycle, islice

SHORTEST_MATCH = 2


class NgramDrafter:
    def __init__(self, longest_match: int) -> None:
        self._longest = longest_match
        self._text = ""  # a character per token, so that searching is one library call

    def follow(self, tokens: list[int]) -> None:
        self._text += "".join(chr(token % (sys.maxunicode + 1)) for token in tokens[len(self._text) :])

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        self.follow(tokens)
        if not limit:
            return []
        # Any longer match is also a shorter one, so each search goes on backwards from the one before.
        matched, end = 0, len(tokens) - 1
        for length in range(min(SHORTEST_MATCH, self._longest), min(self._longest, end) + 1):
            start = self._text.rfind(self._text[-length:], 0, end)
            if start < 0:
                break
            matched, end = length, start + length
        if not matched:
            return []
        if matched < self._longest:  # a short match is weak evidence, and a rejected row costs time
            limit = min(limit, matched - 1)
        return list(islice(cycle(tokens[end : end + limit]), limit))
