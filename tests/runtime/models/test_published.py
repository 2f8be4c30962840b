"""The headers of published files pass `inspect`, with every key and every tensor accounted for."""

import json

import pytest

from longdraft.gguf_loader.blocks import PACKED_TYPES, WIDENED_TYPES, packed_row_bytes, stored_row_bytes
from tests.support import published, tiny

TARGETS = {"dspark": "deepseek-v4-flash-0731-ud-iq3_xxs", "mtp": "qwen3.8-flash-next-ud-q4_k_xl"}  # of the sidecars


@pytest.mark.parametrize("name", published.NAMES)
def test_a_published_file_passes_with_no_note_about_its_keys(name, longdraft, tmp_path):
    files = ["-m", published.write_header(tmp_path, name)]
    if target := TARGETS.get(name.partition("-")[0]):
        files = ["-m", published.write_header(tmp_path, target), "-md", files[1]]
    code, out, err = longdraft("inspect", *files, "--assume-devices", "900G", "-c", 4096, "--json")
    assert code == 0 and "does not know" not in err and "is not used" not in err, err
    facts = json.loads(out)
    assert "llama.cpp treats" not in err or name == "deepseek-v4-flash-antirez-iq2xxs"  # it claims an MTP block
    assert bool(facts["plan"]["drafter_stages"]) == bool(target or facts["holds"])


def test_no_type_of_a_published_file_grows_by_more_than_a_tenth():
    used = {type_name for name in published.NAMES for _, type_name, _ in published.parts_of(name)[1]}
    assert {"IQ1_S", "IQ1_M", "Q2_0"} <= used and not used & WIDENED_TYPES.keys()
    for name in PACKED_TYPES:
        assert packed_row_bytes(name, 2048) <= 1.1 * stored_row_bytes(name, 2048), name


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("granite", "attention.head_count_kv", None),
        ("qwen2", "use_parallel_residual", True),
        ("llama", "converted_by", "x"),
    ],
)
def test_keys_as_converters_write_them_change_nothing(architecture, key, value, result, tmp_path):
    keys, tensors = tiny.parts_of(architecture)
    key, line = f"{architecture}.{key}", ("--backend", "cpu", "-p", "hi", "-n", 4, "-s", 1, "--logprobs", 2)
    changed = keys | {key: value or [keys[key]] * keys[f"{architecture}.block_count"]}
    plain, other = (tiny.write_gguf(tmp_path / f"{len(str(x))}.gguf", x, tensors) for x in (keys, changed))
    assert result("-m", other, *line)["logprobs"] == result("-m", plain, *line)["logprobs"]
