"""RoPE and attention on every form of the kernels, against the reference."""

import math
from dataclasses import replace

import pytest
import torch

from longdraft.runtime.backends.cache_types import FIRST_EXACT
from longdraft.runtime.backends.ops import AttentionArgs, AttentionMask, ExactTokens, Norm, RopeAngles
from longdraft.runtime.backends.sizes import PAGE
from tests.support.backends import KERNELS, batch_of, cache_types, make_backend, rows_of, same_bits

NAMES = [name for name in KERNELS if name != "vnni-emulated"]


@pytest.fixture(params=NAMES)
def kernels(request):
    return request.param


class Layer:
    def __init__(self, backend, kv_heads, head_size, types, capacity=512, tail=0, **options):
        self.options = options
        self.backend, self.capacity = backend, capacity
        self.cache = backend.new_cache("test", kv_heads, head_size, capacity // PAGE, cache_types(types))
        if tail:
            shapes = (1, FIRST_EXACT), (1, tail + 16), (capacity,)
            copies = (backend.zeros(*shape, 2 * kv_heads * head_size, dtype=torch.float16) for shape in shapes)
            self.cache = replace(self.cache, exact=ExactTokens(tail, *copies))
        rates = 0.5 ** torch.arange(head_size // 2, dtype=torch.float64) / math.tau
        rates[-1] = 0
        self.frequencies = backend.constant(torch.stack([-rates, rates], 1).flatten())

    def rotation(self, batch):
        angles = RopeAngles(*(self.backend.rows(batch.width, len(self.frequencies)) for _ in range(2)))
        self.backend.ops.rotation(batch, self.frequencies, 1.25, angles)
        return angles

    def __call__(self, inputs, first, end):
        width = max(end - first, 16)
        batch = batch_of(self.backend, first, end - first, width, capacity=self.capacity)
        out = self.backend.rows(width, inputs[0].shape[1])
        q, k, v = (rows_of(self.backend, x[first:end], width) for x in inputs)
        self.backend.ops.attend(batch, q, k, v, AttentionArgs(self.rotation(batch), self.cache, **self.options), out)
        return out[: end - first].cpu()


def random_inputs(length, heads, kv_heads, head_size):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(length, n * head_size, generator=generator) for n in (heads, kv_heads, kv_heads)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "types", "tolerance"),
    [(3, 1, 24, "f32", 2e-5), (2, 2, 64, "f16", 5e-3), (2, 1, 96, "q8_0 q4_0", 5e-3), (1, 1, 128, "q4_0 q8_0", 5e-3)],
)
def test_attention_is_right_and_the_same_in_any_steps_across_a_cut(
    kernels, heads, kv_heads, head_size, types, tolerance
):
    inputs = random_inputs(265, heads, kv_heads, head_size)
    layer = Layer(make_backend(kernels), kv_heads, head_size, types)
    whole = layer(inputs, 0, 265)
    exact = Layer(make_backend("reference"), kv_heads, head_size, types)(inputs, 0, 265)
    torch.testing.assert_close(whole, exact, rtol=0, atol=tolerance)
    for first, end in [(0, 1), (255, 256), (256, 257), (254, 257), (249, 265), (63, 65)]:
        assert same_bits(layer(inputs, first, end), whole[first:end])


def test_attention_with_sinks_is_right_and_has_the_same_bits_in_prefill_and_in_decoding(kernels):
    inputs, layers = random_inputs(512, 2, 1, 64), []
    for backend in map(make_backend, (kernels, "reference")):
        layers.append(Layer(backend, 1, 64, "f16", sinks=backend.constant(torch.tensor([1.5, -0.5]))))
    whole, exact = (layer(inputs, 0, 512) for layer in layers)
    torch.testing.assert_close(whole, exact, rtol=0, atol=5e-3)
    for first, end in [(240, 256), (496, 512)]:  # one split, and two
        assert same_bits(layers[0](inputs, first, end), whole[first:end])


@pytest.mark.parametrize("window", [1 << 30, 700])
def test_attention_is_right_and_the_same_in_any_steps_over_more_parts_than_splits(kernels, window, monkeypatch):
    monkeypatch.setattr(
        "longdraft.runtime.backends.cuda.tiles._ATTENTION_PROGRAMS", 4
    )  # so the cache wraps around four splits
    inputs, layers = random_inputs(1560, 2, 1, 16), []
    for backend in map(make_backend, (kernels, "reference")):
        layers.append(layer := Layer(backend, 1, 16, "f32", 1792, mask=AttentionMask(window)))
        batch = batch_of(backend, 0, 1520, 1520, capacity=1792)
        how = AttentionArgs(layer.rotation(batch), layer.cache)
        backend.ops.store(batch, *(rows_of(backend, x[:1520], 1520) for x in inputs[1:]), how)
    whole, exact = (layer(inputs, 1520, 1560) for layer in layers)
    torch.testing.assert_close(whole, exact, rtol=0, atol=2e-5)
    for first, end in [(1520, 1521), (1530, 1546), (1559, 1560)]:
        assert same_bits(layers[0](inputs, first, end), whole[first - 1520 : end - 1520])


def test_attention_is_right_over_a_long_prompt(kernels):
    inputs = random_inputs(4400, 1, 1, 16)
    results = []
    for name in (kernels, "reference"):
        layer = Layer(make_backend(name), 1, 16, "f32", 4608)
        results.append(layer(inputs, 0, 4400))
    torch.testing.assert_close(*results, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("head_size", "types"), [(16, "f16"), (96, "q8_0 q4_0")])
def test_a_fault_in_a_later_row_reaches_that_row_and_no_earlier_one(kernels, head_size, types):
    inputs, layer = random_inputs(4, 1, 1, head_size), Layer(make_backend(kernels), 1, head_size, types)
    clean = layer(inputs, 0, 4)
    inputs[2][2, 5] = math.inf
    faulty = layer(inputs, 0, 4)
    assert same_bits(faulty[:2], clean[:2])
    assert faulty[2:].isnan().all()


@pytest.mark.gpu
def test_a_cards_float16_cache_rounds_to_nearest_and_saturates():
    values = torch.tensor([[1 + 2**-11, 1 + 3 * 2**-11, 3e-7, -6.1e-5, 1e-9, 65519, -1e9, 0.1, *range(8)]])
    stored = Layer(make_backend("cuda"), 1, 16, "f16")([values * 0, values * 0, values], 0, 1)
    assert torch.equal(stored, values.clamp(-65504, 65504).half().float())


def test_angles_stay_accurate_at_far_positions(kernels):
    frequencies = []
    for backend in (make_backend(kernels), make_backend("reference")):
        angles = Layer(backend, 1, 24, "f32").rotation(batch_of(backend, 1_000_000, 16))
        frequencies.append(torch.cat([angles.cos, angles.sin]).cpu())
    torch.testing.assert_close(*frequencies, rtol=0, atol=2e-6)


@pytest.mark.parametrize(("types", "error"), [("q8_0", 0.008), ("q4_0", 0.08)])
def test_a_quantized_cache_stays_near_the_exact_one_despite_a_large_feature(types, error):
    inputs = random_inputs(40, 1, 1, 64)
    inputs[2][:, 5] += 20
    got, exact = (Layer(make_backend("reference"), 1, 64, t)(inputs, 0, 40) for t in (types, "f32"))
    assert 0 < (got - exact).norm() / exact.norm() < error


@pytest.mark.parametrize(
    "mask", [AttentionMask(), AttentionMask(7), AttentionMask(causal=False), AttentionMask(70, causal=False)], ids=str
)
def test_norms_windows_and_blocks_agree_with_the_reference(kernels, mask):
    inputs, scales, results = random_inputs(262, 2, 1, 24), torch.linspace(0.5, 2, 24), []
    for backend in (make_backend(kernels), make_backend("reference")):
        norms = {"q_norm": Norm(backend.constant(scales), 0.1), "k_norm": Norm(backend.constant(scales.flip(0)), 0.2)}
        layer, batch = Layer(backend, 1, 24, "f32", mask=mask, **norms), batch_of(backend, 0, 250, 250)
        how = AttentionArgs(layer.rotation(batch), layer.cache, **norms)
        backend.ops.store(batch, *(rows_of(backend, x[:250], 250) for x in inputs[1:]), how)
        results.append(layer(inputs, 250, 262))
    torch.testing.assert_close(*results, rtol=0, atol=2e-5)
