"""Keeps the worker's slots full with the items of a batch."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note
from longdraft.runtime.batch.items import Item
from longdraft.runtime.batch.samples import Sample
from longdraft.runtime.generation.events import Event, Failed, Finished, Note, StopReason, Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.requests.collector import ReplyCollector

_WAITING_ITEMS_PER_SLOT = 64  # finished items that may wait in memory for an earlier one


class Answer(NamedTuple):
    item: Item
    replies: list[dict[str, Any]]  # one for each sample
    error: Exception | None = None
    place: dict[str, str] = {}  # the host and the kind of device, if a replica answered


SamplesOf = Callable[[Item, list[ReplyCollector]], Iterator[Sample]]  # It is also given the line's replies so far.


@dataclass(eq=False)
class _OpenItem:
    item: Item
    unsubmitted: Iterator[Sample] | None
    related: list[ReplyCollector]  # of its line, at all points of a sweep whose replies can share tokens
    waits_for: "_OpenItem | None"  # its line at the point before, in such a sweep
    collectors: list[ReplyCollector] = field(default_factory=list)  # of each sample
    running: dict[int, Sample] = field(default_factory=dict)  # by request id
    settled_by: int | None = None  # so many samples have settled its vote
    error: Exception | None = None

    @property
    def is_complete(self) -> bool:
        return self.unsubmitted is None and not self.running

    @property
    def can_submit(self) -> bool:
        return self.unsubmitted is not None and (self.waits_for is None or self.waits_for.is_complete)

    def answer(self) -> Answer:
        replies = [] if self.error else [each.fields() for each in self.collectors[: self.settled_by]]
        return Answer(self.item, replies, self.error)


class SlotFeeder:
    def __init__(self, engine: LLMEngine, samples: SamplesOf, next_item: Callable[[], Item | None]) -> None:
        """`next_item` returns None if there is no item at the moment."""
        self._executor = engine.executor
        self._setup = engine.setup
        self.on_tokens: Callable[[int], object] = lambda _: None  # is told how many each step has generated
        self._samples = samples
        self._next_item = next_item
        slots = engine.setup.plan.target.settings.slots
        self._most_requests = 2 * slots + 1  # the queue in the worker shows it which prefixes will be shared
        self._most_items = self._most_requests + _WAITING_ITEMS_PER_SLOT * slots
        self._open = deque[_OpenItem]()  # in the order of the input
        self._submitting: list[_OpenItem] = []  # those of them that may have samples left to submit
        self._newest: _OpenItem | None = None
        self._owners: dict[int, _OpenItem] = {}  # by request id

    def in_order(self) -> Iterator[Answer]:
        """After Ctrl-C, the running requests save their state, all end, and then KeyboardInterrupt is raised."""
        while True:
            while self._open and self._open[0].is_complete:
                yield self._open.popleft().answer()
            if not self.advance():
                break
        if self._executor.was_interrupted:
            raise KeyboardInterrupt

    def advance(self) -> bool:
        """Submit one sample, or else wait for one step. Return False if there was nothing to do."""
        if not self._executor.was_interrupted and self._submit_one():
            return True
        if not self._owners:
            return False
        reports = self._executor.reports(self._setup)
        for request_id, event in reports:
            self._take(request_id, event)
        self.on_tokens(sum(isinstance(event, Token) for _, event in reports))
        return True

    def take_complete(self) -> list[Answer]:
        """Those that are ready, whether or not the items before them are."""
        complete = [each for each in self._open if each.is_complete]
        for each in complete:
            self._open.remove(each)
        return [each.answer() for each in complete]

    def close(self) -> None:
        for owner in self._open:
            for sample in owner.running.values():
                if sample.run_file:
                    sample.run_file.close()

    def _submit_one(self) -> bool:
        """Return False if there is no room, or nothing left."""
        if len(self._owners) >= self._most_requests:
            return False
        self._submitting = [each for each in self._submitting if each.unsubmitted is not None]
        owner = next((each for each in self._submitting if each.can_submit), None)
        if owner is None:
            return self._open_next_item()
        assert owner.unsubmitted
        try:
            sample = next(owner.unsubmitted)
        except StopIteration:
            owner.unsubmitted = None
        except BadInput as error:
            self._fail(owner, error)
        else:
            request_id = self._executor.submit(sample.job)
            sample.collector.on_stop = partial(self._executor.cancel, request_id, "stop")
            self._owners[request_id] = owner
            owner.running[request_id] = sample
            owner.collectors.append(sample.collector)
        return True

    def _open_next_item(self) -> bool:
        if len(self._open) >= self._most_items or (item := self._next_item()) is None:
            return False
        before = self._newest
        if not (before and before.item.line == item.line and item.sweep.can_share_tokens):
            before = None
        related = before.related if before else []
        self._newest = _OpenItem(item, self._samples(item, related), related, before)
        self._open.append(self._newest)
        self._submitting.append(self._newest)
        return True

    def _take(self, request_id: int, event: Event | Failed) -> None:
        owner = self._owners[request_id]
        sample = owner.running[request_id]
        if isinstance(event, Note):
            note(event.text)
        elif not isinstance(event, Failed):
            sample.collector.take(event)
        elif owner.settled_by is None:
            self._fail(owner, event.error)
        if isinstance(event, Finished | Failed):
            del self._owners[request_id], owner.running[request_id]
            self._end(owner, sample)

    def _end(self, owner: _OpenItem, sample: Sample) -> None:
        reply, run_file = sample.collector, sample.run_file
        if run_file:
            if self._executor.was_interrupted:  # otherwise its result follows
                run_file.sync()
            run_file.close()
        if owner.item.sweep.can_share_tokens:
            owner.related.append(reply)
        if not reply.finished or owner.error or owner.settled_by:
            return
        if reply.schema_fault and reply.finished.reason == "eos":
            note(reply.schema_fault)
        if reply.finished.reason == "interrupt":
            owner.unsubmitted = iter(())  # it stays incomplete, so no record is written for it
        elif sample.vote and (count := sample.vote.settled_among(owner.collectors)):
            owner.settled_by = count
            self._cancel(owner, "stop")

    def _fail(self, owner: _OpenItem, error: Exception) -> None:
        owner.error = owner.error or error
        self._cancel(owner, "interrupt")

    def _cancel(self, owner: _OpenItem, reason: StopReason) -> None:
        owner.unsubmitted = None
        for request_id in owner.running:
            self._executor.cancel(request_id, reason)
