"""Copies the header of a GGUF file on the hub, by range requests, into a sparse file of the same size.

All that checks a model or plans its memory reads only headers, so it works on that file as on the real one.
"""

import os
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from longdraft.gguf_loader.header import MAX_HEADER_BYTES
from longdraft.gguf_loader.hub.download import with_retries
from longdraft.gguf_loader.hub.skim import lacks_part_of_header

_FIRST_BYTES = 256 << 10  # enough for a shard that has no vocabulary
_LEAST_STEP = 2 << 20
_TIMEOUT_SECONDS = 30


def copy_header(api: hub.HfApi, url: str, size: int, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    held, wanted = 0, _FIRST_BYTES
    with path.open("wb", buffering=0) as file:
        while held < min(size, MAX_HEADER_BYTES) and (not held or lacks_part_of_header(path)):
            wanted = min(wanted, size - held)
            file.write(with_retries(partial(_read_range, api, url, held, wanted)))
            held, wanted = held + wanted, max(_LEAST_STEP, held // 8)
    os.truncate(path, size)


def _read_range(api: hub.HfApi, url: str, start: int, count: int) -> bytes:
    """A server that ignores the range sends the whole file. Only as much of it is read as is needed."""
    headers = build_hf_headers(token=api.token)
    headers |= {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        skipped, data = 0 if response.status_code == 206 else start, bytearray()
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= skipped + count:
                return bytes(data[skipped : skipped + count])
    raise OSError("the hub sent less of the file's header than was asked for.")
