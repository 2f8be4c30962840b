"""LoRA adapters act as if they were merged into the model, and keep the promise."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from longdraft.gguf_loader.lora import Adapter, add_adapters
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.random_weights import write_gguf
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.plan import Plan
from tests.runtime.planning.test_plan import watched_allocations
from tests.support import tiny
from tests.support.backends import make_backend
from tests.support.lines import NOISY
from tests.support.runs import SAMPLED, WatchedRunner, all_logits, drafted, generate, placed, random_prompt, with_head

PROMPT = random_prompt(21)
Q = "blk.0.attn_q.weight"


def projections(file):
    others = "token_embd", "conv", "_norm"
    matrices = (name for name, x in file.tensors.items() if len(x.shape) == 2 and name.endswith(".weight"))
    return [name for name in matrices if not any(other in name for other in others)]


def random_pairs(file, names=None, rank=4, seed=0):
    rng, pairs = np.random.default_rng(seed), {}
    for name in projections(file) if names is None else names:
        rows, columns = file.tensors[name].shape[-2:]
        pairs[f"{name}.lora_a"] = rng.normal(0, columns**-0.5, (rank, columns)).astype(np.float32)
        pairs[f"{name}.lora_b"] = rng.normal(0, 0.1, (rows, rank)).astype(np.float32)
    return pairs


def write_adapter(path, file, pairs, changes=None):
    metadata = {"general.architecture": file.architecture, "general.type": "adapter", "adapter.type": "lora"}
    tensors = {name: ("F16" if x.dtype == np.float16 else "F32", x) for name, x in pairs.items()}
    return write_gguf(path, metadata | (changes or {}), tensors)


def adapted(file, *adapters):
    add_adapters(file := ModelFile.open(file.path), [Adapter(*each) for each in adapters])
    return file


def merged(path, file, *scaled_pairs):
    tensors = {name: x.read_floats() for name, x in file.tensors.items()}
    for pairs, scale in scaled_pairs:
        for name in {name.rpartition(".")[0] for name in pairs}:
            a, b = (pairs[f"{name}.lora_{half}"].astype(np.float32) for half in "ab")
            tensors[name] += scale * b @ a
    metadata = {"general.architecture": file.architecture}
    return replace(file, tensors=tiny.saved(path, metadata, {name: ("F32", x) for name, x in tensors.items()}).tensors)


def assert_acts_as_merged(folder, file, backend, ids):
    """The second adapter has another rank and type, no alpha, and only some of the matrices."""
    first = random_pairs(file)
    second = {name: x.astype(np.float16) for name, x in random_pairs(file, projections(file)[::2], 17, 1).items()}
    paths = (
        write_adapter(folder / "first.gguf", file, first, {"adapter.lora.alpha": 6.0}),
        write_adapter(folder / "second.gguf", file, second),
    )
    expected = merged(folder / "merged.gguf", file, (first, 0.5 * 6 / 4), (second, -0.25))
    plain, wanted = (
        all_logits(WatchedRunner(x, make_backend("reference"), cache="f32"), ids) for x in (file, expected)
    )
    got = all_logits(WatchedRunner(adapted(file, (paths[0], 0.5), (paths[1], -0.25)), backend, cache="f32"), ids)
    assert (wanted - plain).abs().max() > 0.1
    torch.testing.assert_close(got, wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("llama", "cpu"),
        ("qwen35moe", "cpu"),  # reordered q and k, a normed gate, a shared expert beside the router
        ("qwen3next", "reference"),  # interleaved rows
        ("nemotron_h", "reference"),  # one matrix that is split and padded
        ("deepseek2", "reference"),
        ("gemma4", "reference"),
    ],
)
def test_two_scaled_adapters_give_the_logits_of_the_merged_model(small, tmp_path, architecture, name):
    file = small if architecture == "llama" else tiny.model(tmp_path, architecture)
    assert_acts_as_merged(tmp_path, file, make_backend(name), PROMPT[:6])


@pytest.fixture(scope="module")
def adapter(small, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("a,b") / "adapter.gguf", small, random_pairs(small))


def test_drafts_splits_and_chunks_change_no_bit(small, adapter):
    file, backend = adapted(small, (adapter,)), make_backend("cpu")
    plain = generate(WatchedRunner(file, backend), PROMPT, SAMPLED, 16)
    assert plain.tokens != generate(WatchedRunner(small, backend), PROMPT, SAMPLED, 16).tokens
    drafted(WatchedRunner(file, backend, cuts=(1, 2), chunk=16), PROMPT, SAMPLED, plain, [(4, 4), (5, 2), (3, 0)])


def test_a_draft_head_and_experts_on_the_host_change_no_bit(tmp_path):
    file, backend = tiny.model(tmp_path, "qwen35moe"), make_backend("cpu")
    file = adapted(file, (write_adapter(tmp_path / "adapter.gguf", file, random_pairs(file)),))
    plain = generate(WatchedRunner(file, backend), PROMPT, SAMPLED, 8)
    target, drafter = with_head(file, file, backend, host=make_backend("cpu"))
    run = generate(target, PROMPT, SAMPLED, 8, drafter)
    run.assert_same_as(plain)
    assert run.finished.stats.drafted > 0


def test_the_plan_counts_the_adapter(tmp_path):
    base = ModelFile.open(tiny.write_llama(tmp_path / "m.gguf", width=512, hidden=512))
    file = adapted(base, (write_adapter(tmp_path / "adapter.gguf", base, random_pairs(base, rank=200)),))
    allocated = watched_allocations(backend := make_backend("cpu"))
    settings = WatchedRunner(file, backend).settings
    (use,), (bare,) = (Plan(placed(Model.read(x), settings, [backend])[0]).uses for x in (file, base))
    assert 1 <= replace(use.target, graphs=0).total / allocated() < 1.02
    assert bare.target.total < 0.8 * allocated()


def test_the_identity_follows_the_adapter_its_scale_and_its_alpha(small, adapter, tmp_path):
    other = write_adapter(tmp_path / "other.gguf", small, random_pairs(small, seed=1))
    with_alpha = write_adapter(tmp_path / "alpha.gguf", small, random_pairs(small), {"adapter.lora.alpha": 8.0})
    files = small, *(adapted(small, each) for each in [(adapter,), (adapter, 0.5), (other,), (with_alpha,)])
    assert len({file.identity for file in files}) == len(files)
    assert adapted(small, (adapter, 0)).identity == small.identity


def test_a_saved_run_keeps_its_adapters(small, adapter, result, longdraft, tmp_path, monkeypatch):
    run, name = tmp_path / "run", adapter.name
    line = "-m", small.path, "--backend", "cpu", "-p", "abc def", "-s", 1, *NOISY, "-n", 30
    flags = "--lora", name, "--lora", name, "--lora-scaled", f"{name}:2"
    monkeypatch.chdir(adapter.parent)
    whole = result(*line, "--lora-scaled", f"{name}:1,{name}:1", "--lora-scaled", f"{name}:2")["tokens"]
    assert whole != result(*line)["tokens"]
    result(*line, *flags, "-n", 5, "--save", run)
    code, _, err = longdraft("resume", run, "--lora", name)
    assert code == 2 and "other adapters or scales" in err
    monkeypatch.chdir(tmp_path)
    assert result("resume", run, "-n", 30)["tokens"] == whole


def ones(*shape):
    return np.ones(shape, np.float32)


def pair(name, rows, columns):
    return {f"{name}.lora_a": ones(4, columns), f"{name}.lora_b": ones(rows, 4)}


@pytest.mark.parametrize(
    ("pairs", "changes", "cause"),
    [
        (pair(Q, 144, 72), {"general.architecture": "qwen3"}, "is an adapter for qwen3"),
        (pair(Q, 144, 72), {"general.type": "model"}, "is not a LoRA adapter"),
        (pair(Q, 144, 72), {"adapter.type": "other"}, "is not a LoRA adapter"),
        (pair(Q, 144, 72), {"adapter.alora.invocation_tokens": [1, 2]}, "aLoRA"),
        (pair(Q, 144, 72), {"adapter.lora.alpha": float("inf")}, "alpha of inf"),
        (pair(Q, 144, 80), {}, "does not fit"),
        (pair(Q, 72, 72), {}, "does not fit"),
        (pair(Q, 144, 72) | {f"{Q}.lora_b": ones(144, 8)}, {}, "does not fit"),
        ({f"{Q}.lora_b": ones(144, 4)}, {}, "only one of"),
        (pair("blk.9.attn_q.weight", 144, 72), {}, "does not have"),
        (pair("token_embd.weight", 267, 72), {}, "adapts token_embd.weight. Only"),
        ({"output_norm.weight": ones(72)}, {}, "adapts output_norm.weight. Only"),
        ({}, {}, "holds no tensors"),
    ],
)
def test_a_wrong_adapter_is_refused_with_the_cause(small, run_small, tmp_path, pairs, changes, cause):
    code, _, err = run_small("-p", "a", "-n", 1, "--lora", write_adapter(tmp_path / "a.gguf", small, pairs, changes))
    assert code == 2 and cause in err


@pytest.mark.parametrize("name", ["blk.0.ffn_up_exps.weight", "blk.0.ssm_conv1d.weight"])
def test_a_tensor_that_no_dense_product_reads_is_named(longdraft, tmp_path, name):
    file = tiny.model(tmp_path, "qwen35moe")
    path = write_adapter(tmp_path / "a.gguf", file, random_pairs(file, [name]))
    code, _, err = longdraft("run", "-m", file.path, "-p", "a", "-n", 1, "--lora", path)
    assert code == 2 and f"a.gguf adapts {name}. Only" in err


def test_a_damaged_file_and_a_bad_scale_are_refused(adapter, run_small, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(adapter.read_bytes()[:-100])
    causes = {f"{cut}:1": "cut short", "gone.gguf:1": "Cannot read", "a.gguf": "FILE:SCALE", "a.gguf:nan": "FILE:SCALE"}
    for value, cause in causes.items():
        code, _, err = run_small("-p", "a", "-n", 1, "--lora-scaled", value)
        assert code == 2 and cause in err


@pytest.mark.parametrize("line", ["--synthetic qwen3-8b --layers 999", "--peer gone"])
def test_a_benchmark_does_not_drop_an_adapter(adapter, longdraft, line):
    code, _, err = longdraft("bench", *line.split(), "--lora", adapter)
    assert code == 2 and "without adapters" in err
