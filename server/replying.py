"""Sees one HTTP request through the engine: it streams or collects the replies, and cancels them on a disconnect."""

import asyncio
import contextlib
import hashlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.generation.events import Failed, Token
from longdraft.runtime.worker.engine_thread import Ticket
from longdraft.runtime.worker.job import Job
from longdraft.server.access import KEY_DIGEST
from longdraft.server.choice import Choice, Update
from longdraft.server.control import OpenCompletions
from longdraft.server.errors import as_api_error
from longdraft.server.large_json import LargeJsonResponse
from longdraft.server.log import log, timed
from longdraft.server.metrics import Metrics
from longdraft.server.request_queue import Inbox, RequestQueue
from longdraft.server.served import Task
from longdraft.server.writer import Event, Writer

T = TypeVar("T")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_THREADS = ThreadPoolExecutor(32)  # apart from those that read requests, which large requests can all occupy


@dataclass(frozen=True)
class Shared:
    """What all requests to one model share."""

    queue: RequestQueue
    drafting: DraftSettings
    metrics: Metrics
    ping_seconds: float | None
    save: Callable[[Choice, list[Token]], None]
    completions: OpenCompletions


class GenerationResponse(Response):
    def __init__(self, shared: Shared, writer: Writer) -> None:
        self._shared = shared
        self._writer = writer
        self._task = writer.task
        self._inbox = Inbox()
        self._tickets: list[Ticket] = []
        self._outcome = "cancelled"
        self._started = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queue = self._shared.queue
        if not self._writer.early_error:
            job = partial(
                Job, cache_salt=_salt(scope.get(KEY_DIGEST), self._task), uses_disk_cache=self._task.is_cached
            )
            jobs = [job(choice.request, self._shared.drafting) for choice in self._task.choices]
            self._tickets = queue.submit(jobs, self._inbox, self._shared.metrics.add)
            for choice, ticket in zip(self._task.choices, self._tickets, strict=False):
                choice.on_stop = partial(queue.cancel, ticket, "stop")
        answering = asyncio.create_task(
            self._stream(send) if self._task.streams else self._collect(scope, receive, send)
        )
        watching = asyncio.create_task(_disconnect(receive))
        submitted = list(zip(self._task.choices, self._tickets, strict=False))
        try:
            with self._shared.completions.holding(scope.get(KEY_DIGEST), self._writer.id, submitted):
                await asyncio.wait((answering, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            watching.cancel()
            for ticket in self._tickets:
                queue.cancel(ticket)
            if queue.is_stopping:
                self._save_unfinished()
            self._log(scope["path"])
        with contextlib.suppress(asyncio.CancelledError):
            await answering

    async def _collect(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._updates():
                pass
            response: Response = await _in_thread(lambda: LargeJsonResponse(self._writer.whole()))
        except Exception as error:
            self._outcome = "failed"
            response = as_api_error(error).response(scope["path"])
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(events: list[Event], is_last: bool = False) -> None:
            body = b"".join(event.encoded() for event in events)
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        writer, clock = self._writer, asyncio.get_running_loop().time
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(writer.opening())
        written = clock()
        try:
            async for updates in self._updates():
                events = [event for choice, update in updates for event in writer.update(choice, update)]
                if not events and self._shared.ping_seconds and clock() - written >= self._shared.ping_seconds:
                    events = writer.ping()
                if events:
                    await write(events)
                    written = clock()
            await write(writer.closing(), is_last=True)
        except Exception as error:
            self._outcome = "failed"
            await write(writer.failure(as_api_error(error)), is_last=True)

    async def _updates(self) -> AsyncIterator[list[tuple[Choice, Update]]]:
        """An empty list comes now and then while nothing happens."""
        if self._writer.early_error:
            raise self._writer.early_error
        choices, patience = self._task.choices, self._shared.ping_seconds
        unfinished = len(choices)
        while unfinished:
            try:
                async with asyncio.timeout(patience and patience / 4):
                    index, event = await self._inbox.get()
            except TimeoutError:
                yield []
                continue
            choice = choices[index]
            if isinstance(event, Failed):
                if as_api_error(event.error).status == 500:
                    log(f"error: {event.error}")
                    self._shared.save(choice, choice.tokens)
                raise event.error
            update = await _in_thread(partial(choice.advance, event)) if choice.may_wait else choice.advance(event)
            if choice.finished:
                unfinished -= 1
            yield [(choice, update)] if update else []
            await asyncio.sleep(0)  # A full inbox never waits, and neither does a write to a client that has left.
        self._outcome = ", ".join(sorted({choice.ending for choice in choices}))

    def _save_unfinished(self) -> None:
        """A client that has stopped reading has left tokens in the inbox."""
        choices = self._task.choices
        tokens = [list(choice.tokens) for choice in choices]
        while not self._inbox.empty():
            index, event = self._inbox.get_nowait()
            if isinstance(event, Token) and event.index == len(tokens[index]):
                tokens[index].append(event)
        for choice in choices if self._tickets else ():
            if not choice.finished:
                self._shared.save(choice, tokens[choice.index])

    def _log(self, path: str) -> None:
        """The rates are those of the first reply, once it has finished."""
        task = self._task
        prompt = f"{task.prompt_tokens} prompt tokens, {task.cached_tokens} of them cached"
        reply = f"{task.generated_tokens} generated"
        if task.choices and (first := task.choices[0]).finished:
            stats = first.finished.stats
            rate = timed(len(first.request.prompt) - first.cached_tokens, stats.prompt_seconds)
            prompt += rate and f", the rest{rate}"
            reply += timed(len(first.tokens) - stats.resumed_tokens - 1, stats.generate_seconds)
        total = f"{time.monotonic() - self._started:.2f} s in all"
        log(path, task.model, prompt, reply, total, f"seed {task.options.seed}", self._outcome)


def _salt(key_digest: str | None, task: Task) -> str:
    """A request with no key and no salt shares its prefixes with the commands, which have no salt either."""
    if not task.is_cached:
        return secrets.token_hex(16)
    if key_digest is None and not task.cache_salt:
        return ""
    return hashlib.sha256(json.dumps([key_digest, task.cache_salt]).encode()).hexdigest()


async def _in_thread(function: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, function)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
