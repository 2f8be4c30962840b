"""What the scheduler reports. Events are plain data, so they can be printed, stored and replayed."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from longdraft.runtime.request import Segment

StopReason = Literal["eos", "length", "stop", "context", "loop", "interrupt"]


@dataclass(frozen=True)
class Opened:
    descriptions: dict[str, str]  # of the back end of each device


@dataclass(frozen=True)
class Note:
    text: str
    is_routine: bool = False  # many replies can have it, so a server says it only once


@dataclass(frozen=True)
class PromptProgress:
    tokens_read: int  # reused ones included
    total: int


class Logprobs(NamedTuple):
    """The model's own, before penalties, filters and temperature."""

    own: float  # of the token that was generated
    top: list[tuple[int, float]]  # ids with their log probabilities, the likeliest first


@dataclass(frozen=True)
class PromptLogprobs:
    first: int  # the position of the first of these tokens
    logprobs: list[Logprobs]


@dataclass(frozen=True)
class Token:
    index: int  # in the reply, from 0
    id: int
    text: str  # what became safe to print; it may lag behind the ids
    logprobs: Logprobs | None = None  # if they were asked for
    is_forced: bool = False  # whether it was inserted or forced by a thinking budget, and so not sampled
    acceptance: float | None = field(default=None, compare=False)  # the share of drafted tokens accepted so far


@dataclass(frozen=True)
class NewSegment:
    """A running request has been told to answer now. It comes before that segment's tokens."""

    segment: Segment


@dataclass
class Stats:
    backend: str
    reused_tokens: int = 0
    prompt_seconds: float = 0
    generate_seconds: float = 0
    steps: int = 0  # after the prompt, which gives the first token
    drafted: int = 0
    accepted: int = 0
    graph_captures: int = 0
    graph_replays: int = 0  # among `steps`
    resumed_tokens: int = 0  # of the reply, from before the process that these figures cover
    preemptions: int = 0  # times that it gave its pages to older requests, and later read its tokens again
    context_shifts: int = 0  # in the whole reply
    recoveries: int = 0
    fallback: str | None = None  # the safer settings that failures have led to, in this reply or an earlier one
    # These two are None unless a card caches experts.
    expert_cache_lookups: int | None = None
    expert_cache_hit_rate: float | None = None

    @property
    def expert_cache_hits(self) -> float:
        return (self.expert_cache_hit_rate or 0) * (self.expert_cache_lookups or 0)

    def count_experts(self, hits: int, lookups: int, share: float) -> None:
        """The counts are those of a whole step, and this request had a share of its rows."""
        all_hits = self.expert_cache_hits + hits * share
        self.expert_cache_lookups = (self.expert_cache_lookups or 0) + round(lookups * share)
        self.expert_cache_hit_rate = min(all_hits / self.expert_cache_lookups, 1)


@dataclass(frozen=True)
class Finished:
    reason: StopReason
    text: str  # what was still held back
    stats: Stats


@dataclass(frozen=True)
class Failed:
    """A request has ended with an error of its own. The runner can go on with other requests."""

    error: Exception


class Usage(NamedTuple):
    """Of the runner, after a step."""

    slots: int = 0
    pages: int = 0  # that running requests hold


Event = Note | PromptProgress | PromptLogprobs | Token | NewSegment | Finished
Report = tuple[int, Event | Failed]  # a request's id, and what happened to it
