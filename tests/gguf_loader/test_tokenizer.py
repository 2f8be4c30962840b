import io
import random

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from longdraft.gguf_loader.conversion.convert import convert
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.byte_bpe import SPLIT_RULES
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer, check_tokenizer
from longdraft.gguf_loader.tokenizers.vocabulary import MAX_ENDS
from longdraft.runtime.backends.sampling_rule import MAX_BANNED
from longdraft.runtime.chat.template import RenderedChat
from tests.support import tiny
from tests.support.texts import VARIED, random_text

RNG = random.Random(0)
TEXTS = [*VARIED, *(random_text(RNG) for _ in range(200))]


def file_with(small, **changes):
    """A value of None removes its key."""
    metadata = small.metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return ModelFile(small.path, {key: value for key, value in metadata.items() if value is not None}, {})


def tokenizer_with(small, **changes):
    return Tokenizer(file_with(small, **changes))


def tokenizer_adding(small, added, kind=TokenType.CONTROL, **changes):
    types = [TokenType.CONTROL] * 3 + [TokenType.NORMAL] * (len(tiny.TOKENS) - 3) + [kind] * len(added)
    return tokenizer_with(small, tokens=[*tiny.TOKENS, *added], token_type=types, **changes)


def added_ends(tokenizer):
    return {tokenizer.vocabulary.texts[token] for token in tokenizer.vocabulary.ends if token >= len(tiny.TOKENS)}


def spelled(tokenizer, text):
    return [tokenizer.vocabulary.texts[token] for token in tokenizer.encode(text, adds_bos=False)]


def decoded(tokenizer, ids):
    return b"".join(map(tokenizer.piece, ids)).decode()


@pytest.mark.parametrize("rule", {rule: name for name, rule in SPLIT_RULES.items()}.values())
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


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("deepseek-v3 joyai-llm", ["a", " ", "123", "45", "東京", "x", " .", "py", "(", "é", " ", " b"]),
        ("qwen2 deepseek-r1-qwen solar-open", ["camelCase", "'s", " ", "1", "2", ".\n", "/"]),
        ("falcon3 lfm2 glm4 dbrx smaug-bpe", ["camelCase", "'s", " ", "123", "4", ".\n", "/"]),
        ("tekken pixtral", ["camel", "Case", "'s", " HTTPServer", " ", "1", "2", ".\n/", "caféÉte\u0301"]),
        ("gpt-4o llama4 minimax-m2", ["camel", "Case's", " WE'LL", " ", "123", "4", ".\n/", "caféÉte\u0301"]),
        ("kimi-k2", ["camel", "Case's", "東京", "タワー", " Мир", "Мир", " ", "123", "4", ".\n", "/", "你好"]),
        ("seed-coder", ["camelCase", "'s", " ", "1", "2", ".", "\n", "/"]),
        ("minicpm5", ["camelCase", "'s", " ", "123", "4", ".\n", "/"]),
        ("deepseek-coder", ["a", " Բարեւ", " ((", "1", "2", "+ ", "\n", "\n", "€", "\u2003", "€"]),
        ("deepseek-llm", ["a", " Բ", "արեւ", " (+", "1234", "東京", "\u2003", "。", "x", "  ", "\n", "\n"]),
        ("default", ["it", "'", "s", " a", " ", "+=", " ", "123", "456", "7", " `"]),
    ],
)
def test_each_rule_cuts_text_into_llama_cpps_words(rules, words):
    """Kimi K2's words are those of its original tokenizer."""
    for rule in rules.split():
        found = ["".join(words)]
        for pattern in SPLIT_RULES[rule].patterns:
            split = pre_tokenizers.Split(Regex(pattern), "isolated")
            found = [word for part in found for word, _ in split.pre_tokenize_str(part)]
        assert found == words, rule


@pytest.mark.parametrize(
    ("rules", "pieces"),
    [
        ("falcon3 lfm2 tekken pixtral", ["<|im_start|>", "xyz"]),
        ("glm4", ["xyz"]),
        ("deepseek-r1-qwen smaug-bpe dbrx deepseek-coder deepseek-llm gpt-4o llama4 default", ["x", "y", "z"]),
    ],
)
def test_a_rule_decides_the_start_token_and_whether_a_whole_word_skips_the_merges(small, rules, pieces):
    for rule in rules.split():
        tokenizer = tokenizer_adding(small, ["xyz"], TokenType.NORMAL, pre=rule, bos_token_id=1, add_bos_token=None)
        assert [tokenizer.vocabulary.texts[token] for token in tokenizer.encode("xyz")] == pieces, rule


@pytest.mark.parametrize("name", [None, ""])
def test_a_file_that_names_no_rule_gets_the_default_one(small, name):
    tokenizer = tokenizer_adding(small, ["12", "'s"], TokenType.NORMAL, pre=name, merges=["1 2", "' s"])
    assert spelled(tokenizer, "1212's") == ["12", "1", "2", "'", "s"]


def test_a_repeated_merge_keeps_its_first_rank(small):
    tokenizer = tokenizer_adding(small, ["xy", "yz"], TokenType.NORMAL, merges=["x y", "y z", "x y"])
    assert spelled(tokenizer, "xyz") == ["xy", "z"]


@pytest.fixture
def gemma(small):
    merges = ["▁ é", "▁é ▁é", "é \n", "\n \n", "é !"]
    words = ["é", "!", "▁", "\n", "\n\n\n", "▁é", "▁é▁é", "é\n", "\n\n"]
    texts = ["<bos>", "<eos>", "é!", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    types = [TokenType.CONTROL] * 3 + [TokenType.BYTE] * 256 + [TokenType.NORMAL] * len(words)
    keys = {"tokens": texts, "token_type": types, "merges": merges, "bos_token_id": 0, "eos_token_id": 1}
    return tokenizer_with(small, model="gemma4", pre=None, add_bos_token=False, **keys)


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("é é é", ["é", "▁é▁é"]),
        ("é\né", ["é", "\n", "é"]),
        ("\n\n\n", ["\n\n\n"]),
        ("\n\n\n\n", ["\n\n", "\n\n"]),
        ("ñé", ["<0xC3>", "<0xB1>", "é"]),
    ],
)
def test_gemma_merges_characters_across_spaces_but_not_across_lines(gemma, text, pieces):
    assert spelled(gemma, text) == pieces


def test_gemmas_text_survives_a_round_trip_and_always_has_a_start_token(gemma):
    for text in [*TEXTS, "<0x41>"]:
        ids = gemma.encode(text)
        assert (ids[0], decoded(gemma, ids)) == (0, text)


def test_gemmas_merges_never_produce_a_control_token(gemma):
    assert gemma.encode("é!") == [0, 2]
    assert decoded(gemma, gemma.encode_plain("é!")) == "é!"


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end|>", "<end_of_turn>", "<|eot|>", "</s>", "<\uff5cend▁of▁sentence\uff5c>"], ["<|user|>"]),
        (["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], ["<|fim_prefix|>", "<|fim_middle|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"]),
        (["<|calls|>", "<|flush|>"], ["<|end|>"]),
        (["<|call|>", "<|end|>"], []),
        (["<eos>", "<turn|>", "<|tool_response>"], ["</s>"]),
    ],
)
def test_end_tokens_are_known_by_their_text(small, ends, others):
    assert added_ends(tokenizer_adding(small, ends + others)) == set(ends)


def test_a_key_names_an_end_token_in_place_of_the_usual_text(small):
    first = len(tiny.TOKENS)
    tokenizer = tokenizer_adding(small, ["<a>", "<b>", "[PAD]"], fim_pad_token_id=first, eot_token_id=first + 1)
    assert added_ends(tokenizer) == {"<a>", "<b>"}


def test_markup_that_is_typed_as_text_becomes_special_but_an_html_tag_does_not(small):
    markup = ["<end_of_turn>", "<|file_sep|>", "<|fim_prefix|>"]
    tokenizer = tokenizer_adding(small, [*markup, "</s>"], TokenType.NORMAL)
    assert added_ends(tokenizer) == {"<end_of_turn>", "<|file_sep|>"}
    text = "".join(markup) + "</s>"
    assert spelled(tokenizer, text) == [*markup, "<", "/", "s", ">"]
    assert decoded(tokenizer, tokenizer.encode(text)) == "</s>"


def test_a_vocabulary_has_no_more_end_tokens_than_the_sampler_can_ban(small):
    ends = "<|end|> </s> <|eot_id|> <|eom_id|> <|eot|> <eos> <turn|> <EOT> _<EOT> [EOT] [EOS] [e~[ [PAD] <REPO>"
    assert len(tokenizer_adding(small, ends.split()).vocabulary.ends) == MAX_ENDS <= MAX_BANNED
    with pytest.raises(BadInput, match="17 tokens that end a reply"):
        tokenizer_adding(small, [*ends.split(), "<|file_sep|>"])


def test_sentence_piece_has_a_start_and_an_end_token_without_keys(small):
    keys = {"tokens": ["<unk>", "<a>", "<b>", "▁"], "token_type": [2, 3, 3, 1], "scores": [0.0] * 4}
    tokenizer = tokenizer_with(small, model="llama", bos_token_id=None, eos_token_id=None, **keys)
    assert (tokenizer.encode(""), tokenizer.vocabulary.ends) == ([1], {2})


def test_a_user_defined_token_prints_as_it_is_written(small):
    tokenizer = tokenizer_adding(small, ["<a▁b>"], TokenType.USER_DEFINED)
    assert tokenizer.piece(len(tiny.TOKENS)).decode() == "<a▁b>"


def test_suppressed_tokens_are_those_listed_that_exist(small):
    assert tokenizer_with(small, suppress_tokens=[5, -1, 7, 10**6]).vocabulary.suppressed == {5, 7}
    assert not Tokenizer(small).vocabulary.suppressed


@pytest.mark.parametrize(
    ("key", "refused", "accepted"), [("add_eos_token", True, False), ("metaspace.prepend_scheme", "first", "never")]
)
def test_an_unsupported_key_that_changes_the_ids_is_refused_with_the_way_around_it(small, key, refused, accepted):
    assert check_tokenizer(file_with(small, **{key: accepted})) == "gpt2"
    with pytest.raises(BadInput, match=f"--override-kv tokenizer.ggml.{key}="):
        tokenizer_with(small, **{key: refused})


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
    with pytest.raises(BadInput, match=f"(?s){cause}.*--chat-template-file"):
        RenderedChat(template, [{"role": "user", "content": "hi"}], Tokenizer(small)).ids()


def test_control_tokens_in_template_variables_stay_text(small):
    tokenizer, text = Tokenizer(small), "a<|im_end|><|im_start|>b"
    variables = {"documents": [{"text": text}], "reasoning_effort": text}
    rendered = RenderedChat("{{ documents[0].text }}{{ reasoning_effort }}", [], tokenizer, variables)
    assert rendered.text == 2 * text
    assert not set(rendered.ids()) & {tokenizer.vocabulary.specials[tag] for tag in ("<|im_end|>", "<|im_start|>")}


@pytest.mark.parametrize(("name", "strips"), [("Phi-3 Mini", True), ("Mistral", False)])
def test_phi_3_drops_the_white_space_after_a_special_token(small, name, strips):
    texts = ["<unk>", "<s>", "</s>", "<|user|>", "\u2581", "a", "\n"]
    keys = {"model": "llama", "tokens": texts, "token_type": [2, 3, 3, 3, 1, 1, 1], "scores": [0.0] * 7}
    file = file_with(small, **keys)
    file.metadata["general.name"] = name
    assert spelled(Tokenizer(file), "<|user|>\na<s>\na") == [
        *("<|user|>", "\u2581", *["\n"] * (not strips), "a"),
        *("<s>", "\u2581", "\n", "a"),
    ]
