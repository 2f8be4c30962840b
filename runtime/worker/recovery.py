"""Decides what follows a worker's failure: which settings the next one gets, and which requests are to blame."""

from dataclasses import dataclass, field, replace

from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.generation.events import StopReason, Token
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.request import Segment, ThinkingBudget
from longdraft.runtime.worker.job import Job, Setup

# The settings after one, two and three failures. No layer moves, so the text stays the same.
TAKEOVERS = "with the same settings", "without graphs", "without graphs or drafts"
WITHOUT_GRAPHS, WITHOUT_DRAFTS = 2, 3

_STRIKES_FOR_PROBATION = 2
_TOKENS_TO_CLEAR = 32  # new tokens, after which a request on probation is past the place of the failure
TOKENS_TO_FORGET = 1000  # new tokens, after which a request's earlier failures no longer count against it


def safer(setup: Setup, level: int) -> Setup:
    plan = Plan(setup.plan.target) if level >= WITHOUT_DRAFTS else setup.plan
    if level >= WITHOUT_GRAPHS:
        plan = plan.with_settings(graphs=False)
    return replace(setup, plan=plan)


@dataclass(eq=False)
class OpenRequest:
    """All that is needed to go on with a request in another worker."""

    id: int
    job: Job
    first_level: int  # of the worker's settings when it was submitted
    tokens: list[Token] = field(default_factory=list)  # those that have been reported
    is_in_worker: bool = False
    has_begun: bool = False  # in this worker
    cancel_reason: StopReason | None = None
    is_cancel_sent: bool = False
    answer_now: ThinkingBudget | None = None  # it has been asked for, and the worker has not yet obeyed
    is_answer_now_sent: bool = False
    recoveries: int = 0  # workers that failed while it was running
    strikes: int = 0  # those of the failures that it may have caused
    cleared_at: int | None = None  # while it is on probation, the number of tokens that ends that
    good_tokens: int = 0  # since its last strike

    def add_token(self, token: Token) -> bool:
        """Return whether it is new. A resumed run first replays what it had."""
        self.tokens.append(token)
        is_new = len(self.tokens) > len(self.job.done)
        self.good_tokens += is_new
        if self.good_tokens >= TOKENS_TO_FORGET:
            self.strikes = 0
        return is_new

    def withdraw(self) -> None:
        """Its worker has ended."""
        self.is_in_worker = self.has_begun = self.is_cancel_sent = self.is_answer_now_sent = False

    def add_segment(self, segment: Segment) -> None:
        self.job = replace(self.job, request=self.job.request.with_segment(segment))
        self.answer_now = None

    def job_at(self, level: int) -> Job:
        job = replace(self.job, done=max(self.job.done, tuple(self.tokens), key=len))
        return replace(job, drafting=DraftSettings()) if level >= WITHOUT_DRAFTS else job

    @property
    def is_on_probation(self) -> bool:
        return self.cleared_at is not None and len(self.tokens) < self.cleared_at


class Backoff:
    """Decides when the first settings get another try. Each try costs a load, so each that fails delays the next."""

    def __init__(self) -> None:
        self._good_tokens = 0  # since the last failure or try
        self._wait = 0  # in tokens

    def saw_token(self, has_first_settings: bool) -> None:
        self._good_tokens += 1
        if has_first_settings and self._good_tokens >= self._wait:
            self._wait = 0

    def saw_failure(self) -> None:
        self._good_tokens = 0

    def take_try(self, requests: list[OpenRequest]) -> bool:
        """Return whether a try is due. No try is due while a suspect of the failures is open."""
        if self._good_tokens < self._wait or any(request.strikes for request in requests):
            return False
        self._good_tokens, self._wait = 0, max(4 * self._wait, TOKENS_TO_FORGET)
        return True


def admissible(requests: list[OpenRequest]) -> list[OpenRequest]:
    """Those that the worker should be given now. Requests on probation join one at a time, and before all others."""
    outside = [request for request in requests if not request.is_in_worker]
    suspect = next((request for request in requests if request.is_on_probation), None)
    return [request for request in outside if suspect in (None, request) or request.cancel_reason]


def suspects(requests: list[OpenRequest]) -> list[OpenRequest]:
    """Of the failure that has just happened. With none that had begun, it was the load, and the oldest bears it."""
    if on_probation := [request for request in requests if request.is_on_probation]:
        return on_probation[:1]
    running = [request for request in requests if request.has_begun] or requests[:1]
    if any(request.strikes for request in running):  # the cause may be a request that fails before its first report
        return [request for request in requests if request.is_in_worker] or running
    return running


def strike(suspects: list[OpenRequest]) -> int:
    """Count a failure against these requests. Return the level of the next worker's settings."""
    for request in suspects:
        request.strikes += 1
        request.good_tokens = 0
        if request.strikes >= _STRIKES_FOR_PROBATION:
            request.cleared_at = max(len(request.tokens), len(request.job.done)) + _TOKENS_TO_CLEAR
    return min(max(request.first_level + request.strikes for request in suspects), WITHOUT_DRAFTS)


def is_guilty(suspects: list[OpenRequest]) -> bool:
    """Whether one request has failed with each of the settings."""
    return len(suspects) == 1 and suspects[0].strikes > len(TAKEOVERS)


def acquit(requests: list[OpenRequest]) -> None:
    """Another request has been found guilty, or the first settings are back."""
    for request in requests:
        request.strikes = request.first_level = 0
        request.cleared_at = None
