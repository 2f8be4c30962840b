"""A block of one panel, or of a few, with a whole byte for each code.

A product with many rows unpacks its weights once, and not in every pass over them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from longdraft.gguf_loader.blocks import BlockType
from longdraft.runtime.backends.cpu.builder import F32, I8, I16, I32, I64, LANES, Value, vec
from longdraft.runtime.backends.cpu.isa import Isa
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.panels import PanelBlock

_LINES_PER_PAIR = 4  # of groups: both scales, each scale alone, and both mins
_SCALES, _MINS = 0, 3


@dataclass(frozen=True)
class UnpackedBlock:
    """It is read like a `PanelBlock`. Its lines are d, dmin, the quads, and then those of each pair of groups.

    A line has a vector of each panel. With `has_split_signs`, each quad's line is followed by its negatives, and their
    sizes' sum replaces dmin.
    """

    kind: BlockType
    has_split_signs: bool
    lanes: int

    @classmethod
    def of(cls, kind: BlockType, isa: Isa) -> "UnpackedBlock":
        return cls(kind, isa.splits_signs and kind.bits == 8 and not kind.scales and not kind.dmin, isa.panels * LANES)

    @property
    def _line(self) -> int:
        return 4 * self.lanes

    @property
    def _lines_per_quad(self) -> int:
        return 2 if self.has_split_signs else 1

    @property
    def nbytes(self) -> int:
        return (2 + self.kind.values // 4 * self._lines_per_quad + self.kind.groups // 2 * _LINES_PER_PAIR) * self._line

    def fill(self, k: Kernel, block: Value, layout: PanelBlock, packed: Value) -> None:
        """One panel's share. `block` is the address of that panel's vector in the first line."""
        kind = self.kind
        layout.begin(k, packed)
        block.store(layout.load_d(k, packed))
        if kind.dmin:
            (block + self._line).store(layout.load_dmin(k, packed))
        with k.loop(0, kind.values // 32) as run:
            quads = layout.multiplied_quads(k, packed, run)
            if self.has_split_signs:
                self._fill_split(block, run, quads)
            else:
                for index in range(8):
                    self._quad(block, run, index).store(quads(index))
        if kind.scales:
            with k.loop(0, kind.groups // 2) as pair:
                self._pair_line(block, pair, _SCALES).store(layout.scale_pair(packed, pair))
                for odd in range(2):
                    self._pair_line(block, pair, 1 + odd).store(layout.scale(packed, pair, odd))
                if kind.mins:
                    self._pair_line(block, pair, _MINS).store(layout.min_pair(packed, pair))

    def _fill_split(self, block: Value, run: Value, quads: Callable[[int], Value]) -> None:
        """Such a block has one run."""
        halves = block.k.constant(vec(I32))
        for index in range(8):
            codes = quads(index).view(I8)
            sizes, negatives = (codes < 0).choose(0 - codes, codes).view(I32), codes.shift_signed(7).view(I32)
            self._quad(block, run, index).store(sizes)
            (self._quad(block, run, index) + self._line).store(negatives)
            of_negatives = sizes & negatives
            halves += (of_negatives & 0x00FF00FF) + ((of_negatives >> 8) & 0x00FF00FF)
        (block + self._line).store((halves & 0xFFFF) + (halves >> 16))

    def begin(self, k: Kernel, block: Value) -> None:
        """`fill` has done it all."""

    def negatives(self, k: Kernel, block: Value, index: int) -> Value:
        return (self._quad(block, k.constant(I64), index) + self._line).load(vec(I32, self.lanes))

    def negative_sizes(self, block: Value) -> Value:
        return (block + self._line).load(vec(I32, self.lanes))

    def _quad(self, block: Value, run: Value, index: int) -> Value:
        return block + ((run * 8 + index) * self._lines_per_quad + 2) * self._line

    def _pair_line(self, block: Value, pair: Value | int, line: int) -> Value:
        return block + (pair * _LINES_PER_PAIR + 2 + self.kind.values // 4 + line) * self._line

    def multiplied_quads(self, k: Kernel, block: Value, run: Value) -> Callable[[int], Value]:
        return lambda index: self._quad(block, run, index).load(vec(I32, self.lanes))

    def scale_pair(self, block: Value, pair: Value | int) -> Value:
        return self._pair_line(block, pair, _SCALES).load(vec(I16, 2 * self.lanes))

    def scale(self, block: Value, pair: Value, odd: int) -> Value:
        return self._pair_line(block, pair, 1 + odd).load(vec(I32, self.lanes))

    def min_pair(self, block: Value, pair: Value | int) -> Value:
        return self._pair_line(block, pair, _MINS).load(vec(I16, 2 * self.lanes))

    def load_d(self, k: Kernel, block: Value) -> Value:
        return block.load(vec(F32, self.lanes))

    def load_dmin(self, k: Kernel, block: Value) -> Value:
        return (block + self._line).load(vec(F32, self.lanes))
