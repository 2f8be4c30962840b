"""Shows kernels being compiled, which happens on the first run only."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from gguf_loader.progress import progress_bar

_bar: ContextVar[tqdm | None] = ContextVar("compile_bar", default=None)


@contextmanager
def showing_compilation() -> Iterator[None]:
    with progress_bar("compiling kernels", None, " kernels") as bar:
        token = _bar.set(bar)
        try:
            yield
        finally:
            _bar.reset(token)


def count_kernel() -> None:
    if (bar := _bar.get()) is not None:
        bar.update()
