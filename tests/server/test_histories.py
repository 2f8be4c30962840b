"""Any history that an API allows is served with any template, and nothing of it is lost."""

import os
import random
from pathlib import Path

import pytest

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat.prompter import Prompter
from longdraft.runtime.models.model import Model
from longdraft.runtime.options import GenerateOptions
from longdraft.runtime.requests.builder import RequestBuilder
from longdraft.server import anthropic_input, responses_input
from longdraft.server.served import ServedModel
from tests.support.histories import DIALECTS, fault_in, random_history
from tests.support.servers import TEMPLATE

_TOOLS = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
_CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
)


def looping(body, before=""):
    return f"{_TOOLS}{before}{{% for m in messages %}}<{{{{ m.role }}}}>{body}{{% endfor %}}<assistant>"


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


_TAKES_TURNS = (
    "{% if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    + refusing("(m.role == 'user') != (count.turns % 2 == 0)")
    + "{% set count.turns = count.turns + 1 %}{% endif %}"
    + refusing("m.role == 'system' and not loop.first")
)
_COUNT = "{% set count = namespace(turns=0) %}"
# Each has the demands of a published template.
OWN = {
    "takes anything": TEMPLATE,
    "takes turns, and no empty reply": looping(
        _TAKES_TURNS
        + refusing("m.role == 'assistant' and not m.content and not m.tool_calls")
        + "{{ m.content }}"
        + _CALLS,
        _COUNT,
    ),
    "takes turns, and drops text beside calls": looping(
        _TAKES_TURNS + "{{ '' if m.tool_calls else m.content }}" + _CALLS, _COUNT
    ),
    "has one call in a message, and needs descriptions": looping(
        refusing("(m.tool_calls or []) | length > 1") + "{{ m.content }}" + _CALLS,
        "{% for t in tools or [] %}{{ t.function.description + '' }}{% endfor %}",
    ),
    "needs a user, and has three efforts": looping(
        "{{ m.content }}" + _CALLS,
        refusing("'user' not in messages | map(attribute='role')")
        + refusing("reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh')")
        + "{{ reasoning_effort }}",
    ),
    "needs a thought in every reply": looping(
        refusing("m.role == 'assistant' and m.reasoning_content is not string") + "{{ m.content }}" + _CALLS
    ),
    "drops calls": looping("{{ m.content }}"),
    "has only the user and the assistant, in turn": looping(
        refusing("m.role != ['user', 'assistant'][loop.index0 % 2]") + "{{ m.content }}"
    ),
}
# These fail on any conversation with tools, or on any at all.
UNUSABLE = {
    "fireworks-ai-llama-3-firefunction-v2": "it needs a variable named functions",
    "llama-cpp-deepseek-r1": "it needs llama.cpp's own Jinja, whose filters give lists",
    "MiroThinker": "a macro reads a variable of its caller, which Jinja does not allow",
    "google-translategemma-4b-it": "it takes only a text with two language codes",
}
# The server refuses tools with these, since they have no place for tools or their calls cannot be parsed.
WITHOUT_TOOLS = (
    *(
        "Apertus",
        "Cohere",
        "GigaChat3",
        "HuggingFaceTB-SmolLM3",
        "deepseek-ai-DeepSeek-R1",
        "deepseek-ai-DeepSeek-V3.1",
    ),
    *("google-gemma-2", "ibm-granite-granite-3.3", "llama-cpp-rwkv", "meetkai-functionary", "microsoft-Phi-3.5"),
    *("IFM-K2-Horizon", "Kimi-K3", "MiniMax-M1", "MiniMax-M3", "openbmb-MiniCPM5", "tencent-Hy3"),
    *("Qwen3-ASR", "thinkingmachines-Inkling", "upstage-Solar-Open"),
    *("drops calls", "has only the user"),
)
# Its model was trained on this order, so it is left as it is. Only the order of the assistant's texts is not checked.
SHOWS_TEXT_AFTER_RESULTS = "google-gemma-4-31B-it"


def templates():
    """TEST_TEMPLATES may name a folder of real ones, such as llama.cpp's models/templates."""
    real = sorted(Path(os.environ.get("TEST_TEMPLATES", "no folder")).glob("*.jinja"))
    for_text = [path for path in real if not path.stem.endswith("-tts")]  # The others are for speech or music.
    sources = OWN | {path.stem: path.read_text() for path in for_text if path.stem not in UNUSABLE}
    return [pytest.param(source, id=name) for name, source in sources.items()]


def served_with(template, file):
    tokenizer = Tokenizer(file)
    builder = RequestBuilder(Model.read(file), tokenizer, Prompter.of(file, tokenizer, template), 1 << 16, print)
    return ServedModel(["model"], builder, GenerateOptions(), [])


def as_chat(dialect, body):
    translations = {"responses": responses_input.Translation, "messages": anthropic_input.Translation}
    return translations[dialect](body).chat if dialect in translations else body


@pytest.mark.parametrize("template", templates())
def test_every_text_and_call_of_a_random_history_is_in_the_prompt_in_order(template, small, request):
    served, rng = served_with(template, small), random.Random(0)
    moves_text = request.node.callspec.id == SHOWS_TEXT_AFTER_RESULTS
    for _ in range(60):
        events, is_bare = random_history(rng), rng.random() < 0.2
        has_tools = not request.node.callspec.id.startswith(WITHOUT_TOOLS) and rng.random() < 0.85
        for dialect, write in DIALECTS.items():
            body = as_chat(dialect, write(events, is_bare) | ({} if has_tools else {"tools": []}))
            try:
                served.chat_task(body)
                fault = fault_in(served.rendered(body).text, events, moves_text)
            except BadInput as error:
                fault = str(error)
            shape = [f"{x.role}{'+text' * bool(x.text)}{'+call' * len(x.calls)}" for x in events]
            assert not fault, f"{dialect}, tools {has_tools}, bare {is_bare}: {fault} in {shape}"


@pytest.mark.parametrize("name", OWN)
def test_a_longer_history_keeps_the_prompt_of_a_shorter_one(name, small):
    served, rng, compared = served_with(OWN[name], small), random.Random(1), 0
    for _ in range(60):
        events = random_history(rng)
        whole = served.rendered(DIALECTS["chat"](events, False)).text
        for length in range(1, len(events)):
            is_a_request = events[length - 1].role in ("user", "tool") and events[length].role == "assistant"
            if is_a_request and any(event.role == "user" for event in events[:length]):
                earlier, word = served.rendered(DIALECTS["chat"](events[:length], False)).text, events[length - 1].text
                assert whole.startswith(earlier[: earlier.index(word)])
                compared += 1
    assert compared > 30


def notes_of(template, file, **body):
    return served_with(template, file).chat_task({"messages": [{"role": "user", "content": "Hi"}]} | body).notes


def test_a_note_says_what_was_fitted_and_a_tidy_history_gets_none(small):
    template, user = OWN["takes turns, and no empty reply"], {"role": "user", "content": "Hi"}
    assert notes_of(template, small, messages=[user, {"role": "assistant", "content": "Yes?"}, user]) == []
    (note,) = notes_of(template, small, messages=[user, user])
    assert "consecutive messages of the user are joined" in note


@pytest.mark.parametrize(
    ("asked", "used"), [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(asked, used, small):
    template = OWN["needs a user, and has three efforts"]
    body = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": asked}
    assert served_with(template, small).rendered(body).text.startswith(used)
    assert bool(notes_of(template, small, reasoning_effort=asked)) == (asked != used)


def test_anthropics_newer_blocks_give_their_text_and_their_tools(small):
    definition = {"type": "tool_definition", "definition": {"name": "late", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": definition},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "gone"}},
    ]
    found = {"type": "search_result", "title": "one", "source": "two", "content": [{"type": "text", "text": "three"}]}
    document = {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "four"}]}}
    work = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [{"title": "found", "encrypted_x": "gone"}]},
        {"type": "fallback"},
        {"type": "mcp_tool_use", "id": "b", "name": "ask", "input": {"what": "five"}},
        {"type": "mcp_tool_result", "tool_use_id": "b", "content": "six"},
        {"type": "text", "text": "seven"},
    ]
    roles = ("user", [found, document]), ("assistant", work), ("system", changes), ("user", "eight")
    body = {"messages": [{"role": role, "content": content} for role, content in roles]}
    translation = anthropic_input.Translation(body | {"tools": [{"name": "gone", "input_schema": {}}]})
    prompt = served_with(TEMPLATE, small).rendered(translation.chat).text
    places = [
        prompt.index(word) for word in ["late", "one", "two", "three", "four", "found", "five", "six", "seven", "eight"]
    ]
    assert places == sorted(places) and "gone" not in prompt
    assert translation.notes == ['a content block of type "fallback" is left out of the prompt']


def test_openais_newer_items_give_their_text_and_their_tools(small):
    tool, update = {"type": "function", "name": "late"}, {"remove": [{"type": "function", "name": "gone"}]}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [tool]},
        {"role": "user", "content": "one"},
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["two"]}},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "three"}]},
        {"type": "mcp_call", "id": "b", "name": "ask", "arguments": '{"what": "four"}', "output": "five"},
        {"type": "file_search_call", "id": "c", "queries": ["six"], "results": [{"text": "seven"}]},
        {"type": "compaction", "encrypted_content": "x"},
        {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": update},
    ]
    translation = responses_input.Translation({"input": items, "tools": [{"type": "function", "name": "gone"}]})
    prompt = served_with(TEMPLATE, small).rendered(translation.chat).text
    places = [prompt.index(word) for word in ["late", "one", "two", "three", "four", "five", "six", "seven"]]
    assert places == sorted(places) and "gone" not in prompt and translation.chat["reasoning_effort"] == "low"
    assert translation.notes == ['an item of type "compaction" is left out of the prompt']


def calling(*ids, arguments=None):
    functions = [{"name": "read", "arguments": arguments or f'{{"path": "CALL{x}"}}'} for x in ids]
    calls = [{"id": x, "type": "function", "function": function} for x, function in zip(ids, functions, strict=True)]
    return {"role": "assistant", "tool_calls": calls}


def answering(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"RESULT{call_id}"}


@pytest.mark.parametrize("template", templates())
@pytest.mark.parametrize(
    ("turns", "results"),
    [
        ([calling("a", "b"), answering("b"), answering("a")], ["RESULTa", "RESULTb"]),
        ([calling("a"), calling("b"), answering("a"), answering("b")], ["CALLa", "RESULTa", "CALLb", "RESULTb"]),
        ([calling("a", "b"), answering("b")], ["interrupted", "RESULTb"]),
        ([calling("a"), answering("z"), answering("a")], ["RESULTa", "RESULTz"]),
        ([calling("a"), answering("z")], ["CALLa", "RESULTz"]),
    ],
    ids=["swapped", "two messages", "one missing", "one too many", "another id"],
)
def test_results_stand_in_the_order_of_their_calls(template, turns, results, small):
    parameters = {"type": "object", "properties": {"path": {"type": ["string", "null"], "description": "A file."}}}
    tools = [{"name": "read", "description": "Reads.", "parameters": parameters}] * ("tools" in template)
    body = {"messages": [{"role": "user", "content": "Hi"}, *turns], "tools": tools}
    prompt = served_with(template, small).rendered(body).text
    assert (places := list(map(prompt.index, results))) == sorted(places)


@pytest.mark.parametrize(
    "message",
    [
        *(
            calling("a", arguments=x)
            for x in ("ls KEPT", '["KEPT"]', '{"x": "\\ud83d", "y": "KEPT', '{"x":"KEPT","x":1}')
        ),
        {"role": "assistant", "content": "", "refusal": "KEPT"},
        {"role": "assistant", "reasoning_content": "KEPT", "content": "<think>So.</think>Yes."},
    ],
)
def test_no_text_of_an_odd_reply_is_lost(message, small):
    served, user = served_with(TEMPLATE, small), {"role": "user", "content": "Hi"}
    body = {"messages": [user, message, user]}
    assert "KEPT" in served.rendered(body).text
    assert bool(served.chat_task(body).notes) == ("tool_calls" in message)


def test_several_last_replies_are_continued_as_one(small):
    messages = [{"role": role, "content": x} for role, x in (("user", "Hi"), ("assistant", "A"), ("assistant", "B"))]
    assert served_with(OWN["drops calls"], small).rendered({"messages": messages}).text.endswith("Hi<assistant>A\n\nB")
