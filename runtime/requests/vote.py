"""A majority vote among the samples of one prompt, which is also known as self-consistency."""

import re
from collections import Counter, deque
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.options import GenerateOptions
from longdraft.runtime.requests.collector import ReplyCollector


def check_pattern(pattern: str) -> None:
    try:
        if re.compile(pattern).pattern == "":
            raise re.error("it is empty")
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f"--vote {pattern!r:.80} is not a regular expression that can be used: {error}.") from error


class Vote(NamedTuple):
    pattern: str
    samples: int  # in the full vote

    @classmethod
    def of(cls, options: GenerateOptions) -> "Vote | None":
        return None if options.vote is None else cls(options.vote, options.samples)

    def answer_in(self, text: str) -> str | None:
        """The last match that is not blank, or its first group that took part. With none, the sample abstains."""
        answers = (
            next((x for x in match.groups() if x is not None), match[0]) for match in re.finditer(self.pattern, text)
        )
        return next(iter(deque(filter(None, map(str.strip, answers)), maxlen=1)), None)

    def settled_by(self, texts: Iterable[str]) -> int | None:
        """The fewest of these first samples after which the rest cannot change the winner. None if it takes more."""
        counts = Counter[str]()
        for cast, text in enumerate(texts, 1):
            if (answer := self.answer_in(text)) is not None:
                counts[answer] += 1
            if cast == self.samples or _is_certain(counts, self.samples - cast):
                return cast
        return None

    def settled_among(self, samples: Iterable[ReplyCollector]) -> int | None:
        """As `settled_by`, for samples that may still be running."""
        ended = takewhile(lambda each: each.finished and each.finished.reason != "interrupt", samples)
        return self.settled_by(each.final_answer for each in ended)

    def fields(self, texts: list[str]) -> dict[str, Any]:
        """The `vote` of `--json`, for the samples that have settled it."""
        answers = list(map(self.answer_in, texts))
        counts = dict(Counter(filter(None, answers)).most_common())  # Equal counts keep the order of their samples.
        winner = next(iter(counts), None)
        return {"answer": winner, "counts": counts, "sample": answers.index(winner) if counts else None}


def _is_certain(counts: Counter[str], left: int) -> bool:
    """A tie goes to the answer that came first. One that has not come yet would lose it."""
    if not counts:
        return False
    ((leader, lead),), order = counts.most_common(1), list(counts)
    earlier, later = order[: order.index(leader)], order[order.index(leader) + 1 :]
    can_be_tied = any(counts[rival] + left >= lead for rival in earlier)
    return not can_be_tied and max((counts[rival] for rival in later), default=0) + left <= lead


def with_samples(replies: list[dict[str, Any]], vote: Vote | None) -> dict[str, Any]:
    """The fields of `--json` for several samples: those of the first, the list of all, and the vote."""
    fields = replies[0] | {"samples": replies}
    return fields | {"vote": vote.fields([reply["text"] for reply in replies])} if vote else fields
