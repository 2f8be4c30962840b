"""The reduced output vocabulary of a draft head or a draft model."""

import pytest
import torch

from longdraft.runtime.engine import shortlist
from tests.support import tiny
from tests.support.by_hand import Driver, head_after
from tests.support.runs import SAMPLED, WatchedRunner, by_small_model, generate, random_prompt, with_head


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Of its 267 tokens, those from 64 to 192 are left out."""
    for name, value in {"_SMALLEST_VOCABULARY": 0, "_COMMON_SHARE": 0.25, "_SPECIAL_TOKENS": 70}.items():
        monkeypatch.setattr(shortlist, name, value)
    return tiny.model(tmp_path, "qwen35", ("Q8_0",))


def test_a_text_of_common_tokens_is_drafted_from_the_shortlist_and_another_from_all(fast, file, monkeypatch):
    target, drafter = with_head(file, file, fast, 3)
    common, rare = ([token % 50 + first for token in random_prompt(20)] for first in (5, 100))

    def logits(ids):
        head_after(Driver(target), drafter, ids).picks(ids, 1)
        return drafter.model.runner.sampler.logits[0].cpu().clone()

    assert logits(rare).min() > -100
    short = logits(common)
    monkeypatch.setattr(shortlist, "_MOST_MISSED", -1)
    whole, kept = logits(common), [*range(64), *range(192, 256)]
    assert short[64:192].max() < -1e29 and whole.min() > -100
    torch.testing.assert_close(short[kept], whole[kept], rtol=0, atol=1e-3)


def test_switching_between_the_two_changes_no_bit(fast, file, monkeypatch):
    turns = iter([True, True, False] * 20)
    monkeypatch.setattr(shortlist.Shortlist, "covers", lambda *_: next(turns))
    (target, drafter), prompt = with_head(file, file, fast, 3), random_prompt(20)
    drafted = generate(target, prompt, SAMPLED, 16, drafter)
    drafted.assert_same_as(generate(WatchedRunner(file, fast), prompt, SAMPLED, 16))
    assert drafted.finished.stats.drafted > 9


def test_a_draft_model_guesses_from_the_shortlist_while_that_covers_the_text(fast, file, monkeypatch):
    target, small, prompt = WatchedRunner(file, fast), WatchedRunner(file, fast), random_prompt(20)
    plain, drafter = generate(target, prompt, SAMPLED, 16), by_small_model(small, target, 3)
    for covers in (True, False, True):
        monkeypatch.setattr(shortlist.Shortlist, "covers", lambda *_, covers=covers: covers)
        small.seen.clear()
        drafted = generate(target, prompt, SAMPLED, 16, drafter)
        drafted.assert_same_as(plain)
        guessed = small.seen[len(prompt)]
        assert (guessed[64:192].max() < -1e29) == covers and torch.equal(guessed[:64], plain.logits[1, :64])
        assert (drafted.finished.stats.accepted == drafted.finished.stats.drafted) != covers
