"""FP8 checkpoints. In every layout a weight is its code times a scale, even where the scale's name ends in `_inv`.

A tensor's dtype says whether it is FP8. The settings give only the size of the blocks that share a scale.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from longdraft.gguf_loader.blocks import FP8
from longdraft.gguf_loader.conversion.family import Config, refusal, require
from longdraft.gguf_loader.conversion.shards import EXPERT_NUMBER, Stored
from longdraft.gguf_loader.errors import BadInput

METHODS = ("fp8", "mxfp8", "compressed-tensors", "modelopt")  # values of `quant_method`

Block = tuple[int, int]  # the rows and columns that share a scale

_MX_BLOCK = 1, 32
_MODELOPT_BLOCKS: dict[str, Block | None] = {
    "FP8": None,
    "FP8_PER_CHANNEL_PER_TOKEN": None,
    "FP8_PB_WO": (128, 128),
    "MXFP8": _MX_BLOCK,
}
_FLOAT_SCALES = "F32", "F16", "BF16"
_EXPONENT_SCALES = "U8", "F8_E8M0"  # the byte e stands for 2 ** (e - 127)

_WEIGHT_SCALE = re.compile(r"(.+?)(?:[._]weight_scale(?:_inv)?|\.qscale_weight|(?<=_proj)_scale(?:_inv)?)")
# These scales are for FP8 activations and an FP8 KV cache, which longdraft does not have.
_OTHER_SCALE = re.compile(r".+(?:[._](?:input|activation)_scale|\.qscale_act|\.(?:q|k|v|kv)_scale)")

_REMEDY = "Download the checkpoint again, or name a repository that has GGUF files."


def block_size(method: str | None, quantization: Config) -> Block | None:
    """The block that `quantization_config` declares, if any. Settings for anything but FP8 are refused."""
    match method:
        case "fp8":
            require(quantization, "fmt", "e4m3")
            return _declared_block(quantization, "weight_block_size")
        case "mxfp8":
            return _declared_block(quantization, "weight_block_size") or _MX_BLOCK
        case "compressed-tensors":
            return _compressed_tensors_block(quantization)
        case "modelopt":
            algorithm = quantization.get("quant_algo")
            if algorithm not in _MODELOPT_BLOCKS:
                raise refusal("quant_algo", algorithm, ", ".join(_MODELOPT_BLOCKS))
            return _MODELOPT_BLOCKS[algorithm]
    return None


def _declared_block(settings: Config, key: str) -> Block | None:
    match settings.get(key):
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise refusal(key, settings[key], "two positive numbers")


def _compressed_tensors_block(quantization: Config) -> Block | None:
    require(quantization, "format", "float-quantized", "naive-quantized")
    require(quantization, "transform_config", {})
    blocks = set()
    for group in (quantization.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        require(weights, "type", "float")
        require(weights, "num_bits", 8)
        require(weights, "symmetric", True)
        require(weights, "strategy", "tensor", "channel", "block")
        if block := _declared_block(weights, "block_structure"):
            blocks.add(block)
    if len(blocks) > 1:
        raise refusal("block_structure", sorted(blocks), "one size for all groups")
    return blocks.pop() if blocks else None


def scale_names(names: Collection[str]) -> dict[str, str]:
    """The name of each weight's scale. This refuses what the names alone show to be wrong."""
    scales: dict[str, str] = {}
    for name in names:
        if match := _WEIGHT_SCALE.fullmatch(name):
            module = match[1]
            weight = module if module in names else f"{module}.weight"  # a stack of experts has no ending
            if weight not in names:
                raise BadInput(f"This checkpoint has the scale {name:.100}, but no weight for it. {_REMEDY}")
            if scales.setdefault(weight, name) != name:
                raise BadInput(f"This checkpoint has two scales for {weight:.100}. {_REMEDY}")
    scaled_stacks = {EXPERT_NUMBER.sub("E", weight) for weight in scales}
    for name in names:
        if name not in scales and EXPERT_NUMBER.sub("E", name) in scaled_stacks:
            raise BadInput(f"This checkpoint has no scale for {name:.100}, though other experts have one. {_REMEDY}")
    return scales


@dataclass(frozen=True)
class Scaled(Stored):
    """An FP8 matrix, or a stack of them. It reads as float32, with its scales applied."""

    scale: Stored
    block: Block
    grid: tuple[int, int]  # how many blocks a matrix has, down and across

    def read(self, index: int | slice = slice(None)) -> Tensor:
        """`index` is a run of a matrix's rows, or one matrix of a stack."""
        values, scales = super().read(index).float(), self._read_scales(index)
        rows = torch.arange(self.shape[-2])
        if len(self.shape) == 2:
            rows = rows[index]
        block_rows, block_columns = self.block
        row_scales = scales[..., rows // block_rows, :]
        for number, columns in enumerate(values.split(block_columns, -1)):
            columns *= row_scales[..., number, None]
        if not values.sum().isfinite():
            raise BadInput(f"{self.path}: {self.key} or its scale holds NaN or infinity. {_REMEDY}")
        return values

    def _read_scales(self, index: int | slice) -> Tensor:
        is_per_expert = len(self.shape) == 3 and math.prod(self.scale.shape) > math.prod(self.grid)
        scales = self.scale.read(index) if is_per_expert else self.scale.read()
        if self.scale.dtype in _EXPONENT_SCALES:
            scales = scales.view(torch.float8_e8m0fnu)
        return scales.float().reshape(-1, *self.grid).squeeze(0)


def apply_scales(tensors: dict[str, Stored], declared: Block | None) -> dict[str, Stored]:
    """The tensors without any scales. Each FP8 weight is replaced by one that reads with its scale applied."""
    scales, kept = scale_names(tensors), {}
    for name, stored in tensors.items():
        if _WEIGHT_SCALE.fullmatch(name) or _OTHER_SCALE.fullmatch(name):
            continue
        if name in scales:
            kept[name] = _scaled(stored, tensors[scales[name]], declared)
        elif stored.dtype == FP8:
            raise BadInput(f"{stored.path} stores {stored.key} as {FP8}, but there is no scale for it. {_REMEDY}")
        else:
            kept[name] = stored
    return kept


def _scaled(weight: Stored, scale: Stored, declared: Block | None) -> Stored:
    if weight.dtype != FP8 or len(weight.shape) not in (2, 3):
        raise BadInput(
            f"{scale.path} has the scale {scale.key}, but its weight is {weight.dtype} with shape {weight.shape}. "
            f"Only matrices of {FP8} can have a scale. {_REMEDY}"
        )
    if scale.dtype not in (*_FLOAT_SCALES, *_EXPONENT_SCALES):
        raise BadInput(f"{scale.path} stores {scale.key} as {scale.dtype}, which cannot be converted. {_REMEDY}")
    rows, columns = weight.shape[-2:]
    if math.prod(scale.shape) == 1:
        return Scaled(weight.path, weight.key, weight.shape, "F32", scale, (rows, columns), (1, 1))
    experts = weight.shape[:-2]
    for block in filter(None, [(rows, columns), (1, columns), declared]):
        grid = math.ceil(rows / block[0]), math.ceil(columns / block[1])  # blocks at the edges are cut short
        if scale.shape in [experts + shape for shape in _shapes_of(grid)]:
            return Scaled(weight.path, weight.key, weight.shape, "F32", scale, block, grid)
    blocks = f", or one for each block of {declared[0]} x {declared[1]}" if declared else ""
    raise BadInput(
        f"{scale.path}: {scale.key} has shape {scale.shape}, but its weight has shape {weight.shape}. "
        f"A matrix takes one scale, or one for each row{blocks}. {_REMEDY}"
    )


def _shapes_of(grid: tuple[int, int]) -> list[tuple[int, ...]]:
    """The shapes in which checkpoints store the scales of one matrix."""
    down, across = grid
    shapes: list[tuple[int, ...]] = [grid, (down, 1, across, 1)]  # the second is ModelOpt's
    if across == 1:
        shapes.append((down,))
    if grid == (1, 1):
        shapes.append(())
    return shapes
