"""EAGLE-3: one Llama block, whose row t pairs token t with a fusion of three of the target's states at t - 1."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import AttentionMask, Batch, Norm, Normed, Ops, Plain, Source
from longdraft.runtime.backends.sampling_rule import LARGEST_LOGIT
from longdraft.runtime.models.heads.draft_head import DraftHead, HeadSteps
from longdraft.runtime.models.layers.attention import Attention, AttentionKind, KeysAndValues
from longdraft.runtime.models.layers.basic import Embedding, Linear, Scatter, TakeRows
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.model import Model, Taps

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _Pair:
    """Puts the normed embedding and the normed state side by side."""

    embedded: Tensor
    state: Tensor
    norms: tuple[Norm, Norm]
    joined: Tensor
    keeps_norm: bool  # whether the block's residual is the normed state

    def __call__(self, ops: Ops, batch: Batch) -> None:
        width = self.state.shape[1]
        for x, norm, out in zip((self.embedded, self.state), self.norms, self.joined.split(width, 1), strict=True):
            ops.per_head(batch, x, width, out, norm)
        if self.keeps_norm:
            ops.per_head(batch, self.state, width, self.state, self.norms[1])


@dataclass(frozen=True, eq=False, kw_only=True)
class Eagle3(DraftHead):
    """The block's residual is its state: first the target's, and then what each guess leaves."""

    architecture: Llama
    shift = 1

    @classmethod
    def attach(cls, file: ModelFile, target: Model) -> Eagle3:
        architecture = Llama(file, None if "token_embd.weight" in file.tensors else target.architecture.vocabulary)
        tapped = tuple(file.array("eagle3.target_layers", int))
        if not tapped or min(tapped) < 0:
            raise BadInput(f"{file.path}: eagle3.target_layers must list layers of the target, but it is {tapped}.")
        head = cls(file=file, architecture=architecture, taps=Taps(tapped, averaged=True), target=target)
        head.check_fit(file.value("eagle3.target_hidden_size", int))
        head.account_for_file(("blk.0.rope_freqs",))
        return head

    def steps(self, loader: Loader) -> HeadSteps:
        architecture, short = self.architecture, loader.short()
        state, last, block = architecture.residual(loader), architecture.residual(short), short.under("blk.0.")
        columns, tapped = self.taps.columns(self.target.architecture), self.tapped(loader)
        source: Source = Plain(tapped)
        if self.file.value("eagle3.norm_before_fc", bool, False):
            source = Normed(tapped, loader.vector("enc.output_norm", columns), architecture.shape.eps)
        fusion = Linear(source, [(loader.matrix("fc", architecture.shape.width, columns), state)])
        fill = KeysAndValues.load(loader.under("blk.0."), self._attention, Plain(self._joined(loader)))
        attention = Attention.load(block, self._attention, Plain(self._joined(short)), last, add=True)
        return HeadSteps(
            follow=[fusion, *self._paired(loader, keeps_norm=False), fill],
            begin=[TakeRows(state, last)],
            link=[
                *self._paired(short, self.file.value("eagle3.norm_before_residual", bool, False)),
                attention,
                *architecture.dense(block),
                *self._logits(short),
            ],
        )

    @property
    def _attention(self) -> AttentionKind:
        """Position 0 has no state before it, so the drafter was trained without such a row."""
        kind = self.architecture.attention
        return replace(kind, input_width=2 * kind.shape.width, mask=AttentionMask(first=1))

    def _joined(self, loader: Loader) -> Tensor:
        return loader.rows("joined", 2 * self.architecture.shape.width)

    def _paired(self, loader: Loader, keeps_norm: bool) -> list[Layer]:
        architecture, shape = self.architecture, self.architecture.shape
        embedded = loader.rows("embedded", shape.width)
        first, second = (
            Norm(loader.vector(f"blk.0.{x}", shape.width), shape.eps) for x in ("attn_norm", "attn_norm_2")
        )
        return [
            Embedding(architecture.table(self.owner(loader, "token_embd"), "token_embd"), embedded),
            _Pair(embedded, architecture.residual(loader), (first, second), self._joined(loader), keeps_norm),
        ]

    def _logits(self, loader: Loader) -> list[Layer]:
        """Its own output may cover only the commonest tokens, which `d2t` lists."""
        architecture = self.architecture
        source = architecture.normed(loader, "output_norm", architecture.residual(loader))
        if not loader.has("d2t"):
            return [Linear(source, [(architecture.output(self.owner(loader)), architecture.logits(loader))])]
        output = loader.stored("output", None, architecture.shape.width)
        own, tokens = (
            loader.rows("own logits", output.rows),
            loader.indices("d2t", output.rows, below=architecture.vocabulary),
        )
        return [
            Linear(source, [(loader.weight(output), own)]),
            Scatter(own, tokens, architecture.logits(loader, fill=-LARGEST_LOGIT)),
        ]
