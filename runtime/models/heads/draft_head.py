"""A drafter that reads the target's own states, and may borrow its embedding and output."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.models.dry_run import DryRunLoader, Unit
from longdraft.runtime.models.layers.basic import TakeRows
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.model import Model
from longdraft.runtime.models.shape import aligned_size

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class HeadSteps:
    follow: list[Layer]  # takes in the taps of accepted rows
    begin: list[PlacedLayer]  # runs once for a draft, on the block's rows
    link: list[PlacedLayer]  # runs for each guess, on one row of each sequence, and ends in the logits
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
        return [DryRunLoader.of(self.file, self.load)]

    @property
    def longest(self) -> int:
        return MAX_SPAN_ROWS - 1

    @cached_property
    def skipped(self) -> int:
        """1 if a row of the block predicts its own position, so that the anchor's row is of no use."""
        return 0

    @property
    def has_confidence(self) -> bool:
        return True

    def block(self, anchor: int, longest: int) -> list[int]:
        """The ids that `begin` is fed."""
        return [anchor]

    @abstractmethod
    def steps(self, loader: Loader) -> HeadSteps: ...

    def load(self, loader: Loader) -> HeadSteps:
        """`steps`, whose `follow` first gathers the accepted rows from `received`."""
        steps = self.steps(loader)
        return replace(steps, follow=[TakeRows(self.received(loader), self.tapped(loader)), *steps.follow])

    def received(self, loader: Loader) -> Tensor:
        """The taps of all the rows of the target's step."""
        return loader.rows("received taps", self.taps.columns(self.target.architecture))

    def tapped(self, loader: Loader) -> Tensor:
        return self.taps.buffer(loader, self.target.architecture)

    def owner(self, loader: Loader, name: str = "output") -> Loader:
        """The head's own file if it has this tensor, or else the target's."""
        return loader if loader.has(name) else loader.under("", self.target.file)

    def check_fit(self, target_width: int | None = None) -> None:
        """`target_width` is needed if it is not the head's own."""
        own, target = self.architecture, self.target.architecture
        sizes = [("states of width", target_width or own.shape.width, target.shape.width)]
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
