"""The pool's bookkeeping, against a store that only remembers which tokens were written where."""

import random

import pytest

from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.kv_cache.state_pool import StatePool
from longdraft.runtime.planning.settings import EngineSettings


class TokenStore:
    """A row of a page holds a digest of all the tokens up to it, as a real cache's row depends on them all."""

    is_recurrent = False

    def __init__(self):
        self.pages = {}

    def copy_page(self, source, target):
        self.pages[target] = dict(self.pages[source])

    def write(self, sequence, tokens):
        for token in tokens:
            before = self.row(sequence, sequence.length - 1) if sequence.tokens else 0
            page, row = divmod(sequence.length, PAGE)
            self.pages.setdefault(sequence.page_numbers[page], {})[row] = hash((before, token))
            sequence.tokens.append(token)

    def row(self, sequence, position):
        return self.pages[sequence.page_numbers[position // PAGE]][position % PAGE]

    def assert_holds(self, sequence):
        digest = 0
        for position, token in enumerate(sequence.tokens):
            digest = hash((digest, token))
            assert self.row(sequence, position) == digest


def read(pool, tokens):
    """Return the sequence and how many tokens it reused, or None if there is no room."""
    hit = pool.find(tokens)
    if not pool.has_room(hit, len(tokens)):
        return None
    sequence = pool.open(tokens, hit)
    pool.store.write(sequence, tokens[hit.length :])
    pool.publish(sequence)
    return sequence, hit.length


@pytest.mark.parametrize("seed", range(10))
def test_no_order_of_opening_growing_and_closing_mixes_or_loses_a_page(seed):
    rng, settings = random.Random(seed), EngineSettings(4 * PAGE, slots=5, spare_pages=seed)
    pool, running, texts, reused = StatePool(TokenStore(), settings), [], [[]], 0
    for _ in range(300):
        new = rng.choices([0, 1], [99, 1], k=rng.choice([1, 9, PAGE - 1, PAGE]))
        if rng.random() < 0.4:
            old = rng.choice(texts[-6:])
            tokens = (old[: rng.choice([rng.randint(0, len(old)), len(old), PAGE])] + new)[: 3 * PAGE]
            if opened := read(pool, tokens):
                running.append(opened[0])
                reused += opened[1]
            assert running, "an empty pool holds any prompt"
        elif running:
            sequence = rng.choice(running)
            length = sequence.length + len(new)
            if rng.random() < 0.6 and length < settings.context and pool.reserve(sequence, length):
                pool.store.write(sequence, new)
                pool.publish(sequence)
            else:
                running.remove(sequence)
                texts.append(sequence.tokens)
                pool.close(sequence, keeps_tokens=rng.random() < 0.8)
        for sequence in running:
            pool.store.assert_holds(sequence)
        held = {number for sequence in running for number in sequence.page_numbers}
        assert len(held) + pool.tree.available == settings.pages
    assert reused > 10 * PAGE


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end():
    pool = StatePool(TokenStore(), EngineSettings(4 * PAGE))
    first, second, third = [1] * (PAGE + 9), [2] * (PAGE + 9), [3] * 9
    for tokens in ([4] * 3 * PAGE, second, first, third):
        pool.close(read(pool, tokens)[0])
    assert [pool.find([*tokens, 0]).length for tokens in (first, second, third)] == [PAGE + 9, PAGE, 9]


def test_short_unrelated_prompts_do_not_touch_the_whole_pool():
    pool = StatePool(TokenStore(), EngineSettings(100 * PAGE))
    for token in range(50):
        pool.close(read(pool, [token] * (PAGE + 9))[0])
    assert len(pool.store.pages) <= 4
