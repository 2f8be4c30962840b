"""`--spec-type auto` on recorded traces, with fixed tables of costs in place of a clock."""

import json
import random
import statistics

import pytest

from longdraft.runtime.drafters.drafter import Ask, CommittedRows, DraftState
from longdraft.runtime.drafters.drafters import Drafters
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.engine.rows import Pick
from tests.support import tiny
from tests.support.paths import DATA


def stored_traces(name):
    lines = (DATA / name).read_text().splitlines()
    return {trace["name"]: trace for trace in map(json.loads, lines)}


TRACES = stored_traces("traces.jsonl")  # the tuner's constants were fitted to these
HELD_OUT = stored_traces("held-out-traces.jsonl")  # and never to these
# A step by its count of guesses; a drafter's first guess, each later one, and its reading of a token. In plain steps.
MACHINES = {
    "cpu": ([1, 1.05, 1.1, 1.22, 1.35, 1.42, 1.48, 1.6, *(2.05 + 0.06 * n for n in range(8))], 0.14, 0.14, 0.01),
    "card": ([1 + 0.02 * n for n in range(16)], 0.1, 0.1, 0.002),
    "experts": ([1 + 0.45 * n for n in range(16)], 0.12, 0.12, 0.003),
    "block": ([1 + 0.1 * n for n in range(16)], 0.35, 0.02, 0.002),
}

# Measured on AVX2 with Q4_K_M, where arithmetic sets the pace from four rows on.
STEEP = [1, 1, 1.13, 1.4, 2.1, 2.25, 2.55, 2.9, 3.4, 3.5, 3.75, 4.05, 4.7, 4.9, 5.2, 5.5], 0.175, 0.175, 0.03


SLOW_DRAFTER = MACHINES["cpu"][0], 1.6, 1.6, 0.25  # an F16 model that drafts for its own Q8_0 form
SLOW_READER = MACHINES["cpu"][0], 0.14, 0.14, 0.1
ALL_MACHINES = MACHINES | {"steep": STEEP, "slow drafter": SLOW_DRAFTER, "slow reader": SLOW_READER}


class Replay:
    """Stands for the clock, the target and the drafting model."""

    def __init__(self, trace, machine, useless=(), noise=0.0, seed=0):
        self.text, self.start = trace["prompt"] + trace["reply"], len(trace["prompt"])
        self.guesses = [Pick(-1 if i in useless else token, p) for i, (token, p) in enumerate(trace["guesses"])]
        self.step, self.first, self.later, self.reading = ALL_MACHINES[machine]
        self.can_stop = self.can_catch_up = machine != "block"
        self.least_guess_cost = 0.8 * self.later
        self.now, self.spent, self.read = 0.0, 0.0, 0
        self.random, self.noise, self.drafts = random.Random(seed), noise, []

    def spend(self, cost):
        stall = 20 if self.noise and self.random.random() < 0.01 else 1
        self.now += 0.03 * cost * stall * self.random.lognormvariate(0, self.noise)
        self.spent += cost

    def follow(self, length):
        self.spend(self.reading * max(length - self.read, 0))
        self.read = length

    def observe(self, step):
        (fed,) = step
        if fed.is_prefill or not self.can_catch_up:
            self.follow(fed.position + fed.kept + 1)

    def guess(self, asks, wants_more):
        ((request, limit),) = asks
        self.follow(len(request.tokens))
        picks, ahead = [], self.guesses[len(request.tokens) - self.start :][:limit]
        while len(picks) < len(ahead) and (not picks or not self.can_stop or wants_more(request, picks)):
            self.spend(self.later if picks else self.first)
            picks.append(ahead[len(picks)])
        return [picks]

    def close(self, request):
        pass

    def timed(self, cost):
        start = self.now
        self.spend(cost)
        return self.now - start

    def speed(self, settings, reply=None):
        """As a multiple of plain decoding's."""
        drafters, tokens = Drafters(self, clock=lambda: self.now), self.text[: self.start]
        request = DraftState(tokens, None, None, settings, reply)
        drafters.open(request)
        for position in range(0, self.start, 512):
            rows = min(512, self.start - position)
            if position + rows == self.start:
                tokens.append(self.text[self.start])
            drafters.observe([CommittedRows(request, position, rows, 0, True)], rows, self.timed(rows / 16))
        self.spent = 0
        while len(tokens) < len(self.text):
            position = len(tokens) - 1
            (draft,) = drafters.propose([Ask(request, min(15, len(self.text) - len(tokens) - 1))], 1, 15)
            self.drafts.append(len(draft))
            seconds = self.timed(self.step[len(draft)])
            for guess in [*draft, None]:
                tokens.append(self.text[len(tokens)])
                if guess != tokens[-1]:
                    break
            drafters.observe(
                [CommittedRows(request, position, len(tokens) - 1 - position, 0, False)], 1 + len(draft), seconds
            )
        self.remarks = drafters.close(request)
        return (len(self.text) - self.start - 1) / self.spent

    def tuned(self, ngram=15, model=15, shortest=0, reply=None):
        return self.speed(DraftSettings(ngram, 12, model, shortest, tunes=True), reply)


def best_fixed(trace, machine):
    every = [DraftSettings(**{kind: length}) for length in range(16) for kind in ("ngram", "model")]
    return max(Replay(trace, machine).speed(settings) for settings in every)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", TRACES)
def test_it_reaches_095_of_the_best_fixed_setting_through_noise_and_stalls(name, machine):
    speeds = [Replay(TRACES[name], machine, noise=0.08, seed=seed).tuned() for seed in range(20, 25)]
    assert statistics.median(speeds) >= 0.95 * best_fixed(TRACES[name], machine)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", HELD_OUT)
def test_it_reaches_095_on_replies_that_it_was_not_fitted_to(name, machine):
    speeds = [Replay(HELD_OUT[name], machine, noise=0.08, seed=seed).tuned() for seed in range(20, 25)]
    assert statistics.median(speeds) >= 0.95 * best_fixed(HELD_OUT[name], machine)


@pytest.mark.parametrize(
    "machine", ["block", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cpu", "card", "experts"))]
)
def test_no_seed_falls_below_085_after_early_stalls_or_rejections(machine):
    traces = TRACES | HELD_OUT
    for name in ("json at 0", "reasoning at 0") if machine == "block" else traces:
        worst = min(Replay(traces[name], machine, noise=0.08, seed=seed).tuned() for seed in range(25))
        assert worst >= 0.85 * best_fixed(traces[name], machine), name


def test_it_does_not_draft_too_far_where_rows_are_dear():
    shares = [
        statistics.median(Replay(trace, "steep", noise=0.08, seed=seed).tuned() for seed in range(20, 25))
        / best_fixed(trace, "steep")
        for trace in TRACES.values()
    ]
    assert statistics.mean(shares) >= 0.95 and min(shares) >= 0.9, shares


@pytest.mark.parametrize("name", ["editing at 0", "editing at 0.8"])
def test_it_edits_with_ngrams_alone_as_fast_as_the_best_length_where_rows_are_dear(name):
    best = max(Replay(TRACES[name], "steep").speed(DraftSettings(ngram=length)) for length in range(16))
    speeds = [Replay(TRACES[name], "steep", noise=0.08, seed=seed).tuned(model=0) for seed in range(20, 25)]
    assert statistics.median(speeds) >= 0.95 * best


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", ["prose at 0", "prose at 0.8"])
def test_a_useless_drafter_costs_at_most_3_percent_and_is_reported(name, machine):
    replay = Replay(TRACES[name], machine, useless=range(999), noise=0.08)
    assert replay.tuned(ngram=0) >= 0.97 and "paused" in replay.remarks[0]


@pytest.mark.parametrize("length", [600, 2400])
@pytest.mark.parametrize(("machine", "right"), [("slow drafter", 0.95), ("slow drafter", 0.3), ("slow reader", 0)])
@pytest.mark.parametrize(("is_known", "least"), [(True, 0.98), (False, 0.97)])
def test_a_drafter_that_cannot_pay_costs_little_with_its_catching_up(machine, right, length, is_known, least):
    """A drafter's cost is not known in advance if it runs on another device than the target."""
    speeds = []
    for seed in range(5):
        rng = random.Random(seed)
        reply = [rng.randrange(10**6) for _ in range(length)]
        guesses = [(token if rng.random() < right else -1, 0.9) for token in reply]
        trace = {"prompt": list(range(30)), "reply": reply, "guesses": guesses}
        replay = Replay(trace, machine, noise=0.08, seed=seed)
        replay.least_guess_cost *= is_known
        speeds.append(replay.tuned(ngram=0))
    assert statistics.median(speeds) >= least, speeds


def test_a_paused_drafter_is_taken_up_again_when_the_text_changes():
    replay = Replay(TRACES["code at 0"], "cpu", useless=range(100))
    replay.tuned(ngram=0)
    assert sum(replay.drafts[30:95]) < 8 and sum(replay.drafts[-15:]) > 30


def test_the_lengths_in_the_flags_are_limits():
    replay = Replay(TRACES["editing at 0"], "card")
    replay.tuned(ngram=4, model=4, shortest=3)
    assert {3, 4} >= set(replay.drafts) - {0} and replay.drafts.count(4) > 10


@pytest.mark.parametrize(("reply", "reads"), [(20, False), (2000, True), (None, True)])
def test_a_long_prompt_is_read_by_the_drafter_only_if_the_reply_can_repay_it(reply, reads):
    replay = Replay(TRACES["code at 0"] | {"prompt": list(range(20_000))}, "cpu")
    replay.tuned(reply=reply)
    assert (replay.read > 20_000) == reads == (not replay.remarks)


def test_auto_takes_the_files_head_only_if_memory_allows(longdraft, tmp_path):
    line = "inspect", "-m", tiny.model(tmp_path, "qwen35").path, "-c", 4096, "-ngl", 99, "--backend", "cpu", "--json"

    def plan(*flags):
        code, out, err = longdraft(*line, *flags)
        return code, json.loads(out)["plan"], err

    assert plan()[1]["drafter_stages"] and not plan("--spec-type", "ngram-simple")[1]["drafter_stages"]
    with pytest.MonkeyPatch.context() as patch:
        alone = plan("--spec-type", "none")[1]["devices"][0]["total"]
        patch.setattr("longdraft.runtime.planning.machines.free_host_memory", lambda: alone + 1000)
        code, tight, err = plan()
        assert (code, tight["drafter_stages"]) == (0, []) and "for lack of memory" in err
        assert plan("--spec-type", "draft-mtp")[0] == 2
