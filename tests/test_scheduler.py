"""The scheduler against scripted slots, and then the worker's protocol across a real pipe."""

from contextlib import closing
from itertools import islice
from types import SimpleNamespace

import pytest

from gguf_loader.errors import BadInput
from runtime.errors import LastingFailure, RunFailure
from runtime.execution.devices import Device
from runtime.execution.plan import ModelPlan, Plan
from runtime.execution.settings import EngineSettings
from runtime.execution.stage import Stage
from runtime.generation.events import Failed, Finished, PromptProgress, Stats, Token
from runtime.generation.scheduler import Scheduler
from runtime.models.model import Model
from runtime.request import Request
from runtime.runs.job import Job, Setup
from runtime.runs.loaded_models import LoadedModels
from runtime.runs.runner import Runner
from tests.runs import SAMPLED


class ScriptedSlot:
    """It reads its prompt in one chunk. Each step then gives the script's next token, or raises its next error."""

    def __init__(self, *script):
        self.script, self.is_prefilling, self.was_cleared = list(script), True, False
        self.generation = SimpleNamespace(reason=None)
        self.sequence = SimpleNamespace(clear=lambda: setattr(self, "was_cleared", True))

    def prefill(self, is_cancelled):
        self.is_prefilling = False
        return [PromptProgress(1, 1)]

    def decode(self):
        if isinstance(token := self.script.pop(0), Exception):
            raise token
        self.generation.reason = None if self.script else "length"
        return [Token(0, token, "")]

    def cancel(self):
        self.generation.reason = "interrupt"

    def finish(self):
        return [Finished(self.generation.reason, "", Stats(""))]


def scheduler_with(*slots):
    scheduler = Scheduler()
    for request_id, slot in enumerate(slots):
        scheduler.submit(request_id, slot if callable(slot) else lambda slot=slot: slot)
    return scheduler


def outcomes(scheduler):
    """Each token's id, stop reason and error message, in order and with its request's id."""
    seen = []
    while scheduler.has_work:
        for request_id, event in scheduler.step():
            match event:
                case Token(id=outcome) | Finished(reason=outcome) | Failed(error=Exception(args=[outcome])):
                    seen.append((request_id, outcome))
    return seen


def test_requests_are_served_in_the_order_of_their_arrival():
    served = outcomes(scheduler_with(ScriptedSlot(7, 8), ScriptedSlot(9)))
    assert served == [(0, 7), (0, 8), (0, "length"), (1, 9), (1, "length")]


def test_a_cancel_ends_its_own_request_at_once_whether_it_runs_or_waits():
    scheduler = scheduler_with(ScriptedSlot(1, 2, 3), ScriptedSlot(4), ScriptedSlot(5))
    scheduler.step()
    scheduler.cancel(1)
    scheduler.cancel(0)
    scheduler.cancel(99)
    assert outcomes(scheduler) == [(1, "interrupt"), (0, "interrupt"), (2, 5), (2, "length")]


def test_a_request_that_fails_ends_alone_and_a_failed_device_ends_all():
    def refused():
        raise BadInput("schema")

    poisoned = ScriptedSlot(1, LastingFailure("NaN"))
    served = outcomes(scheduler_with(refused, poisoned, ScriptedSlot(2)))
    assert served == [(0, "schema"), (1, 1), (1, "NaN"), (2, 2), (2, "length")] and poisoned.was_cleared
    with pytest.raises(RunFailure, match="device"):
        outcomes(scheduler_with(ScriptedSlot(RunFailure("device")), ScriptedSlot(2)))


def test_a_request_that_is_cancelled_at_once_saves_no_other_requests_state(small, tmp_path):
    model, models, scheduler = Model.read(small), LoadedModels(), Scheduler()
    stages = (Stage(Device("CPU", "cpu", 0), model.all_units),)
    list(models.load(Setup(Plan(ModelPlan(model, EngineSettings(256), stages)), 1)))
    list(models.generate(Job(Request([5, 6, 7], SAMPLED, 3), state=tmp_path / "first")))
    scheduler.submit(0, lambda: models.open_slot(Job(Request([9, 9], SAMPLED), done=(4,), state=tmp_path / "second")))
    scheduler.cancel(0)
    assert outcomes(scheduler) == [(0, 4), (0, "interrupt")]
    assert [path.name for path in tmp_path.iterdir()] == ["first"]


def test_an_abandoned_or_refused_request_costs_no_reload_and_leaks_into_no_other(small):
    model, loads = Model.read(small), []
    stages = (Stage(Device("CPU", "cpu", 0), model.all_units),)
    setup = Setup(Plan(ModelPlan(model, EngineSettings(100_000), stages)), 1)
    job = Job(Request([5, 6, 7], SAMPLED, 12))

    def ids(events):
        return [event.id for event in events if isinstance(event, Token)]

    with closing(Runner(recovers=True, on_opened=loads.append)) as runner:
        alone = ids(runner.events(setup, job))
        assert len(ids(islice(runner.events(setup, Job(Request([9, 9], SAMPLED))), 8))) == 6
        assert ids(runner.events(setup, job)) == alone
        with pytest.raises(BadInput, match="prompt is empty"):
            list(runner.events(setup, Job(Request([], SAMPLED))))
        assert ids(runner.events(setup, job)) == alone
    assert (len(alone), len(loads)) == (12, 1)
