"""Logits against transformers, and against the reference back end."""

import gguf
import numpy as np
import pytest
import torch

from longdraft.gguf_loader.blocks import FP8, PACKED_TYPES, WIDENED_TYPES
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.engine.stage_loader import StageLoader
from longdraft.runtime.planning.settings import EngineSettings
from tests.support import tiny
from tests.support.backends import ALL, batch_of, make_backend
from tests.support.runs import WatchedRunner, all_logits, random_prompt

ROPES = {
    "plain": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


def transformers_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def converted(tmp_path, type_name="F32", **settings):
    pytest.importorskip("transformers")
    from longdraft.gguf_loader.conversion.convert import convert

    model = tiny.write_checkpoint(tmp_path, **settings)
    convert(tmp_path, tmp_path / "model.gguf", type_name)
    return model, ModelFile.open(tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("rope", ROPES)
def test_a_converted_checkpoint_agrees_with_transformers(name, rope, tmp_path):
    settings = {"rope_parameters": ROPES[rope] | {"rope_theta": 500.0}, "tie_word_embeddings": rope == "linear"}
    backend, ids = make_backend(name), random_prompt(50)
    model, file = converted(tmp_path, head_dim=24, **settings)
    logits = all_logits(WatchedRunner(file, backend, cache="f32"), ids)
    torch.testing.assert_close(logits, transformers_logits(model, ids), rtol=0, atol=2e-4)


def test_yarn_agrees_with_transformers(tmp_path):
    model, file = converted(tmp_path, max_position_embeddings=1024)
    file.metadata.update({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0})
    file.metadata["llama.rope.scaling.original_context_length"] = 256
    model.config.rope_parameters |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    ids = random_prompt(50)
    logits = all_logits(WatchedRunner(file, make_backend("cpu"), cache="f32"), ids)
    torch.testing.assert_close(logits, transformers_logits(model, ids), rtol=0, atol=2e-4)


def test_float32_logits_agree_with_the_reference(fast, small):
    ids = random_prompt(300)
    got, exact = (
        all_logits(WatchedRunner(small, backend, cache="f32"), ids) for backend in (fast, make_backend("reference"))
    )
    torch.testing.assert_close(got, exact, rtol=0, atol=2e-4)


def test_quantized_logits_are_near_the_reference(fast, mixed):
    ids = random_prompt(300)
    got, exact = (all_logits(WatchedRunner(mixed, backend), ids) for backend in (fast, make_backend("reference")))
    assert (got - exact).norm() / exact.norm() < (0.06 if fast.name == "cpu" else 0.01)  # the CPU rounds inputs to int8


def test_stacked_projections_and_shards_give_the_same_logits(small, tmp_path):
    metadata, tensors = tiny.llama_parts()
    parts = [tensors.pop(f"blk.1.attn_{x}.weight")[1] for x in "qkv"]
    tensors["blk.1.attn_qkv.weight"] = "F32", np.concatenate(parts)
    tiny.write_gguf(tmp_path / "set.gguf", metadata, tensors, split_max_tensors=7)
    other, ids = ModelFile.open(tmp_path / "set-00002-of-00003.gguf"), random_prompt(9)
    assert torch.equal(*(all_logits(WatchedRunner(file, make_backend("cpu")), ids) for file in (small, other)))


def test_every_type_that_gguf_can_dequantize_is_packed_or_widened():
    assert {kind.name for kind in gguf.quants._type_traits} | {"F32", "F16", FP8, "Q1_0", "Q2_0"} == {
        *PACKED_TYPES,
        *WIDENED_TYPES,
    }


@pytest.mark.parametrize("type_name", WIDENED_TYPES)
def test_a_widened_type_keeps_its_values(type_name, tmp_path):
    stored = tiny.stored_matrix(tmp_path, type_name, tiny.random_matrix(np.random.default_rng(0), type_name, 20, 512))
    backend, file = make_backend("cpu"), ModelFile(stored.path, {"general.architecture": "llama"}, {"w.weight": stored})
    weight, out = StageLoader(file, backend, EngineSettings(256)).matrix("w", 20, 512), backend.rows(20, 512)
    backend.ops.embed(batch_of(backend, 0, 20, 20, ids=list(range(20))), weight, out)
    assert out.any() and torch.equal(out, torch.from_numpy(stored.read_floats()))
