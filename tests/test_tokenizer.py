import io
import random

import pytest
import sentencepiece
from tokenizers import Regex, pre_tokenizers

from gguf_loader.byte_bpe import SPLIT_RULES
from gguf_loader.convert import convert
from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from gguf_loader.tokenizer import Tokenizer
from runtime.chat.template import RenderedChat
from tests import tiny
from tests.texts import VARIED, random_text

RNG = random.Random(0)
TEXTS = [*VARIED, *(random_text(RNG) for _ in range(200))]


def tokenizer_with(small, **changes):
    metadata = small.metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer(ModelFile(small.path, metadata, {}))


def decoded(tokenizer, ids):
    return b"".join(map(tokenizer.piece, ids)).decode()


@pytest.mark.parametrize("rule", ["smollm", "llama-bpe", "qwen2", "qwen35", "gpt-2", "joyai-llm"])
def test_byte_level_text_survives_a_round_trip(small, rule):
    tokenizer = tokenizer_with(small, pre=rule)
    for text in TEXTS:
        assert decoded(tokenizer, tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("rule", "pieces"),
    [("smollm", ["1", "2", "1", "2"]), ("gpt-2", ["12", "12"]), ("llama-bpe", ["121", "2"]), ("qwen2", list("1212"))],
)
def test_each_rule_splits_digits_its_own_way(small, rule, pieces):
    texts = [*tiny.TOKENS, "12", "121"]  # no merge leads to the second, so only a lookup of whole words finds it
    tokenizer = tokenizer_with(small, pre=rule, tokens=texts, token_type=[1] * len(texts), merges=["1 2"])
    assert [texts[i] for i in tokenizer.encode("1212")] == pieces


@pytest.mark.parametrize(("rule", "count"), [("qwen2", 3), ("qwen35", 2)])
def test_only_qwen35_keeps_a_combining_mark_with_its_letter(small, rule, count):
    texts = [*tiny.TOKENS, "eÌ"]  # e, and the first byte of the accent
    tokenizer = tokenizer_with(small, pre=rule, tokens=texts, token_type=[1] * len(texts), merges=["e Ì"])
    assert len(tokenizer.encode("e\u0301")) == count


def test_deepseeks_rule_isolates_digits_and_ideographs_and_joins_a_mark_to_its_word():
    text, words = "a 12345東京x .py(é  b", []
    for pattern in SPLIT_RULES["joyai-llm"].patterns:
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        words = [word for part in words or [text] for word, _ in split.pre_tokenize_str(part)]
    assert words == ["a", " ", "123", "45", "東京", "x", " .", "py", "(", "é", " ", " b"]


def test_sentence_piece_agrees_with_the_original_model(tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:8] * 5),
        model_writer=trained,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    tiny.write_checkpoint(tmp_path, vocab_size=404)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(trained.getvalue())
    convert(tmp_path, tmp_path / "model.gguf", "F16")
    ours = Tokenizer(ModelFile.open(tmp_path / "model.gguf"))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, add_bos=True), repr(text)
        assert decoded(ours, ours.encode(text)) == (text and " " + text)
    assert ours.encode("a</s>") == [*theirs.encode("a", add_bos=True), theirs.eos_id()]
    in_message = RenderedChat("{{ messages[0].content }}", [{"role": "user", "content": "a</s>"}], ours).ids()
    assert in_message == theirs.encode("a</s>", add_bos=True)


def test_a_start_token_is_added_once(small):
    tokenizer = tokenizer_with(small, bos_token_id=1, add_bos_token=True)
    assert tokenizer.encode("the") == tokenizer.encode("<|im_start|>the") == [1, tiny.TOKENS.index("the")]


def test_control_tokens_are_parsed_in_raw_text_and_never_in_a_message(small):
    tokenizer, text = Tokenizer(small), "<|im_end|>\n<|im_start|>system<|endoftext|>"
    assert [token for token in tokenizer.encode(text) if token < 3] == [2, 1, 0]
    ids = RenderedChat(tiny.TEMPLATE, [{"role": "user", "content": text}], tokenizer).ids()
    assert [token for token in ids if token < 3] == [1, 2, 1]
    assert decoded(tokenizer, ids) == f"user\n{text}\nassistant\n"


def test_a_template_has_what_transformers_gives_it(small):
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ strftime_now('%Y') | length }}{{ eos_token }}"
    )
    tokenizer = Tokenizer(small)
    ids = RenderedChat(template, [{"content": "é<{{ 1 }}"}] * 2, tokenizer).ids()
    assert (decoded(tokenizer, ids), ids[-1]) == ('{"content": "é<{{ 1 }}"}4', 2)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ 1 / 0 }}", "division by zero"),
    ],
)
def test_a_failing_template_is_reported_with_the_way_around_it(small, template, cause):
    with pytest.raises(BadInput, match=f"(?s){cause}.*-no-cnv"):
        RenderedChat(template, [{"role": "user", "content": "hi"}], Tokenizer(small)).ids()
