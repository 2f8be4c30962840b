"""DFlash guesses a whole block in one pass. DSpark then corrects each guess by the token before it.

DFlash2 and LiLiCorr instead choose each guess among a few candidates, by how well it follows the one before.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import AttentionMask, Batch, Norm, Normed, Ops, Plain, Rescale, Weight
from longdraft.runtime.backends.sampling_rule import LARGEST_LOGIT
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT
from longdraft.runtime.models.deepseek4 import DeepSeek4
from longdraft.runtime.models.heads.candidates import ScoreCandidates
from longdraft.runtime.models.heads.dflash2 import selector
from longdraft.runtime.models.heads.dflash_backbone import DFlashBackbone
from longdraft.runtime.models.heads.draft_head import DraftHead, HeadSteps
from longdraft.runtime.models.heads.lilicorr import Scorer
from longdraft.runtime.models.heads.sidecars import DFLASH2, LILICORR, sidecar_kind
from longdraft.runtime.models.layers.basic import Copy, Linear, Rescaled, Scatter, TakeRows
from longdraft.runtime.models.loading import Layer, Loader, PlacedLayer
from longdraft.runtime.models.model import Model, Taps
from longdraft.runtime.models.shape import number, size

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _BlockRow:
    """Copies the row of the block that predicts each row's next token, into the first columns."""

    x: Tensor
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.take_rows(batch, self.x, self.out[:, : self.x.shape[1]])


@dataclass(frozen=True)
class _Markov:
    """Adds what the previous token says of the next. That token's features are left in the last columns of `state`."""

    markov_w1: Weight
    markov_w2: Weight
    state: Tensor
    logits: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        features = self.state[:, -self.markov_w1.columns :]
        ops.embed(batch, self.markov_w1, features)
        ops.linear(batch, Plain(features), [(self.markov_w2, self.logits)], add=True)


class DFlash(DraftHead):
    @classmethod
    def attach(cls, file: ModelFile, target: Model) -> DFlash:
        backbone = DeepSeek4 if "dflash.hyper_connection.count" in file.metadata else DFlashBackbone
        architecture = backbone(file, None if "token_embd.weight" in file.tensors else target.architecture.vocabulary)
        tapped = tuple(file.array("dflash.target_layers", int))
        if not tapped or min(tapped) < 0:
            raise BadInput(f"{file.path}: dflash.target_layers must list layers of the target, but it is {tapped}.")
        head = cls(file, architecture, Taps(tapped, averaged=True), target=target)
        head.check_fit()
        if not 0 <= head._mask < architecture.vocabulary or head.longest < 1:
            raise BadInput(f"{file.path} cannot draft: its block has no room, or its mask token is not a token.")
        head.account_for_file()
        return head

    @cached_property
    def _mask(self) -> int:
        return self.file.value("tokenizer.ggml.mask_token_id", int)

    @cached_property
    def _has_markov(self) -> bool:
        return "markov_w1.weight" in self.file.tensors

    @cached_property
    def _kind(self) -> str | None:
        return sidecar_kind(self.file)

    @cached_property
    def _logit_rescale(self) -> Rescale:
        """It comes before the Markov bias. The target's own scale and cap are not borrowed with its output."""
        return Rescale(factor=number(self.file, "logit_scale", 1), cap=number(self.file, "final_logit_softcapping", 0))

    @cached_property
    def skipped(self) -> int:
        from_anchor = self.file.value("dflash.sample_from_anchor", bool, self._has_markov)
        return int(not from_anchor or self._kind in (DFLASH2, LILICORR))

    @property
    def longest(self) -> int:
        return min(size(self.file, "block_size") - self.skipped, super().longest)

    @property
    def has_confidence(self) -> bool:
        return not self._has_markov or "conf_proj.weight" in self.file.tensors

    def block(self, anchor: int, longest: int) -> list[int]:
        if self._kind == LILICORR:  # its scorer was trained on whole blocks
            longest = self.longest
        return [anchor] + [self._mask] * (longest + self.skipped - 1)

    def steps(self, loader: Loader) -> HeadSteps:
        architecture, short, layers = self.architecture, loader.short(), range(self.architecture.shape.layers)
        width, context = architecture.shape.width, loader.rows("context", architecture.shape.width)
        source = architecture.normed(loader, "enc.output_norm", context)
        projection = loader.matrix("fc", width, self.taps.columns(architecture))
        follow: list[Layer] = [Linear(Plain(self.tapped(loader)), [(projection, context)])]
        follow += [layer for index in layers for layer in architecture.context(loader, index, source)]

        begin: list[PlacedLayer] = [*architecture.embedding(self.owner(short, "token_embd"))]
        begin += [part for index in layers for part in architecture.block(short, index, self._sight(index))]
        merging, merged = architecture.merged(short)
        last, rows = architecture.normed(short, "output_norm", merged), self._own_tokens
        output = short.matrix("output", rows, width) if short.has("output") else architecture.output(self.owner(short))
        base = short.rows("block logits", rows)
        begin += [*merging, Linear(last, [(output, base)])]
        if self._logit_rescale != Rescale() and self._kind != LILICORR:
            begin.append(Rescaled(base, self._logit_rescale, base))
        steps = HeadSteps(follow, begin, [])
        if self._kind in (DFLASH2, LILICORR):
            return self._with_lattice(short, steps, last, base, source)
        return self._linked(short, steps, last, base)

    @property
    def _own_tokens(self) -> int:
        """How many its head predicts."""
        reduced = "d2t" in self.file.tensors
        return self.file.tensor("output.weight", None, None).rows if reduced else self.architecture.vocabulary

    def _sight(self, index: int) -> AttentionMask:
        mask = self.architecture.mask
        if isinstance(self.architecture, DFlashBackbone):
            mask = self.architecture.attention_of(index).mask
        return replace(mask, causal=self.file.value("dflash.attention.causal", bool, False))

    def _with_lattice(self, loader: Loader, steps: HeadSteps, last: Normed, base: Tensor, context: Normed) -> HeadSteps:
        architecture, vocabulary = self.architecture, self.architecture.vocabulary
        if loader.has("d2t"):
            whole = loader.rows("all block logits", vocabulary, fill=-LARGEST_LOGIT)
            steps.begin.append(Scatter(base, loader.indices("d2t", self._own_tokens, below=vocabulary), whole))
            base = whole
        if self._kind == DFLASH2:
            layers, lattice = selector(loader, vocabulary, last, base)
        else:
            before_anchor = replace(context, x=loader.rows("last context", architecture.shape.width))
            steps.begin.append(TakeRows(context.x, before_anchor.x))
            embedding = architecture.table(self.owner(loader, "token_embd"), "token_embd")
            layers, lattice = Scorer(loader, architecture.shape, vocabulary).load(embedding, last, before_anchor, base)
        steps.begin.extend(layers)
        steps.link.append(ScoreCandidates(lattice, architecture.logits(loader)))
        return steps

    def _linked(self, loader: Loader, steps: HeadSteps, last: Normed, base: Tensor) -> HeadSteps:
        """Add what each guess does."""
        width, vocabulary, rows = self.architecture.shape.width, self.architecture.vocabulary, self._own_tokens
        reduced = loader.has("d2t")
        logits = loader.rows("own logits", rows) if reduced else self.architecture.logits(loader)
        steps.link.append(_BlockRow(base, logits))
        if self._has_markov:
            rank = loader.stored("markov_w1", vocabulary, None).shape[1]
            if rank % ROW_ALIGNMENT:
                raise BadInput(f"{self.file.path} has a Markov rank of {rank}; it must be a multiple of 16.")
            state = loader.rows("markov state", width + rank)
            matrices = loader.matrix("markov_w1", vocabulary, rank), loader.matrix("markov_w2", rows, rank)
            steps.link.append(_Markov(*matrices, state, logits))
            if loader.has("conf_proj"):
                if self.architecture.streams == 1:  # V4's head reads the state before its norm
                    steps.begin.append(Copy(last.x, last.x, Norm(last.scale, last.eps)))
                bias = loader.vector("conf_proj.bias", 1) if loader.has("conf_proj.bias") else None
                head = loader.weight(loader.one_row("conf_proj", width + rank), bias), loader.rows("confidence", 1)
                steps.link.extend([_BlockRow(last.x, state), Linear(Plain(state), [head])])
                steps = replace(steps, confidence=head[1])
        if reduced:
            whole = self.architecture.logits(loader, fill=-LARGEST_LOGIT)
            steps.link.append(Scatter(logits, loader.indices("d2t", rows, below=vocabulary), whole))
        return steps
