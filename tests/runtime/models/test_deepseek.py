"""DeepSeek-V4 against transformers, its kernels against the reference, and the promise where its state turns over."""

import numpy as np
import pytest
import torch

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.ops import AttentionMask, Compressor, Index, Norm, RopeAngles, SharedAttentionArgs
from longdraft.runtime.models.model import Model
from tests.support import oracles, tiny
from tests.support.backends import FAST, QUICK_KERNELS, batch_of, make_backend, rows_of, same_bits
from tests.support.runs import SAMPLED, WatchedRunner, all_logits, drafted, generate, random_prompt


def test_logits_agree_with_transformers(backend, tmp_path):
    changes = {"layers": 4}
    file, ids = tiny.model(tmp_path, "deepseek4", **changes), random_prompt(280)
    exact = oracles.logits_of(oracles.deepseek(tiny.sizes_of("deepseek4", **changes), oracles.tensors_of(file)), ids)
    got = all_logits(WatchedRunner(file, backend, cache="f32"), ids)
    torch.testing.assert_close(got, exact, rtol=0, atol=3e-4)


def numbers(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(0, 1, shape)).float()


def on_device(backend, values, dtype=torch.float32):
    return backend.zeros(*values.shape, dtype=dtype).copy_(values)


@pytest.mark.parametrize("kernels", QUICK_KERNELS)
@pytest.mark.parametrize(("ratio", "overlap", "first"), [(4, 2, 0), (4, 2, 30), (128, 1, 250)])
def test_entries_are_pooled_as_the_reference_pools_them(kernels, ratio, overlap, first):
    def entries(backend):
        angles = RopeAngles(*(rows_of(backend, x) for x in numbers(2, 16, 16)))
        ring, out = on_device(backend, numbers(1, ratio * overlap + 16, 96 * overlap)), backend.zeros(128, 48)
        ape, norm = backend.constant(numbers(ratio * overlap * 48)), Norm(backend.constant(numbers(48)), 0.1)
        how = Compressor(ratio, overlap, ape, norm, angles, ring, out)
        backend.ops.compress(batch_of(backend, first, 9), rows_of(backend, numbers(16, 96 * overlap)), how)
        return out.cpu()

    exact = entries(make_backend("reference"))
    assert exact.any(1).sum() == (2 if ratio == 4 else 1)
    torch.testing.assert_close(entries(make_backend(kernels)), exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kernels", QUICK_KERNELS)
@pytest.mark.parametrize(("first", "top"), [(1, 5), (22, 5), (2402, 37), (2402, 590)])
def test_the_best_entries_are_chosen_and_ties_go_to_the_lower(kernels, first, top):
    def chosen(backend):  # whole numbers, so that every sum is exact and many are equal
        # The CPU scales float16 keys to int16, which is not exact.
        keys = on_device(backend, (numbers(640, 16) / 2).round(), torch.float16 if kernels == "cuda" else torch.float32)
        q, weights = rows_of(backend, (numbers(2, 19 * 16) / 2).round()), rows_of(backend, numbers(2, 19).round())
        index = Index(keys, 4, backend.rows(16, top).view(torch.int32).fill_(-1))
        backend.ops.choose_entries(batch_of(backend, first, 2, 2, capacity=2560), q, weights, index)
        return index.chosen.tolist()

    assert chosen(make_backend(kernels)) == chosen(make_backend("reference"))


@pytest.mark.parametrize("kernels", QUICK_KERNELS)
def test_of_equal_float16_keys_the_earlier_are_chosen_at_any_width(kernels):
    def chosen(backend, rows):  # 101 heads are more than one tile holds
        keys = on_device(backend, numbers(20, 32).repeat(32, 1), torch.float16)
        q, weights = rows_of(backend, numbers(6, 101 * 32)), rows_of(backend, numbers(6, 101))
        index = Index(keys, 4, backend.rows(16, 75).view(torch.int32).fill_(-1))
        backend.ops.choose_entries(batch_of(backend, 2402, rows, capacity=2560), q, weights, index)
        return index.chosen[:2].tolist()

    assert chosen(make_backend(kernels), 2) == chosen(make_backend(kernels), 6) == chosen(make_backend("reference"), 2)


@pytest.mark.parametrize("kernels", QUICK_KERNELS)
@pytest.mark.parametrize(("first", "kind"), [(0, "all"), (300, "all"), (300, "chosen"), (75, "block")])
def test_shared_attention_agrees_with_the_reference(kernels, first, kind):
    def attended(backend):
        window, entries = (on_device(backend, numbers(rows, 48), torch.float16) for rows in (90, 128))
        chosen = backend.rows(16, 9).view(torch.int32).copy_(torch.arange(16 * 9).view(16, 9) * 7 % 75)
        seen = {"all": (entries, 4), "chosen": (entries, 4, chosen), "block": ()}[kind]
        how = SharedAttentionArgs(
            "", backend.constant(numbers(19)), window[None], AttentionMask(70, kind != "block"), *seen
        )
        out = backend.rows(16, 19 * 48)
        backend.ops.attend_shared(batch_of(backend, first, 2), rows_of(backend, numbers(2, 19 * 48)), how, out)
        return out.cpu()

    torch.testing.assert_close(attended(make_backend(kernels)), attended(make_backend("reference")), rtol=0, atol=2e-3)


@pytest.mark.parametrize("kernels", QUICK_KERNELS)
def test_shared_attention_over_more_blocks_than_splits_has_the_same_bits_at_any_width(kernels):
    def attended(backend, width):
        window, entries = (on_device(backend, numbers(rows, 16), torch.float16) for rows in (120, 640))
        how, out = (
            SharedAttentionArgs("", backend.constant(numbers(3)), window[None], AttentionMask(70), entries, 4),
            backend.rows(width, 48),
        )
        backend.ops.attend_shared(batch_of(backend, 2434, 2, width), rows_of(backend, numbers(2, 48), width), how, out)
        return out[:2].cpu()

    step = attended(make_backend(kernels), 16)
    torch.testing.assert_close(step, attended(make_backend("reference"), 16), rtol=0, atol=2e-3)
    assert same_bits(step, attended(make_backend(kernels), 32))


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("edge", [4, 24, 56, 128, 256])  # a block, the window, its ring, and two long blocks
def test_a_rejected_draft_that_closed_a_block_or_wrapped_the_window_changes_nothing(name, edge, tmp_path):
    runner = WatchedRunner(
        tiny.model(tmp_path, "deepseek4", ("Q8_0", "MXFP4", "BF16"), group_rank=32), make_backend(name), chunk=16
    )
    assert {memory.shape[1] for kind, memory in runner.memories if kind.holds_a_step} == {56}
    for before in range(2, min(edge, 17)):  # the draft passes the edge, and the accepted rows stop short of it
        prompt = random_prompt(edge - before)
        plain = generate(runner, prompt, SAMPLED, 60)
        drafted(runner, prompt, SAMPLED, plain, [(15, 0), (0, 0)])
        drafted(runner, prompt, SAMPLED, plain, [(15, min(before - 2, 14)), (15, 0), (15, 15)])


def test_a_claimed_mtp_block_that_is_not_counted_is_ignored(tmp_path):
    file = tiny.model(tmp_path, "deepseek4")
    file.metadata["deepseek4.nextn_predict_layers"] = 1
    assert Model.read(file).layers == 3


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.compress_ratios", [0, 4], "no number for layer 2"),
        ("attention.compress_ratios", [0, 8, 128], "compresses layer 1 by 8"),
        ("hyper_connection.count", 3, "3 streams"),
        ("expert_gating_func", 2, "gating function 2"),
        ("attention.indexer.head_count", 999, "999 indexer heads"),
        ("attention.output_group_count", 5, "cannot form 5 groups"),
    ],
)
def test_sizes_that_cannot_run_are_refused(key, value, message, tmp_path):
    file = tiny.model(tmp_path, "deepseek4")
    file.metadata[f"deepseek4.{key}"] = value
    with pytest.raises(BadInput, match=message):
        Model.read(file)


def test_a_quantized_cache_and_a_damaged_routing_table_are_refused(longdraft, tmp_path):
    metadata, tensors = tiny.parts_of("deepseek4")
    tensors["blk.0.ffn_gate_tid2eid.weight"][1][9, 1] = 7
    line = "-m", tiny.write_gguf(tmp_path / "m.gguf", metadata, tensors), "-p", "hi", "--backend", "cpu"
    for flags, message in [(["-ctk", "q8_0"], "compressed already"), ([], "tid2eid.weight is not within 0 to 6")]:
        code, _, err = longdraft(*line, *flags)
        assert code == 2 and message in err


def test_the_routers_bias_for_image_tokens_is_left_out(longdraft, tmp_path):
    metadata, tensors = tiny.parts_of("deepseek4")
    extra = {name.replace("_b.", "_b_vl."): bias for name, bias in tensors.items() if name.endswith("exp_probs_b.bias")}
    assert extra and longdraft("inspect", "-m", tiny.write_gguf(tmp_path / "m.gguf", metadata, tensors | extra))[0] == 0
