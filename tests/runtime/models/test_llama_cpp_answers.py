"""Compares tiny files with llama.cpp's stored answers: each family, each low-bit type, and each single change."""

import json
import random

import numpy as np
import pytest

from longdraft.gguf_loader import unknown_keys
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.models import differences
from longdraft.runtime.models.model import Model
from tests.support import tiny, variants
from tests.support.backends import FAST
from tests.support.llama_cpp_answers import STORED, our_logits

ANSWERS = json.loads(STORED.read_bytes())
CLOSE = 5e-3  # llama.cpp's GELU is a table of float16
# llama.cpp never reads this key, and takes 0. transformers follows it, as longdraft does.
THEIR_FAULTS = {"qwen2vl: change key attention.layer_norm_rms_epsilon"}


@pytest.fixture
def notes(monkeypatch):
    found = []
    for module in (unknown_keys, differences):
        monkeypatch.setattr(module, "note_once", found.append)
    return found


@pytest.mark.parametrize("name", variants.WHOLE_FILES)
def test_a_family_gives_llama_cpps_logits(name, notes, tmp_path):
    path = tiny.write_gguf(tmp_path / "m.gguf", *variants.WHOLE_FILES[name]())
    np.testing.assert_allclose(our_logits(path, "cpu"), ANSWERS["files"][name], rtol=0, atol=CLOSE)
    assert notes == []


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("name", variants.QUANTIZED_FILES)
def test_a_low_bit_type_gives_llama_cpps_logits_up_to_the_rounding_of_activations(name, backend, tmp_path):
    got = our_logits(tiny.write_gguf(tmp_path / "m.gguf", *variants.QUANTIZED_FILES[name]()), backend)
    expected = np.array(ANSWERS["files"][name])
    assert np.linalg.norm(got - expected) < 0.08 * np.linalg.norm(expected)


@pytest.mark.parametrize("count", [12, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("architecture", variants.ARCHITECTURES)
def test_a_changed_key_or_tensor_never_gives_other_logits_than_llama_cpps_in_silence(
    architecture, count, notes, tmp_path
):
    """A change that has no stored answer is one that llama.cpp ignores or refuses."""
    changes, refused = variants.changes_of(architecture), 0
    for change in random.Random(architecture).sample(changes, count or len(changes)):
        notes.clear()
        try:
            got = our_logits(tiny.write_gguf(tmp_path / "m.gguf", *variants.changed(architecture, change)), "reference")
        except BadInput:
            refused += 1
            continue
        if not notes and (name := f"{architecture}: {change}") not in THEIR_FAULTS:
            expected = ANSWERS["changes"].get(name, ANSWERS["files"][architecture])
            np.testing.assert_allclose(got, expected, rtol=0, atol=CLOSE, err_msg=name)
    assert refused > 0


@pytest.mark.parametrize(
    ("key", "outcome"),
    [
        ("llama.rope.global.freq_base", "refused"),
        ("llama.attention.new_trick", "refused"),
        ("llama.output_multiplier_scale", "refused"),
        ("tokenizer.ggml.normalizer.nfkc", "refused"),
        ("llama.favourite_colour", "noted"),
        ("tokenizer.ggml.favourite_colour", "noted"),
        ("llama.vision.attention.head_count", "silent"),
        ("llama.expert_weights_scale", "silent"),
        ("gemma3.rope.global.freq_base", "silent"),
    ],
)
def test_an_unknown_key_is_refused_if_its_kind_changes_results_and_else_noted(key, outcome, longdraft, tmp_path):
    code, _, err = longdraft("inspect", "-m", tiny.write_llama(tmp_path / "m.gguf", {key: 3}), "--backend", "cpu")
    assert (code, key in err) == {"refused": (2, True), "noted": (0, True), "silent": (0, False)}[outcome]


@pytest.mark.parametrize("architecture", ["nemotron_h", "granitehybrid"])
def test_a_model_without_rope_is_not_refused_for_its_rope_keys(architecture, notes, tmp_path):
    file = tiny.model(tmp_path, architecture)
    keys = {"dimension_count": 77, "scaling.type": "unknown", "new_trick": 2}
    file.metadata.update({f"{architecture}.rope.{key}": value for key, value in keys.items()})
    assert Model.read(file).layers and notes == []
