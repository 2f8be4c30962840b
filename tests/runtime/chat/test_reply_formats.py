"""Each family's thoughts and tool calls: read from its own spelling, and enforced by its grammar."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from longdraft.gguf_loader.reply_formats import CALL_FORMATS, THINK, THOUGHT_FORMATS, printed_tags
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat.constraints import constraint_of
from longdraft.runtime.chat.fitting import fitted
from longdraft.runtime.chat.reply_grammar import ReplyGrammar
from longdraft.runtime.chat.reply_parser import CallArguments, CallStart
from longdraft.runtime.chat.template import render
from longdraft.runtime.chat.template_traits import TemplateTraits
from longdraft.runtime.chat.tools import Tools
from longdraft.runtime.chat.transcript import ParseSettings, Transcript
from longdraft.runtime.generation.constraint import Constraint, grammar_tokenizer
from longdraft.runtime.options import GenerateOptions
from tests.support import tiny

CALLS = {each.name: each for each in CALL_FORMATS}
THOUGHTS = {each.name: each for each in THOUGHT_FORMATS}
TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}, "more": {"type": "object"}}
TOOLS = Tools([{"name": "get-it", "parameters": {"type": "object", "properties": TYPES}}], "")
ARGUMENTS = {"city": 'TEXT "東京", {a}\n', "days": 3, "more": {"k": [True, None, "it's"]}}
JSON, MORE = json.dumps(ARGUMENTS, ensure_ascii=False), json.dumps(ARGUMENTS["more"])
CITY = ARGUMENTS["city"]


def dsml(tag):
    values = ("city", "true", CITY), ("days", "false", 3), ("more", "false", MORE)
    inside = "".join(f'<§parameter name="{key}" string="{flag}">{value}</§parameter>\n' for key, flag, value in values)
    return f'<§{tag}>\n<§invoke name="get-it">\n{inside}</§invoke>\n</§{tag}>'.replace("§", "｜DSML｜")


def tagged(pattern):
    return "".join(pattern.format(key, value) for key, value in (("city", CITY), ("days", 3), ("more", MORE)))


PARAMETERS = tagged("<parameter={}>\n{}\n</parameter>\n")
NAMED_PARAMETERS = tagged('<parameter name="{}">{}</parameter>\n')
OBJECT = f'{{"name": "get-it", "arguments": {JSON}}}'
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"

# One call, as each family's models write it.
WRITTEN = [
    ("hermes", f"<tool_call>\n{OBJECT}\n</tool_call>"),
    ("qwen3-coder", f"<tool_call>\n<function=get-it>\n{PARAMETERS}</function>\n</tool_call>"),
    ("seed", f"<seed:tool_call>\n<function=get-it>\n{PARAMETERS}</function>\n</seed:tool_call>"),
    ("minimax-m2", f'<minimax:tool_call>\n<invoke name="get-it">\n{NAMED_PARAMETERS}</invoke>\n</minimax:tool_call>'),
    (
        "muse",
        '<§function_calls>\n<§invoke name="get-it">\n{}</§invoke>\n</§function_calls>'.replace("§", "atem:").format(
            tagged('<atem:parameter name="{}">{}</atem:parameter>\n')
        ),
    ),
    ("deepseek-v4", dsml("tool_calls")),
    ("deepseek-v3.2", dsml("function_calls")),
    ("deepseek-v3.1", DEEPSEEK.format(f"get-it<｜tool▁sep｜>{JSON}")),
    ("deepseek-r1", DEEPSEEK.format(f"function<｜tool▁sep｜>get-it\n```json\n{JSON}\n```")),
    ("glm", f"<tool_call>get-it{tagged('<arg_key>{}</arg_key><arg_value>{}</arg_value>')}</tool_call>"),
    ("glm", "<tool_call>get-it\n" + tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n") + "</tool_call>"),
    ("mistral", f"[TOOL_CALLS]get-it[ARGS]{JSON}"),
    ("mistral", f"[TOOL_CALLS]get-it[CALL_ID]a1b2c3d4e[ARGS]{JSON}"),
    ("mistral-nemo", f'[TOOL_CALLS] [{OBJECT[:-1]}, "id": "a1b2c3d4e"}}]'),
    ("nemotron", f"<TOOLCALL>[{OBJECT}]</TOOLCALL>"),
    ("apriel", f"<tool_calls>[{OBJECT}]</tool_calls>"),
    ("llama-3", f'{{"type": "function", "name": "get-it", "parameters": {JSON}}}'),
    (
        "gemma",
        f"<|tool_call>call:get-it{{city:§{CITY}§,days:3,more:{{k:[true,null,§it's§]}}}}<tool_call|>".replace(
            "§", '<|"|>'
        ),
    ),
    ("gpt-oss", f"<|channel|>commentary to=functions.get-it <|constrain|>json<|message|>{JSON}"),
    ("gpt-oss", f" to=functions.get-it<|channel|>commentary json<|message|>{JSON}"),
    ("lfm2", f"<|tool_call_start|>[get-it(city={CITY!r}, days=3, more={ARGUMENTS['more']})]<|tool_call_end|>"),
    (
        "kimi-k2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.get-it:12<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
]


def read(text, reading, step):
    transcript, pieces = Transcript(reading), []
    for start in range(0, len(text) + 1, step):
        pieces += transcript.push(text[start : start + step], is_last=start + step > len(text))
    return transcript.fields(), pieces


def test_every_format_has_a_sample():
    assert {name for name, _ in WRITTEN} == CALLS.keys()


@pytest.mark.parametrize("step", [1, 3, 10_000])
@pytest.mark.parametrize(("name", "written"), WRITTEN, ids=[name for name, _ in WRITTEN])
def test_two_calls_are_read_however_the_text_is_cut(name, written, step):
    fields, _ = read(
        f"Hm.</think>A {{b}}.\n{written}\n{written}", ParseSettings("auto", True, TOOLS, THINK, CALLS[name]), step
    )
    assert (fields["reasoning"], fields["text"], fields["tool_call_errors"]) == ("Hm.", "A {b}.", [])
    assert repr(fields["tool_calls"]) == repr([{"name": "get-it", "arguments": ARGUMENTS}] * 2)


@pytest.mark.parametrize(("name", "written"), WRITTEN, ids=[name for name, _ in WRITTEN])
def test_long_arguments_stream_as_json_while_they_are_written(name, written):
    _, pieces = read(written.replace("TEXT", "x" * 2000), ParseSettings("auto", False, TOOLS, THINK, CALLS[name]), 7)
    texts = [piece.text for piece in pieces if isinstance(piece, CallArguments)]
    assert pieces.count(CallStart("get-it")) == 1 and len(texts) > 250
    assert json.loads("".join(texts)) == ARGUMENTS | {"city": CITY.replace("TEXT", "x" * 2000)}


@pytest.mark.parametrize(("name", "written"), WRITTEN, ids=[name for name, _ in WRITTEN])
def test_a_damaged_call_loses_no_character(name, written):
    rng = random.Random(name)
    for _ in range(40):
        start = rng.randrange(len(written))
        text = written[:start] + rng.choice(["", "\n", '"', written[:30]]) + written[start + rng.choice([1, 9, 999]) :]
        whole, cut = (read(text, ParseSettings("none", False, TOOLS, THINK, CALLS[name]), step) for step in (10_000, 2))
        shown = "".join(piece.text for piece in cut[1] if getattr(piece, "kind", "") in ("answer", "markup"))
        assert shown == text and whole[0]["tool_calls"] == cut[0]["tool_calls"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gpt-oss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."),
        ("muse", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes."),
        ("gemma", "<|channel>thought\nHm.\n<channel|>Yes."),
        ("mistral", "[THINK]Hm.[/THINK]Yes."),
    ],
)
def test_a_familys_thoughts_are_split_off(name, text):
    for step in (1, 999):
        fields, _ = read(text, ParseSettings("auto", None, None, THOUGHTS[name]), step)
        assert (fields["reasoning"], fields["text"]) == ("Hm.", "Yes.")


def test_the_header_of_a_message_to_a_tool_is_no_part_of_the_answer():
    text = f" to=self<|message|>Hm.<|eom|><|start|>assistant to=get-it<|message|>{dict(WRITTEN)['muse']}"
    fields, _ = read(text, ParseSettings("auto", None, TOOLS, THOUGHTS["muse"], CALLS["muse"]), 3)
    assert (fields["reasoning"], fields["text"], len(fields["tool_calls"])) == ("Hm.", "", 1)


def test_a_tag_prints_only_in_a_vocabulary_of_its_family():
    assert printed_tags({"<|end|>", "<|user|>", "</s>"}) == set()
    assert printed_tags({"<|end|>", "<|channel|>", "<|return|>"}) == {"<|end|>", "<|channel|>"}


STRICT = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "maxLength": 4},
        "code": {"type": "string", "pattern": "^[a-c]{2}/[0-9]$"},
        "unit": {"type": ["string", "null"], "enum": ["C", "F", None]},
        "days": {"type": "integer", "minimum": 2, "maximum": 30},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["code", "stops"],
    "additionalProperties": False,
    "$defs": {"stop": {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}},
}
STRICT_TOOLS = Tools([{"name": "get", "parameters": STRICT, "strict": True}, {"name": "get_time", "strict": True}], "")


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """Writes a reply by picking at random among the tokens that a grammar allows, after a given start."""
    tokenizer = Tokenizer(tiny.model(tmp_path_factory.mktemp("walk"), "qwen3"))
    vocabulary = grammar_tokenizer(tokenizer, len(tokenizer.vocabulary.texts))

    def write(grammar, seed, start=""):
        rng, constraint, forced, tokens = (
            random.Random(seed),
            Constraint(grammar, vocabulary),
            tokenizer.encode(start),
            [],
        )
        while len(tokens) < 5000:
            allowed = np.flatnonzero(np.unpackbits(constraint.masks([])[0].view(np.uint8), bitorder="little")).tolist()
            token = forced.pop(0) if forced else rng.choice(allowed)
            assert token in allowed, b"".join(map(tokenizer.piece, tokens))
            if token in tokenizer.vocabulary.ends:
                return b"".join(map(tokenizer.piece, tokens)).decode()
            constraint.accept(token)
            tokens.append(token)
        raise AssertionError("the reply does not end")

    return write


def grammar_of(reading, **options):
    grammar = ReplyGrammar(reading.thought, reading.thinking)
    return constraint_of(grammar, reading, GenerateOptions(0, **options), lambda _: None)


@pytest.mark.parametrize("name", CALLS)
def test_any_reply_that_the_grammar_allows_has_the_required_calls(walk, name):
    reading, seen = ParseSettings("auto", True, STRICT_TOOLS, THINK, CALLS[name]), []
    for options in ({}, {"tool_name": "get"}, {"parallel_calls": False}):
        grammar = grammar_of(reading, tool_choice="required", **options)
        for seed in range(12):
            fields, _ = read(walk(grammar, seed, "Hm.</think>"), reading, 5)
            assert fields["tool_calls"] and not fields["tool_call_errors"] and not fields["text"], fields
            assert len(fields["tool_calls"]) == 1 or not options
            seen.append([call["name"] for call in fields["tool_calls"]])
    assert seen[12:24] == [["get"]] * 12 and ["get_time"] in seen[24:]
    assert max(map(len, seen)) > 1 or name == "llama-3"


@pytest.mark.parametrize("name", CALLS)
def test_a_strict_tool_is_enforced_once_the_model_has_begun_a_call(walk, name):
    reading = ParseSettings("auto", False, STRICT_TOOLS, THINK, CALLS[name])
    grammar = grammar_of(reading, tool_choice="auto")
    for seed in range(6):
        fields, _ = read(walk(grammar, seed, "So: " + (CALLS[name].opening or '{"name": "')), reading, 5)
        assert fields["tool_calls"] and not fields["tool_call_errors"] and fields["text"] == "So:", fields
    assert walk(grammar, 0, "No call.<|im_end|>") == "No call."


@pytest.mark.parametrize(("name", "written"), WRITTEN, ids=[name for name, _ in WRITTEN])
def test_one_call_at_most_leaves_its_arguments_free(walk, name, written):
    reading = ParseSettings("auto", False, TOOLS, THINK, CALLS[name])
    grammar = grammar_of(reading, tool_choice="auto", parallel_calls=False)
    if name in ("hermes", "qwen3-coder", "deepseek-v4", "deepseek-v3.1", "glm", "minimax-m2"):
        assert walk(grammar, 0, written) == written
    fields, _ = read(walk(grammar, 0, "No call.<|im_end|>"), reading, 5)
    assert fields["text"] == "No call."


def test_gpt_oss_answers_in_its_final_channel(walk):
    reading = ParseSettings("auto", None, None, THOUGHTS["gpt-oss"])
    reply = walk(grammar_of(reading, schema={"const": 7}), 0, "<|channel|>analysis<|message|>Hm.<|end|>")
    fields, _ = read(reply, reading, 5)
    assert (fields["reasoning"], fields["text"].strip()) == ("Hm.", "7")


@pytest.mark.parametrize(("name", "written"), WRITTEN, ids=[name for name, _ in WRITTEN])
def test_the_format_is_found_from_how_a_template_writes_a_call(name, written, small):
    short = {"city": "sample-value"}
    for old, new in [(JSON, json.dumps(short)), (repr(CITY), "'sample-value'"), (CITY, "sample-value")]:
        written = written.replace(old, new)
    template = "{% raw %}first-question" + written.replace("get-it", "sample_tool") + "{% endraw %}"
    assert TemplateTraits(template, Tokenizer(small).vocabulary).calls == CALLS[name]


REAL = {
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3.5-4B": "qwen3-coder",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "deepseek-ai-DeepSeek-V4": "deepseek-v4",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "meta-llama-Llama-3.3-70B-Instruct": "llama-3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-nemo",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "GLM-4.7-Flash": "glm",
    "google-gemma-4-31B-it": "gemma",
    "openai-gpt-oss-120b": "gpt-oss",
    "LFM2.5-8B-A1B": "lfm2",
    "LFM2-8B-A1B": "lfm2",
}


@pytest.mark.skipif("TEST_TEMPLATES" not in os.environ, reason="it needs llama.cpp's models/templates")
@pytest.mark.parametrize("stem", REAL)
def test_real_templates_get_their_formats(stem, small):
    source = Path(os.environ["TEST_TEMPLATES"], f"{stem}.jinja").read_text()
    assert TemplateTraits(source, Tokenizer(small).vocabulary).calls.name == REAL[stem]


def test_kimi_k2_gets_the_ids_that_it_writes_itself_and_its_template_may_change_a_list(small):
    source = (
        "{% set seen = [] %}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>"
        "{% for c in m.tool_calls %}{% set _ = seen.append(c.id) %}<|tool_call_begin|>functions.{{ c.function.name }}:"
        "{{ loop.index0 }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
        "<|tool_calls_section_end|>{% elif m.role == 'tool' %}[{{ m.tool_call_id }} {{ seen.pop(0) }}]{% endif %}"
        "{% endfor %}"
    )
    calls = [{"id": name, "type": "function", "function": {"name": "look", "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "content": "", "tool_call_id": name} for name in "ab"]
    messages = [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
    text = render(source, {"messages": fitted(messages, TemplateTraits(source, Tokenizer(small).vocabulary))})
    assert text.endswith("[functions.look:0 functions.look:0][functions.look:1 functions.look:1]")
    assert calls[0]["id"] == "a"
