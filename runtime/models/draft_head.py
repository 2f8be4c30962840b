"""A drafter that reads the target's own states, and may borrow its embedding and output."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from gguf_loader.errors import BadInput
from runtime.backends.sizes import MAX_SCORED_ROWS
from runtime.models.dry_run import DryRunLoader, Unit
from runtime.models.loading import Layer, Loader, PlacedLayer
from runtime.models.model import Model
from runtime.models.shape import aligned_size

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class HeadSteps:
    follow: list[Layer]  # takes in the taps of accepted rows
    begin: list[PlacedLayer]  # runs once for a draft, on the block's rows
    link: list[PlacedLayer]  # runs for each guess, on one row, and ends in the logits
    confidence: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class DraftHead(Model, ABC):
    """One unit, so that a whole draft runs on one device. `taps` are those that it wants of the target."""

    target: Model
    shift: ClassVar[int] = 0  # from a tapped row's position to that of the row that reads it

    @property
    def layers(self) -> int:
        return 0

    @cached_property
    def units(self) -> list[Unit]:
        return [DryRunLoader.of(self.file, self.steps)]

    @property
    def longest(self) -> int:
        return MAX_SCORED_ROWS - 1

    @property
    def has_confidence(self) -> bool:
        return True

    def block(self, anchor: int, longest: int) -> list[int]:
        """The ids that `begin` is fed."""
        return [anchor]

    @abstractmethod
    def steps(self, loader: Loader) -> HeadSteps: ...

    def tapped(self, loader: Loader) -> Tensor:
        return self.taps.buffer(loader, self.target.architecture)

    def check_fit(self) -> None:
        own, target = self.architecture, self.target.architecture
        sizes = [("states of width", own.shape.width, target.shape.width)]
        sizes.append(("a vocabulary of", own.vocabulary, target.vocabulary))
        sizes.append(("a layer count of at least", max(*self.taps.units, self.target.layers), self.target.layers))
        for what, wanted, got in sizes:
            if wanted != got:
                raise self.misfit(f"it needs {what} {wanted:,}, and that model has {got:,}")
        aligned_size(self.file, "embedding_length")

    def misfit(self, cause: str) -> BadInput:
        return BadInput(
            f"{self.file.path} cannot draft for {self.target.file.path}: {cause}. "
            "Pass a sidecar that was trained for this model, or use --spec-type ngram-simple."
        )
