"""The calling convention of kernels.

A kernel is `kernel(arguments, tile, scratch)`. Called with tile -1 it returns how many tiles the current step has;
otherwise it does that tile. Tiles are independent, so any thread may take any of them.
"""

from longdraft.runtime.backends.cpu.builder import F32, I32, I64, Builder, Value
from longdraft.runtime.backends.cpu.isa import Isa

SCRATCH_BYTES = 1 << 21  # per thread. Only attention touches most of it.


class Kernel(Builder):
    def __init__(self, name: str, isa: Isa) -> None:
        super().__init__(name)
        self.isa = isa
        self.scratch = self.parameters[2]
        self.is_counting = self.parameters[1] < 0
        self._words_read = 0

    def words(self, count: int) -> list[Value]:
        """The next arguments, as integers or addresses."""
        first, self._words_read = self._words_read, self._words_read + count
        return [(self.parameters[0] + 8 * index).load(I64) for index in range(first, first + count)]

    def number(self) -> Value:
        """The next argument, as a float."""
        return self.words(1)[0].to(I32).view(F32)

    def matrix(self) -> "Matrix":
        return Matrix(*self.words(2))

    def tile(self, count: Value) -> Value:
        with self.when(self.is_counting):
            self.finish(count)
        return self.parameters[1]

    def fma(self, a: Value, b: Value | float, c: Value | float) -> Value:
        """`a * b + c`, rounded once where the processor can."""
        a, b = self.alike(a, b)
        a, c = self.alike(a, c)
        if not self.isa.fuses:
            return a * b + c
        suffix = (f"v{a.lanes}" if a.lanes else "") + a.element.intrinsic_name
        return self.call(f"llvm.fma.{suffix}", a.type, *self.alike(a, b), c)


class Matrix:
    """An argument that is a buffer of rows."""

    def __init__(self, address: Value, row_bytes: Value) -> None:
        self.address, self.row_bytes = address, row_bytes

    def __getitem__(self, row: Value) -> Value:
        return self.address + row * self.row_bytes
