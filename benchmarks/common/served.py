"""Starts a server on loopback for a benchmark."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx

LONGDRAFT = sys.executable, "-m", "longdraft", "serve"


class ServedModel(NamedTuple):
    http: httpx.Client
    process: subprocess.Popen[bytes]


@contextmanager
def serving(*command: object) -> Iterator[ServedModel]:
    """It is ready when this yields."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as http,
    ):
        try:
            while not _is_ready(http):
                if process.poll() is not None:
                    sys.exit(f"This ended with code {process.returncode}: {' '.join(line)}")
                time.sleep(0.1)
            yield ServedModel(http, process)
        finally:
            process.terminate()


def _is_ready(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/health").status_code == 200
    return False
