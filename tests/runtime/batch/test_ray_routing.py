"""Which replica gets an item, and how large the replicas are. No Ray runs here."""

from collections import Counter

import numpy as np
import pytest

from longdraft.runtime.batch.items import Item
from longdraft.runtime.batch.ray.routing import Routing
from longdraft.runtime.batch.ray.sizing import Node, replica_size


def items(prompts):
    return (Item(line, line, {"prompt": prompt}) for line, prompt in enumerate(prompts))


def take_all(routing, replica, has_free_slot=False):
    routing.fill_queue(replica, has_free_slot)
    return routing.take(replica, 10**6)


def test_prompts_with_a_shared_prefix_go_to_one_replica():
    prefixes = np.random.default_rng(0).choice(["alpha " * 9, "beta " * 9, "gamma " * 9, "delta " * 9], 200)
    routing = Routing(items(f"{prefix}{n}" for n, prefix in enumerate(prefixes)))
    for replica in range(4):
        routing.add_replica(replica, 4)
    given = [{item.fields["prompt"].split()[0] for item in take_all(routing, replica)} for replica in range(4)]
    assert list(map(len, given)) == [1] * 4 and len(set.union(*given)) == 4


def test_a_replica_that_would_be_idle_takes_items_that_share_another_replicas_prefix():
    routing = Routing(items(f"shared {n}" for n in range(100)))
    routing.add_replica("slow", 4)
    routing.add_replica("quick", 4)
    own = take_all(routing, "quick")
    assert not take_all(routing, "quick")
    assert 10 < len(take_all(routing, "quick", has_free_slot=True)) < 100 - len(own)


@pytest.mark.parametrize("count", [0, 1, 255, 256, 512, 3000])
def test_each_item_is_answered_once_while_replicas_come_and_go_and_few_are_read_ahead(count):
    rng = np.random.default_rng(count)
    routing, held, answered = Routing(items(str(rng.integers(50)) for _ in range(count))), {}, Counter()
    for turn in range(100_000):
        if routing.is_finished:
            break
        if not held or (len(held) < 5 and rng.random() < 0.05):
            held[turn] = []
            routing.add_replica(turn, 4)
        replica = rng.choice(list(held))
        if rng.random() < 0.04:
            routing.remove_replica(replica, held.pop(replica))
            continue
        answered.update(item.line for item in held[replica])
        routing.count_answered(len(held[replica]))
        routing.fill_queue(replica, True)
        held[replica] = routing.take(replica, int(rng.integers(1, 16)))
        assert routing.unanswered < 1000
    assert routing.is_finished and answered == Counter(range(count))


@pytest.mark.parametrize(
    ("nodes", "count", "cores", "gpus", "size", "room"),
    [
        ([(8, 0), (8, 0)], None, None, 0, (8, 0), 2),
        ([(8, 0), (4, 0)], None, None, 0, (4, 0), 3),
        ([(8, 0)], 4, None, 0, (2, 0), 4),
        ([(8, 0)], None, 3, 0, (3, 0), 2),
        ([(32, 4), (32, 4), (8, 0)], None, None, 1, (8, 1), 8),
        ([(32, 4)], None, None, 2, (16, 2), 2),
        ([(32, 1)], None, None, 2, (1, 2), 0),
    ],
)
def test_replicas_share_the_cores_and_the_gpus(nodes, count, cores, gpus, size, room):
    nodes = [Node(*node) for node in nodes]
    found = replica_size(nodes, count, cores, gpus)
    assert (found, found.room_on(nodes)) == (size, room)
