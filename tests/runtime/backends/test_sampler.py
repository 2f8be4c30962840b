import math

import numpy as np
import pytest
import torch

from longdraft.runtime.backends.ops import SamplerBuffers
from longdraft.runtime.backends.sampling_rule import NOT_FINITE, OFFSET_WORDS, mask_words
from longdraft.runtime.sampling import Sampling
from tests.support.backends import ALL, batch_of, make_backend, rows_of


def sample(backend, logits, sampling, history=(), allowed=None, logit_offsets=None, noise_offset=0):
    """Row i is at position len(history) - len(logits) + i. Returns the tokens and their probabilities."""
    logits = torch.as_tensor(logits, dtype=torch.float32)
    count, history = len(logits), list(history) or [0] * len(logits)
    settings = torch.frombuffer(
        bytearray(sampling.packed(logits.shape[1], allowed is not None, bool(logit_offsets), noise_offset).tobytes()),
        dtype=torch.int32,
    )
    tokens = backend.constant(torch.tensor(history, dtype=torch.int32))
    picks = backend.zeros(count, 2, dtype=torch.int32)
    batch = batch_of(backend, len(history) - count, count, count)
    masks = backend.zeros(count, mask_words(logits.shape[1]), dtype=torch.int32)
    if allowed is not None:
        bits = np.packbits(np.pad(allowed, [(0, 0), (0, -logits.shape[1] % 32)]), 1, "little")
        masks.copy_(torch.from_numpy(bits.view(np.int32)))
    offsets = backend.zeros(count, OFFSET_WORDS, dtype=torch.int32)
    how = SamplerBuffers(backend.constant(settings)[None], tokens[None], masks, offsets)
    for row, own in zip(how.logit_offsets, logit_offsets or (), strict=False):
        words = [len(own), *(word for token, x in own.items() for word in (token, np.float32(x).view(np.int32)))]
        row[: len(words)] = torch.tensor(words)
    backend.ops.sample(batch, rows_of(backend, logits, count), how, picks)
    return picks[:, 0].tolist(), picks.view(torch.float32)[:, 1].cpu()


def test_picks_agree_with_the_reference_for_random_settings(fast):
    rng, reference = np.random.default_rng(0), make_backend("reference")
    for _ in range(300):
        vocabulary = int(rng.choice([5, 37, 700, 5003]))
        logits = rng.normal(0, rng.choice([0.3, 3, 30]), (2, vocabulary))
        logits = logits.round() if rng.random() < 0.3 else logits  # many ties, and both zeros
        sampling = Sampling(
            seed=int(rng.integers(2**32)),
            temperature=rng.choice([0, 0.3, 1, 5]),
            top_k=int(rng.choice([0, 1, 3, 40, 600])),
            top_p=rng.choice([0, 0.313, 0.953, 1]),
            min_p=rng.choice([0, 0.05, 1]),
            repeat_penalty=rng.choice([1, 1.5]),
            frequency_penalty=rng.choice([0, 0.25, -0.5]),
            presence_penalty=rng.choice([0, 2]),
            repeat_last_n=int(rng.choice([0, 3, 100])),
            banned=(int(logits[0].argmax()),) * int(rng.integers(2)),
        )
        history = rng.choice(np.argsort(-logits[0])[:9], int(rng.integers(2, 150)))
        allowed = (rng.random(logits.shape) < 0.2) | (np.arange(vocabulary) < 2) if rng.random() < 0.4 else None
        (tokens, chances), (expected, expected_chances) = (
            sample(b, logits, sampling, history, allowed) for b in (fast, reference)
        )
        assert tokens == expected, sampling
        torch.testing.assert_close(chances, expected_chances, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 40, "top_p": 0.95, "min_p": 0.05},
        {"top_k": 3},
        {"top_k": 500, "temperature": 5},
        {"top_p": 0.9},
        {"top_p": 0.999, "temperature": 5},
        {"min_p": 0.01, "temperature": 5},
        {"temperature": 2},
        {"temperature": 0},
    ],
    ids=str,
)
def test_a_large_vocabulary_gives_the_references_picks_wherever_its_best_tokens_lie(fast, filters):
    """A card reads only the groups of logits that can matter, and finds them in another way for each kind of filter."""
    rng, vocabulary = np.random.default_rng(1), 9001
    logits = rng.normal(0, 2, (4, vocabulary))
    logits[1, 130:190] += 12  # all the likely tokens share one group
    logits[2] = -30 + logits[2].round() / 2  # many ties, and all below zero
    logits[3, -1] += 15
    history = np.argsort(-logits, axis=1)[:, :70:2].T.flatten()[::-1].tolist()
    logit_offsets = [{2047: 9, 2048: 9.5}, {}, {vocabulary - 1: 3}, {5000: 14}]
    settings = {"seed": 3, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "frequency_penalty": 0.3}
    sampling = Sampling(**settings | filters, repeat_last_n=120, banned=(int(logits[1].argmax()),))
    tokens, chances = sample(fast, logits, sampling, history, logit_offsets=logit_offsets)
    expected, expected_chances = sample(
        make_backend("reference"), logits, sampling, history, logit_offsets=logit_offsets
    )
    assert tokens == expected
    torch.testing.assert_close(chances, expected_chances, rtol=1e-3, atol=1e-9)


PROBABILITIES = np.array([0.05, 0.3, 0.02, 0.2, 0.25, 0.1, 0.08])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({}, range(7)),
        ({"top_k": 2}, [1, 4]),
        ({"top_p": 0.8}, [1, 4, 3, 5]),
        ({"top_k": 4, "top_p": 0.8}, [1, 4, 3]),  # top-p counts within the first four, which hold 0.85
        ({"min_p": 0.3}, [1, 4, 3, 5]),
        ({"min_p": 0.3, "temperature": 0.5}, [1, 4, 3, 5]),  # the filters see unscaled logits
        ({"banned": (1,), "temperature": 2}, [0, 2, 3, 4, 5, 6]),
    ],
)
def test_sampled_tokens_follow_the_filtered_distribution(name, filters, kept):
    draws, kept = 6000, list(kept)
    sampling = Sampling(**{"seed": 5, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | filters)
    tokens, _ = sample(make_backend(name), np.tile(np.log(PROBABILITIES), (draws, 1)), sampling)
    counts, weights = np.bincount(tokens, minlength=7), PROBABILITIES[kept] ** (1 / sampling.temperature)
    expected = draws * weights / weights.sum()
    assert counts[kept].sum() == draws
    assert ((counts[kept] - expected) ** 2 / expected).sum() < 22.5  # chi-squared, 6 degrees of freedom, p = 0.001


@pytest.mark.parametrize(
    ("logits", "history", "penalties", "expected"),
    [
        ([3, 2.1, 0], [0], {"repeat_penalty": 1.5}, 1),
        ([3, 1.9, 0], [0, 0], {"repeat_penalty": 1.5}, 0),  # once, however often the token came
        ([-1, -1.4, -9], [0], {"repeat_penalty": 1.5}, 1),
        ([3, 2.1, 0], [0, 0], {"frequency_penalty": 0.5}, 1),
        ([3, 2.1, 0], [0, 0], {"presence_penalty": 0.5}, 0),
        ([3, 2.1, 0], [0, 2, 2], {"presence_penalty": 1, "repeat_last_n": 2}, 0),
        ([3, 2.1, 0], [0, 2, 2], {"presence_penalty": 1, "repeat_last_n": 3}, 1),
        ([-1, -0.0, 0.0], [0], {}, 1),
        ([3e38, 1, 0], [0], {"repeat_penalty": 1e-6}, 0),
    ],
)
def test_penalties_and_ties_follow_the_rule(backend, logits, history, penalties, expected):
    assert sample(backend, [logits], Sampling(0, temperature=0, **penalties), history)[0] == [expected]


def test_logits_that_are_not_finite_are_reported_row_by_row(backend):
    logits = [[0, math.nan, 1], [0, 2, 1], [math.inf, 0, 0], [0, 0, -math.inf]]
    assert sample(backend, logits, Sampling(0, temperature=0))[0] == [NOT_FINITE, 1, NOT_FINITE, NOT_FINITE]


def test_each_row_gets_its_own_logit_offsets_after_the_penalties_and_none_lifts_a_ban(backend):
    logit_offsets = [{}, {3: 700}, dict.fromkeys(range(9, 700), -1e30), {5: 1e30}, {698: 1.5}, {0: 699.5}]
    sampling = Sampling(0, temperature=0, banned=(5,), repeat_penalty=2, repeat_last_n=1)
    assert sample(backend, np.tile(np.arange(700), (6, 1)), sampling, logit_offsets=logit_offsets)[0] == [
        699,
        3,
        8,
        699,
        698,
        0,
    ]


def test_each_row_picks_within_its_own_mask(backend):
    allowed = np.arange(70) % 33 == np.array([[31], [32], [3]])
    assert sample(backend, np.tile(np.arange(70), (3, 1)), Sampling(0, temperature=0), allowed=allowed)[0] == [
        64,
        65,
        69,
    ]


def test_the_noise_follows_the_position_plus_the_offset(backend):
    logits, sampling = np.zeros((8, 200)), Sampling(5, top_k=0, top_p=1)
    later, _ = sample(backend, logits, sampling, [0] * 38)
    assert sample(backend, logits, sampling, noise_offset=30)[0] == later != sample(backend, logits, sampling)[0]
