"""Prepares the input of a product: applies its norm or its gate, and converts it to the type of the weights.

For a float product, each row is scaled by a power of two so that it fits float16. The product multiplies its results
by the row's scale. For an integer product, each block of a row is quantized to int8.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from longdraft.runtime.backends.cuda.batch import live_rows
from longdraft.runtime.backends.cuda.layout import InputBlock
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.portable_maths import (
    GELU_CUBIC,
    GELU_LINEAR,
    OAI_SLOPE,
    at_least,
    at_most,
    norm_factor,
    store_quantized,
)
from longdraft.runtime.backends.cuda.rows import sigmoid


@dataclass(frozen=True)
class InputBlocks:
    """Those of one launch. Triton takes an object as a constant, but not a tuple of objects."""

    each: tuple[InputBlock, ...]


@triton.constexpr_function
def _block_of(blocks: InputBlocks, index: int) -> InputBlock:
    return blocks.each[index]


class Staged(NamedTuple):
    numbers: Any  # [row, column], with zeros up to a multiple of 32 columns
    row_scales: Any


@triton.jit
def glu(x: tl.tensor, gate: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """It uses the card's fast, approximate instructions, unlike `portable_glu`."""
    gate = at_most(gate, limit)
    x = at_least(at_most(x, limit), -limit)
    if ACTIVATION == "swiglu_oai":
        x, logit = x + 1.0, gate * OAI_SLOPE
    elif ACTIVATION == "gelu":
        logit = gate * (gate * gate * GELU_CUBIC + GELU_LINEAR)
    else:
        logit = gate
    return x * (tl.where(gate < 0, 0.0, gate) if ACTIVATION == "relu" else gate * sigmoid(logit))


@triton.jit
def store_staged(
    values: tl.tensor, copies: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr
) -> None:
    """Store one row in each `Staged` of `copies`. They differ only in type, and share their row scales."""
    exponent = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7F800000) - (10 << 23), 1 << 23)
    tl.store(copies[0].row_scales + row, exponent.to(tl.float32, bitcast=True))
    scaled = values * ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    for copy in tl.static_range(len(copies)):
        out = copies[copy].numbers
        tl.store(out + row * STRIDE + column, scaled.to(out.dtype.element_ty), mask & (column < STRIDE))


@triton.jit
def stage(
    batch: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    limit: tl.tensor,
    share: tl.tensor,
    share_stride: tl.tensor,
    copies: tl.tuple,
    quantized: tl.tuple,
    columns: tl.tensor,
    BLOCKS: tl.constexpr,
    STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """The norm applies to each run of HEAD columns, usually the whole row. With no ACTIVATION, a gate is a sigmoid.

    `quantized` has a buffer for each of BLOCKS. If there are any, the norm is of the whole row, and has the CPU's bits.
    """
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < live_rows(batch) * PER_TOKEN:
        feature = tl.arange(0, FEATURES)[None, :]
        column = tl.arange(0, HEADS)[:, None] * HEAD + feature
        is_own = feature < (HEAD if HEADS > 1 else FEATURES)
        inside = is_own & (column < columns)
        values = tl.load(x + row * stride + column, inside, 0.0)
        if norm is not None:
            if len(quantized) > 0:
                values *= norm_factor(x + row * stride, eps, HEAD)
            else:
                values *= tl.rsqrt(tl.sum(values * values, 1) / HEAD + eps)[:, None]
            values = tl.where(inside, values * tl.load(norm + feature, feature < HEAD, 0.0), 0.0)
        if gate is not None:
            gates = tl.load(gate + row * gate_stride + column, inside, 0.0)
            values = values * sigmoid(gates) if ACTIVATION is None else glu(values, gates, limit, ACTIVATION)
        if share is not None:
            values *= sigmoid(tl.load(share + row * share_stride))
        if len(copies) > 0:
            store_staged(values, copies, row, column, is_own, STRIDE)
        for index in tl.static_range(len(quantized)):
            store_quantized(values, quantized[index], row, 0, STRIDE, _block_of(BLOCKS, index))
