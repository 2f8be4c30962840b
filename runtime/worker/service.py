"""The worker's side of the protocol: it obeys messages between steps, and steps the scheduler."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from longdraft.runtime.errors import REQUEST_ERRORS
from longdraft.runtime.generation.events import Failed
from longdraft.runtime.worker.job import Job, Setup
from longdraft.runtime.worker.protocol import (
    AnswerNow,
    Applied,
    Apply,
    Cancel,
    FromWorker,
    Load,
    Ready,
    Reports,
    Submit,
    ToWorker,
)

if TYPE_CHECKING:
    from longdraft.runtime.generation.request_state import RequestState
    from longdraft.runtime.worker.loaded_models import LoadedModels


class _Compiled(NamedTuple):
    """A request whose grammar was compiled beside the steps."""

    id: int
    request: "Future[RequestState]"


class Service:
    def __init__(self) -> None:
        self._inbox = SimpleQueue[ToWorker | _Compiled]()
        self._cancels_in_inbox = set[int]()
        self._models: LoadedModels | None = None
        self._compiler: ThreadPoolExecutor | None = None  # only a server has one
        self._compiling: dict[int, bool] = {}  # whether each such request has been cancelled

    def post(self, message: ToWorker) -> None:
        """Any thread may call this, and so may a signal handler."""
        if isinstance(message, Cancel):
            self._cancels_in_inbox.add(message.id)
        self._inbox.put(message)

    def work(self) -> Iterator[FromWorker]:
        """Obey the next message, or else run one step. With nothing to do, wait for a message."""
        if self._models and self._models.scheduler.has_work and self._inbox.empty():
            yield Reports(self._models.scheduler.step(), self._models.scheduler.usage)
            return
        match self._inbox.get():
            case Load(setup):
                yield from self._load(setup)
            case Submit(jobs):
                yield from self._submit(jobs)
            case Cancel(request_id, reason):
                self._cancels_in_inbox.discard(request_id)
                if request_id in self._compiling:
                    self._compiling[request_id] = True
                elif self._models:
                    self._models.scheduler.cancel(request_id, reason)
            case AnswerNow(request_id, closing) if self._models:
                self._models.scheduler.answer_now(request_id, closing)
            case _Compiled(request_id, request):
                yield from self._schedule(request_id, request.result)
                if self._compiling.pop(request_id):
                    self.post(Cancel(request_id))
            case Apply(function, arguments):
                yield Applied(function(*arguments))

    def _load(self, setup: Setup) -> Iterator[FromWorker]:
        from longdraft.runtime.worker.loaded_models import LoadedModels  # only a worker needs these imports

        models = LoadedModels(self._cancels_in_inbox.__contains__)
        yield from models.load(setup)
        self._models = models
        self._compiler = ThreadPoolExecutor(2) if setup.serving else None
        yield Ready()

    def _submit(self, jobs: dict[int, Job]) -> Iterator[FromWorker]:
        assert self._models
        for request_id, job in jobs.items():
            if self._compiler and job.request.grammar:
                self._compiling[request_id] = False
                future = self._compiler.submit(self._models.request_for, job)
                future.add_done_callback(partial(self._post_compiled, request_id))
            else:
                yield from self._schedule(request_id, partial(self._models.request_for, job))

    def _post_compiled(self, request_id: int, request: "Future[RequestState]") -> None:
        self._inbox.put(_Compiled(request_id, request))

    def _schedule(self, request_id: int, make: "Callable[[], RequestState]") -> Iterator[FromWorker]:
        assert self._models
        try:
            self._models.scheduler.submit(request_id, make())
        except REQUEST_ERRORS as error:
            yield Reports([(request_id, Failed(error))])
