"""The five Qwen architectures against transformers, in every tensor layout."""

import numpy as np
import pytest
import torch

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.models.model import Model
from tests.support import oracles, tiny
from tests.support.backends import make_backend
from tests.support.runs import WatchedRunner, all_logits, random_prompt

QWENS = ["qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe"]


@pytest.mark.parametrize("architecture", QWENS)
def test_logits_agree_with_transformers(backend, architecture, tmp_path):
    file, ids = tiny.model(tmp_path, architecture), random_prompt(70)
    exact = oracles.logits_of(oracles.qwen(tiny.sizes_of(architecture), oracles.tensors_of(file)), ids)
    torch.testing.assert_close(all_logits(WatchedRunner(file, backend, cache="f32"), ids), exact, rtol=0, atol=2e-4)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_yarn_agrees_with_transformers(architecture, tmp_path):
    file, ids = tiny.model(tmp_path, architecture), random_prompt(70)
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 1024}
    file.metadata.update({f"{architecture}.rope.scaling.{key}": value for key, value in scaling.items()})
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    exact = oracles.logits_of(oracles.qwen(tiny.sizes_of(architecture), oracles.tensors_of(file), **rope), ids)
    got = all_logits(WatchedRunner(file, make_backend("cpu"), cache="f32"), ids)
    torch.testing.assert_close(got, exact, rtol=0, atol=2e-4)


FUSIONS = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
}


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3moe", "qwen35moe"])
def test_fused_tensors_give_the_same_bits(architecture, tmp_path):
    metadata, tensors = tiny.parts_of(architecture, ("Q8_0",))
    files = [tiny.saved(tmp_path / "apart.gguf", metadata, tensors)]
    for block in (f"blk.{i}." for i in range(4)):
        for fused, names in FUSIONS.items():
            if all(block + name in tensors for name in names):
                kinds, parts = zip(*(tensors.pop(block + name) for name in names), strict=True)
                tensors[block + fused] = kinds[0], np.concatenate(parts, int("exps" in fused))
        if (name := f"{block}ffn_gate_inp_shexp.weight") in tensors:
            tensors[name] = "F32", tensors[name][1][None]
    files.append(tiny.saved(tmp_path / "fused.gguf", metadata, tensors))
    assert len(files[1].tensors) <= len(files[0].tensors) - 6
    assert torch.equal(*(all_logits(WatchedRunner(file, make_backend("cpu")), random_prompt(20)) for file in files))


def test_the_list_of_recurrent_layers_wins_over_the_interval(tmp_path):
    file = tiny.model(tmp_path, "qwen35")
    file.metadata["qwen35.full_attention_interval"] = 3
    with pytest.raises(BadInput, match="lacks the tensor blk.1.attn_qkv"):
        Model.read(file)
    file.metadata["qwen35.attention.recurrent_layers"] = [True, False, True, False]
    assert [len(unit.needs.caches) for unit in Model.read(file).units] == [0, 1, 0, 0]


def test_a_file_that_counts_an_mtp_block_and_lacks_it_runs_but_cannot_draft(longdraft, tmp_path):
    metadata, tensors = tiny.parts_of("qwen35")
    path = tiny.write_gguf(tmp_path / "m.gguf", metadata, {k: v for k, v in tensors.items() if "blk.3." not in k})
    assert longdraft("-m", path, "-p", "hi", "-n", 2, "--backend", "cpu")[0] == 0
    code, _, err = longdraft("-m", path, "-p", "hi", "--spec-type", "draft-mtp")
    assert code == 2 and "needs an MTP head" in err


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expert_used_count", 8, "uses 8 of 7 experts"),
        ("expert_count", 5000, "limits are 32 of 4,096"),
        ("ssm.state_size", 24, "multiple of 16"),
        ("ssm.conv_kernel", 99, "limits are 512 and 16"),
        ("attention.recurrent_layers", [True], "1 entries for 3 layers"),
        ("attention.head_count_kv", [0, 2, 0], "should be of type int"),
    ],
)
def test_sizes_that_cannot_run_are_refused(key, value, message, tmp_path):
    file = tiny.model(tmp_path, "qwen35moe")
    file.metadata[f"qwen35moe.{key}"] = value
    with pytest.raises(BadInput, match=message):
        Model.read(file)


def test_a_qwen3_next_file_of_2025_gives_the_same_bits(tmp_path):
    metadata, tensors = tiny.parts_of("qwen3next", ("Q8_0",))
    files = [tiny.saved(tmp_path / "new.gguf", metadata, tensors)]
    key_heads, size = metadata["qwen3next.ssm.group_count"], metadata["qwen3next.ssm.state_size"]
    for block in [name.removesuffix("attn_gate.weight") for name in tensors if name.endswith("attn_gate.weight")]:
        (kind, qkv), (_, gate) = tensors.pop(f"{block}attn_qkv.weight"), tensors.pop(f"{block}attn_gate.weight")
        parts = *np.split(qkv, [key_heads * size, 2 * key_heads * size]), gate
        by_head = np.concatenate([part.reshape(key_heads, -1, qkv.shape[1]) for part in parts], 1)
        tensors[f"{block}ssm_in.weight"] = kind, by_head.reshape(-1, qkv.shape[1])
    files.append(tiny.saved(tmp_path / "old.gguf", metadata, tensors))
    assert key_heads > 1 and "blk.0.ssm_in.weight" in files[1].tensors
    assert torch.equal(*(all_logits(WatchedRunner(file, make_backend("cpu")), random_prompt(20)) for file in files))
