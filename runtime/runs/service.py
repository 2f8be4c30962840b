"""The worker's side of the protocol: it obeys messages between steps, and steps the scheduler."""

from collections.abc import Iterator
from functools import cached_property
from queue import SimpleQueue
from typing import TYPE_CHECKING

from runtime.generation.scheduler import Scheduler
from runtime.runs.protocol import Applied, Apply, Cancel, FromWorker, Load, Ready, Reports, Submit, ToWorker

if TYPE_CHECKING:
    from runtime.runs.loaded_models import LoadedModels


class Service:
    def __init__(self) -> None:
        self._inbox = SimpleQueue[ToWorker]()
        self._cancels_in_inbox = set[int]()
        self._scheduler = Scheduler(self._cancels_in_inbox.__contains__)

    @cached_property
    def _models(self) -> "LoadedModels":
        from runtime.runs.loaded_models import LoadedModels  # it imports torch, which takes seconds

        return LoadedModels()

    def post(self, message: ToWorker) -> None:
        """Any thread may call this, and so may a signal handler."""
        if isinstance(message, Cancel):
            self._cancels_in_inbox.add(message.id)
        self._inbox.put(message)

    def work(self) -> Iterator[FromWorker]:
        """Obey the next message, or else run one step. With nothing to do, wait for a message."""
        if self._scheduler.has_work and self._inbox.empty():
            if reports := self._scheduler.step():
                yield Reports(reports)
            return
        match self._inbox.get():
            case Load(setup):
                yield from self._models.load(setup)
                yield Ready()
            case Submit(request_id, job):
                self._scheduler.submit(request_id, lambda: self._models.open_slot(job))
            case Cancel(request_id):
                self._cancels_in_inbox.discard(request_id)
                self._scheduler.cancel(request_id)
            case Apply(function, arguments):
                yield Applied(function(*arguments))
