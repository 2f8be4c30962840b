"""How kernels read the batch table, the page table and the rings. No other CPU file knows their layout."""

from collections.abc import Callable

from longdraft.runtime.backends import batch_table as layout
from longdraft.runtime.backends.cpu.builder import I32, I64, Value, Variable
from longdraft.runtime.backends.cpu.kernel import Kernel, Matrix
from longdraft.runtime.backends.sizes import PAGE


def _word(address: Value, index: Value | int) -> Value:
    return (address + index * 4).load(I32).to(I64)


class _Record:
    """Its attributes are the fields of a record, which are loaded where they are used."""

    fields: tuple[str, ...]

    def __init__(self, address: Value) -> None:
        self.address = address

    def __getattr__(self, field: str) -> Value:
        return _word(self.address, self.fields.index(field))

    def set(self, field: str, value: Value) -> None:
        self.address_of(field).store(value.to(I32))

    def address_of(self, field: str) -> Value:
        return self.address + 4 * self.fields.index(field)


class Row(_Record):
    fields = layout.RowRecord._fields


class Span(_Record):
    fields = layout.SpanRecord._fields

    @property
    def end(self) -> Value:
        """The position after its last row."""
        return self.position + self.rows


class BatchTable:
    """The kernel's next argument."""

    def __init__(self, k: Kernel) -> None:
        self._k = k
        (self._address,) = k.words(1)
        self.live = _word(self._address, layout.LIVE_ROWS)
        self.spans = _word(self._address, layout.SPAN_COUNT)

    def row(self, index: Value) -> Row:
        return Row(self._address + (index * layout.ROW_WORDS + layout.HEADER_WORDS) * 4)

    def span(self, index: Value) -> Span:
        return Span(self._address + (_word(self._address, layout.SPANS_AT) + index * layout.SPAN_WORDS) * 4)

    def span_of(self, row: Row) -> Span:
        return Span(self._address + row.span_at * 4)

    def tile_in_spans(self, tiles_of: Callable[[Span], Value]) -> tuple[Span, Value]:
        """As `Kernel.tile`, if each span has tiles of its own. Return the span, and the tile's number within it."""
        k = self._k
        total = k.variable(I64)
        with k.when(k.is_counting), k.loop(0, self.spans) as index:
            total.value += tiles_of(self.span(index))
        tile, found = Variable(k.tile(total.value)), k.variable(I64)
        with k.repeat_while(lambda: tile.value >= tiles_of(self.span(found.value))):
            tile.value -= tiles_of(self.span(found.value))
            found.value += 1
        return self.span(found.value), tile.value

    def cut_after(self, rows: Value) -> None:
        """For a batch whose spans have one row each."""
        for word in (layout.SPAN_COUNT, layout.LIVE_ROWS):
            (self._address + 4 * word).store(rows.to(I32))


class PageTable:
    """The kernel's next argument."""

    def __init__(self, k: Kernel) -> None:
        self._pages = k.matrix()

    def page(self, slot: Value, position: Value) -> Value:
        return _word(self._pages[slot], position // PAGE)

    def entry_row(self, slot: Value, entry: Value, ratio: int) -> Value:
        """The row of a paged matrix that holds an entry, if there is one entry for every `ratio` positions."""
        per_page = PAGE // ratio
        return _word(self._pages[slot], entry // per_page) * per_page + entry % per_page


class Rings:
    """The kernel's next argument: a ring of rows for each slot."""

    def __init__(self, k: Kernel) -> None:
        self._rows = k.matrix()
        (self.length,) = k.words(1)

    def row(self, slot: Value, position: Value) -> Value:
        return self._rows[slot * self.length + position % self.length]

    def recalled(self, position: Value, span: Span, x: Matrix) -> Value:
        """The address of a float32 row that is in x, if the span has it, or else in the ring."""
        in_step = x[span.first_row + position - span.position]
        return (position >= span.position).choose(in_step, self.row(span.slot, position.at_least(0)))
