"""Puts the server's parts together."""

import asyncio
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from longdraft.runtime.generation.events import Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.options import GenerateOptions
from longdraft.runtime.requests.builder import RequestBuilder
from longdraft.runtime.runs.autosave import rescue
from longdraft.server.access import Access, names_of_this_machine
from longdraft.server.choice import Choice
from longdraft.server.control import OpenCompletions
from longdraft.server.listening import is_local, listen, raise_open_file_limit
from longdraft.server.metrics import Metrics
from longdraft.server.replying import Shared
from longdraft.server.request_queue import RequestQueue
from longdraft.server.routes import make_app
from longdraft.server.served import ServedModel


@dataclass(frozen=True)
class ServerSettings:
    names: list[str]  # of the model
    builder: RequestBuilder
    defaults: GenerateOptions
    host: str
    keys: list[str]
    origins: list[str]
    allowed_hosts: list[str]
    max_queue: int
    ping_seconds: float | None
    lists_slots: bool
    save_folder: Path | None  # for requests that fail, or are open when the server stops


def run_server(engine: LLMEngine, settings: ServerSettings, listener: socket.socket) -> None:
    def save(choice: Choice, tokens: list[Token]) -> None:
        if settings.save_folder:
            rescue(engine, choice.request, choice.parsing, tokens, settings.save_folder)

    sizes, queue = engine.setup.plan.target.settings, RequestQueue(engine.executor, engine.setup, settings.max_queue)
    completions = OpenCompletions(queue.thread, engine.tokenizer)
    shared = Shared(
        queue, engine.drafts.drafting, Metrics(queue, sizes.pages), settings.ping_seconds, save, completions
    )
    served = ServedModel(settings.names, replace(settings.builder, context=engine.context), settings.defaults)
    app = make_app(served, shared, sizes.slots, settings.lists_slots, engine.provenance)
    raise_open_file_limit()
    asyncio.run(listen(_access(settings, is_local(listener)).guarding(app), listener, queue))


def _access(settings: ServerSettings, is_on_loopback: bool) -> Access:
    """The Host check stops DNS rebinding. Beyond loopback a key does that too, so clients may then use any name."""
    keys, hosts = settings.keys, settings.allowed_hosts
    origins = [origin.removesuffix("/") for origin in settings.origins]
    if "*" in hosts or (keys and not hosts and not is_on_loopback):
        return Access(keys, origins, None)
    hosts = [*hosts, settings.host.lower()]
    if is_on_loopback:
        return Access(keys, origins, hosts)
    return Access(keys, origins, [*hosts, *names_of_this_machine()], admits_addresses=True)
