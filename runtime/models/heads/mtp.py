"""Multi-token prediction: one more block, whose row t pairs token t with the model's last state at t - 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import Batch, Norm, Ops, Plain, Weight
from longdraft.runtime.models.heads.draft_head import DraftHead, HeadSteps
from longdraft.runtime.models.heads.gemma_assistant import GemmaAssistant
from longdraft.runtime.models.heads.sidecars import ASSISTANT
from longdraft.runtime.models.layers.basic import Embedding, TakeRows
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.model import Model, Taps, architecture_of

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _Join:
    """Projects the normed embedding, and each stream of the normed state, into the residual."""

    embedded: Tensor
    state: Tensor
    enorm: Norm
    hnorms: list[Norm]  # for each stream
    joined: Tensor
    eh_proj: Weight
    residual: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        width = self.eh_proj.rows
        first, second = self.joined.split(width, 1)
        ops.per_head(batch, self.embedded, width, first, self.enorm)
        for stream, norm, out in zip(
            self.state.split(width, 1), self.hnorms, self.residual.split(width, 1), strict=True
        ):
            ops.per_head(batch, stream, width, second, norm)
            ops.linear(batch, Plain(self.joined), [(self.eh_proj, out)])


def _is_of_another_layer(name: str, own_prefix: str) -> bool:
    """A file with an MTP block may also hold the whole model, or its embedding and output, or further MTP blocks."""
    is_shared = name.startswith(("token_embd", "output", "per_layer_token_embd")) and not name.endswith(".bias")
    return is_shared or (name.startswith("blk.") and not name.startswith(own_prefix))


class Mtp(DraftHead):
    shift = 1

    @classmethod
    def attach(cls, file: ModelFile, target: Model) -> DraftHead:
        """`file` is the target's own, or a sidecar."""
        if file.architecture == ASSISTANT:
            return GemmaAssistant.attach(file, target)
        borrowed = None if "token_embd.weight" in file.tensors else target.architecture.vocabulary
        head = cls(file, architecture_of(file)(file, borrowed), Taps((target.layers,)), target=target)
        if file.architecture != target.file.architecture:
            raise head.misfit(f"it is a {file.architecture}, and that model is a {target.file.architecture}")
        head.check_fit()
        file.keys_read.update(target.file.keys_read)  # a sidecar repeats the keys of the target's other layers
        own = f"blk.{head.architecture.shape.layers}."
        head.account_for_file(tuple(name for name in file.tensors if _is_of_another_layer(name, own)))
        return head

    def steps(self, loader: Loader) -> HeadSteps:
        architecture, index, short = self.architecture, self.architecture.shape.layers, loader.short()
        state, last = self._state(loader), self._state(short)
        norm = self._own(short, architecture.mtp_final_norm, architecture.final_norm)
        follow = [architecture.mtp_state(loader.under("", self.target.file), "output_norm", self.tapped(loader), state)]
        return HeadSteps(
            follow=[*follow, *self._joined(loader), *architecture.context(loader, index)],
            begin=[TakeRows(state, last)],
            link=[
                *self._joined(short),
                *architecture.block(short, index),
                architecture.mtp_state(self.owner(short, norm), norm, architecture.residual(short), last),
                *architecture.head(self.owner(short, norm), norm, self._output(short)),
            ],
        )

    def _own(self, loader: Loader, name: str, otherwise: str) -> str:
        name = f"blk.{self.architecture.shape.layers}.nextn.{name}"
        return name if loader.has(name) else otherwise

    def _output(self, loader: Loader) -> Weight:
        """A sidecar with neither an output matrix nor an embedding borrows the target's."""
        if name := self._own(loader, "shared_head_head", ""):
            return self.architecture.table(loader, name)
        return self.architecture.output(loader if loader.has("output") else self.owner(loader, "token_embd"))

    def _state(self, loader: Loader) -> Tensor:
        return loader.rows("state", self.taps.columns(self.architecture))

    def _joined(self, loader: Loader) -> list[Layer]:
        architecture, width = self.architecture, self.architecture.shape.width
        own, embedded = loader.under(f"blk.{architecture.shape.layers}.nextn."), loader.rows("embedded", width)
        enorm = Norm(own.vector("enorm", width), architecture.shape.eps)
        hnorms = [architecture.mtp_state_norm(own, stream) for stream in range(architecture.streams)]
        joined, projection = loader.rows("joined", 2 * width), own.matrix("eh_proj", width, 2 * width)
        table = self._own(loader, "embed_tokens", "token_embd")
        return [
            Embedding(architecture.table(self.owner(loader, table), table), embedded),
            _Join(embedded, self._state(loader), enorm, hnorms, joined, projection, architecture.residual(loader)),
        ]
