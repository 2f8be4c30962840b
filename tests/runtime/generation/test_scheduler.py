"""Who runs when, what is shared and what is given up. Then the worker's protocol across a real pipe."""

from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation import scheduler as scheduler_module
from longdraft.runtime.generation.events import Failed, Finished, Token
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage
from longdraft.runtime.request import Request
from longdraft.runtime.worker.executor import Executor
from longdraft.runtime.worker.job import Job, Setup
from longdraft.runtime.worker.loaded_models import LoadedModels
from tests.support import tiny
from tests.support.backends import make_backend
from tests.support.runs import SAMPLED, WatchedRunner, generate, random_prompt


class ServedModel:
    """A scheduler, with a log of its steps and its reports."""

    def __init__(self, file, context=512, **settings):
        self.runner = WatchedRunner(file, make_backend("cpu"), context, **settings)
        self.scheduler = Scheduler(self.runner)
        self.steps, self.reports, self.count = [], [], 0
        step = self.runner.step
        self.runner.step = lambda rows: (self.steps.append([len(each.ids) for each in rows]), step(rows))[1]

    def submit(self, prompt, count, sampling=SAMPLED, constraint=None):
        generation = Generation(Request(prompt, sampling, count), self.runner.context, b"<%d>".__mod__, constraint)
        self.scheduler.submit(self.count, RequestState(generation))
        self.count += 1

    def step_until(self, condition):
        while not condition():
            self.reports += self.scheduler.step()

    def finish(self):
        """Return each request's last report, in the order of their ends."""
        self.step_until(lambda: not self.scheduler.has_work)
        return {number: event for number, event in self.reports if isinstance(event, Finished | Failed)}

    def tokens(self, request_id):
        return [event.id for number, event in self.reports if number == request_id and isinstance(event, Token)]


def test_a_waiting_request_takes_the_first_free_slot_in_the_order_of_arrival(small):
    served = ServedModel(small, slots=2, spare_pages=2)
    for seed, count in enumerate([20, 3, 3, 3]):
        served.submit(random_prompt(4, seed), count)
    assert list(served.finish()) == [1, 2, 3, 0]
    assert served.steps[:4] == [[4, 4], [1, 1], [1, 1], [1, 4]] and len(served.steps) == 20


def test_a_cancel_ends_its_own_request_at_once_whether_it_runs_or_waits(small):
    served = ServedModel(small)
    for seed in range(3):
        served.submit(random_prompt(4, seed), 9)
    served.step_until(lambda: len(served.tokens(0)) == 2)
    for request_id in (1, 0, 99):
        served.scheduler.cancel(request_id)
    ends = [(number, end.reason, len(served.tokens(number))) for number, end in served.finish().items()]
    assert ends == [(1, "interrupt", 0), (0, "interrupt", 2), (2, "length", 9)]


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35", "deepseek4"])
def test_prompts_that_share_a_prefix_read_it_once_and_store_it_once(tmp_path, architecture):
    served = ServedModel(tiny.model(tmp_path, architecture), 2304, slots=16, spare_pages=7 + 16 - 9, snapshots=2)
    for seed in range(16):
        served.submit([*random_prompt(2000), 3 + seed, *random_prompt(19, seed)], 8)
    stats = [end.stats for end in served.finish().values()]
    assert sorted(each.reused_tokens for each in stats) == [0] + [2000] * 15
    assert sum(map(sum, served.steps)) == 2000 + 16 * (20 + 7)
    assert not any(each.preemptions for each in stats) and max(map(len, served.steps)) > 12


def test_a_full_pool_preempts_the_newest_request_and_never_ends_a_reply(small):
    served, prompts = ServedModel(small, 2 * PAGE, slots=2), [random_prompt(200, seed) for seed in range(2)]
    for prompt in prompts:
        served.submit(prompt, None)
    ends = served.finish()
    assert [(end.reason, end.stats.preemptions) for end in ends.values()] == [("context", 0), ("context", 1)]
    for number, prompt in enumerate(prompts):
        assert served.tokens(number) == generate(served.runner, prompt, SAMPLED, None).tokens


def test_a_long_prompt_is_read_in_chunks_that_keep_the_others_decoding(small, monkeypatch):
    """The clock counts 5 ms for a row, so a whole chunk would take 2.6 s."""
    served = ServedModel(small, 4096, slots=2, spare_pages=1)
    monkeypatch.setattr(scheduler_module.time, "perf_counter", lambda: 0.005 * sum(map(sum, served.steps)))
    served.submit(random_prompt(9), 200)
    served.step_until(lambda: served.tokens(0))
    served.submit(random_prompt(4000, 1), 1)
    assert list(served.finish()) == [1, 0]
    assert 40 < max(map(sum, served.steps)) <= 50 and all(step[0] == 1 for step in served.steps[1:])


class BrokenSchema:
    """It allows every token, until it has seen three."""

    def __init__(self):
        self.seen = 0

    def masks(self, draft):
        if self.seen == 3:
            raise BadInput("schema")

    def accept(self, token):
        self.seen += 1


def test_a_request_that_fails_ends_alone_and_a_failed_device_ends_all(small, monkeypatch):
    served = ServedModel(small, slots=2, spare_pages=1)
    monkeypatch.setattr(Generation, "sampler_settings", lambda self, size: self.request.sampling.packed(size))
    served.submit([5, 6], 9, constraint=BrokenSchema())
    served.submit([7, 8], 9)
    failed, other = served.finish().values()
    assert (str(failed.error), len(served.tokens(0)), other.reason) == ("schema", 3, "length")
    assert served.tokens(1) == generate(served.runner, [7, 8], SAMPLED, 9).tokens

    def broken(*_):
        raise RuntimeError("device")

    monkeypatch.setattr(served.runner.stages[0], "launch", broken)
    served.submit([5], 9)
    served.submit([6], 9)
    with pytest.raises(RunFailure, match="2 rows of 2 sequences"):
        served.finish()


def test_a_failure_beside_a_prompt_on_a_split_model_changes_no_token(small, monkeypatch):
    served, prompt = ServedModel(small, slots=2, spare_pages=1, cuts=[1], chunk=32), random_prompt(400)
    monkeypatch.setattr(Generation, "sampler_settings", lambda self, size: self.request.sampling.packed(size))
    served.submit([5, 6], 9, constraint=BrokenSchema())
    served.step_until(lambda: served.tokens(0))
    served.submit(prompt, 9)
    assert isinstance(served.finish()[0], Failed)
    assert served.tokens(1) == generate(served.runner, prompt, SAMPLED, 9).tokens


def test_a_request_that_is_cancelled_at_once_saves_no_other_requests_state(small, tmp_path):
    model, models = Model.read(small), LoadedModels()
    stages = (Stage(Device("CPU", "cpu", 0), model.all_units),)
    list(models.load(Setup(Plan(ModelPlan(model, EngineSettings(256), stages)), 1)))
    first = Job(Request([5, 6, 7], SAMPLED, 3), state=tmp_path / "first")
    list(models.generate(first))
    second = replace(first, request=Request([9, 9], SAMPLED), done=(Token(0, 4, ""),), state=tmp_path / "second")
    models.scheduler.submit(0, models.request_for(second))
    models.scheduler.cancel(0)
    (_, token), (_, end) = models.scheduler.step()
    assert (token.id, end.reason) == (4, "interrupt")
    assert [path.name for path in tmp_path.iterdir()] == ["first"]


def test_an_abandoned_or_refused_request_costs_no_reload_and_leaks_into_no_other(small):
    model, loads = Model.read(small), []
    stages = (Stage(Device("CPU", "cpu", 0), model.all_units),)
    setup = Setup(Plan(ModelPlan(model, EngineSettings(100_000), stages)), 1)
    job = Job(Request([5, 6, 7], SAMPLED, 12))

    def ids(events):
        return [event.id for event in events if isinstance(event, Token)]

    with closing(Executor(recovers=True, on_opened=loads.append)) as executor:
        alone = ids(executor.events(setup, job))
        assert len(ids(islice(executor.events(setup, Job(Request([9, 9], SAMPLED))), 8))) == 6
        assert ids(executor.events(setup, job)) == alone
        with pytest.raises(BadInput, match="prompt is empty"):
            list(executor.events(setup, Job(Request([], SAMPLED))))
        assert ids(executor.events(setup, job)) == alone
    assert (len(alone), len(loads)) == (12, 1)
