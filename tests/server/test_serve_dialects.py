"""Each dialect through its real SDK, on a model that recites a thought, an answer and two tool calls."""

import json

import anthropic
import openai
import pytest

from tests.support import tiny
from tests.support.servers import TEMPLATE, Server

LONG = [f"{word} " * 20 for word in ("one", "two", "three", "four", "five")]
FIRST = "<tool_call>\n<function=weather>\n<parameter=city>\n", *LONG, "\n</parameter>\n</function>\n", "</tool_call>"
SECOND = "\n<tool_call>\n<function=weather>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call> ".rstrip()
REPLY = "Hm. ", "Yes.", "</think>", "\n\nLooking", " now.\n", *FIRST, SECOND
ARGUMENTS = [{"city": "".join(LONG)}, {"days": 3}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
USER = [{"role": "user", "content": "Weather?"}]
CHAT = {
    "model": "any",
    "messages": USER,
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
}
RESPONSES = {
    "model": "any",
    "input": "Weather?",
    "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
}
MESSAGES = {"model": "any", "max_tokens": 99, "messages": USER, "tools": [{"name": "weather", "input_schema": SCHEMA}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny.reciting(tmp_path_factory.mktemp("dialects") / "m.gguf", REPLY, TEMPLATE)
    with Server("-m", model.path, "-c", 512, "-a", "tiny") as started:
        yield started


def prompt_of(server, path, **body):
    limit = "max_output_tokens" if "responses" in path else "max_tokens"
    ids = server.post(path, **body | {limit: 1, "return_token_ids": True})["prompt_token_ids"]
    return server.post("/detokenize", tokens=ids)["content"]


def test_chat_completions_stream_what_they_give_whole(server):
    whole = server.openai.chat.completions.create(**CHAT)
    chunks = list(server.openai.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True}))
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    for reply in (whole, state.get_final_completion()):
        (choice,) = reply.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm. Yes.", "Looking now.")
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == ARGUMENTS
        assert (choice.finish_reason, reply.usage.completion_tokens) == ("tool_calls", len(REPLY) + 1)
    calls = [call for chunk in chunks[:-1] for call in chunk.choices[0].delta.tool_calls or ()]
    firsts = [call for call in calls if call.id]
    assert [(call.index, call.type, call.function.name) for call in firsts] == [
        (i, "function", "weather") for i in (0, 1)
    ]
    assert calls[0] is firsts[0] and firsts[0].id != firsts[1].id and len(calls) > 6
    assert len({chunk.id for chunk in chunks}) == 1 and chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices == [] and chunks[-1].usage.prompt_tokens_details.cached_tokens > 9


def test_responses_stream_what_they_give_whole(server):
    with server.openai.responses.stream(**RESPONSES) as stream:
        events, streamed = list(stream), stream.get_final_response()
    for reply in (server.openai.responses.create(**RESPONSES), streamed):
        thought, _, *calls = reply.output
        assert (thought.content[0].text, reply.output_text, reply.status) == ("Hm. Yes.", "Looking now.", "completed")
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
        assert reply.usage.total_tokens == reply.usage.input_tokens + len(REPLY) + 1
    for name, expected in [("reasoning_text", "Hm. Yes."), ("output_text", "Looking now.")]:
        assert "".join(event.delta for event in events if event.type == f"response.{name}.delta") == expected
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == "".join(call.arguments for call in streamed.output[2:]) and len(deltas) > 4
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in streamed.output]
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_messages_stream_what_they_give_whole(server):
    with server.anthropic.messages.stream(**MESSAGES) as stream:
        streamed = stream.get_final_message()
    count = server.anthropic.messages.count_tokens(model="any", messages=USER, tools=MESSAGES["tools"]).input_tokens
    for reply in (server.anthropic.beta.messages.create(**MESSAGES), streamed):
        thought, text, *calls = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == ("Hm. Yes.", "Looking now.", "tool_use")
        assert [call.input for call in calls] == ARGUMENTS
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == count


def test_a_stop_string_counts_only_in_the_answer(server):
    choice = server.openai.chat.completions.create(**CHAT, stop=[".", "ing n"]).choices[0]
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
        "Hm. Yes.",
        "Look",
        "stop",
    )
    reply = server.anthropic.messages.create(**MESSAGES, stop_sequences=["."])
    assert (reply.content[1].text, reply.stop_reason, reply.stop_sequence) == ("Looking now", "stop_sequence", ".")


def test_a_call_that_is_cut_off_ends_with_length_and_can_be_sent_back(server):
    short, long = (server.openai.chat.completions.create(**CHAT, max_tokens=n).choices[0] for n in (6, 10))
    assert short.message.content.endswith("<parameter=city>\n") and not short.message.tool_calls
    assert long.finish_reason == "length" and long.message.tool_calls[0].function.arguments.startswith('{"city": "one')
    history = [*USER, long.message.model_dump(), {"role": "tool", "tool_call_id": "1", "content": "bad JSON"}]
    assert "<function=weather>" in prompt_of(server, "/v1/chat/completions", **CHAT | {"messages": history})
    cut = server.openai.responses.create(**RESPONSES, max_output_tokens=10)
    assert [each.status for each in (cut, *cut.output)] == ["incomplete", "completed", "completed", "incomplete"]
    with server.anthropic.messages.stream(**MESSAGES | {"max_tokens": 10}) as stream:
        streamed = stream.get_final_message()
    whole = server.anthropic.messages.create(**MESSAGES | {"max_tokens": 10})
    assert (streamed.stop_reason, streamed.content[2].input) == ("max_tokens", whole.content[2].input)


def test_a_long_call_that_turns_out_malformed_never_looks_whole(tmp_path):
    start = '<tool_call>{"name": "weather", "arguments": {"days": 3, "city": "'
    pieces = "</think>", start, *LONG, 'say "hi"', '"}}</tool_call>'
    with Server("-m", tiny.reciting(tmp_path / "m.gguf", pieces, TEMPLATE).path) as server:
        (call,) = server.openai.chat.completions.create(**CHAT).choices[0].message.tool_calls
        with pytest.raises(json.JSONDecodeError):
            json.loads(call.function.arguments)
        assert server.openai.responses.create(**RESPONSES).output[0].status == "incomplete"
        with pytest.raises(anthropic.InternalServerError, match="malformed tool call"):
            server.anthropic.messages.create(**MESSAGES)
        with pytest.raises(anthropic.APIStatusError, match="malformed tool call"):
            list(server.anthropic.messages.create(**MESSAGES, stream=True))


def test_an_odd_history_does_not_end_a_conversation(server):
    call = {"id": "1", "function": {"name": "weather", "arguments": "null"}}
    history = [
        *USER,
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No </think> tag."}], "tool_calls": [call]},
        {"role": "tool", "content": None},
        {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]},
    ]
    prompt = server.post("/apply-template", **CHAT | {"messages": history})["prompt"]
    assert "No </think> tag." in prompt and "reads only text" in prompt
    result = {"type": "tool_result", "content": [{"type": "image", "source": {}}]}
    turns = [*USER, {"role": "assistant", "content": [{"type": "server_tool_use"}]}, USER[0] | {"content": [result]}]
    prompt = prompt_of(server, "/v1/messages", messages=turns, system="x-anthropic-billing-header: 1;\nBe brief.")
    assert "Be brief." in prompt and "billing" not in prompt and "reads only text" in prompt


@pytest.mark.parametrize(
    "field", [{"include_stop_str_in_output": True}, {"samplers": ["top_k"]}, {"top_logprobs": 2}], ids=str
)
def test_a_known_field_that_is_not_implemented_is_refused(server, field):
    with pytest.raises(openai.BadRequestError, match="not supported"):
        server.openai.responses.create(**RESPONSES, extra_body=field)


def test_tool_choices(server):
    def calls(**fields):
        return server.openai.chat.completions.create(**CHAT, **fields, max_tokens=300).choices[0].message.tool_calls

    assert calls(tool_choice="none") is None and len(calls(parallel_tool_calls=False)) == 1
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        calls(tool_choice={"type": "function", "function": {"name": "other"}})


def test_the_parser_starts_where_the_template_has_left_off(server):
    message = server.openai.chat.completions.create(**CHAT, reasoning_effort="none", max_tokens=2).choices[0].message
    assert message.content == "Hm. Yes." and not hasattr(message, "reasoning_content")
    reply = server.anthropic.messages.create(**MESSAGES | {"max_tokens": 2}, thinking={"type": "disabled"})
    assert [block.type for block in reply.content] == ["text"]


def test_the_three_dialects_give_one_prompt_for_an_agents_history(server):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"days": 3}'}}
    chat = [
        {"role": "developer", "content": "Be brief."},
        *USER,
        {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "rain"}]},
        {"role": "system", "content": "Hurry."},
    ]
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "1"} | call["function"],
        {"type": "function_call_output", "call_id": "1", "output": "rain"},
        {"role": "developer", "content": "Hurry."},
    ]
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "Looking."}]
    turns = [
        *USER,
        {
            "role": "assistant",
            "content": [*blocks, {"type": "tool_use", "id": "1", "name": "weather", "input": {"days": 3}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "rain"}]},
        {"role": "system", "content": "Hurry."},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "Be brief.")]
    system[1]["cache_control"] = {"type": "ephemeral"}
    expected = prompt_of(server, "/v1/chat/completions", **CHAT | {"messages": chat})
    assert (
        "<think>\nHm.</think>\n\nLooking.<tool_call>" in expected
        and "rain<|im_end|><|im_start|>user\nHurry." in expected
    )
    assert server.post("/apply-template", **CHAT | {"messages": chat})["prompt"] == expected
    assert prompt_of(server, "/v1/responses", **RESPONSES | {"input": items, "instructions": "Be brief."}) == expected
    extras = {"system": system, "thinking": {"type": "adaptive"}, "context_management": {}, "output_config": {}}
    assert prompt_of(server, "/v1/messages?beta=true", **MESSAGES | {"messages": turns} | extras) == expected


def test_codexs_other_kinds_of_tool(server):
    tools = [
        {"type": "namespace", "name": "mcp", "tools": [{"type": "function", "name": "find", "parameters": {}}]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    assert "tools mcp__find patch<" in prompt_of(server, "/v1/responses", input="hi", tools=tools)
    forced = {"input": "hi", "tools": tools, "max_output_tokens": 300, "reasoning": {"effort": "none"}}
    reply = server.post(
        "/v1/responses", **forced | {"tools": tools[::2]}, tool_choice="required", parallel_tool_calls=False
    )
    assert [(item["type"], item["namespace"], item["name"]) for item in reply["output"]] == [
        ("function_call", "mcp", "find")
    ]
    assert "web_search" in reply["notes"][0]


def test_a_custom_tool_gets_its_one_text(tmp_path):
    pieces = (
        "</think>",
        "<tool_call>\n<function=patch>\n<parameter=input>\n",
        "*** a",
        "\n</parameter></function></tool_call>",
    )
    with Server("-m", tiny.reciting(tmp_path / "m.gguf", pieces, TEMPLATE).path) as server:
        with server.openai.responses.stream(
            model="any", input="hi", tools=[{"type": "custom", "name": "patch"}]
        ) as stream:
            (item,) = stream.get_final_response().output
        assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", "*** a")


@pytest.mark.parametrize(("length", "count"), [(600, r"6\d\d"), (30_000, r"300\d\d"), (3_000_000, "more than 262144")])
def test_an_overflow_is_worded_so_that_each_agent_compacts(server, length, count):
    messages = [{"role": "user", "content": "x" * length}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512 tokens") as refused:
        server.openai.chat.completions.create(model="any", messages=messages, stream=True)
    assert (refused.value.code, refused.value.body["n_ctx"]) == ("context_length_exceeded", 512)
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 511 maximum"):
        server.anthropic.messages.create(model="any", max_tokens=9, messages=messages)
    first, *_, last = server.events("/v1/responses", input=messages)
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_tokens_are_counted_beyond_the_context(server):
    assert (
        server.post("/v1/messages/count_tokens", messages=[{"role": "user", "content": "x" * 900}])["input_tokens"]
        > 900
    )


def test_the_routes_that_describe_and_tokenize(server):
    (model,) = server.openai.models.list().data
    assert (model.id, model.max_model_len, model.meta["n_ctx"]) == ("tiny", 512, 512)
    assert server.http.get("/health").json() == server.http.get("/v1/health").json() == {"status": "ok"}
    properties, slots = server.http.get("/props").json(), server.http.get("/slots").json()
    assert (
        properties["default_generation_settings"]["params"]["top_k"] == 40 and properties["chat_template"] == TEMPLATE
    )
    assert slots == [{"id": i, "n_ctx": 512, "is_processing": False} for i in range(properties["total_slots"])]
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    text = "é<|im_end|>"
    ids = server.post("/tokenize", content=text)["tokens"]
    assert ids == server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"] and ids[2:] == [2]
    assert server.post("/detokenize", tokens=ids) == {"content": text, "prompt": text}
    assert 2 not in server.post("/tokenize", content=text, parse_special=False)["tokens"]
    pieces = [token["piece"] for token in server.post("/tokenize", content=text, with_pieces=True)["tokens"]]
    assert pieces == [[0xC3], [0xA9], "<|im_end|>"]
    for path in ("/v1/embeddings", "/api/hello"):
        assert server.http.post(path, json={}).json()["error"]["type"] == "not_found_error"


def test_llama_servers_own_completion(server):
    body = {"prompt": ["a", 9, "b"], "stop": ["Look"], "n_probs": 2, "return_tokens": True}
    whole, (*parts, last) = server.post("/completion", **body), list(server.events("/completion", **body))
    assert whole["content"] == "".join(part["content"] for part in parts) == "Hm. Yes.</think>\n\n"
    assert whole["tokens"] == [token for part in parts for token in part["tokens"]]
    for reply in (whole, last):
        assert (reply["stop"], reply["stop_type"], reply["stopping_word"], reply["tokens_evaluated"]) == (
            True,
            "word",
            "Look",
            3,
        )
    assert [len(each["top_logprobs"]) for each in whole["completion_probabilities"]] == [2] * 4
    assert [reply["stop_type"] for reply in server.post("/completion", prompt=["a", "b"], n_predict=1)] == ["limit"] * 2
