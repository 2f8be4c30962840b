"""What a dialect must do to put a task's replies on the wire."""

import json
import time
from abc import ABC, abstractmethod
from typing import NamedTuple

from longdraft.server.choice import Choice, Update, new_id
from longdraft.server.errors import ApiError
from longdraft.server.served import Body, Task


class Event(NamedTuple):
    """A server-sent event."""

    data: Body | list[Body] | str
    name: str = ""

    def encoded(self) -> bytes:
        data = self.data if isinstance(self.data, str) else json.dumps(self.data, separators=(",", ":"))
        return (f"event: {self.name}\ndata: {data}\n\n" if self.name else f"data: {data}\n\n").encode()


class Writer(ABC):
    """A reply that is not streamed is made by `whole`, from the same blocks as the events."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.id = new_id()
        self.created = int(time.time())
        self.early_error: ApiError | None = None  # one that the client must get as an event, so nothing is generated

    def opening(self) -> list[Event]:
        """Sent at once, with the headers."""
        return []

    @abstractmethod
    def update(self, choice: Choice, update: Update) -> list[Event]: ...

    def closing(self) -> list[Event]:
        return []

    @abstractmethod
    def ping(self) -> list[Event]:
        """A real event that says nothing. Some clients do not count a comment as a sign of life."""

    def failure(self, error: ApiError) -> list[Event]:
        return [Event(error.for_openai())]

    @abstractmethod
    def whole(self) -> Body | list[Body]: ...
