"""Rank 0's end of the ring. Each message that it sends visits every other rank, and comes back as its answer."""

import itertools
from typing import Any

from pydantic import TypeAdapter

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.config.options import LoadOptions, ModelSource
from longdraft.runtime.planning.devices import Machine
from longdraft.runtime.planning.limits import longest_load_seconds
from longdraft.runtime.ranks.plain_data import read_machine
from longdraft.runtime.ranks.ring import Message, Ring


class Leader:
    def __init__(self, ring: Ring, release: str) -> None:
        self.ring = ring
        self.machines: tuple[Machine, ...] = ()  # of the other ranks
        self.stamps: list[str] = []  # of their copies of the model
        self._release = release
        self._numbers = itertools.count()
        self._answers: dict[int, Message] = {}  # that came while an earlier one was awaited
        self._copies: list[list[Any]] = []

    def handshake(self, options: LoadOptions, file: ModelFile) -> None:
        """Each rank checks its release and its model against ours, and reports its devices."""
        described = TypeAdapter(ModelSource).dump_python(options.source, mode="json", exclude={"token"})
        cache = {name: getattr(options.placing, name) for name in ("key_type", "value_type", "exact_tail")}
        fields = {"release": self._release, "source": described, "identity": file.identity, "backend": options.backend}
        hello = self.send("hello", fields | {"cache": cache, "machines": [], "stamps": []})
        answer = self.answer(hello, (self.ring.size - 1) * longest_load_seconds(file.nbytes))  # they take turns
        self.machines = tuple(map(read_machine, answer.fields["machines"]))
        self.stamps = answer.fields["stamps"]

    def copy_state(self, *call: object) -> None:
        """A call of a `StateStore` method, for every rank. It travels with the next message."""
        self._copies.append(list(call))

    def send(self, kind: str, fields: dict[str, Any], data: bytes = b"") -> int:
        """Return the number of the answer."""
        number = next(self._numbers)
        self.ring.send(Message(kind, fields | {"number": number, "copies": self._copies}, data))
        self._copies = []
        return number

    def answer(self, number: int, seconds: float | None = None) -> Message:
        while number not in self._answers:
            message = self.ring.receive(seconds)
            self._answers[message.fields["number"]] = message
        return self._answers.pop(number)

    def drop_answers_before(self, number: int) -> None:
        """Nobody waits for the steps of a prompt that was cancelled."""
        for earlier in [earlier for earlier in self._answers if earlier < number]:
            del self._answers[earlier]
