"""Attention in int16 on the CPU, split-KV decoding, and `q8_0` latents."""

import pytest
import torch

from longdraft.runtime.backends.cache_types import q8_row_bytes
from longdraft.runtime.backends.ops import AttentionArgs, AttentionMask, SharedAttentionArgs
from tests.runtime.backends.test_attention import NAMES, Layer, random_inputs
from tests.support import tiny
from tests.support.backends import FAST, batch_of, make_backend, rows_of, same_bits
from tests.support.runs import SAMPLED, ScriptedDrafter, WatchedRunner, generate, random_prompt

CPU_NAMES = [name for name in NAMES if isinstance(name, str)]


def relative_error(got, exact):
    return (got - exact).norm() / exact.norm()


@pytest.mark.parametrize("head_size", [64, 256])
@pytest.mark.parametrize("sharpness", [1, 4])
def test_int16_is_about_as_precise_as_a_float16_cache(head_size, sharpness):
    q, k, v = random_inputs(300, 2, 1, head_size)
    inputs, forms = [q * sharpness, k, v], [("cpu", "f16"), ("reference", "f16"), ("reference", "f32")]
    ours, halves, exact = (Layer(make_backend(name), 1, head_size, types)(inputs, 0, 300) for name, types in forms)
    assert relative_error(ours, exact) < 1.25 * relative_error(halves, exact)


@pytest.mark.parametrize("kernels", CPU_NAMES)
@pytest.mark.parametrize("types", ["f16", "q8_0"])
@pytest.mark.parametrize("size", [1e-12, 1, 3e3])
def test_no_sum_overflows_when_all_vectors_are_parallel(kernels, types, size):
    """Equal keys give equal weights, and values with one large feature use the whole range."""
    size = size if types == "f16" else max(size, 0.01)  # q8_0's steps are float16
    q, k, v = (torch.zeros(256, 64) for _ in range(3))
    q[:, 62:], k[:, 62:], v[:, 5] = 1 / size, size, -size  # RoPE leaves the last pair alone
    outputs = [Layer(make_backend(name), 1, 64, types)([q, k, v], 0, 256) for name in (kernels, "cpu")]
    torch.testing.assert_close(outputs[0], v, rtol=0, atol=size * (1e-3 if types == "f16" else 1 / 120))
    assert kernels == "portable" or same_bits(*outputs)


@pytest.mark.parametrize("kernels", CPU_NAMES)
@pytest.mark.parametrize(("types", "window"), [("f16", 1 << 30), ("q8_0", 1500)])
def test_a_step_that_is_split_over_positions_has_the_bits_of_one_that_is_not(kernels, types, window):
    inputs, layers = random_inputs(3100, 7, 1, 64), []
    for backend in (make_backend(kernels), make_backend("reference"), make_backend(kernels, threads=64)):
        sinks = backend.constant(torch.linspace(-2, 6, 7))
        layers.append(layer := Layer(backend, 1, 64, types, 3328, mask=AttentionMask(window), sinks=sinks))
        batch = batch_of(backend, 0, 3000, 3000, capacity=3328)
        how = AttentionArgs(layer.rotation(batch), layer.cache)
        backend.ops.store(batch, *(rows_of(backend, x[:3000], 3000) for x in inputs[1:]), how)
    whole, exact, of_many_threads = (layer(inputs, 3000, 3100) for layer in layers)
    torch.testing.assert_close(whole, exact, rtol=0, atol=2e-3)
    assert same_bits(of_many_threads, whole)
    for layer, first, end in [(layers[0], 3000, 3001), (layers[0], 3066, 3082), (layers[2], 3071, 3074)]:
        assert same_bits(layer(inputs, first, end), whole[first - 3000 : end - 3000])
        (splits,) = (x for scratch, x in layer.backend.workspace.buffers.items() if "splits" in scratch.purpose)
        assert splits[0] > 1


def test_a_value_too_large_for_its_norm_is_a_fault_and_is_not_dropped():
    inputs = random_inputs(4, 1, 1, 64)
    inputs[2][2, 5] = 1e20
    out = Layer(make_backend("cpu"), 1, 64, "f16")(inputs, 0, 4)
    assert out[:2].isfinite().all() and out[2:].isnan().all()


def latent_attention(backend, type_name, q, latents, first, end):
    """Of rows `first` to `end`, with 5 heads. The last 32 of 96 features are only in the keys."""
    columns = q8_row_bytes(96) if type_name == "int8" else 96
    entries, length, width = backend.zeros(1280, columns, dtype=type_name), len(latents), max(end - first, 16)
    backend.ops.store_entries(
        batch_of(backend, 0, length, length, capacity=1280), rows_of(backend, latents, length), entries
    )
    how = SharedAttentionArgs(
        "", backend.constant(torch.full([5], -1e30)), None, AttentionMask(0), entries, key_only=32
    )
    out, batch = backend.rows(width, 5 * 64), batch_of(backend, first, end - first, width, capacity=1280)
    backend.ops.attend_shared(batch, rows_of(backend, q[first:end], width), how, out)
    return out[: end - first].cpu()


@pytest.mark.parametrize(
    ("kernels", "type_name"),
    [(name, kind) for name in CPU_NAMES for kind in ("float32", "float16", "int8")]
    + [pytest.param("cuda", "int8", marks=pytest.mark.gpu)],
)
def test_latent_attention_is_right_and_the_same_in_any_steps(kernels, type_name):
    first = 40 if kernels == "cuda" else 1010  # the PTX executor is slow
    q, latents, _ = random_inputs(first + 30, 5, 1, 96)
    backend, reference = make_backend(kernels), make_backend("reference")
    whole, exact = (latent_attention(each, type_name, q, latents, first, first + 30) for each in (backend, reference))
    torch.testing.assert_close(whole, exact, rtol=0, atol=2e-5 if type_name == "float32" else 2e-3)
    assert relative_error(whole, latent_attention(reference, "float32", q, latents, first, first + 30)) < 0.01
    latents[first + 16, 3] = torch.nan
    step = latent_attention(backend, type_name, q, latents, first + 13, first + 17)
    assert same_bits(step[:3], whole[13:16]) and step[3].isnan().all()


@pytest.mark.parametrize("backend_name", FAST)
def test_no_speed_setting_changes_a_bit_with_q8_0_latents(backend_name, tmp_path):
    file = tiny.model(tmp_path, "deepseek2", ("Q8_0",), latent_size=32, rope_dims=32, head_size=64)
    backend, prompt = make_backend(backend_name), random_prompt(250)
    plain = generate(WatchedRunner(file, backend, 512, "q8_0", chunk=16, graphs=False), prompt, SAMPLED, 30)
    runner = WatchedRunner(file, backend, 512, "q8_0", cuts=[1], chunk=200, slots=2)
    assert {memory.dtype for _, memory in runner.memories} == {torch.int8}
    drafter = ScriptedDrafter(prompt + plain.tokens, [(15, 3), (7, 0), (9, 9)])
    generate(runner, prompt, SAMPLED, 30, drafter).assert_same_as(plain)


def test_a_run_with_q8_0_latents_is_resumed_and_other_quantized_caches_are_refused(result, longdraft, tmp_path):
    file = tiny.model(tmp_path, "deepseek2", ("Q8_0",), latent_size=32, rope_dims=32, head_size=64)
    line = (
        "-m",
        file.path,
        "--backend",
        "cpu",
        "-p",
        "hi " * 90,
        "-s",
        1,
        "--ignore-eos",
        "-ctk",
        "q8_0",
        "-ctv",
        "q8_0",
    )
    result(*line, "-n", 20, "--save", tmp_path / "run")
    resumed = result("resume", tmp_path / "run", "-n", 40)
    assert resumed["stats"]["reused_tokens"] > 100 and resumed["tokens"] == result(*line, "-n", 40)["tokens"]
    for flags, cause in ((("-ctk", "q4_0"), "takes only q8_0"), (("--kv-tail-tokens", 8), "has no exact copies")):
        code, _, err = longdraft(*line, *flags)
        assert code == 2 and cause in err
