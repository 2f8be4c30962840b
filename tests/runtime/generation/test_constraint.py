"""Output within a JSON Schema, with and without drafts."""

import json
import re

import jsonschema
import pytest

from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat.reply_grammar import ReplyGrammar
from longdraft.runtime.chat.sandbox import SandboxError, sandbox
from longdraft.runtime.generation.constraint import Constraint, grammar_tokenizer
from longdraft.runtime.sampling import Sampling
from tests.support import tiny
from tests.support.backends import FAST, make_backend
from tests.support.runs import ScriptedDrafter, WatchedRunner, by_ngrams, generate, random_prompt

ITEM = {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}}
ITEMS = {"type": "object", "properties": ITEM, "required": list(ITEM), "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEMS, "minItems": 3, "maxItems": 4}
CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(2000)} | {"2000": {}}


@pytest.mark.parametrize("name", FAST)
def test_a_random_model_writes_valid_json_and_drafts_change_nothing(name, tmp_path):
    file = tiny.model(tmp_path, "qwen35", vocabulary=300)
    runner, tokenizer, prompt = WatchedRunner(file, make_backend(name), 2048), Tokenizer(file), random_prompt(5)

    def run(seed, drafter=None):
        constraint = Constraint(ReplyGrammar(None, False).text(SCHEMA), grammar_tokenizer(tokenizer, 300))
        sampling = Sampling(seed, temperature=1.5 * seed)
        return generate(runner, prompt, sampling, None, drafter, constraint, ends=tokenizer.vocabulary.ends)

    for seed in range(6):
        plain = run(seed)
        assert plain.finished.reason == "eos"
        jsonschema.validate(json.loads(b"".join(map(tokenizer.piece, plain.tokens))), SCHEMA)
        script = ScriptedDrafter(prompt + plain.tokens + [5] * 15, [(15, 15), (9, 4), (3, 0)] * 200)
        for drafter in (script, by_ngrams(2, 6)):
            (drafted := run(seed, drafter)).assert_same_as(plain)
            assert 0 < drafted.finished.stats.accepted < drafted.finished.stats.drafted


@pytest.mark.parametrize("ending", ["<think>", "Q"], ids=["opened by the template", "opened by the model"])
def test_thoughts_are_free_and_the_answer_is_not(longdraft, tmp_path, ending):
    reply = ["Q", "<think>", *"hm", "</think>", *"Sure"]
    model, schema = tiny.reciting(tmp_path / "m.gguf", reply, f"{{{{ '{ending}' }}}}"), tmp_path / "schema.json"
    schema.write_text('\ufeff{"enum": ["</think>"]}\r\n')
    out = json.loads(longdraft("-m", model.path, "-p", "hi", "-jf", schema, "--json", "--backend", "cpu")[1])
    assert (out["reasoning"], out["text"], out["stop_reason"]) == ("hm", '"</think>"', "eos")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-j", "{"], "not valid JSON"),
        (["-j", "[]"], "must be an object"),
        (["-j", '{"type": "float"}'], "cannot be used"),
        (["-j", '{"type": "integer", "minimum": 2, "maximum": 1}'], "cannot be used"),
        (["-j", '{"$ref": "#/nothing"}'], "cannot be used"),
        (["-j", json.dumps({"$defs": CHAIN, "$ref": "#/$defs/0"})], "more than 1,000 $ref"),
        (["-j", '{"pattern": "a{99999999999999999999}"}'], "repeats more than"),
        (["-j", json.dumps({"pattern": "(" * 500 + ")" * 500})], "nested more than"),
        (["--grammar", "root ::= missing"], "grammar cannot be used"),
        (["--grammar", "root ::= " + "(" * 5000], "grammar cannot be used"),
        (["--grammar", 'root ::= "a"', "-j", "{}"], "both a JSON schema and a grammar"),
        (["-j", "{}", "--ignore-eos"], "--ignore-eos cannot"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused(run_small, flags, message):
    code, _, err = run_small("-p", "hi", *flags)
    assert code == 2 and message in err


@pytest.fixture
def answer(result, small_path):
    return lambda *flags: result("-m", small_path, "--backend", "cpu", "-p", "hi", "--temp", 3, "--top-k", 0, *flags)


def test_a_grammar_holds_and_drafts_change_nothing(answer, tmp_path):
    (grammar := tmp_path / "g.gbnf").write_bytes(
        b'\xef\xbb\xbf# a list\r\nroot ::= item{9} "."\r\nitem ::= "- " [ab]+ ";"\r\n'
    )
    line = "--grammar-file", grammar, "-s", 1
    plain, drafted = answer(*line, "--spec-type", "none"), answer(*line, "--spec-type", "ngram-simple")
    assert re.fullmatch(r"(- [ab]+;){9}\.", plain["text"]) and plain["tokens"] == drafted["tokens"]
    assert drafted["stats"]["accepted"]


def test_an_object_gets_only_the_keys_that_it_lists(answer):
    schema = json.dumps({"type": "object", "properties": {"a": {"enum": [1]}}})
    assert {"".join(answer("-j", schema, "-s", seed)["text"].split()) for seed in range(9)} == {"{}", '{"a":1}'}


def test_a_rule_that_cannot_be_enforced_is_named_and_checked_afterwards(answer):
    properties = {
        "twice": {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True},
        "either": {"oneOf": [{"enum": [1]}, {"enum": [1, 2]}]},
        "path": {"type": "string", "format": "path", "maxLength": 1},
        "mail": {"type": "string", "pattern": r"^(?!\.)[a-z.]@b$", "maxLength": 3},
    }
    reply = answer("-j", json.dumps({"type": "object", "properties": properties, "required": ["twice"]}), "-s", 1)
    assert json.loads(reply["text"])["twice"] == [1, 1]
    for words in ("uniqueItems", "oneOf", "format path", "looks ahead", "the answer breaks its JSON schema"):
        assert words in reply["stderr"]


def test_the_answer_follows_a_thought_whose_tags_are_several_tokens(longdraft, tmp_path):
    model = tiny.reciting(tmp_path / "m.gguf", ["hm</th", "ink>"], "{{ '<think>\n' }}")
    out = json.loads(longdraft("-m", model.path, "-p", "hi", "-j", '{"const": 7}', "--json", "--backend", "cpu")[1])
    assert (out["reasoning"], out["text"].strip()) == ("hm", "7")


def test_a_grammar_that_crashes_the_compiler_costs_only_the_sandbox():
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)} | {"20000": {}}
    with pytest.raises(SandboxError):
        sandbox.call("check_grammar", ReplyGrammar(None, False).text({"$defs": chain, "$ref": "#/$defs/0"}))
    assert sandbox.call("render", "{{ 1 + 1 }}", {}, 9) == "2"
