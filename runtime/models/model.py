"""A model file that has been checked against its architecture, from the headers alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.lora import adapted_name, cannot_adapt
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.ops import Batch, Ops
from longdraft.runtime.backends.portable import are_portable
from longdraft.runtime.models.architecture import Architecture
from longdraft.runtime.models.deepseek2 import DeepSeek2
from longdraft.runtime.models.deepseek4 import DeepSeek4
from longdraft.runtime.models.differences import note_differences
from longdraft.runtime.models.dry_run import DryRunLoader, Requirements, Unit
from longdraft.runtime.models.gemma import Gemma3, Gemma4
from longdraft.runtime.models.glm import Glm4Moe
from longdraft.runtime.models.gpt_oss import GptOss
from longdraft.runtime.models.granite import Granite, GraniteHybrid
from longdraft.runtime.models.heads.sidecars import refuse_foreign_drafter, sidecar_kind
from longdraft.runtime.models.key_check import check_keys
from longdraft.runtime.models.layers.basic import OnSomeRows
from longdraft.runtime.models.lfm2 import Lfm2, Lfm2Moe
from longdraft.runtime.models.llama import Llama, Mistral3, SmolLm3
from longdraft.runtime.models.loading import BatchKind, Layer, Loader, PlacedLayer
from longdraft.runtime.models.minimax import MiniMaxM2
from longdraft.runtime.models.muse_glimmer import MuseGlimmer
from longdraft.runtime.models.nemotron import NemotronH
from longdraft.runtime.models.phi import Phi3
from longdraft.runtime.models.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3Next, Qwen35, Qwen35Moe
from longdraft.runtime.models.qwen4 import Qwen4Exp
from longdraft.runtime.models.rope import DIVISOR_TENSORS
from longdraft.runtime.models.shape import size

if TYPE_CHECKING:
    from torch import Tensor

ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    # A text token has the same position on each axis of M-RoPE, which is then plain RoPE.
    "qwen2vl": Qwen2,
    "qwen3vl": Qwen3,
    "qwen3vlmoe": Qwen3Moe,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "qwen3next": Qwen3Next,
    "qwen4exp": Qwen4Exp,
    "deepseek4": DeepSeek4,
    "smollm3": SmolLm3,
    "mistral3": Mistral3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gpt-oss": GptOss,
    "glm4moe": Glm4Moe,
    "deepseek2": DeepSeek2,
    "nemotron_h": NemotronH,
    "nemotron_h_moe": NemotronH,
    "lfm2": Lfm2,
    "lfm2moe": Lfm2Moe,
    "minimax-m2": MiniMaxM2,
    "phi3": Phi3,
    "granite": Granite,
    "granitemoe": Granite,
    "granitehybrid": GraniteHybrid,
    "muse-glimmer": MuseGlimmer,
}


@dataclass(frozen=True)
class Taps:
    """The residuals that enter these units are kept side by side, for a drafter."""

    units: tuple[int, ...] = ()
    averaged: bool = False  # over the streams

    def columns(self, architecture: Architecture) -> int:
        return len(self.units) * architecture.shape.width * (1 if self.averaged else architecture.streams)

    def buffer(self, loader: Loader, architecture: Architecture) -> Tensor:
        return loader.rows("taps", self.columns(architecture))


@dataclass(frozen=True)
class _Tap:
    x: Tensor
    taps: Tensor
    slot: int

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.take_rows(batch, self.x, self.taps.split(self.x.shape[1], 1)[self.slot])


@dataclass(frozen=True, eq=False)
class Model:
    """Its units, which devices share out, are the layers and then the output head."""

    file: ModelFile
    architecture: Architecture
    taps: Taps = Taps()

    @classmethod
    def read(cls, file: ModelFile) -> Model:
        refuse_foreign_drafter(file)
        if kind := sidecar_kind(file):
            raise BadInput(
                f"{file.path} is a {kind} sidecar. It needs a main model after -m, and itself belongs after -md."
            )
        file.keys_read.clear()
        model = cls(file, architecture_of(file)(file))
        if (tokens := len(file.array("tokenizer.ggml.tokens", str, []))) > model.architecture.vocabulary:
            rows = model.architecture.vocabulary
            raise BadInput(f"{file.path} lists {tokens:,} tokens, but its embedding has {rows:,} rows.")
        mtp_blocks = range(model.layers, min(size(file, "block_count"), model.layers + len(file.tensors)))
        model.account_for_file(tuple(f"blk.{index}." for index in mtp_blocks))
        note_differences(file, model.architecture.shape)
        return model

    def account_for_file(self, spared: tuple[str, ...] = ()) -> None:
        """A tensor or a key that no layer asks for may mean a variant whose text would come out wrong."""
        self._refuse_unused_tensors(spared)
        check_keys(self.file, self.architecture.fixed_keys, self.architecture.ignored_keys)

    def _refuse_unused_tensors(self, spared: tuple[str, ...]) -> None:
        used, spared = {tensor.name for tensor in self.tensors}, (*spared, *self.architecture.spared, *DIVISOR_TENSORS)
        # An adapter's tensor is listed under its name in the model, but keeps the name that it has in its own file.
        unused = [name for name, x in self.file.tensors.items() if x.name not in used and not name.startswith(spared)]
        if not unused:
            return
        name = min(unused)
        if matrix := adapted_name(name):
            raise cannot_adapt(self.file.tensors[name].path, matrix)
        raise BadInput(
            f"{self.file.path} is an unsupported variant of {self.file.architecture}: it has the tensor {name:.80}."
        )

    @property
    def layers(self) -> int:
        return self.architecture.shape.layers

    @cached_property
    def units(self) -> list[Unit]:
        """What each unit needs as a stage of its own."""
        stages = (range(unit, unit + 1) for unit in range(self.layers + 1))
        return [DryRunLoader.of(self.file, partial(self.parts, stage=stage)) for stage in stages]

    @property
    def all_units(self) -> range:
        return range(len(self.units))

    @property
    def tensors(self) -> set[StoredTensor]:
        return Requirements.of(needs for unit in self.units for needs in unit.at_home()).tensors

    @property
    def layers_with_experts(self) -> list[int]:
        return [index for unit in self.units for index in unit.experts]

    @cached_property
    def expert_needs(self) -> dict[int, Requirements]:
        return {index: needs for unit in self.units for index, needs in unit.experts.items()}

    @cached_property
    def portable_layers(self) -> frozenset[int]:
        """Those whose experts give the same bits on the CPU and on a card."""
        layers = self.expert_needs.items()
        return frozenset(index for index, needs in layers if are_portable(stack.type for stack in needs.stacks))

    def carried(self, loader: Loader, unit: int) -> list[Tensor]:
        """What a stage that starts at this unit needs of the one before."""
        tapped = any(earlier < unit for earlier in self.taps.units)
        taps = [self.taps.buffer(loader, self.architecture)] if tapped else []
        return [self.architecture.residual(loader), *self.architecture.carried(loader), *taps]

    def units_of(self, stage: range) -> list[Unit]:
        """As `units`, for one stage. The last layer may need smaller buffers if the head is in its stage."""
        units = self.units[stage.start : stage.stop]
        if self._only_head_reads_last_layer(stage):
            units[-2] = self._last_layer_beside_head  # the head is units[-1]
        return units

    def parts(self, loader: Loader, stage: range) -> list[PlacedLayer]:
        """The layers of a stage, which is a run of units."""
        parts: list[PlacedLayer] = []
        on_scored_rows: list[Layer] = []
        for unit in stage:
            parts += self._embedding_and_taps(loader, unit)
            if unit == self.layers:
                parts.append(self._head(loader, on_scored_rows))
            elif unit == self.layers - 1 and self._only_head_reads_last_layer(stage):
                on_every_row, on_scored_rows = self.architecture.last_block(loader)
                parts += on_every_row
            else:
                parts += self.architecture.block(loader, unit)
        return parts

    def _only_head_reads_last_layer(self, stage: range) -> bool:
        """Whether the last layer's output goes only to a head in the same stage, which reads only the scored rows."""
        return self.layers - 1 in stage and self.layers in stage and self.layers not in self.taps.units

    @cached_property
    def _last_layer_beside_head(self) -> Unit:
        def ask(loader: Loader) -> None:
            self._embedding_and_taps(loader, self.layers - 1)
            self.architecture.last_block(loader)

        return DryRunLoader.of(self.file, ask)

    def _embedding_and_taps(self, loader: Loader, unit: int) -> list[Layer]:
        """The embedding, which goes with the first unit, and the taps of a unit's input."""
        architecture, (residual, *_) = self.architecture, self.carried(loader, unit)
        parts = [] if unit else architecture.embedding(loader)
        for slot in (slot for slot, tapped in enumerate(self.taps.units) if tapped == unit):
            layers, x = (
                architecture.hidden_state(loader) if self.taps.averaged or architecture.streams == 1 else ([], residual)
            )
            parts += [*layers, _Tap(x, self.taps.buffer(loader, architecture), slot)]
        return parts

    def _head(self, loader: Loader, on_scored_rows: list[Layer]) -> Layer:
        architecture, short = self.architecture, loader.short()
        residuals = architecture.residual(loader), architecture.residual(short)
        head = architecture.head(short, architecture.final_norm, architecture.output(short))
        return OnSomeRows(loader.batch(BatchKind.SCORED), *residuals, on_scored_rows + head)


def architecture_of(file: ModelFile) -> type[Architecture]:
    if file.architecture not in ARCHITECTURES:
        names = ", ".join(ARCHITECTURES)
        raise BadInput(f"{file.path} has the architecture {file.architecture!r:.60}. Supported: {names}.")
    return ARCHITECTURES[file.architecture]
