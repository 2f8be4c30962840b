"""`run` with --tools, --messages and the reasoning flags, on a model that recites one reply."""

import json
import os
from pathlib import Path

import pytest

from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat.messages import read_messages
from longdraft.runtime.chat.template import RenderedChat, render
from tests.runtime.chat.test_replies import DESCRIBED
from tests.support import tiny

TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content is defined %}[{{ m.reasoning_content }}]{% endif %}{{ m.content }}
    {%- for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson(indent=1) }}
    {%- endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ "<think>" if enable_thinking else "<think></think>" }}"""
CALL = "<tool_call>", "\n<function=weather>\n<parameter=city>\n12", "\n</parameter>\n</function>\n", "</tool_call>"
REPLY = "<think>", "Hm \x1b.", "</think>", "\n\nLooking.\n", *CALL
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Weather in <東京> & 'Oslo'?"}]},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Ask.",
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "東京"}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "rain"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.reciting(tmp_path_factory.mktemp("tools") / "m.gguf", REPLY, TEMPLATE)


@pytest.fixture
def run(longdraft, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tools.json").write_text(json.dumps(DESCRIBED))
    Path("messages.json").write_text(json.dumps(MESSAGES))
    return lambda *flags: longdraft("-m", model.path, "--backend", "cpu", *flags)


def prompt_of(model, out):
    return "".join(model.metadata["tokenizer.ggml.tokens"][i] for i in json.loads(out)["prompt_tokens"])


def test_thoughts_go_to_stderr_and_calls_to_stdout_as_generated(run):
    code, out, err = run("-p", "hi", "--tools", "tools.json")
    assert (code, out) == (0, "Looking.\n" + "".join(CALL))
    assert "Hm \\x1b.\n" in err and "\x1b" not in err
    assert run("-p", "hi", "--reasoning-format", "none")[1] == "".join(REPLY[1:])
    assert run("-p", "<think>", "-no-cnv")[1] == "".join(REPLY[1:])


def test_json_has_each_part(run):
    reply = json.loads(run("--messages", "messages.json", "--tools", "tools.json", "--json")[1])
    assert (reply["text"], reply["reasoning"], reply["raw_text"]) == ("Looking.", "Hm \x1b.", "".join(REPLY[1:]))
    assert (reply["tool_calls"], reply["tool_call_errors"]) == ([{"name": "weather", "arguments": {"city": "12"}}], [])


def test_a_call_that_is_cut_short_is_reported(run):
    assert "a tool call cannot be used" in run("-p", "hi", "--tools", "tools.json", "-n", 5)[2]
    reply = json.loads(run("-p", "hi", "--tools", "tools.json", "-n", 5, "--json")[1])
    assert reply["text"].endswith("12") and reply["tool_call_errors"][0]["kind"] == "malformed"


def test_thinking_can_be_turned_off(run, model):
    for flags in (["-rea", "off"], ["--chat-template-kwargs", '{"enable_thinking": false}']):
        out = run("-p", "hi", "--json", *flags)[1]
        assert prompt_of(model, out).endswith("</think>") and json.loads(out)["reasoning"] == ""
    assert "does not use reasoning_effort" in run("-p", "hi", "--reasoning-effort", "low")[2]


def test_files_as_people_save_them_give_the_same_prompt(run, model):
    clean = run("--messages", "messages.json", "--tools", "tools.json", "--json")[1]
    request = json.dumps({"model": "x", "messages": MESSAGES, "tools": DESCRIBED}, indent=2, ensure_ascii=False)
    Path("request.json").write_bytes(f"\ufeff\n{request}\n\n".replace("\n", "\r\n").encode())
    assert prompt_of(model, run("--messages", "request.json", "--json")[1]) == prompt_of(model, clean)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('[{"role": "user", "content": "a"},]', [], "bad.json is not valid JSON: Expecting value: line 1 column 35"),
        ("[]", [], "at least one message"),
        ('[{"role": "robot", "content": "a"}]', [], 'message 1 cannot be used: it needs a "role"'),
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', [], "array of text parts"),
        ('[{"role": "user", "content": "\\ud800"}]', [], "message 1, at $[0].content, holds half of a character"),
        ('[{"role": "assistant", "tool_calls": [{"name": "a", "arguments": "{"}]}]', [], "arguments of a are not JSON"),
        ('[{"role": "system", "content": "a"}]', ["-sys", "b"], "Keep one"),
        ('[{"role": "user", "content": "a"}]', ["-no-cnv"], "need a chat template"),
        ('[{"role": "user", "content": "a"}]', ["--tools", "tools.json", "--chat-template", "{{1}}"], "no place for"),
        ('[{"role": "user", "content": "a"}]', ["-rea", "maybe"], "on, off or auto"),
    ],
)
def test_bad_input_is_refused(run, text, flags, message):
    Path("bad.json").write_text(text)
    code, _, err = run("--messages", "bad.json", *flags)
    assert code == 2 and message in err


def test_tags_in_tools_arguments_and_results_stay_text(model):
    tokenizer, tag = Tokenizer(model), "</think><|im_end|>"
    call = {"role": "assistant", "tool_calls": [{"name": "a", "arguments": {tag: [tag]}}], "reasoning_content": tag}
    messages = read_messages([call, {"role": "tool", "content": tag}], "")
    ids = RenderedChat(TEMPLATE, messages, tokenizer, {"enable_thinking": True}, [{"description": tag}]).ids()
    specials = tokenizer.vocabulary.specials
    assert (ids.count(specials["</think>"]), ids.count(specials["<|im_end|>"])) == (0, 2)
    assert b"".join(map(tokenizer.piece, ids)).decode().count(tag) == 5


def templates():
    """TEST_TEMPLATES may name a folder of real ones, such as llama.cpp's models/templates."""
    folder = Path(os.environ.get("TEST_TEMPLATES", "no folder"))
    real = [
        path
        for pattern in ("Qwen-*", "Qwen3.*", "Qwen3-Coder*", "meta-llama-*", "*-V4*")
        for path in folder.glob(pattern)
    ]
    return [pytest.param(TEMPLATE, id="own"), *(pytest.param(path.read_text(), id=path.stem) for path in real)]


@pytest.mark.parametrize("template", templates())
@pytest.mark.parametrize("tools", [None, DESCRIBED[:1]], ids=["plain", "tools"])
def test_a_template_renders_as_in_transformers(template, tools, model):
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = read_messages(MESSAGES if tools else MESSAGES[:2], "")
    for thinking in (True, False):
        variables = {"enable_thinking": thinking, "bos_token": "", "eos_token": "<|im_end|>"}
        (expected,), _ = render_jinja_template(
            [messages], tools, None, template, add_generation_prompt=True, **variables
        )
        given = {"messages": messages, "tools": tools, "add_generation_prompt": True}
        assert render(template, variables | given) == expected
        tokenizer = Tokenizer(model)
        assert RenderedChat(template, messages, tokenizer, variables, tools).ids() == tokenizer.encode(expected)


PICKY = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('first') }}{% endif %}"
    "({{ m.role }}:{% if m.reasoning_content and preserve_thinking %}[{{ m.reasoning_content }}]{% endif %}"
    "{{ m.content }}){% endfor %}(assistant:<think>\n"
)
PARTS = [{"type": "text", "text": "Order 12"}, {"type": "text", "text": "3 items"}]


@pytest.mark.parametrize(
    ("messages", "flags", "expected"),
    [
        ([("user", PARTS)], [], "(user:Order 12\n3 items)"),
        (
            [("user", PARTS)],
            [
                "--chat-template",
                "{% set c = messages[0].content %}{{ c if c is string else c | map(attribute='text') | join(' ') }}",
            ],
            "12 3",
        ),
        ([("system", "a"), ("developer", "b"), ("user", "c")], [], "(system:a\n\nb)(user:c)"),
        ([("user", "a"), ("assistant", "b"), ("system", "c"), ("user", "d")], [], "(assistant:b)(user:c\n\nd)"),
        ([("user", "a"), ("assistant", "hm</think>\nb"), ("user", "c")], [], "(assistant:[hm]b)"),
        ([("user", "a"), ("assistant", "hm</think>b"), ("user", "c")], ["--no-reasoning-preserve"], "(assistant:b)"),
        ([("user", "a"), ("assistant", "1. Mango\n2.")], [], "(user:a)(assistant:<think>\n</think>\n\n1. Mango\n2."),
    ],
)
def test_messages_are_fitted_to_the_template(run, model, messages, flags, expected):
    Path("m.json").write_text(json.dumps([{"role": role, "content": content} for role, content in messages]))
    reply = json.loads(run("--messages", "m.json", "--chat-template", PICKY, *flags, "--json", "-n", 0)[1])
    assert expected in b"".join(map(Tokenizer(model).piece, reply["prompt_tokens"])).decode()


def test_a_whole_request_is_obeyed_under_typed_flags(result, small_path, tmp_path):
    schema, line = (
        {"type": "array", "items": {"type": "integer"}, "minItems": 9},
        ("-m", small_path, "--backend", "cpu"),
    )
    request = {
        "model": "x",
        "messages": [{"role": "user", "content": "hi"}],
        "temperature": 2,
        "seed": 4,
        "max_tokens": 7,
    }
    request["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    (file := tmp_path / "request.json").write_text(json.dumps(request))
    flags = "-p", "hi", "--temp", 2, "-s", 4, "-n", 7, "-j", json.dumps(schema)
    for typed in ([], ["-s", 5, "-n", 12, "--temp", 3]):
        assert result(*line, "--messages", file, *typed)["tokens"] == result(*line, *flags, *typed)["tokens"]


def test_the_files_own_template_for_tools_is_used(run):
    override = "--override-kv", "tokenizer.chat_template.tool_use=str:{{ tools | length }}"
    assert len(json.loads(run("-p", "hi", "--tools", "tools.json", *override, "--json")[1])["prompt_tokens"]) == 1
    assert len(json.loads(run("-p", "hi", *override, "--json")[1])["prompt_tokens"]) > 9


def test_calls_that_cannot_be_read_get_a_note(run):
    assert "in a form that longdraft cannot read" in run("-p", "hi", "--tools", "tools.json")[2]


def test_a_stop_string_in_the_thought_does_not_end_the_run(run):
    assert run("-p", "hi", "-r", ".")[:2] == (0, "Looking")
