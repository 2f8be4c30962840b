"""The driver's side of a batch on Ray. It starts the replicas, feeds them, and replaces those that are lost.

Each replica has at most one call in flight: `hello`, then `load`, and then one `exchange` after another.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note, note_once, say
from longdraft.runtime.backends.sizes import ceil_div
from longdraft.runtime.batch.feeder import Answer
from longdraft.runtime.batch.items import Item, ItemNumber
from longdraft.runtime.batch.ray.connection import live_nodes
from longdraft.runtime.batch.ray.replica import Assignment, Exchanged, Loaded, Replica
from longdraft.runtime.batch.ray.routing import Routing
from longdraft.runtime.batch.ray.sizing import ReplicaSize
from longdraft.runtime.batch.unfinished import Unfinished
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.planning.limits import longest_load_seconds
from longdraft.runtime.storage.arithmetic import release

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
    last_call: float = 0.0  # when the call that is in flight was made
    patience: float = math.inf  # for that call, in seconds. Ray may take any time to place a replica.
    host: str = ""  # empty until Ray has placed it
    loaded: Loaded | None = None
    held: dict[ItemNumber, Item] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"the replica on {self.host}" if self.host else "a replica"

    @functools.cached_property
    def place(self) -> dict[str, str]:
        assert self.loaded
        return {"host": self.host, "device": "+".join(dict.fromkeys(self.loaded.provenance.devices))}


_ResultHandler = Callable[[_ReplicaHandle, Any], None]


class Driver:
    def __init__(
        self, assignment: Assignment, size: ReplicaSize, count: int, waits_for_nodes: bool, allows_mixing: bool
    ) -> None:
        """With `waits_for_nodes`, a cluster that has no room is no error, since it may grow."""
        self._assignment = assignment
        self._size = size
        self._waits_for_nodes = waits_for_nodes
        self._allows_mixing = allows_mixing
        self._unfinished: Unfinished | None = None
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

    def answers(
        self, items: Iterator[Item], sync: Callable[[], None], unfinished: Unfinished | None
    ) -> Iterator[Answer]:
        """In the order in which they finish. `sync` is called before each wait."""
        self._unfinished = unfinished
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
        else:
            self._take_result(ready[0])
        self._lose_silent_replicas()

    def _take_result(self, call: Any) -> None:
        replica, handle = self._calls.pop(call)
        try:
            result = ray.get(call)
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
            if time.monotonic() - replica.last_call > replica.patience and not ray.wait([call], timeout=0)[0]:
                del self._calls[call]
                self._lose(replica, RunFailure(f"it was silent for {replica.patience:.0f} seconds."))

    def _take_hello(self, replica: _ReplicaHandle, result: tuple[str, str]) -> None:
        replica.host, theirs = result
        if theirs != release():
            self._lose(replica, BadInput(f"it runs {theirs}, and the driver runs {release()}."))
        else:
            replica.last_call = time.monotonic()
            replica.patience = _SILENT_SECONDS + longest_load_seconds(self._assignment.model_bytes)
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
        if mixture := _mixture(replica, self._first):
            if not self._allows_mixing:
                raise BadInput(f"{mixture}. Give the replicas the same devices, or add --allow-mixed-replicas.")
            note_once(mixture)
        _note_contexts(replica, self._first)
        self._routing.add_replica(replica, loaded.slots)
        self._idle.append(replica)

    def _take_answers(self, replica: _ReplicaHandle, result: tuple[Exchanged | Exception, list[str]]) -> None:
        exchanged, lines = result
        for line in lines:
            self._say_once(line)
        if isinstance(exchanged, Exception):
            self._lose(replica, RunFailure(exchanged))
            return
        answered, new_lines = exchanged
        for new in new_lines:
            assert self._unfinished
            self._unfinished.add(replica.held[new.number], new)
        for number, replies, error in answered:
            self._answers.append(Answer(replica.held.pop(number), replies, error, replica.place))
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
                replica.last_call, replica.patience = now, _SILENT_SECONDS
                begun = [(item, self._unfinished.lines_of(item) if self._unfinished else {}) for item in items]
                self._calls[replica.actor.exchange.remote(begun)] = replica, self._take_answers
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
            replica.held |= {item.number: item for item in taken}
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


def _mixture(replica: _ReplicaHandle, first: _ReplicaHandle) -> str | None:
    """A message, if the two can give different text."""
    assert replica.loaded and first.loaded
    own, theirs = replica.loaded.provenance, first.loaded.provenance
    if not own.difference(theirs):
        return None
    if own.devices != theirs.devices:
        difference = f"{first.place['device']} on {first.host}, and {replica.place['device']} on {replica.host}"
    else:
        difference = f"Triton {theirs.triton} on {first.host}, and {own.triton} on {replica.host}"
    return f"the cluster is mixed, so an item's text depends on the replica that gets it: {difference}"


def _note_contexts(replica: _ReplicaHandle, first: _ReplicaHandle) -> None:
    assert replica.loaded and first.loaded
    if replica.loaded.context != first.loaded.context:
        contexts = f"{first.loaded.context} on {first.host}, and {replica.loaded.context} on {replica.host}"
        note_once(f"the replicas have different contexts ({contexts}); set -c to cut long replies off alike")
