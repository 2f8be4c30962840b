"""Output within a JSON Schema, with and without drafts."""

import json

import jsonschema
import pytest

from gguf_loader.tokenizer import Tokenizer
from runtime.generation.constraint import Constraint
from runtime.sampling import Sampling
from tests import tiny
from tests.backends import make_backend
from tests.runs import ScriptedDrafter, WatchedEngine, by_ngrams, generate, random_prompt

ITEM = {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}}
ITEMS = {"type": "object", "properties": ITEM, "required": list(ITEM), "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEMS, "minItems": 3, "maxItems": 4}


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_random_model_writes_valid_json_and_drafts_change_nothing(name, tmp_path):
    file = tiny.model(tmp_path, "qwen35", vocabulary=300)
    engine, tokenizer, prompt = WatchedEngine(file, make_backend(name), 2048), Tokenizer(file), random_prompt(5)

    def run(seed, drafter=None):
        constraint, sampling = Constraint(SCHEMA, tokenizer, 300, False), Sampling(seed, temperature=1.5 * seed)
        return generate(engine, prompt, sampling, None, drafter, constraint, ends=tokenizer.vocabulary.ends)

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
        (["-j", "{}", "--ignore-eos"], "--ignore-eos cannot"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused(run_small, flags, message):
    code, _, err = run_small("-p", "hi", *flags)
    assert code == 2 and message in err
