"""Decides what each step does, and for which requests. Every command's replies come from here.

Each step holds a token and its draft for every request that is decoding, and then chunks of prompts. Requests join and
leave between steps. None of these choices changes a bit of any reply.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from longdraft.runtime.backends.backend import StepAborted
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.drafters.drafter import Ask, CommittedRows, DraftModel
from longdraft.runtime.drafters.drafters import Drafters
from longdraft.runtime.engine.rows import Outcome, Rows
from longdraft.runtime.errors import REQUEST_ERRORS
from longdraft.runtime.generation.admission import Admission
from longdraft.runtime.generation.events import Event, Failed, NewSegment, Note, Report, StopReason, Usage
from longdraft.runtime.generation.prefill_budget import PrefillBudget
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.serving import Serving
from longdraft.runtime.kv_cache.snapshots import Snapshot
from longdraft.runtime.kv_cache.state_pool import StatePool
from longdraft.runtime.request import ThinkingBudget

if TYPE_CHECKING:
    from longdraft.runtime.engine.model_runner import ModelRunner

_PIPELINED_CHUNKS = 16  # for each stage of a split model. No request joins until they are read.
_SNAPSHOT_SHARE = 0.02  # of a prefill's time, at most, for the snapshots that keep its progress
_OLDEST_SHARE = 4  # the oldest prompt gets at least one in so many of a step's prompt rows


class ScheduledRows(NamedTuple):
    """One request's part of a step."""

    request: RequestState
    rows: Rows
    draft: list[int] | None = None  # None for a prompt chunk


class Scheduler:
    def __init__(
        self,
        runner: ModelRunner,
        draft_model: DraftModel | None = None,
        is_cancel_on_its_way: Callable[[int], bool] = lambda _: False,
        serving: Serving | None = None,
    ) -> None:
        """`is_cancel_on_its_way` is asked during a step of prompt chunks alone, which can take a CPU minutes."""
        settings = runner.settings
        store = runner.state_store(draft_model.shared_state if draft_model else None)
        self.pool = StatePool(store, settings, serving.idle_pages if serving else None)
        self._drafters = Drafters(draft_model, reuses_prefixes=settings.snapshots > 0 or settings.slots > 1)
        self.runner = runner
        self._is_cancel_on_its_way = is_cancel_on_its_way
        self._ids: dict[RequestState, int] = {}
        self._admission = Admission(self.pool, lookahead=settings.slots)
        self._announced = set[RequestState]()  # their `before_admission` has been called
        self._running: list[RequestState] = []  # oldest first
        # A step that streams experts takes about as long with few rows as with many.
        self._budget = PrefillBudget(expects_arrivals=serving is not None and not runner.streams_experts)
        self._pipelined: list[ScheduledRows] = []  # chunks that the pipeline has not finished
        self._pipeline: Iterator[list[Outcome]] = iter(())
        self._reports: list[Report] = []

    @property
    def has_work(self) -> bool:
        return bool(self._ids or self._reports)

    @property
    def usage(self) -> Usage:
        return Usage(len(self._running), self.runner.settings.pages - self.pool.tree.available)

    def submit(self, request_id: int, request: RequestState) -> None:
        """Its last report is a `Finished` or a `Failed`."""
        request.generation.stats.backend = self.runner.backend_names
        request.generation.stats.graph_captures = self.runner.captures
        self._ids[request] = request_id
        self._admission.waiting.append(request)

    def cancel(self, request_id: int, reason: StopReason = "interrupt") -> None:
        """A request that has ended already is left alone."""
        for request in [request for request, own_id in self._ids.items() if own_id == request_id]:
            request.cancel(reason)
            if not request.is_running:
                self._finish(request)
            elif self._pipelined and self._pipelined[0].request is request:
                self._abandon([request])

    def answer_now(self, request_id: int, closing: ThinkingBudget) -> None:
        """Close the request's thought at its next token."""
        for request, own_id in self._ids.items():
            if own_id == request_id and not request.generation.reason:
                self._report(request, [NewSegment(request.generation.answer_now(closing))])

    def forget(self) -> None:
        """Drop all that earlier requests have left or taught. No request may be open."""
        self.pool.forget()
        self._drafters.forget()

    def step(self) -> list[Report]:
        """Run at most one step of the runner. Return all that has happened since the last call."""
        if not self._pipelined:
            for request in [request for request in self._running if request.has_ended]:
                self._finish(request)
            for request in [request for request in self._running if request.generation.needs_restart]:
                self._restart(request)
            self._admit()
        if self._running and not self._reports:  # a step can be long, so news goes out first
            self._run_step()
        reports, self._reports = self._reports, []
        return reports

    # Joining and leaving

    def _admit(self) -> None:
        for request in self._admission.candidates():
            if request not in self._announced and self._admission.has_room(request):
                self._announced.add(request)
                self._report(request, request.before_admission())
            if request.has_ended:
                self._finish(request)
            elif sequence := self._admission.admit(request, self._running):
                generation = request.generation
                settings = generation.sampler_settings(self.runner.vocabulary)
                self.runner.sampler.set(sequence.slot, settings, generation.tokens)
                self._report(request, request.start(sequence))
                self._drafters.open(request.drafted)
                self._running.append(request)

    def _finish(self, request: RequestState) -> None:
        if request.is_running:
            self._report(request, request.before_closing())
            self._report(request, [Note(remark, is_routine=True) for remark in self._release(request)])
        else:
            self._admission.remove(request)
        self._report(request, request.last_events())
        self._drop_id(request)

    def _fail(self, request: RequestState, error: Exception) -> None:
        self._release(request, keeps_tokens=False)  # its last rows may hold NaNs
        request.cancel()
        self._reports.append((self._ids[request], Failed(error)))
        self._drop_id(request)

    def _preempt(self, request: RequestState) -> None:
        self._release(request)
        request.preempt()
        self._admission.waiting.insert(0, request)

    def _restart(self, request: RequestState) -> None:
        self._release(request)
        request.restart()
        self._admission.waiting.insert(0, request)

    def _release(self, request: RequestState, keeps_tokens: bool = True) -> list[str]:
        """Return the drafters' remarks."""
        self._running.remove(request)
        self.pool.close(request.sequence, keeps_tokens)
        self._admission.unblock()
        return self._drafters.close(request.drafted)

    def _drop_id(self, request: RequestState) -> None:
        del self._ids[request]
        self._announced.discard(request)

    def _abandon(self, requests: list[RequestState]) -> None:
        """Their chunk may be half done, or only some stages may have read it."""
        self._pipelined = []
        for request in requests:
            request.sequence.is_torn = True
            request.cancel()

    def _report(self, request: RequestState, events: Iterable[Event]) -> None:
        for event in events:
            self._reports.append((self._ids[request], event))

    # Filling a step

    def _fill_step(self, requests: list[RequestState]) -> tuple[list[ScheduledRows], float]:
        """The work of these running requests, and the time at which their step began."""
        decoding = self._make_room(requests)
        for request in decoding:
            if events := request.before_decoding():
                self._report(request, events)
        start = time.perf_counter()
        chunks = self._prompt_chunks(requests, len(decoding))
        return (self._verifications(decoding, chunks) + chunks if decoding else chunks), start

    def _make_room(self, requests: list[RequestState]) -> list[RequestState]:
        """Give each decoding request pages for its next rows, and return those requests. The newest ones give way."""
        decoding = []
        for request in requests:
            while request.is_running and not request.needs_prefill:
                sequence = request.sequence
                if self.pool.reserve(sequence, len(sequence.tokens)):
                    decoding.append(request)
                    break
                if not self._can_preempt(self._running[-1]):
                    break
                self._preempt(self._running[-1])
        return decoding

    def _can_preempt(self, request: RequestState) -> bool:
        return True

    def _draft_limit(self, request: RequestState) -> int:
        return min(MAX_SPAN_ROWS, request.generation.room) - 1

    def _prompt_chunks(self, requests: list[RequestState], decoding: int) -> list[ScheduledRows]:
        """The shortest prompt goes first, but the oldest always gets a share of the rows."""
        settings = self.runner.settings
        prefilling = [request for request in requests if request.needs_prefill and request.is_running]
        if not prefilling:
            return []
        budget = self._budget.prompt_rows(sum(not request.needs_prefill for request in self._running))
        room = min(self.runner.chunk, settings.width - decoding, budget)
        oldest = prefilling[0]
        reserved = min(room // _OLDEST_SHARE, oldest.unread)
        scored_room = settings.scored_rows - decoding - len(prefilling)  # beyond one row for each
        work = []
        for request in sorted(prefilling, key=lambda request: request.unread):
            if request is oldest:
                reserved = 0
            limit = min(room - reserved, scored_room + 1) if request.scores_prompt else room - reserved
            if limit:
                try:
                    rows = next(request.prefill_rows(limit))
                except REQUEST_ERRORS as error:
                    self._fail(request, error)
                    continue
                work.append(ScheduledRows(request, rows))
                room -= len(rows.ids)
                scored_room -= max(rows.scored - 1, 0)
        return work

    def _verifications(self, decoding: list[RequestState], chunks: list[ScheduledRows]) -> list[ScheduledRows]:
        settings = self.runner.settings
        rows = len(decoding) + sum(len(each.rows.ids) for each in chunks)
        scored = len(decoding) + sum(each.rows.scored for each in chunks)
        spare_rows = min(settings.width - rows, settings.scored_rows - scored)
        asks = [Ask(request.drafted, self._draft_limit(request)) for request in decoding]
        work = []
        for request, draft in zip(decoding, self._drafters.propose(asks, rows, spare_rows), strict=True):
            try:
                work.append(ScheduledRows(request, request.verify_rows(draft), draft))
            except REQUEST_ERRORS as error:
                self._fail(request, error)
        return work

    def _start_pipeline(self, first: ScheduledRows) -> list[ScheduledRows]:
        """On a split model, the stages read consecutive chunks of one prompt at once. Return the next step's work."""
        request, chunk = first.request, len(first.rows.ids)
        most = min(_PIPELINED_CHUNKS * self.runner.stage_count, self._budget.prompt_rows(0) // chunk)
        if most < 2 or first.rows.end == request.next_stop() or request.scores_prompt:
            return [first]
        try:
            chunks = list(islice(request.prefill_rows(chunk), most))
        except REQUEST_ERRORS as error:
            self._fail(request, error)
            return []
        self._pipelined = [ScheduledRows(request, rows) for rows in chunks]
        self._pipeline = self.runner.pipeline([[rows] for rows in chunks])
        return self._pipelined[:1]

    # Running it

    def _run_step(self) -> None:
        if self._pipelined:
            work, start = self._pipelined[:1], time.perf_counter()
        else:
            work, start = self._fill_step(list(self._running))
            if len(work) == 1 and work[0].draft is None and self.runner.stage_count > 1:
                work = self._start_pipeline(work[0])
        launch = time.perf_counter()
        if work and (outcomes := self._launch(work)):
            self._conclude(work, outcomes, start, launch)

    def _conclude(self, work: list[ScheduledRows], outcomes: list[Outcome], start: float, launch: float) -> None:
        """`start` is when the step began, with its drafts. `launch` is when the runner began on it."""
        committed = [rows for rows in map(self._take, work, outcomes) if rows]
        rows = sum([len(each.rows.ids) for each in work])
        self._drafters.observe(committed, rows, time.perf_counter() - launch)
        seconds = time.perf_counter() - start
        self._budget.saw_step(rows, work[-1].draft is None, seconds)
        expert_hits, expert_lookups = self.runner.take_expert_counts()
        for each in work:
            if each.request in self._ids:
                self._settle(each, rows, seconds)
                if expert_lookups:
                    each.request.generation.stats.count_experts(expert_hits, expert_lookups, len(each.rows.ids) / rows)

    def _launch(self, work: list[ScheduledRows]) -> list[Outcome] | None:
        """Return None if all the step's requests were cancelled during it."""
        if work[0].draft is not None:
            return self.runner.step([each.rows for each in work])
        ids = [self._ids[each.request] for each in work]
        try:
            with self.runner.aborting_when(lambda: all(map(self._is_cancel_on_its_way, ids))):
                if not self._pipelined:
                    return self.runner.step([each.rows for each in work])
                outcomes = next(self._pipeline)
        except StepAborted:
            self._abandon([each.request for each in work])
            return None
        del self._pipelined[0]
        return outcomes

    def _take(self, work: ScheduledRows, outcome: Outcome) -> CommittedRows | None:
        """Accept and commit. Return None if the request has failed."""
        request, rows, draft = work
        logits = None
        if request.generation.request.logprobs is not None and outcome.picks:
            first = outcome.first_scored
            logits = self.runner.sampler.logits[first : first + len(outcome.picks)].cpu().numpy()
        try:
            self.runner.check_finite(rows, outcome)
            if draft is None:
                self._report(request, request.take_chunk(rows, outcome.picks, logits))
                return CommittedRows(request.drafted, rows.position, len(rows.ids), outcome.first_row, True)
            taken = request.take_verified(rows, outcome.picks, draft, logits)
        except REQUEST_ERRORS as error:
            self._fail(request, error)
            return None
        if draft and taken:
            stats = request.generation.stats
            taken[-1] = replace(taken[-1], acceptance=stats.accepted / (stats.drafted + len(draft)))
        self._report(request, taken)
        return CommittedRows(request.drafted, rows.position, len(taken), outcome.first_row, False)

    def _settle(self, work: ScheduledRows, step_rows: int, seconds: float) -> None:
        """The drafters have followed the step, so other requests can now share its rows."""
        request, rows, draft = work
        stats = request.generation.stats
        self.pool.publish(request.sequence)
        if draft is None:
            if request.was_restarted:
                stats.generate_seconds += seconds
            else:
                stats.prompt_seconds += seconds
            request.after_chunk(step_rows, seconds, self._snapshot_after_chunk(request, seconds))
            return
        stats.steps += 1
        stats.drafted += len(draft)
        stats.generate_seconds += seconds
        if self.runner.captures:
            stats.graph_replays += 1

    def _snapshot_after_chunk(self, request: RequestState, seconds: float) -> Snapshot | None:
        """Return the snapshot of a stop. Between stops, one snapshot moves along, so that a cancel loses little."""
        request.unsaved_seconds += seconds
        is_at_a_stop = not request.needs_prefill or request.sequence.length in request.snapshot_stops
        is_due = request.unsaved_seconds * _SNAPSHOT_SHARE > self.pool.snapshot_seconds
        if self._pipelined or not (is_at_a_stop or is_due):
            return None
        if request.progress_snapshot and not request.progress_snapshot.was_restored:
            self.pool.snapshots.drop(request.progress_snapshot)
        snapshot, request.unsaved_seconds = self.pool.snapshot(request.sequence), 0
        request.progress_snapshot = None if is_at_a_stop else snapshot
        return snapshot if is_at_a_stop else None


def run_alone(scheduler: Scheduler, request: RequestState) -> Iterator[Event]:
    """The events of one request, for a caller that holds the runner itself. A failure is raised."""
    scheduler.submit(0, request)
    while scheduler.has_work:
        for _, event in scheduler.step():
            if isinstance(event, Failed):
                raise event.error
            yield event
