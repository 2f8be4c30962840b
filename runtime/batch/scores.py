"""Scores a batch's results against a column of expected answers."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from longdraft.runtime.batch.disk_map import DiskMap
from longdraft.runtime.batch.items import Item
from longdraft.runtime.batch.results import Record, record_key, samples_of

_NUMBER = re.compile(
    r"""
    (?:(?<![\w)])-)?  # After a number or a word, a hyphen is no sign.
    (?: (?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9]) | [0-9]+) (?:\.[0-9]+)?
      | (?<![\w.])\.[0-9]+ )
    (?:[eE][-+]?[0-9]{1,3}\b)?
    """,
    re.VERBOSE,
)
_CHOICE = re.compile(r"\b[A-Z]\b")


@dataclass
class Score:
    """At one point of the sweep."""

    sweep: dict[str, Any]
    results: int = 0
    right: float = 0  # With several samples and no vote, a result counts as the share of them that is right.
    thought_tokens: float = 0  # the sum of each result's mean

    @property
    def accuracy(self) -> float:
        return self.right / self.results

    @property
    def mean_thought_tokens(self) -> float:
        return self.thought_tokens / self.results


def _comparable(text: str) -> str | Decimal:
    """Letter case, spacing and the way of writing a number do not count."""
    if _NUMBER.fullmatch(text := " ".join(text.split())):
        with suppress(InvalidOperation):
            return Decimal(text.replace(",", ""))
    return text.casefold()


def _is_right(text: str, expected: str) -> bool:
    """A number or a letter must be the answer's last. Other text must stand as whole words in its last line."""
    wanted = _comparable(expected)
    if isinstance(wanted, Decimal):
        return wanted in map(_comparable, _NUMBER.findall(text)[-1:])
    if _CHOICE.fullmatch(wanted.upper()):  # In lower case, "a" is more often an article than a choice.
        return wanted == (_CHOICE.findall(text) or [text.strip(" \n.*()")])[-1].casefold()
    last_line = " ".join(text.strip().rpartition("\n")[2].split()).casefold()
    return bool(re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", last_line))


class Scores:
    def __init__(self, items: Iterable[Item], column: str) -> None:
        """A line that has no expected answer is left out."""
        self._expected = DiskMap()
        self._by_point: dict[str, Score] = {}
        for item in items:
            if column in item.columns:
                value = item.columns[column]
                self._expected[item.key] = value if isinstance(value, str) else json.dumps(value)
                self._by_point.setdefault(json.dumps(item.sweep.values, sort_keys=True), Score(item.sweep.values))

    @property
    def points(self) -> list[Score]:
        return [score for score in self._by_point.values() if score.results]

    def add(self, record: Record) -> None:
        expected, samples = self._expected.get(record_key(record)), samples_of(record)
        if expected is None or record.get("error") is not None or not samples:
            return
        score = self._by_point[json.dumps(record.get("sweep", {}), sort_keys=True)]
        score.results += 1
        score.thought_tokens += sum(each["stats"].get("reasoning_tokens", 0) for each in samples) / len(samples)
        if "vote" not in record:
            score.right += sum(_is_right(each["text"], expected) for each in samples) / len(samples)
        elif record["vote"]["answer"] is not None:
            score.right += _comparable(record["vote"]["answer"]) == _comparable(expected)

    def close(self) -> None:
        self._expected.close()
