"""The thinking budget, the loop guard, DRY and logit biases: what they do, and that drafts do not move it."""

import random
from dataclasses import replace

import numpy as np
import pytest

from longdraft.runtime.generation.budget import BudgetKeeper
from longdraft.runtime.generation.logit_offsets import LogitOffsets
from longdraft.runtime.generation.loop_guard import LoopGuard
from longdraft.runtime.request import ThinkingBudget
from longdraft.runtime.sampling import Sampling
from tests.support import tiny
from tests.support.backends import FAST, make_backend
from tests.support.runs import GREEDY, SAMPLED, ScriptedDrafter, WatchedRunner, generate, random_prompt

PIECES = [b"a", b"b", b"cd", b"e:", b"f"]


def dry_by_definition(tokens, s):
    window, penalties = tokens[max(len(tokens) - s.dry_last_n, 0) :], {}
    for follower in range(1, len(window)):
        for length in range(max(s.dry_allowed_length, 1), follower + 1):
            text, start = b"".join(PIECES[x] for x in window), sum(len(PIECES[x]) for x in window[:-length])
            broken = any(each.encode() in text[max(start - len(each) + 1, 0) :] for each in s.dry_breakers)
            if window[follower - length : follower] == window[-length:] and not broken:
                penalty = s.dry_multiplier * s.dry_base ** (length - s.dry_allowed_length)
                penalties[window[follower]] = max(penalties.get(window[follower], 0), penalty)
    return {token: -x for token, x in penalties.items() if not any(b.encode() in PIECES[token] for b in s.dry_breakers)}


def test_dry_penalizes_each_token_by_the_longest_run_that_it_would_extend():
    rng, penalized = random.Random(0), 0
    for _ in range(150):
        options = {"dry_allowed_length": rng.randint(0, 3), "dry_last_n": rng.choice([0, 9, 40])}
        sampling = Sampling(0, dry_multiplier=0.8, dry_breakers=rng.choice([(), (":",), ("db", "f")]), **options)
        tokens, draft = (rng.choices(range(5), [9, 9, 2, 1, 1], k=k) for k in (rng.randint(1, 50), 3))
        for fed, row in enumerate(LogitOffsets(sampling, PIECES.__getitem__).rows(tokens, draft)):
            pairs = row[1 : 1 + 2 * row[0]]
            got = dict(zip(pairs[::2].tolist(), pairs.view(np.float32)[1::2].tolist(), strict=True))
            assert got == pytest.approx(dry_by_definition(tokens + draft[:fed], sampling))
            penalized += bool(got)
    assert penalized > 100


def test_the_loop_guard_wants_four_copies_and_256_repeated_tokens():
    def trips_at(tokens):
        guard = LoopGuard()
        return next((count for count, token in enumerate(tokens, 1) if guard.trips(token)), None)

    assert [trips_at(list(range(period)) * 300) for period in (1, 7, 100, 2048)] == [257, 263, 400, 8192]
    assert trips_at(list(range(2049)) * 5) is trips_at([x for i in range(99) for x in [*range(200), 300 + i]]) is None


def test_a_budget_waits_for_a_whole_character_and_closes_a_second_thought_at_once():
    pieces = {1: b"<think>", 2: b"</think>", 3: b"x", 4: b"\xc3", 5: b"\xa9", 6: b"!"}
    keeper = BudgetKeeper(ThinkingBudget(2, (6,), 1, 2), False, pieces.get)

    def obeyed(pick):
        forced = keeper.forced_token(is_pick_an_end=False)
        keeper.observe(forced or pick, forced is not None)
        return forced or pick

    assert list(map(obeyed, [3, 1, 3, 4, 5, 3, 3, 3, 1, 3, 3, 3])) == [3, 1, 3, 4, 5, 6, 2, 3, 1, 6, 2, 3]


RULES = {
    "budget": (replace(SAMPLED, banned=(0, 1)), {"thinking": True, "budget": ThinkingBudget(21, (70, 71, 72), 0, 1)}),
    "loop": (replace(GREEDY, biases=((50, 99.0),)), {"stop_on_loop": True}),
    "dry": (replace(GREEDY, biases=((50, 9.0), (51, 9.0), (52, 9.0)), dry_multiplier=2, dry_last_n=40), {}),
    "bias": (replace(SAMPLED, biases=((50, 3.0), (50, 2.0), (7, -1e30))), {}),
}


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_acts_at_the_same_token_with_and_without_drafts(name, rule, tmp_path):
    runner, prompt = WatchedRunner(tiny.model(tmp_path, "qwen35"), make_backend(name)), random_prompt(9)
    sampling, rules = RULES[rule]
    plain = generate(runner, prompt, sampling, 300, **rules)
    without = replace(sampling, dry_multiplier=0, **{"biases": ()} if rule == "bias" else {})
    unruled = generate(runner, prompt, without, 300)
    assert plain.tokens != unruled.tokens
    for text in (plain.tokens + [50] * 15, unruled.tokens):
        run = generate(runner, prompt, sampling, 300, ScriptedDrafter(prompt + text, [(15, 15), (9, 4)] * 150), **rules)
        run.assert_same_as(plain)
        assert run.finished.stats.accepted > 0
    assert rule != "budget" or plain.tokens[:25] == [*unruled.tokens[:21], 70, 71, 72, 1]
    assert rule != "loop" or (plain.finished.reason, len(plain.tokens)) == ("loop", 257)


def test_the_flags_reach_a_run_and_its_resumption(result, tmp_path):
    model = tiny.reciting(tmp_path / "m.gguf", ["<think>", *"abcdef", "</think>", *"OK"]).path
    line = "-m", model, "--backend", "cpu", "-p", "hi", "--temp", 0
    result(*line, "--reasoning-budget", 3, "--reasoning-budget-message", "..!", "-n", 5, "--save", tmp_path / "run")
    cut = result("resume", tmp_path / "run", "-n", -1)
    assert (cut["reasoning"], cut["text"], cut["stop_reason"]) == ("abc..!", "OK", "eos")
    assert not (tmp_path / "run.state").exists()
    assert result(*line, "--reasoning-budget", 0)["raw_text"] == "<think></think>OK"
    assert result(*line, "--stop-on-loop", "-l", "50+inf")["stop_reason"] == "loop"


@pytest.mark.parametrize(("message", "thought"), [("", "ab\n"), ("!", "ab!\n"), ("!\n", "ab!\n")])
def test_a_forced_closing_tag_gets_its_own_line_if_the_template_gives_it_one(result, tmp_path, message, thought):
    template = r"{{ messages[0].content }}{% if not enable_thinking %}{{ '<think>\n\n</think>' }}{% endif %}"
    model = tiny.reciting(tmp_path / "m.gguf", ["<think>", *"abcdef", "</think>", *"OK"], template).path
    flags = "--temp", 0, "--reasoning-budget", 2, "--reasoning-budget-message", message
    assert result("-m", model, "--backend", "cpu", "-p", "hi", *flags)["raw_text"] == f"<think>{thought}</think>OK"


@pytest.mark.parametrize("flags", ["-l 267+1", "-l 5", "-l 5+nan", "--dry-penalty-last-n -1", "--dry-base 0.5"])
def test_a_bad_bias_or_dry_setting_is_refused(run_small, flags):
    code, _, err = run_small("-p", "hi", *flags.split())
    assert code == 2 and flags.split()[0].replace("-l", "--logit-bias", flags[1] == "l") in err
