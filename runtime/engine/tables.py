"""The batch tables and the page table of one stage, which the host writes and the kernels read."""

from collections.abc import Sequence

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.batch_table import SpanFields, encode, table_words
from longdraft.runtime.backends.ops import Batch
from longdraft.runtime.backends.sizes import BatchShape
from longdraft.runtime.engine.checks import GuardError
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.models.loading import BatchKind
from longdraft.runtime.planning.settings import EngineSettings


class Tables:
    def __init__(self, backend: Backend, settings: EngineSettings) -> None:
        self._backend = backend
        self._settings = settings
        self._batches = [backend.mailbox(table_words(self._widest(kind))) for kind in BatchKind]
        self._page_table = backend.mailbox(settings.slots, settings.context_pages + 1)
        self._mapped: list[list[int]] = [[] for _ in range(settings.slots)]

    def batch(self, kind: BatchKind, shape: BatchShape | None = None) -> Batch:
        return Batch(self._batches[kind].tensor, self._page_table.tensor, shape or self._widest(kind))

    def send(self, kind: BatchKind, spans: Sequence[SpanFields]) -> None:
        words, table = encode(spans, source_step=0 if kind == BatchKind.BLOCK else 1), self._batches[kind]
        table.host[: len(words)] = words
        table.send(0, len(words))

    def map_pages(self, step: Sequence[Rows]) -> None:
        """Send the page table of each sequence whose pages have changed. Entries past its pages are never read."""
        for rows in step:
            if rows.pages != self._mapped[rows.slot]:
                self._check_pages(rows.pages)
                self._mapped[rows.slot] = list(rows.pages)
                self._page_table.host[rows.slot, : len(rows.pages)] = rows.pages
                self._page_table.send(rows.slot, rows.slot + 1)

    def _check_pages(self, pages: list[int]) -> None:
        in_pool = min(pages) >= 0 and max(pages) < self._settings.pages
        if not in_pool or len(set(pages)) < len(pages) or len(pages) > self._settings.context_pages:
            place = f"the page table on {self._backend.device}"
            raise GuardError(place, "distinct pages below", self._settings.pages, f"{pages!s:.200}")

    def _widest(self, kind: BatchKind) -> BatchShape:
        shapes = self._settings.shapes if kind == BatchKind.FED else self._settings.scored_shapes
        return shapes[-1]
