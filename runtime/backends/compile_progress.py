"""Reports kernels being compiled, which happens on the first run only."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from longdraft.gguf_loader.progress import Counter, reporting

_compiled: ContextVar[Counter | None] = ContextVar("compiled_kernels", default=None)


@contextmanager
def showing_compilation() -> Iterator[None]:
    with reporting("compiling kernels", None, " kernels") as compiled:
        token = _compiled.set(compiled)
        try:
            yield
        finally:
            _compiled.reset(token)


def count_kernel() -> None:
    if compiled := _compiled.get():
        compiled.add()
