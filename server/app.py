"""Puts the server's parts together."""

import asyncio
import socket
from dataclasses import dataclass

from longdraft.cli.commands.serve.flags import ServerFlags, comma_list
from longdraft.runtime.generation.events import Token
from longdraft.runtime.llm_engine import Prepared
from longdraft.runtime.options import GenerateOptions
from longdraft.runtime.requests.builder import RequestBuilder
from longdraft.runtime.storage.saved_runs import make_header, rescue
from longdraft.server.access import Access, names_of_this_machine
from longdraft.server.choice import Choice
from longdraft.server.listening import is_local, listen, raise_open_file_limit
from longdraft.server.metrics import Metrics
from longdraft.server.replying import Backend
from longdraft.server.request_queue import EngineThread
from longdraft.server.routes import make_app
from longdraft.server.served import ServedModel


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
