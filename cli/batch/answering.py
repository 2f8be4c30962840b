"""Keeps the worker's slots full, and hands back the items in the order of the input."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cli.batch.items import Item
from cli.batch.work import Sample, Work
from cli.prepared import Prepared
from gguf_loader.errors import BadInput
from runtime.generation.events import Event, Failed, Finished

_WAITING_ITEMS_PER_SLOT = 64  # finished items that may wait in memory for an earlier one


@dataclass(eq=False)
class Answer:
    item: Item
    unsubmitted: Iterator[Sample] | None
    replies: list[dict[str, Any]] = field(default_factory=list)  # of each sample. It is empty until that has ended.
    running: dict[int, tuple[int, Sample]] = field(default_factory=dict)  # by request id, with the sample's index
    error: Exception | None = None

    @property
    def is_complete(self) -> bool:
        return self.unsubmitted is None and not self.running


class Answering:
    def __init__(self, prepared: Prepared, work: Work, items: Iterator[Item]) -> None:
        self._runner = prepared.runner
        self._setup = prepared.setup
        self._work = work
        self._items = items
        slots = prepared.setup.plan.target.settings.slots
        self._most_requests = 2 * slots + 1  # the queue in the worker shows it which prefixes will be shared
        self._most_items = self._most_requests + _WAITING_ITEMS_PER_SLOT * slots
        self._answers = deque[Answer]()  # in the order of the input
        self._owners: dict[int, Answer] = {}  # by request id

    def __iter__(self) -> Iterator[Answer]:
        """After Ctrl-C, the running requests save their state, all end, and then KeyboardInterrupt is raised."""
        while True:
            while self._answers and self._answers[0].is_complete:
                yield self._answers.popleft()
            if not self._runner.was_interrupted and self._submit_one():
                continue
            if not self._owners:
                break
            for request_id, event in self._runner.reports(self._setup):
                self._take(request_id, event)
        if self._runner.was_interrupted:
            raise KeyboardInterrupt

    def close(self) -> None:
        for answer in self._answers:
            for _, sample in answer.running.values():
                if sample.run_file:
                    sample.run_file.close()

    def _submit_one(self) -> bool:
        """Return False if there is no room, or nothing left."""
        if len(self._owners) >= self._most_requests:
            return False
        if not self._answers or self._answers[-1].unsubmitted is None:
            if len(self._answers) >= self._most_items or (item := next(self._items, None)) is None:
                return False
            self._answers.append(Answer(item, self._work.samples(item)))
        answer = self._answers[-1]
        assert answer.unsubmitted
        try:
            sample = next(answer.unsubmitted)
        except StopIteration:
            answer.unsubmitted = None
        except BadInput as error:
            self._fail(answer, error)
        else:
            request_id = self._runner.submit(sample.job)
            self._owners[request_id] = answer
            answer.running[request_id] = len(answer.replies), sample
            answer.replies.append({})
        return True

    def _take(self, request_id: int, event: Event | Failed) -> None:
        answer = self._owners[request_id]
        index, (_, reply, run_file) = answer.running[request_id]
        if isinstance(event, Failed):
            self._fail(answer, event.error)
        else:
            reply.add(run_file.record(event) if run_file else event)
        if isinstance(event, Finished):
            reply.finish(event)
            answer.replies[index] = reply.fields
            if event.reason == "interrupt" and not answer.error:
                answer.unsubmitted = iter(())  # it stays incomplete, so no record is written for it
        if isinstance(event, Finished | Failed):
            del self._owners[request_id], answer.running[request_id]
            if run_file:
                run_file.close()

    def _fail(self, answer: Answer, error: Exception) -> None:
        answer.error = answer.error or error
        answer.unsubmitted = None
        for request_id in answer.running:
            self._runner.cancel(request_id)
