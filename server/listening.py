"""Binds the address, runs uvicorn, and ends cleanly on a signal."""

import asyncio
import ipaddress
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.sandbox import sandbox
from longdraft.server.log import log
from longdraft.server.model_pool import ModelPool

_GRACE_SECONDS = 2  # for clients to read the error that ends their stream
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none sends on one that is closing


def bound_socket(host: str, port: int) -> socket.socket:
    """It does not listen yet. An address that is taken is refused before any model is read."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from error
    return listener


def raise_open_file_limit() -> None:
    """Each connection takes a descriptor, and the usual soft limit is only 256 or 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # some systems refuse an unlimited one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would wait for every open reply, and then die of the signal."""
        yield

    def drop_connections(self) -> None:
        """uvicorn would cancel the requests of clients that have stopped reading, and print a traceback for each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def listen(app: ASGIApp, listener: socket.socket, pool: ModelPool) -> None:
    """Return after a signal. A failure to load the model is raised."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_level="error",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=3 * _GRACE_SECONDS,
    )
    server, failures = _Server(config), list[Exception]()

    def stop(failure: Exception | None = None) -> None:
        if failure:
            failures.append(failure)
        pool.stop()
        sandbox.end_jobs()
        server.should_exit = True
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, server.drop_connections)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop)
    listener.listen()
    log(f"listening on {url_of(listener)}")
    running = asyncio.create_task(pool.run(stop))
    await server.serve([listener])
    await running
    await pool.close()
    if failures:
        raise failures[0]
