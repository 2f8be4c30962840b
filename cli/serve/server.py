"""Puts the server's parts together."""

import asyncio
import socket
from dataclasses import dataclass

from cli.prepared import Prepared
from cli.saving import make_header, rescue
from cli.serve.access import Access, names_of_this_machine
from cli.serve.choice import Choice
from cli.serve.engine_thread import EngineThread
from cli.serve.flags import ServerFlags, comma_list
from cli.serve.listening import is_local, listen, raise_open_file_limit
from cli.serve.metrics import Metrics
from cli.serve.replying import Backend
from cli.serve.routes import make_app
from cli.serve.served import ServedModel
from runtime.generation.events import Token
from runtime.options import GenerateOptions
from runtime.request_builder import RequestBuilder


@dataclass(frozen=True)
class ServerSettings:
    flags: ServerFlags
    names: list[str]  # of the model
    keys: list[str]
    builder: RequestBuilder
    defaults: GenerateOptions


def run_server(prepared: Prepared, settings: ServerSettings, listener: socket.socket) -> None:
    flags, sizes = settings.flags, prepared.setup.plan.target.settings

    def save(choice: Choice, tokens: list[Token]) -> None:
        if flags.save_failed:
            rescue(prepared, make_header(prepared, choice.request, choice.parsing), tokens, flags.save_failed)

    engine = EngineThread(prepared.runner, prepared.setup, flags.max_queue)
    ping_seconds = flags.ping_seconds if flags.ping_seconds > 0 else None
    backend = Backend(engine, prepared.drafts.drafting, Metrics(engine, sizes.pages), ping_seconds, save)
    served = ServedModel(settings.names, settings.builder, settings.defaults)
    app = make_app(served, backend, sizes.slots, flags.lists_slots, prepared.provenance())
    raise_open_file_limit()
    asyncio.run(listen(_access(settings, is_local(listener)).guarding(app), listener, engine))


def _access(settings: ServerSettings, is_on_loopback: bool) -> Access:
    """The Host check stops DNS rebinding. Beyond loopback a key does that too, so clients may then use any name."""
    flags, keys = settings.flags, settings.keys
    origins = [origin.removesuffix("/") for origin in comma_list(flags.cors_origins)]
    hosts = comma_list(flags.allowed_hosts.lower())
    if "*" in hosts or (keys and not hosts and not is_on_loopback):
        return Access(keys, origins, None)
    hosts.append(flags.host.lower())
    if is_on_loopback:
        return Access(keys, origins, hosts)
    return Access(keys, origins, [*hosts, *names_of_this_machine()], admits_addresses=True)
