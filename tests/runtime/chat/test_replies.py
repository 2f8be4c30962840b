"""Thoughts and tool calls are split from a reply, however the text is cut."""

import json
import random

import pytest

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.reply_parser import Text
from longdraft.runtime.chat.tools import Tools
from longdraft.runtime.chat.transcript import ParseSettings, Transcript

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "stops": {"$ref": "#/$defs/stops"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"], "$defs": {"stops": {"type": "array"}}}
DESCRIBED = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}, {"name": "now"}]
TOOLS = Tools(DESCRIBED, "tools.json")
SKETCH = "I could write <tool_call>\n<function=weather>\n<parameter=city>\n" + "and so on" * 30


def read(text, form="deepseek", thinking=None, tools=TOOLS):
    results = []
    for seed in range(12):
        rng, transcript, shown, start = random.Random(seed), Transcript(ParseSettings(form, thinking, tools)), [], 0
        while start <= len(text):
            end = start + (len(text) + 1 if seed == 0 else rng.randint(1, seed))
            shown += transcript.push(text[start:end], is_last=end > len(text))
            start = end
        printed = "".join(piece.text for piece in shown if isinstance(piece, Text) and piece.kind != "thought")
        results.append(transcript.fields() | {"printed": printed})
    assert all(result == results[0] for result in results) and results[0]["raw_text"] == text
    return results[0]


def function(name="weather", **values):
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def dsml(inside):
    return f'<§tool_calls>\n<§invoke name="weather">\n{inside}\n</§invoke>\n</§tool_calls>'.replace("§", "｜DSML｜")


@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "answer"),
    [
        ("\n<think>\na < b\n\nc\n</think>\n\nYes. ", None, "a < b\n\nc", "Yes. "),
        ("hm </thin k>\n</think>A </think> B", True, "hm </thin k>", "A </think> B"),
        ("<think>never closed </thi", None, "never closed </thi", ""),
        ("  Write <think> first.</think>\n", None, "", "  Write <think> first.</think>\n"),
        ("<think>x</think>", False, "", "<think>x</think>"),
        (" <thi", None, "", " <thi"),
        ("use <tool_call> or <function=now> tags</think>no", True, "use <tool_call> or <function=now> tags", "no"),
        (f"as in {function('NAME')}</think>no", True, f"as in {function('NAME')}", "no"),
        (f"{SKETCH}</think>no", True, SKETCH, "no"),
    ],
)
def test_thoughts_are_split_off(text, thinking, reasoning, answer):
    for form, expected in [
        ("deepseek", (reasoning, answer)),
        ("none", ("", text)),
        ("deepseek-legacy", (reasoning, text)),
    ]:
        reply = read(text, form, thinking)
        assert (reply["reasoning"], reply["text"], reply["printed"], reply["tool_calls"]) == (
            *expected,
            expected[1],
            [],
        )


@pytest.mark.parametrize(
    ("markup", "arguments"),
    [
        ('<tool_call>\n{"name": "weather", "arguments": {"city": "東京", "days": 3}}\n</tool_call>', {"days": 3}),
        (function(city="東京", days=3, metric="True", note="null"), {"days": 3, "metric": True, "note": None}),
        (
            function(city="東京", note="12", stops='["a", 1]', other="4.5"),
            {"note": "12", "stops": ["a", 1], "other": 4.5},
        ),
        (function(city="東京", note='\n "a" </function>\n'), {"note": '\n "a" </function>\n'}),
        (
            dsml(
                '<§parameter name="city" string="true">東京</§parameter>\n'
                '<§parameter name="days" string="false">3</§parameter>'
            ),
            {"days": 3},
        ),
    ],
)
def test_calls_are_read_in_every_form_with_values_typed_by_the_schema(markup, arguments):
    text = f"Let me look.\n\n{markup}\n{function('now')}\n"
    reply = read(f"Hm.\n</think>\n\n{text}", thinking=True)
    calls = [{"name": "weather", "arguments": {"city": "東京"} | arguments}, {"name": "now", "arguments": {}}]
    assert (reply["text"], reply["printed"], reply["tool_call_errors"]) == ("Let me look.", text, [])
    assert repr(reply["tool_calls"]) == repr(calls)  # as text, since 1 == True


@pytest.mark.parametrize(
    ("markup", "kind", "error"),
    [
        (function(city="Oslo")[:-3], "malformed", "is not closed"),
        (function("now")[:-3], "malformed", "does not end in </tool_call>"),
        (function(city="Oslo").replace("</function>", ""), "malformed", "is not closed"),
        (function(city="Oslo", days=2).replace("</parameter>\n<p", "<p"), "malformed", "not closed"),
        (function(city="Oslo", days=2).replace("days", "city"), "malformed", "twice"),
        (function(city="Oslo").replace("<parameter=", "<parameter "), "malformed", "</function> is missing"),
        ('<tool_call>{"name": "now", "arguments": {}</tool_call>', "malformed", "} is missing"),
        ('<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>', "malformed", "cannot go on with 'N'"),
        ('<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', "malformed", "object of"),
        (f'<tool_call>{{"arguments": {"[" * 3000}</tool_call>', "malformed", "nested more than 100"),
        (dsml('<§parameter name="days" string="false">three</§parameter>'), "malformed", "Expecting"),
        (function("wether", city="Oslo"), "unknown_name", "'wether'"),
        (function(city="Oslo", days="three"), "schema", "$.days: 'three' is not of type 'integer'"),
        (function(days=2), "schema", "'city' is a required property"),
    ],
)
def test_a_bad_call_stays_in_the_text_and_is_reported(markup, kind, error):
    reply = read(f"So:\n{markup}")
    (fault,) = reply["tool_call_errors"]
    assert reply["text"] == reply["printed"] == f"So:\n{markup}" and reply["tool_calls"] == []
    assert (fault["kind"], fault["text"]) == (kind, markup) and error in fault["error"]


@pytest.mark.parametrize("after", ["", "\n</think>\n\n"])
def test_a_whole_call_inside_a_thought_is_listed(after):
    reply = read(f"Hm.\n{function(city='Oslo')}{after}", thinking=True)
    assert (reply["reasoning"], reply["text"]) == ("Hm.", "")
    assert reply["tool_calls"] == [{"name": "weather", "arguments": {"city": "Oslo"}}]


@pytest.mark.parametrize(
    "markup", [function(city="Oslo"), dsml('<§parameter name="city" string="true">Oslo</§parameter>')]
)
def test_a_call_that_lacks_its_opening_is_read(markup):
    reply = read(f"Sure. {markup.split('>', 1)[1].lstrip()}")
    assert (reply["text"], reply["tool_calls"]) == ("Sure.", [{"name": "weather", "arguments": {"city": "Oslo"}}])


@pytest.mark.parametrize("value", ["a</parameter>b", "a\n</parameter>\n</tool_call>", "</function></tool_call>"])
def test_a_value_may_hold_the_closing_tags(value):
    call = {"name": "weather", "arguments": {"city": value, "days": 2}}
    for markup in (function(city=value, days=2), f"<tool_call>{json.dumps(call, sort_keys=True)}</tool_call>"):
        assert read(markup)["tool_calls"] == [call]


def test_a_mention_of_the_tag_does_not_swallow_a_later_call():
    reply = read(f"Use `<tool_call>` so.\n{function(city='Oslo')}")
    assert (reply["text"].strip(), len(reply["tool_calls"])) == ("Use `<tool_call>` so.", 1)


def test_a_call_that_is_not_closed_does_not_swallow_the_next():
    reply = read(function(city="Oslo").replace("</function>", "") + function(city="Lima"))
    assert not reply["tool_calls"] and "not closed" in reply["tool_call_errors"][0]["error"]


def test_schemas_as_real_servers_send_them_are_taken():
    letters = {"type": "object", "properties": {"a": {"type": "string", "pattern": r"^\p{L}+$"}}}
    floats = {"properties": {"x": {"type": "float"}}, "required": None}
    tools = Tools([{"name": "mcp", "inputSchema": letters}, {"name": "old", "parameters": floats}], "tools.json")
    (remark,) = tools.remarks()
    assert "calls of old are not checked" in remark and tools.described[0]["function"]["parameters"] == letters
    calls = read(function("mcp", a=12) + function("old", x=1.5), tools=tools)["tool_calls"]
    assert [call["arguments"] for call in calls] == [{"a": "12"}, {"x": 1.5}]


def test_without_tools_markup_is_text():
    assert read(function(city="Oslo"), tools=None)["text"] == function(city="Oslo")


def test_no_character_is_lost_from_any_mix_of_tags():
    rng = random.Random(0)
    parts = ["<think>", "</think>", "<tool_call>", "</tool_call>", function("now"), "<", "</t", "\n", " ", "a"]
    for _ in range(150):
        text = "".join(rng.choices(parts, k=rng.randint(0, 8)))
        assert read(text, "none", rng.choice([None, True, False]))["printed"] == text


def test_a_reference_in_a_schema_is_never_fetched():
    tools = Tools([{"name": "now", "parameters": {"$ref": "file:///no/such/schema.json"}}], "tools.json")
    assert "cannot be followed" in read(function("now", a=1), tools=tools)["tool_call_errors"][0]["error"]


@pytest.mark.parametrize(
    ("described", "message"),
    [
        ({"name": "now"}, "JSON array"),
        ([{"function": {}}], 'tool 1 needs a "function" with a "name"'),
        ([{"name": "a"}, {"name": "a"}], "two tools"),
        ([{"name": "a", "parameters": {"pattern": "a{99999999999999999999}"}}], "repeats more than"),
        ([{"name": "a", "parameters": {"pattern": "(" * 500 + ")" * 500}}], "nested more than 50"),
    ],
)
def test_bad_tools_are_refused(described, message):
    with pytest.raises(BadInput, match=message):
        Tools(described, "tools.json")
