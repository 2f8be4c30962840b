"""Decides the name, shape and type of each GGUF tensor, before any weight is read."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from longdraft.gguf_loader.conversion.family import Config, Family, Layout, Targets
from longdraft.gguf_loader.conversion.metadata import expert_count
from longdraft.gguf_loader.conversion.shards import EXPERT_NUMBER, Stored, read_mxfp4
from longdraft.gguf_loader.errors import BadInput

_READ_VALUES = 1 << 24  # read at a time from a matrix that keeps its layout
_CHUNK_VALUES = 1 << 18  # converted at a time, so that numpy's temporaries stay in the processor's cache
_FLOATS = ("F64", "F32", "F16", "BF16")

_LAYER = re.compile(r"(mtp\.)?layers\.(\d+)\.(.+)")
_HAS_ENDING = re.compile(r"\.bias$|\.scale$|^ssm_[ad]$")
_STAYS_F32 = re.compile(r"\.bias$|ffn_gate_inp|ssm_(conv1d|norm|[ad]$)|ple_conv1d|shortconv\.conv|per_layer_model_proj")

Read = Callable[[], Tensor]


@dataclass(frozen=True)
class Planned:
    name: str
    shape: tuple[int, ...]
    type: Type
    pieces: list[Read]  # consecutive runs of rows; those of an MXFP4 tensor are bytes already

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))

    def chunks(self) -> Iterator[NDArray[Any]]:
        for read in self.pieces:
            piece = read()
            for chunk in piece.split(max(1, _CHUNK_VALUES // piece[0].numel())):
                if self.type == Type.MXFP4:
                    yield chunk.numpy()
                else:
                    yield gguf.quantize(chunk.float().contiguous().numpy(), self.type)


def plan_tensors(family: Family, config: Config, tensors: dict[str, Stored], wanted: Type) -> list[Planned]:
    plan = []
    for key, stored in tensors.items():
        expert = EXPERT_NUMBER.search(key)
        leader = EXPERT_NUMBER.sub("0", re.sub("_scales$", "_blocks", key))
        if leader != key:  # It is read with the first expert, or with its blocks.
            if leader not in tensors:
                raise ValueError(f"{leader} is missing")
            continue
        is_mxfp4 = key.endswith("_blocks")
        for name, layout in _targets(family, config, key).items():
            if stored.dtype not in (("U8",) if is_mxfp4 else _FLOATS):
                raise BadInput(f"{stored.path} stores {stored.key} as {stored.dtype}, which cannot be converted.")
            if is_mxfp4:
                scales = tensors[key.removesuffix("_blocks") + "_scales"]
                shape, pieces = _mxfp4_experts(stored, scales, layout, config)
            elif expert:
                apart = [tensors[EXPERT_NUMBER.sub(str(index), key)] for index in range(expert_count(config))]
                shape, pieces = _separate_experts(apart, layout, config)
            elif name.endswith("_exps.weight"):
                reads: list[Read] = [partial(stored.read, index) for index in range(stored.shape[0])]
                shape, pieces = _stacked(reads, stored.shape[1:], layout, config)
            else:
                shape, pieces = _single(stored, layout, config)
            plan.append(Planned(name, shape, Type.MXFP4 if is_mxfp4 else _type_of(name, shape, wanted), pieces))
    return plan


def _targets(family: Family, config: Config, key: str) -> dict[str, Layout | None]:
    """The GGUF tensors that a checkpoint's tensor becomes."""
    layers = config["num_hidden_layers"]
    ending = ".bias" if key.endswith(".bias") else ".weight"
    module = EXPERT_NUMBER.sub("E", key.removesuffix(ending))
    targets: Targets | None
    if module.startswith("mtp.") and module in family.block_tensors:
        prefix, targets = f"blk.{layers}.", family.block_tensors[module]
    elif layer := _LAYER.fullmatch(module):
        block = int(layer[2]) + (layers if layer[1] else 0)
        if block > layers:
            return {}  # Only the first MTP block drafts.
        prefix, targets = f"blk.{block}.", family.block_tensors.get(layer[3])
    else:
        prefix, targets = "", family.model_tensors.get(module)
    if targets is None:
        raise BadInput(f"This checkpoint has the tensor {key:.100}, which is no part of a {family.architecture} model.")
    layouts = {targets: None} if isinstance(targets, str) else targets
    return {prefix + name + ("" if _HAS_ENDING.search(name) else ending): layout for name, layout in layouts.items()}


def _type_of(name: str, shape: tuple[int, ...], wanted: Type) -> Type:
    if len(shape) == 1 or _STAYS_F32.search(name):
        return Type.F32
    return Type.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


Pieces = tuple[tuple[int, ...], list[Read]]  # the shape of the whole, and what reads each piece


def _laid_out(reads: list[Read], shape: tuple[int, ...], layout: Layout | None, config: Config) -> Pieces:
    """Apply a layout to each piece. A stand-in for a piece tells the new shape."""
    if layout is None:
        return shape, reads

    def changed(read: Read) -> Tensor:
        return layout(read(), config)

    stand_in = torch.zeros((), dtype=torch.uint8).expand(shape)
    return tuple(layout(stand_in, config).shape), [partial(changed, read) for read in reads]


def _single(stored: Stored, layout: Layout | None, config: Config) -> Pieces:
    if layout:
        return _laid_out([stored.read], stored.shape, layout, config)
    rows, step = stored.shape[0], max(1, _READ_VALUES // math.prod(stored.shape[1:]))
    return stored.shape, [partial(stored.read, slice(row, min(row + step, rows))) for row in range(0, rows, step)]


def _stacked(experts: list[Read], shape: tuple[int, ...], layout: Layout | None, config: Config) -> Pieces:
    shape, pieces = _laid_out(experts, shape, layout, config)
    return (len(experts), *shape), pieces


def _separate_experts(experts: list[Stored], layout: Layout | None, config: Config) -> Pieces:
    if len({(expert.shape, expert.dtype) for expert in experts}) > 1:
        raise ValueError(f"the other experts differ from {experts[0].key} in shape or type")
    return _stacked([expert.read for expert in experts], experts[0].shape, layout, config)


def _mxfp4_experts(blocks: Stored, scales: Stored, layout: Layout | None, config: Config) -> Pieces:
    if blocks.shape != (*scales.shape, 16) or scales.dtype != "U8":
        raise ValueError(f"{scales.key} does not fit its blocks")
    experts, rows, blocks_in_row = scales.shape
    reads: list[Read] = [partial(read_mxfp4, blocks, scales, index) for index in range(experts)]
    return _stacked(reads, (rows, 32 * blocks_in_row), layout, config)
