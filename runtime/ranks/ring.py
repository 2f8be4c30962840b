"""The connections between the ranks. Each rank receives from the one before it and sends to the next.

A message is JSON and raw bytes, and never a pickle. An idle link carries heartbeats, so silence means a lost rank.
"""

from __future__ import annotations

import contextlib
import json
import socket
import struct
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future, InvalidStateError
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.errors import RanksLost

CARD_BACKEND = "nccl"

_JOIN_SECONDS = 600  # for all ranks to start
_HEARTBEAT_SECONDS = 0.5
_HOST_NAME_BYTES = 64
# gloo sends at once only to a receive that has been posted, and otherwise takes a round trip. So each rank keeps a
# receive of this size posted, which also takes any shorter message. The rest of a longer message follows it.
_POSTED_BYTES = 1 << 20
_LENGTHS = struct.Struct("<QQ")  # of the whole message, and of its JSON
_HEARTBEAT, _CLOSE, _FAILED = "heartbeat", "close", "failed"


class Message(NamedTuple):
    kind: str
    fields: dict[str, Any]
    data: bytes = b""
    on_card: torch.Tensor | None = None  # bytes that go from one card straight to the next


class RingClosed(RanksLost):
    """Rank 0 has finished."""


class Ring:
    def __init__(self, timeout: float) -> None:
        """Wait for all the ranks that torchrun started. A rank that is silent for `timeout` seconds is lost."""
        self._timeout = timedelta(seconds=timeout)
        try:
            dist.init_process_group("gloo", timeout=timedelta(seconds=_JOIN_SECONDS))
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self._hosts = _host_names(self.size)
            # A timeout closes a whole gloo group. With a group for each link, the others can still report it.
            self._links = [self._new_link(sender, "gloo") for sender in range(self.size)]
        except RuntimeError as error:
            raise RanksLost(f"The ranks could not join each other: {error}") from error
        self.failure = Future[Exception]()
        self._previous, self._next = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self._card_links: dict[int, Any] = {}  # by the rank that sends
        self._card: Any = None  # where bytes from the previous rank's card arrive
        self._inbox = SimpleQueue[Message | Exception]()
        self._outbox = SimpleQueue[Message]()
        self._threads = [threading.Thread(target=each, daemon=True) for each in (self._sending, self._receiving)]
        for thread in self._threads:
            thread.start()

    def name_of(self, rank: int) -> str:
        return f"rank {rank} ({self._hosts[rank]})"

    @property
    def sends_from_card(self) -> bool:
        return self.rank in self._card_links

    def link_cards(self, senders: Collection[int], card: Any) -> None:
        """Add an NCCL link from each of these ranks to the next. Every rank must call this with the same senders."""
        self._card = card
        for sender in sorted(set(senders) - self._card_links.keys()):
            self._card_links[sender] = self._new_link(sender, CARD_BACKEND)

    def send(self, message: Message) -> None:
        """It returns at once."""
        self._outbox.put(message)

    def receive(self, seconds: float | None = None) -> Message:
        try:
            received = self.failure.result() if self.failure.done() else self._inbox.get(timeout=seconds)
        except Empty:
            self.fail(RanksLost(f"The other ranks are alive, but did not answer in {seconds:.0f} seconds."))
            received = self.failure.result()
        if isinstance(received, Exception):
            raise received
        return received

    @contextlib.contextmanager
    def deadline(self, seconds: float, work: str) -> Iterator[None]:
        """End the group if the block takes longer. Heartbeats go on even while a rank's own work hangs."""
        late = RanksLost(f"{work} did not finish in {seconds:.0f} seconds. Start all the ranks again.")
        timer = threading.Timer(seconds, self.fail, [late])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def fail(self, error: Exception) -> None:
        """End the group. Every rank that can still be reached raises the first such error."""
        with contextlib.suppress(InvalidStateError):
            self.failure.set_result(error)
            self._inbox.put(error)
            self.send(Message(_FAILED, {"error": str(error), "is bad input": isinstance(error, BadInput)}))

    def close(self) -> None:
        self.send(Message(_CLOSE, {}))
        for thread in self._threads:  # they end when the last message has gone round, or when their link times out
            thread.join(2 * self._timeout.total_seconds())
        dist.destroy_process_group()

    def _new_link(self, sender: int, backend: str) -> Any:
        return dist.new_group([sender, (sender + 1) % self.size], self._timeout, backend)

    def _lose(self, rank: int, error: RuntimeError) -> None:
        silent = f"was silent for {self._timeout.total_seconds():g} seconds"
        what = silent if "timed out" in str(error).lower() else "closed its connection"
        lost = RanksLost(f"The group has lost {self.name_of(rank)}, which {what}. Start all the ranks again.")
        lost.__cause__ = error
        self.fail(lost)

    def _sending(self) -> None:
        kind = None
        while kind not in (_CLOSE, _FAILED):
            try:
                message = self._outbox.get(timeout=_HEARTBEAT_SECONDS)
            except Empty:
                message = Message(_HEARTBEAT, {})
            try:
                self._write(message)
            except RuntimeError as error:
                self._lose(self._next, error)
                return
            kind = message.kind

    def _receiving(self) -> None:
        posted = torch.empty(_POSTED_BYTES, dtype=torch.uint8)
        while True:
            try:
                message = self._read(posted)
            except RuntimeError as error:
                self._lose(self._previous, error)
                return
            if message.kind == _FAILED:
                self.fail((BadInput if message.fields["is bad input"] else RanksLost)(message.fields["error"]))
                return
            if message.kind == _CLOSE:
                self.send(message)
                self._inbox.put(RingClosed("The ranks have been shut down."))
                return
            if message.kind != _HEARTBEAT:
                self._inbox.put(message)

    def _write(self, message: Message) -> None:
        card_bytes = 0 if message.on_card is None else len(message.on_card)
        header = json.dumps([message.kind, message.fields, card_bytes]).encode()
        lengths = _LENGTHS.pack(_LENGTHS.size + len(header) + len(message.data), len(header))
        whole = torch.frombuffer(bytearray().join((lengths, header, message.data)), dtype=torch.uint8)
        dist.send(whole[:_POSTED_BYTES], self._next, self._links[self.rank])
        if len(whole) > _POSTED_BYTES:
            dist.send(whole[_POSTED_BYTES:], self._next, self._links[self.rank])
        if message.on_card is not None:
            dist.send(message.on_card, self._next, self._card_links[self.rank])

    def _read(self, posted: torch.Tensor) -> Message:
        dist.recv(posted, self._previous, self._links[self._previous])
        length, header_length = _LENGTHS.unpack_from(posted.numpy().data)
        whole = posted.numpy()[:length].tobytes()
        if length > _POSTED_BYTES:
            rest = torch.empty(length - _POSTED_BYTES, dtype=torch.uint8)
            dist.recv(rest, self._previous, self._links[self._previous])
            whole += rest.numpy().tobytes()
        data_start = _LENGTHS.size + header_length
        kind, fields, card_bytes = json.loads(whole[_LENGTHS.size : data_start])
        on_card = None
        if card_bytes:
            on_card = torch.empty(card_bytes, dtype=torch.uint8, device=self._card)
            dist.recv(on_card, self._previous, self._card_links[self._previous])
            if on_card.is_cuda:  # the steps run in another thread, and perhaps on another stream
                torch.cuda.current_stream(on_card.device).synchronize()
        return Message(kind, fields, whole[data_start:], on_card)


def _host_names(size: int) -> list[str]:
    own = socket.gethostname().encode()[:_HOST_NAME_BYTES].ljust(_HOST_NAME_BYTES)
    names = [torch.empty(_HOST_NAME_BYTES, dtype=torch.uint8) for _ in range(size)]
    dist.all_gather(names, torch.tensor(list(own), dtype=torch.uint8))
    return [name.numpy().tobytes().decode(errors="replace").strip() for name in names]
