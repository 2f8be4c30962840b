"""Every weight type on every form of the kernels, against `gguf.dequantize`, or torch for FP8."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from longdraft.gguf_loader.blocks import BLOCK_TYPES, FP8, PACKED_TYPES, packed_row_bytes
from longdraft.gguf_loader.tensors import dequantize
from longdraft.runtime.backends.ops import Glu, Norm, Normed, Plain
from tests.support.backends import KERNELS, SPARE_KERNELS, batch_of, make_backend, rows_of, same_bits
from tests.support.tiny import random_matrix, stored_matrix


def on_all_kernels(types):
    """The forms that compile slowly and that no machine here prefers get a few types in the quick tests.

    Of the types with grids, which also compile slowly, the quick tests have the smallest and the largest.
    """
    families, cases = ("F16", "Q8_0", "Q4_K"), []
    for kernels in KERNELS:
        (name,), marks = getattr(kernels, "values", [kernels]), list(getattr(kernels, "marks", []))
        spare = name in SPARE_KERNELS
        for t in types:
            slow = t not in families if spare else t in ("IQ1_S", "IQ2_XS", "IQ2_S", "IQ3_XXS", "TQ2_0")
            cases.append(pytest.param(name, t, marks=marks + [pytest.mark.slow] * slow))
    return pytest.mark.parametrize(("kernels", "type_name"), cases)


every_type = on_all_kernels(PACKED_TYPES)


def load(backend, folder, type_name, data):
    if type_name == FP8:
        exact = torch.from_numpy(data).view(torch.float8_e4m3fn).float().numpy()
    elif type_name in ("Q1_0", "Q2_0"):  # a float16 d, and then the codes, from the lowest bits up
        blocks = data.reshape(-1, 18)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        levels = 2 * bits - 1 if type_name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        exact = (blocks[:, :2].view(np.float16) * levels).reshape(len(data), -1)
        assert np.array_equal(exact, dequantize(data, type_name))
    else:
        exact = gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])
    return backend.load(stored_matrix(folder, type_name, data)), torch.from_numpy(exact.copy())


def odd_columns(type_name):
    """Long enough for three segments on a card, with a short last one."""
    return (
        {256: 1792, 128: 1664, 64: 1600, 32: 1568}[BLOCK_TYPES[type_name].values] if type_name in BLOCK_TYPES else 1573
    )


def product(backend, weight, x, width=16):
    out = backend.rows(width, weight.rows)
    backend.ops.linear(batch_of(backend, 0, len(x), width), Plain(rows_of(backend, x, width)), [(weight, out)])
    assert not out[len(x) :].any(), "a padding row was written"
    return out[: len(x)].cpu()


def relative_error(got, exact):
    return ((got - exact).norm(dim=1) / exact.norm(dim=1)).max()


@every_type
def test_repacking_loses_nothing_and_adds_little(kernels, type_name, tmp_path):
    backend = make_backend(kernels)
    data = random_matrix(np.random.default_rng(1), type_name, 128, 512)
    weight, exact = load(backend, tmp_path, type_name, data)
    ids = [0, 15, 16, 77, 127]
    out = backend.rows(16, 512)
    backend.ops.embed(batch_of(backend, 2, len(ids), len(ids), ids=ids), weight, out)
    assert torch.equal(out[: len(ids)].cpu(), exact[ids])
    size = sum({part.data_ptr(): part.nbytes for part in weight.data if part.ndim > 1}.values())
    assert (
        size
        == 128 * packed_row_bytes(type_name, 512)
        <= (1.1 if type_name[:3] in ("IQ1", "IQ2", "IQ3") else 1.05) * data.nbytes
    )


@every_type
def test_a_product_is_right_and_has_the_same_bits_at_every_width(kernels, type_name, tmp_path):
    backend, rng, columns = make_backend(kernels), np.random.default_rng(2), odd_columns(type_name)
    weight, exact = load(backend, tmp_path, type_name, random_matrix(rng, type_name, 37, columns))
    x = torch.from_numpy(rng.normal(0, 1, (70, columns)) * 10.0 ** rng.integers(-6, 7, (70, 1))).float()
    wide = product(backend, weight, x, 80)
    assert relative_error(wide, x @ exact.T) < (
        1e-5 if type_name == "F32" else 0.015 if type_name in BLOCK_TYPES else 1e-3
    )
    for count in range(1, 17):
        assert same_bits(product(backend, weight, x[-count:]), wide[-count:])


@on_all_kernels(BLOCK_TYPES)
def test_the_largest_codes_and_inputs_do_not_saturate(kernels, type_name, tmp_path):
    backend, kind = make_backend(kernels), BLOCK_TYPES[type_name]
    blocks = np.empty((4, 256 // kind.values, kind.nbytes), np.uint8)
    blocks[:] = np.array([0xFF, 0x7F, 0x80, 0x00], np.uint8)[:, None, None]
    if isinstance(kind.d, tuple):  # IQ1_M spreads its d over the tops of four words. This makes it 0x2400.
        blocks[..., 49::2] = blocks[..., 49::2] & 0x0F | np.array([0, 0, 0x40, 0x20], np.uint8)
    elif kind.d_bytes:
        d = 122 if kind.d_bytes == 1 else np.float16([2**-6]).view(np.uint8)
        for offset in (kind.d, kind.dmin)[: 1 + bool(kind.dmin)]:
            blocks[..., offset : offset + kind.d_bytes] = d
    weight, exact = load(backend, tmp_path, type_name, blocks.reshape(4, -1))
    # AVX2 keeps the first two and the last two values of each quad in 16-bit sums of their own.
    quads = [[1.0, 1, 1, 1], [-1, -1, -1, -1], [0, 0, 0, 0], [1, 1, 0, 0], [0, 0, -1, -1], [1, 1, -1, 0]]
    x = torch.tensor(quads).repeat(2, 64)
    for rows in (x[:6], x):  # with 12 rows, AVX2 unpacks the weights first
        torch.testing.assert_close(product(backend, weight, rows), rows @ exact.T, rtol=1e-3, atol=0)


@on_all_kernels(["F32", "Q8_0", "Q4_K"])
def test_norm_gate_and_sum_agree_with_the_reference(kernels, type_name, tmp_path):
    rng, columns = np.random.default_rng(3), 100 if type_name == "F32" else 1024
    stored = stored_matrix(tmp_path, type_name, random_matrix(rng, type_name, 21, columns))
    x, gate, before, scale = (
        torch.from_numpy(rng.normal(0, 3, (3, n))).float() for n in (columns, columns, 21, columns)
    )
    gate[0, :2] = torch.tensor([-200, 20])

    def results(backend):
        weight, batch, rows = backend.load(stored), batch_of(backend, 0, 3), rows_of(backend, x)
        normed, gated = rows_of(backend, before), rows_of(backend, before)
        backend.ops.linear(batch, Normed(rows, backend.constant(scale[0]), 2.0), [(weight, normed)])
        backend.ops.linear(batch, Glu(rows, rows_of(backend, gate)), [(weight, gated)], add=True)
        return torch.cat([normed[:3], gated[:3]]).cpu()

    error = relative_error(results(make_backend(kernels)), results(make_backend("reference")))
    assert error < (1e-5 if type_name == "F32" else 0.03)


@pytest.mark.parametrize("width", [16, 32])
def test_weights_that_share_a_source_give_the_bits_that_each_gives_alone(fast, tmp_path, width):
    rng, weights = np.random.default_rng(5), []
    for index, (type_name, rows) in enumerate([("Q4_0", 70), ("Q8_0", 9), ("Q4_0", 1), ("Q4_0", 64), ("Q4_0", 3)]):
        (folder := tmp_path / str(index)).mkdir()
        weight, _ = load(fast, folder, type_name, random_matrix(rng, type_name, rows, 1024))
        weights.append(replace(weight, bias=fast.constant(np.pad(rng.random(rows, np.float32), (0, 16)))))
    x, outs = rng.standard_normal((3, 1024), np.float32), [fast.rows(width, weight.rows) for weight in weights]
    fast.ops.linear(batch_of(fast, 0, 3, width), Plain(rows_of(fast, x, width)), list(zip(weights, outs, strict=True)))
    for weight, out in zip(weights, outs, strict=True):
        assert same_bits(out[:3], product(fast, weight, x)) and out[:3].all()


@pytest.mark.parametrize(("heads", "head_size"), [(3, 48), (5, 16), (1, 80)])
def test_a_gated_source_can_norm_each_head_first(backend, heads, head_size, tmp_path):
    rng = np.random.default_rng(6)
    weight, exact = load(backend, tmp_path, "F32", random_matrix(rng, "F32", 21, heads * head_size))
    x, gate = torch.from_numpy(rng.normal(0, 3, (2, 3, heads * head_size))).float()
    scale, out = torch.linspace(0.5, 2, head_size), backend.rows(16, 21)
    source = Glu(rows_of(backend, x), rows_of(backend, gate), head_norm=Norm(backend.constant(scale), 2.0))
    backend.ops.linear(batch_of(backend, 0, 3), source, [(weight, out)])
    normed = torch.nn.functional.rms_norm(x.view(3, heads, head_size), [head_size], scale, 2.0).flatten(1)
    assert relative_error(out[:3].cpu(), normed * torch.nn.functional.silu(gate) @ exact.T) < 1e-5
