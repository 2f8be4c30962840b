"""The driver's side of a batch on Ray. It starts the replicas, feeds them, and replaces those that are lost.

Each replica has at most one call in flight: `hello`, then `load`, and then one `exchange` after another.
"""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError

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
_REPLACEMENTS = 2  # how often a replica is restarted without having answered anything
_SILENT_SECONDS = 1800  # A working replica reports after each step, but one that recovers must load its model again.
_PLACING_SECONDS = 30  # Items are held back for a replica that Ray has not placed, but only this long.
_WAIT_SECONDS = 1


@dataclass(eq=False)
class _ReplicaHandle:
    actor: Any
    replacements: int  # that are left
    started: float = field(default_factory=time.monotonic)
    last_call: float = 0.0  # when it was last sent items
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


_ResultHandler = Callable[[_ReplicaHandle, Any], None]


class Driver:
    def __init__(self, assignment: Assignment, size: ReplicaSize, count: int, waits_for_nodes: bool) -> None:
        """With `waits_for_nodes`, a cluster that has no room is no error, since it may grow."""
        self._assignment = assignment
        self._size = size
        self._waits_for_nodes = waits_for_nodes
        self._actor_class = ray.remote(Replica).options(num_cpus=size.cores, num_gpus=size.gpus)
        self._replicas: list[_ReplicaHandle] = []
        self._idle: list[_ReplicaHandle] = []  # loaded, and with no call in flight
        self._calls: dict[Any, tuple[_ReplicaHandle, _ResultHandler]] = {}  # the Ray calls in flight
        self._first: _ReplicaHandle | None = None  # the first replica that finished loading
        self._routing = Routing(iter(()))
        self._answers: list[Answer] = []
        self._is_interrupted = False
        self._say_once = functools.lru_cache(maxsize=1024)(say)
        for _ in range(count):
            self._start(_REPLACEMENTS)

    def interrupt(self) -> None:
        """The handler of Ctrl-C. The exception can get lost inside Ray, so the next wait raises it again."""
        self._is_interrupted = True
        raise KeyboardInterrupt

    def context(self) -> int:
        """Wait for the first replica to load, and return its context."""
        while not (self._first and self._first.loaded):
            self._wait()
        return self._first.loaded.context

    def answers(self, items: Iterator[Item], sync: Callable[[], None]) -> Iterator[Answer]:
        """In the order in which they finish. `sync` is called whenever a wait has brought no answer."""
        self._routing = Routing(items)
        for replica in self._idle:
            assert replica.loaded
            self._routing.add_replica(replica, replica.loaded.slots)
        while True:
            self._feed_idle()
            answers, self._answers = self._answers, []
            yield from answers
            if self._routing.is_finished:
                return
            if not answers:
                sync()
            self._wait()

    def _start(self, replacements: int) -> None:
        replica = _ReplicaHandle(self._actor_class.remote(), replacements)
        self._replicas.append(replica)
        self._calls[replica.actor.hello.remote()] = replica, self._take_hello

    def _wait(self) -> None:
        """Handle the next call that returns."""
        if self._is_interrupted:
            raise KeyboardInterrupt
        ready, _ = ray.wait(list(self._calls), timeout=_WAIT_SECONDS)
        if not ready:
            self._check_room()
            self._lose_silent_replicas()
            return
        replica, handle = self._calls.pop(ready[0])
        try:
            result = ray.get(ready[0])
        except RayError as error:
            self._lose(replica, RunFailure(_cause(error)))
        else:
            handle(replica, result)

    def _check_room(self) -> None:
        unplaced = [replica for replica in self._replicas if not replica.host]
        if len(unplaced) == len(self._replicas) and not self._waits_for_nodes and not self._size.room_on(live_nodes()):
            raise RunFailure(f"No node is left for a replica of {self._size}. Run the same line again to go on.")
        if any(time.monotonic() - replica.started > _PLACING_SECONDS for replica in unplaced):
            note_once(f"Ray has not found {self._size} for every replica; they join when it does")

    def _lose_silent_replicas(self) -> None:
        """Ray notices a dead replica, but not a frozen one."""
        for call, (replica, _) in list(self._calls.items()):
            if replica.held and time.monotonic() - replica.last_call > _SILENT_SECONDS:
                del self._calls[call]
                self._lose(replica, RunFailure(f"it was silent for {_SILENT_SECONDS} seconds."))

    def _take_hello(self, replica: _ReplicaHandle, result: tuple[str, str]) -> None:
        replica.host, theirs = result
        if theirs != release():
            self._lose(replica, BadInput(f"it runs {theirs}, and the driver runs {release()}."))
        else:
            self._calls[replica.actor.load.remote(self._assignment, self._size.cores)] = replica, self._take_load

    def _take_load(self, replica: _ReplicaHandle, result: tuple[Loaded | Exception, list[str]]) -> None:
        loaded, lines = result
        for line in lines:
            say(f"{replica.host}: {line}")
        if isinstance(loaded, Exception):
            self._lose(replica, loaded)
            return
        replica.loaded = loaded
        self._first = self._first or replica
        _note_differences(replica, self._first)
        self._routing.add_replica(replica, loaded.slots)
        self._idle.append(replica)

    def _take_answers(self, replica: _ReplicaHandle, result: tuple[list[Answered] | Exception, list[str]]) -> None:
        answered, lines = result
        for line in lines:
            self._say_once(line)
        if isinstance(answered, Exception):
            self._lose(replica, RunFailure(answered))
            return
        for line_number, replies, error in answered:
            self._answers.append(Answer(replica.held.pop(line_number), replies, error, replica.place))
            replica.replacements = _REPLACEMENTS
        self._routing.count_answered(len(answered))
        self._idle.append(replica)

    def _feed_idle(self) -> None:
        now = time.monotonic()
        expected = sum(bool(each.host) or now - each.started < _PLACING_SECONDS for each in self._replicas)
        idle, self._idle = self._idle, []
        for replica in idle:
            items = self._hand_out(replica, expected)
            if replica.held:
                replica.last_call = now
                self._calls[replica.actor.exchange.remote(items)] = replica, self._take_answers
            else:
                self._idle.append(replica)

    def _hand_out(self, replica: _ReplicaHandle, replica_count: int) -> list[Item]:
        """Near the end of a batch, a replica gets no more than its share. Others would be idle otherwise."""
        assert replica.loaded
        slots, items = replica.loaded.slots, list[Item]()
        while True:
            self._routing.fill_queue(replica, has_free_slot=len(replica.held) < slots)
            most = min(_HELD_PER_SLOT * slots, ceil_div(self._routing.unanswered, replica_count))
            taken = self._routing.take(replica, max(most - len(replica.held), 0))
            if not taken:
                return items
            replica.held |= {item.line: item for item in taken}
            items += taken

    def _lose(self, replica: _ReplicaHandle, error: Exception) -> None:
        """A refused replica is not restarted, since it would be refused again."""
        ray.kill(replica.actor)
        self._replicas.remove(replica)
        self._routing.remove_replica(replica, list(replica.held.values()))
        is_refused = isinstance(error, BadInput)
        if replica.replacements and not is_refused:
            self._start(replica.replacements - 1)
        what = f"{replica.name} is {'refused' if is_refused else 'lost'}: {error}"
        if not self._replicas:
            raise type(error)(f"No replica is left, since {what}")
        note(what + (" Its items go to the others." if replica.held else ""))


def _cause(error: RayError) -> str:
    """One sentence for the user. Ray's own message is long, and usually has the cause in its last line."""
    if isinstance(error, OutOfMemoryError):
        return "its node ran out of memory. Lower --replicas, -np or -c."
    return str(error).strip().splitlines()[-1].strip().removesuffix(".") + "."


def _note_differences(replica: _ReplicaHandle, first: _ReplicaHandle) -> None:
    assert replica.loaded and first.loaded
    if replica.loaded.device_kinds != first.loaded.device_kinds:
        devices = f"{first.place['device']} on {first.host}, and {replica.place['device']} on {replica.host}"
        note_once(f"the cluster is mixed, so an item's text depends on the replica that gets it: {devices}")
    elif replica.loaded.triton != first.loaded.triton:
        versions = f"Triton {first.loaded.triton} on {first.host}, and {replica.loaded.triton} on {replica.host}"
        note_once(f"the cluster is mixed, so an item's text depends on the replica that gets it: {versions}")
    if replica.loaded.context != first.loaded.context:
        contexts = f"{first.loaded.context} on {first.host}, and {replica.loaded.context} on {replica.host}"
        note_once(f"the replicas have different contexts ({contexts}); set -c to cut long replies off alike")
