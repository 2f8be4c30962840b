"""What is added to a row's logits after the penalties: the logit biases, `min_tokens`, and the DRY penalty."""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.backends.sampling_rule import LARGEST_LOGIT, MAX_OFFSETS, OFFSET_WORDS
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.sampling import Sampling

_LONGEST_EXCESS = 128  # a run counts as at most this much longer than the allowed length


class LogitOffsets:
    def __init__(self, sampling: Sampling, piece: Callable[[int], bytes], ends: Iterable[int] = ()) -> None:
        self._no_ends = dict.fromkeys(ends, -LARGEST_LOGIT)
        self._sampling, self._piece = sampling, functools.cache(piece)
        self._breakers = [text.encode() for text in sampling.dry_breakers if text]
        self._biases: dict[int, float] = {}
        for token, bias in sampling.biases:
            self._biases[token] = self._biases.get(token, 0) + bias
        self._rows = np.zeros((MAX_SPAN_ROWS, OFFSET_WORDS), np.int32)

    def rows(self, tokens: list[int], draft: list[int], early_rows: int = 0) -> NDArray[np.int32]:
        """For the next token, and for the one after each guess. The first `early_rows` cannot end the reply."""
        window = self._sampling.dry_last_n * bool(self._sampling.dry_multiplier)
        recent = np.array(tokens[max(len(tokens) - window, 0) :] + draft, np.int32)
        for index, end in enumerate(range(len(recent) - len(draft), len(recent) + 1)):
            row, logit_offsets = self._rows[index], self._biases | (self._no_ends if index < early_rows else {})
            for token, penalty in self._penalties(recent[max(end - window, 0) : end])[
                : MAX_OFFSETS - len(logit_offsets)
            ]:
                logit_offsets[token] = logit_offsets.get(token, 0) - penalty
            pairs = row[1 : 1 + 2 * len(logit_offsets)]
            row[0], pairs[::2] = len(logit_offsets), list(logit_offsets)
            pairs.view(np.float32)[1::2] = np.clip(list(logit_offsets.values()), -LARGEST_LOGIT, LARGEST_LOGIT)
        return self._rows[: len(draft) + 1]

    def _penalties(self, recent: NDArray[np.int32]) -> list[tuple[int, float]]:
        """Of each token that would extend a repeated run, the largest first."""
        allowed, longest = self._sampling.dry_allowed_length, dict[int, int]()
        followers, most = np.arange(1, len(recent)), allowed + _LONGEST_EXCESS
        length = 0
        while len(followers) and length <= most:  # these positions follow a copy of the last `length` tokens
            if length == allowed:
                most = self._since_breaker(recent[-most:].tolist())
            if allowed <= length <= most and length:
                longest |= dict.fromkeys(recent[followers].tolist(), length)
            length += 1
            followers = followers[followers >= length]
            followers = followers[recent[followers - length] == recent[-length]]
        base, multiplier = math.log(self._sampling.dry_base), self._sampling.dry_multiplier
        return [
            (token, multiplier * math.exp(min(base * (length - allowed), math.log(LARGEST_LOGIT))))
            for token, length in sorted(longest.items(), key=lambda pair: -pair[1])
            if not any(breaker in self._piece(token) for breaker in self._breakers)
        ]

    def _since_breaker(self, tail: list[int]) -> int:
        """How many whole tokens follow the last sequence breaker."""
        pieces = list(map(self._piece, tail))
        text = b"".join(pieces)
        end = max((text.rfind(each) + len(each) for each in self._breakers if each in text), default=0)
        return int((np.cumsum([0, *map(len, pieces[:-1])]) >= end).sum())
