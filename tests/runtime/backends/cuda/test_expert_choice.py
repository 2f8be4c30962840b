"""The policy of the expert cache."""

import numpy as np

from longdraft.runtime.backends.cuda.expert_choice import ExpertChoice


def step(choice, chosen, most=8):
    hits = [choice.look_up(layer, np.array([experts])) for layer, experts in enumerate(chosen)]
    choice.age()
    swaps = choice.evict(most)
    choice.admit(swaps)
    return np.mean(hits), swaps


def test_each_expert_has_one_place_whatever_is_chosen():
    choice, rng, swap_count = ExpertChoice(layers=3, experts=20, slots=6), np.random.default_rng(0), 0
    for position in range(300):
        _, swaps = step(choice, [(rng.permutation(8)[:4] + position // 20) % 20 for _ in range(3)], most=2)
        assert len(swaps) <= 2
        swap_count += len(swaps)
        for layer, places in enumerate(choice.places()):
            assert sorted(places) == list(range(20))
            assert places[choice.missing(layer)].tolist() == list(range(6, 20))
    assert swap_count > 20


def test_the_cache_follows_a_change_of_topic_and_then_rests():
    choice = ExpertChoice(layers=4, experts=32, slots=8)
    for experts in ([20, 21, 22, 23], [9, 12, 30, 31]):
        assert step(choice, [experts] * 4)[0] == 0
        results = [step(choice, [experts] * 4) for _ in range(40)]
        assert results[-1] == (1, [])


def test_routing_without_a_pattern_causes_few_copies():
    choice, rng = ExpertChoice(layers=8, experts=64, slots=16), np.random.default_rng(0)
    swaps = sum(len(step(choice, [rng.permutation(64)[:4] for _ in range(8)])[1]) for _ in range(400))
    assert 0 < swaps < (choice.lookups - choice.hits) / 8
