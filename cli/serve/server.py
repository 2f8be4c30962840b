"""Puts the server's parts together."""

import asyncio
import socket
from dataclasses import dataclass

from cli.prepared import Prepared
from cli.saving import make_header, rescue
from cli.serve.access import Access
from cli.serve.choice import Choice
from cli.serve.engine_thread import EngineThread
from cli.serve.flags import ServerFlags, comma_list
from cli.serve.listening import is_local, listen
from cli.serve.metrics import Metrics
from cli.serve.replying import Backend
from cli.serve.routes import make_app
from cli.serve.served import ServedModel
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

    def save(choice: Choice) -> None:
        if flags.save_failed:
            rescue(prepared, make_header(prepared, choice.request, choice.parsing), choice.tokens, flags.save_failed)

    engine = EngineThread(prepared.runner, prepared.setup, flags.max_queue)
    ping_seconds = flags.ping_seconds if flags.ping_seconds > 0 else None
    backend = Backend(engine, prepared.drafts.drafting, Metrics(engine, sizes.pages), ping_seconds, save)
    app = make_app(
        ServedModel(settings.names, settings.builder, settings.defaults), backend, sizes.slots, flags.lists_slots
    )
    hosts = comma_list(flags.allowed_hosts.lower())
    checks_host = "*" not in hosts and (is_local(listener) or bool(hosts))
    origins = [origin.removesuffix("/") for origin in comma_list(flags.cors_origins)]
    access = Access(settings.keys, origins, [flags.host.lower(), *hosts] if checks_host else None)
    asyncio.run(listen(access.guarding(app), listener, engine))
