"""A damaged or foreign file is refused with its cause, and never by a crash."""

import bz2
import gzip
import lzma
import random
import struct

import pytest

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat.template import RenderedChat
from longdraft.runtime.models.model import Model
from tests.support import tiny


def refusal(path):
    """The message, or None if the file passes every check that comes before loading."""
    try:
        tokenizer = Tokenizer(Model.read(ModelFile.open(path)).file)
    except BadInput as error:
        assert path.name[:4] in str(error) and len(str(error)) < 700
        return str(error)
    assert all(isinstance(tokenizer.piece(token), bytes) for token in tokenizer.encode("hi <|im_end|>é"))
    return None


def test_a_file_cut_anywhere_is_refused(small, tmp_path):
    data, path = small.path.read_bytes(), tmp_path / "file.gguf"
    header, end = (
        min(t.offset for t in small.tensors.values()),
        max(t.offset + t.nbytes for t in small.tensors.values()),
    )
    for length in [*range(60), *range(60, header, 13), header, header + 1, end // 2, end - 1]:
        path.write_bytes(data[:length])
        expected = f"has {length:,} bytes and needs {end:,}" if length >= header else ""
        assert expected in refusal(path)


def test_seeded_mutations_of_a_header_load_or_are_refused(small, tmp_path):
    data, path, rng = small.path.read_bytes(), tmp_path / "file.gguf", random.Random(0)
    header, vocabulary = min(t.offset for t in small.tensors.values()), data.index(b"tokenizer.ggml.tokens")
    absurd = [struct.pack("<Q", n) for n in (0, 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1)]
    refused = 0
    for _ in range(2000):
        start = rng.choice([rng.randrange(vocabulary + 50), rng.randrange(header), header - rng.randrange(1800)])
        new = rng.choice([rng.randbytes(1), bytes([rng.randrange(42)]), rng.choice(absurd), rng.choice(absurd)[:4]])
        path.write_bytes(data[:start] + new + data[start + len(new) :])
        refused += refusal(path) is not None
    assert 1200 < refused < 2000


def _pair(key, kind, value):
    return struct.pack("<Q", len(key)) + key + struct.pack("<I", kind) + value


@pytest.mark.parametrize(
    ("counts", "rest", "message"),
    [
        ((2**40, 0), b"", "1,099,511,627,776 tensors, and the limit is 16,384"),
        ((0, 2**30), b"", "metadata keys, and the limit is 16,384"),
        ((0, 1), _pair(b"k", 9, struct.pack("<IQ", 8, 10**8)), "metadata values, and the limit is 4,000,000"),
        ((0, 1), _pair(b"k", 8, struct.pack("<Q", 2**31)), "bytes of header, and the limit is 134,217,728"),
        ((0, 1), _pair(b"k", 77, b""), "unknown type 77"),
        ((1, 0), struct.pack("<Q", 2**31), "bytes of header"),
        ((1, 0), _pair(b"t", 9, b""), "'t' has 9 dimensions"),
        ((1, 0), _pair(b"t", 1, struct.pack("<QI", 32, 99)), "'t' has the unknown type 99"),
        ((1, 0), _pair(b"t", 1, struct.pack("<QI", 2**60, 0)), "cut short"),
    ],
    ids=range(9),
)
def test_absurd_counts_in_a_huge_file_are_refused_by_their_limits(tmp_path, counts, rest, message):
    with (tmp_path / "file.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, *counts) + rest)
        file.truncate(8 << 30)  # sparse
    assert message in refusal(tmp_path / "file.gguf")


@pytest.mark.parametrize(
    ("kind", "start"),
    [
        ("empty", b""),
        ("web page", b"\n<!DOCTYPE html><html>"),
        ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:"),
        ("safetensors file", struct.pack("<Q", 0x0280) + b'{"__metadata__":'),
        ("PyTorch", b"PK\x03\x04" + bytes(26) + b"archive/data.pkl"),
        ("PyTorch", b"\x80\x02\x8a\nl\xfc"),
        ("zip archive", b"PK\x03\x04" + bytes(26) + b"model.gguf"),
        ("old GGML", struct.pack("<II", 0x67676A74, 3)),
        ("JSON", b'{\n  "error": "Invalid username or password."}'),
        ("gzip", gzip.compress(b"GGUF")),
        ("bzip2", bz2.compress(b"GGUF")),
        ("xz", lzma.compress(b"GGUF")),
        ("zeros", bytes(4096)),
        ("starts with b'Entry not found'", b"Entry not found"),
    ],
    ids=range(14),
)
def test_foreign_files_are_named(tmp_path, kind, start):
    (tmp_path / "file.gguf").write_bytes(start)
    assert kind in refusal(tmp_path / "file.gguf").partition("is not a GGUF file")[2]


def test_a_folder_is_no_file(tmp_path):
    assert "it is a folder" in refusal(tmp_path)


def test_mistakes_with_shards_get_their_own_hints(tmp_path):
    tiny.write_gguf(tmp_path / "part.gguf", *tiny.llama_parts(), split_max_tensors=12, small_first_shard=True)
    first, second, third = sorted(tmp_path.iterdir())
    assert refusal(third) is None
    (tmp_path / "part.gguf").write_bytes(b"".join(shard.read_bytes() for shard in (first, second, third)))
    assert "joined with cat" in refusal(tmp_path / "part.gguf")
    second.rename(tmp_path / "part.gguf")
    assert "part-00002-of-00003.gguf is missing" in refusal(first)
    assert "is shard 2 of 3" in refusal(tmp_path / "part.gguf")
    second.write_bytes(third.read_bytes())
    assert "is shard 3 of 3" in refusal(first)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "ran for more than 2 seconds",
        ),
        ("{{ 9 ** (9 ** 9) }}", "ran for more than 2 seconds"),
        ("{% for i in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "wrote more than"),
        ("{{ 'x' * 10 ** 10 }}", "needed more than 512 MiB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_runaway_template_is_stopped(small, template, cause):
    with pytest.raises(BadInput, match=f"(?s){cause}.*--chat-template-file"):
        RenderedChat(template, [{"role": "user", "content": "hi"}], Tokenizer(small)).ids()
