"""The driver's side of a batch on Ray. It starts the replicas, feeds them, and replaces those that are lost.

Each replica has at most one call in flight: `hello`, then `load`, and then one `exchange` after another.
"""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from cli.batch.answering import Answer
from cli.batch.cluster.connection import live_nodes
from cli.batch.cluster.replica import Answered, Assignment, Loaded, Replica
from cli.batch.cluster.routing import Routing
from cli.batch.cluster.sizing import ReplicaSize
from cli.batch.items import Item
from cli.messages import note, note_once, say
from gguf_loader.errors import BadInput
from runtime.backends.sizes import ceil_div
from runtime.errors import RunFailure
from runtime.runs.arithmetic import release

_HELD_PER_SLOT = 4  # items that a replica may hold, so that it never waits for the driver
_REPLACEMENTS = 2  # of a replica in a row, with no answer between them
_PLACING_SECONDS = 30  # Items are held back for a replica that Ray has not placed, but only this long.
_WAIT_SECONDS = 1


@dataclass(eq=False)
class _Member:
    actor: Any
    replacements: int  # that are left
    started: float = field(default_factory=time.monotonic)
    host: str = ""  # empty until Ray has placed it
    loaded: Loaded | None = None
    held: dict[int, Item] = field(default_factory=dict)  # by line

    @property
    def name(self) -> str:
        return f"the replica on {self.host}" if self.host else "a replica"

    @functools.cached_property
    def place(self) -> dict[str, str]:
        assert self.loaded
        return {"host": self.host, "device": "+".join(dict.fromkeys(self.loaded.device_kinds))}


class Driver:
    def __init__(self, assignment: Assignment, size: ReplicaSize, count: int, waits_for_nodes: bool) -> None:
        """With `waits_for_nodes`, a cluster that has no room is no error, since it may grow."""
        self._assignment = assignment
        self._size = size
        self._waits_for_nodes = waits_for_nodes
        self._actor_class = ray.remote(Replica).options(num_cpus=size.cores, num_gpus=size.gpus)
        self._members: list[_Member] = []
        self._resting: list[_Member] = []  # loaded, and with no call in flight
        self._calls: dict[Any, tuple[_Member, Callable[[_Member, Any], None]]] = {}  # each with its handler
        self._first: _Member | None = None  # to have loaded
        self._routing = Routing(iter(()))
        self._answers: list[Answer] = []
        self._say_once = functools.lru_cache(maxsize=1024)(say)
        for _ in range(count):
            self._start(_REPLACEMENTS)

    def context(self) -> int:
        """Wait for the first replica to load, and return its context."""
        while not (self._first and self._first.loaded):
            self._wait()
        return self._first.loaded.context

    def answers(self, items: Iterator[Item], sync: Callable[[], None]) -> Iterator[Answer]:
        """In the order in which they finish. `sync` is called whenever a wait has brought no answer."""
        self._routing = Routing(items)
        for member in self._resting:
            assert member.loaded
            self._routing.add_replica(member, member.loaded.slots)
        while True:
            self._feed_resting()
            answers, self._answers = self._answers, []
            yield from answers
            if self._routing.is_finished:
                return
            if not answers:
                sync()
            self._wait()

    def _start(self, replacements: int) -> None:
        member = _Member(self._actor_class.remote(), replacements)
        self._members.append(member)
        self._calls[member.actor.hello.remote()] = member, self._take_hello

    def _wait(self) -> None:
        """Handle the next call that returns."""
        ready, _ = ray.wait(list(self._calls), timeout=_WAIT_SECONDS)
        if not ready:
            self._check_room()
            return
        member, handle = self._calls.pop(ready[0])
        try:
            result = ray.get(ready[0])
        except RayError as error:
            self._lose(member, RunFailure(_cause(error)))
        else:
            handle(member, result)

    def _check_room(self) -> None:
        unplaced = [member for member in self._members if not member.host]
        if len(unplaced) == len(self._members) and not self._waits_for_nodes and not self._size.room_on(live_nodes()):
            raise RunFailure(f"No node is left for a replica of {self._size}. Run the same line again to go on.")
        if any(time.monotonic() - member.started > _PLACING_SECONDS for member in unplaced):
            note_once(f"Ray has not found {self._size} for every replica; they join when it does")

    def _take_hello(self, member: _Member, result: tuple[str, str]) -> None:
        member.host, theirs = result
        if theirs != release():
            self._lose(member, BadInput(f"it runs {theirs}, and the driver runs {release()}."))
        else:
            self._calls[member.actor.load.remote(self._assignment, self._size.cores)] = member, self._take_load

    def _take_load(self, member: _Member, result: tuple[Loaded | Exception, list[str]]) -> None:
        loaded, lines = result
        for line in lines:
            say(f"{member.host}: {line}")
        if isinstance(loaded, Exception):
            self._lose(member, loaded)
            return
        member.loaded = loaded
        self._first = self._first or member
        _note_differences(member, self._first)
        self._routing.add_replica(member, loaded.slots)
        self._resting.append(member)

    def _take_answers(self, member: _Member, result: tuple[list[Answered] | Exception, list[str]]) -> None:
        answered, lines = result
        for line in lines:
            self._say_once(line)
        if isinstance(answered, Exception):
            self._lose(member, RunFailure(answered))
            return
        for line_number, replies, error in answered:
            self._answers.append(Answer(member.held.pop(line_number), replies, error, member.place))
            member.replacements = _REPLACEMENTS
        self._routing.count_answered(len(answered))
        self._resting.append(member)

    def _feed_resting(self) -> None:
        now = time.monotonic()
        expected = sum(bool(each.host) or now - each.started < _PLACING_SECONDS for each in self._members)
        resting, self._resting = self._resting, []
        for member in resting:
            items = self._hand_out(member, expected)
            if member.held:
                self._calls[member.actor.exchange.remote(items)] = member, self._take_answers
            else:
                self._resting.append(member)

    def _hand_out(self, member: _Member, replica_count: int) -> list[Item]:
        """Near the end of a batch, a replica gets no more than its share. Others would be idle otherwise."""
        assert member.loaded
        slots, items = member.loaded.slots, list[Item]()
        while True:
            self._routing.fill_queue(member, has_free_slot=len(member.held) < slots)
            most = min(_HELD_PER_SLOT * slots, ceil_div(self._routing.unanswered, replica_count))
            taken = self._routing.take(member, max(most - len(member.held), 0))
            if not taken:
                return items
            member.held |= {item.line: item for item in taken}
            items += taken

    def _lose(self, member: _Member, error: Exception) -> None:
        """A `BadInput` would meet a replacement too, so that replica gets none."""
        ray.kill(member.actor)
        self._members.remove(member)
        self._routing.remove_replica(member, list(member.held.values()))
        is_refused = isinstance(error, BadInput)
        if member.replacements and not is_refused:
            self._start(member.replacements - 1)
        what = f"{member.name} is {'refused' if is_refused else 'lost'}: {error}"
        if not self._members:
            raise type(error)(f"No replica is left, since {what}")
        note(what + (" Its items go to the others." if member.held else ""))


def _cause(error: RayError) -> str:
    """Ray's message has the actor's ids in its middle lines."""
    return str(error).strip().splitlines()[-1].strip().removesuffix(".") + "."


def _note_differences(member: _Member, first: _Member) -> None:
    assert member.loaded and first.loaded
    if member.loaded.device_kinds != first.loaded.device_kinds:
        devices = f"{first.place['device']} on {first.host}, and {member.place['device']} on {member.host}"
        note_once(f"the cluster is mixed, so an item's text depends on the replica that gets it: {devices}")
    if member.loaded.context != first.loaded.context:
        contexts = f"{first.loaded.context} on {first.host}, and {member.loaded.context} on {member.host}"
        note_once(f"the replicas have different contexts ({contexts}); set -c to cut long replies off alike")
