"""Starts a private Ray instance or joins a cluster, and lists its nodes."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import say
from longdraft.runtime.batch.ray.sizing import Node

LOCAL = "local"
PRIVATE_INSTANCE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this makes Ray listen on the loopback address only.
}
_OBJECT_STORE_BYTES = 256 << 20  # Only items and replies pass through it. Ray's default is 30% of the memory.
_CONNECT_SECONDS = 10
_JOIN_SECONDS = 60


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Ray must not be imported before this, because it reads its environment variables on import."""
    if address == LOCAL:
        os.environ.update(PRIVATE_INSTANCE)
    elif address != "auto":
        _check_reachable(address)
    import ray

    init = partial(ray.init, address, log_to_driver=False, logging_level=logging.ERROR)
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        if address == LOCAL:
            init(include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
        else:
            _join(init)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise BadInput(f"--ray {address} failed: {error}") from error
    if address != LOCAL and os.environ.get("RAY_AUTH_MODE", "").lower() != "token":
        say(
            "warning: anyone who can reach this cluster's ports can run code on it; RAY_AUTH_MODE=token adds a password"
        )
    signal.signal(signal.SIGTERM, on_termination)  # Ray's own handler would exit without a sync
    try:
        yield
    finally:
        ray.shutdown()


def _join(init: Callable[[], object]) -> None:
    """Ray itself would wait many minutes for a head that is dead or frozen."""
    joined = Future[object]()

    def run() -> None:
        try:
            joined.set_result(init())
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([joined], _JOIN_SECONDS).done:
        raise ConnectionError(f"the cluster's head did not answer in {_JOIN_SECONDS} seconds. Start it again.")
    joined.result()


def _check_reachable(address: str) -> None:
    """Ray itself would try for many minutes."""
    advice = "Write local, auto, or the address that `ray start --head` printed, such as 10.0.0.1:6379."
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it needs a host and a port")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise BadInput(
            f"Cannot reach Ray at {address}: {getattr(error, 'strerror', None) or error}. {advice}"
        ) from error


def live_nodes() -> list[Node]:
    """Those that offer cores. A head node often offers none."""
    import ray

    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(int(offer["CPU"]), int(offer.get("GPU", 0))) for offer in offers if offer.get("CPU", 0) >= 1]
