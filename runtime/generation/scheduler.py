"""Decides what each step does, and for which request. Every command's replies come from here.

An engine holds one sequence, so there is one slot. Other requests wait for it, first come, first served.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from gguf_loader.errors import BadInput
from runtime.errors import LastingFailure
from runtime.generation.events import Event, Failed, Finished, Stats

if TYPE_CHECKING:
    from runtime.generation.slot import Slot

Report = tuple[int, Event | Failed]  # a request's id, and what happened to it

# These errors follow from one request. After any other, the engine cannot be trusted, and the error is raised.
_REQUEST_ERRORS = BadInput, LastingFailure


class _Running(NamedTuple):
    id: int
    slot: Slot


class Scheduler:
    def __init__(self, is_cancel_on_its_way: Callable[[int], bool] = lambda _: False) -> None:
        """`is_cancel_on_its_way` is asked during a request's prefill chunk, and aborts the chunk if it is true."""
        self._is_cancel_on_its_way = is_cancel_on_its_way
        self._waiting: dict[int, Callable[[], Slot]] = {}
        self._running: _Running | None = None
        self._reports: list[Report] = []

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting or self._reports)

    def submit(self, request_id: int, open_slot: Callable[[], Slot]) -> None:
        """`open_slot` is called when the request's turn comes. Its last report is a `Finished` or a `Failed`."""
        self._waiting[request_id] = open_slot
        self._admit()

    def cancel(self, request_id: int) -> None:
        """A request that has ended already is left alone."""
        if self._running and self._running.id == request_id:
            self._running.slot.cancel()
        elif self._waiting.pop(request_id, None):
            self._reports.append((request_id, Finished("interrupt", "", Stats(""))))

    def step(self) -> list[Report]:
        """Run at most one prefill chunk or one decoding step. Return all that has happened since the last call."""
        self._admit()
        if self._running:
            request_id, slot = self._running
            try:
                self._reports += [(request_id, event) for event in self._advance(request_id, slot)]
            except _REQUEST_ERRORS as error:
                slot.sequence.clear()  # its caches may hold NaNs, which no later prompt may reuse
                self._running = None
                self._reports.append((request_id, Failed(error)))
        reports, self._reports = self._reports, []
        return reports

    def _advance(self, request_id: int, slot: Slot) -> list[Event]:
        if slot.is_prefilling:
            return slot.prefill(lambda: self._is_cancel_on_its_way(request_id))
        if not slot.generation.reason:
            return slot.decode()
        self._running = None
        return slot.finish()

    def _admit(self) -> None:
        while self._waiting and not self._running:
            request_id = next(iter(self._waiting))
            open_slot = self._waiting.pop(request_id)
            try:
                self._running = _Running(request_id, open_slot())
            except _REQUEST_ERRORS as error:
                self._reports.append((request_id, Failed(error)))


def run_alone(slot: Slot) -> Iterator[Event]:
    """The events of one request, for a caller that holds the engine itself. A failure is raised."""
    scheduler = Scheduler()
    scheduler.submit(0, lambda: slot)
    while scheduler.has_work:
        for _, event in scheduler.step():
            if isinstance(event, Failed):
                raise event.error
            yield event
