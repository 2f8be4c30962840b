"""One request gives one reply, whether it comes through `run`, `batch`, a route of the server or the Python API."""

import asyncio
import json
import random
from collections import Counter

import pytest

from longdraft import LLM, AsyncLLM
from tests.support import tiny
from tests.support.lines import batch_file, records
from tests.support.servers import TEMPLATE, Server

CALL = (
    "<tool_call>",
    "\n<function=weather>\n<parameter=city>\n",
    "Oslo",
    "\n</parameter>\n</function>\n",
    "</tool_call>",
)
REPLY = "Hm. ", "Yes, look.", "</think>", "\n\nI look", " now, yes.\n", *CALL
STOPS = "look", ".", "Hm", "k no", "Oslo", "</think>", ", "  # in the thought, the answer or the call, and across tokens
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}}
SCHEMAS = {"enum": ["look. now", "a, b"]}, {"type": "object", "properties": {"a": {"type": "boolean"}}}
PROMPT = "Weather?"
MESSAGES = [{"role": "user", "content": PROMPT}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It recites at temperature 0. At 10 it strays now and then, and starts again."""
    return tiny.reciting(tmp_path_factory.mktemp("front-ends") / "m.gguf", REPLY, TEMPLATE).path


@pytest.fixture(scope="module")
def server(model):
    with Server("-m", model, "-c", 512) as started:
        yield started


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, backend="cpu", context=512) as loaded:
        yield loaded


def random_settings(rng):
    settings = {"seed": rng.randrange(1000), "temperature": rng.choice([0, 10]), "top_k": 0, "min_p": 0, "top_p": 1}
    settings["max_tokens"] = rng.choice([4, 20, 30, 30])
    if rng.random() < 0.6:
        settings["stop"] = rng.sample(STOPS, rng.randint(1, 2))
    if rng.random() < 0.3:
        settings["reasoning_budget"] = rng.randrange(3)
    return settings


def random_chat_fields(rng):
    tool = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
    return random_settings(rng) | rng.choice([{}, {"tools": [tool]}, {"json_schema": rng.choice(SCHEMAS)}])


def flags_for(fields, folder):
    names = {"seed": "-s", "temperature": "--temp", "max_tokens": "-n", "json_schema": "-j"}
    flags = [word for stop in fields.get("stop", ()) for word in ("-r", stop)]
    for name, value in fields.items():
        if name == "tools":
            (folder / "tools.json").write_text(json.dumps(value))
            flags += "--tools", folder / "tools.json"
        elif name != "stop":
            flags += names.get(name, f"--{name.replace('_', '-')}"), json.dumps(value)
    return flags


# Each of these returns the thought, the answer and the calls of one format.


def parts_of_json(reply):
    return reply["reasoning"], reply["text"], [(call["name"], call["arguments"]) for call in reply["tool_calls"]]


def parts_of_chat(reply):
    message = reply["choices"][0]["message"]
    calls = [(x["function"]["name"], json.loads(x["function"]["arguments"])) for x in message.get("tool_calls") or ()]
    return message.get("reasoning_content") or "", message["content"] or "", calls


def parts_of_response(reply):
    def text(kind):
        return "".join(part["text"] for item in reply["output"] if item["type"] == kind for part in item["content"])

    calls = [(x["name"], json.loads(x["arguments"])) for x in reply["output"] if x["type"] == "function_call"]
    return text("reasoning"), text("message"), calls


def parts_of_message(reply):
    thought, answer = ("".join(block.get(kind, "") for block in reply["content"]) for kind in ("thinking", "text"))
    return thought, answer, [(x["name"], x["input"]) for x in reply["content"] if x["type"] == "tool_use"]


def parts_of_chunks(chunks):
    calls = [(chunk.tool_call["name"], chunk.tool_call["arguments"]) for chunk in chunks if chunk.tool_call]
    return "".join(chunk.reasoning for chunk in chunks), "".join(chunk.text for chunk in chunks), calls


def served_chats(server, fields):
    """The tokens and the parts from each route that takes messages."""
    fields = fields | {"return_token_ids": True, "model": "any"}
    functions = [tool["function"] for tool in fields.get("tools", ())]
    chat = server.post("/v1/chat/completions", **fields, messages=MESSAGES)
    flat = [{"type": "function"} | each for each in functions]
    response = server.post("/v1/responses", **fields | {"tools": flat}, input=PROMPT)
    anthropic = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    message = server.post("/v1/messages", **fields | {"tools": anthropic}, messages=MESSAGES)
    return {
        "chat completions": (chat["choices"][0]["token_ids"], parts_of_chat(chat)),
        "responses": (response["token_ids"], parts_of_response(response)),
        "messages": (message["token_ids"], parts_of_message(message)),
    }


def batch_results(longdraft, model, folder, lines):
    folder.mkdir()
    source, out = batch_file(folder / "in.jsonl", *lines), folder / "out.jsonl"
    code, _, err = longdraft("batch", source, "-o", out, "-m", model, "--backend", "cpu")
    assert code == 0, err
    return records(out)


async def async_replies(model, requests):
    async with AsyncLLM(model, backend="cpu", context=512) as llm:
        return await asyncio.gather(*(llm.generate(MESSAGES, **fields) for fields in requests))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
def test_random_chat_requests_give_the_same_reply_everywhere(seed, model, server, llm, longdraft, result, tmp_path):
    rng, seen = random.Random(seed), Counter()
    requests = [random_chat_fields(rng) for _ in range(40)]
    lines = [{"id": index, "prompt": PROMPT} | fields for index, fields in enumerate(requests)]
    bodies = [
        {"custom_id": str(index), "url": "/v1/chat/completions", "body": fields | {"messages": MESSAGES}}
        for index, fields in enumerate(requests)
    ]
    batched = batch_results(longdraft, model, tmp_path / "lines", lines)
    batched_bodies = batch_results(longdraft, model, tmp_path / "bodies", bodies)
    many = llm.generate_many({"prompt": PROMPT} | fields for fields in requests)
    awaited = asyncio.run(async_replies(model, requests))
    for index, fields in enumerate(requests):
        run = result("run", "-m", model, "--backend", "cpu", "-p", PROMPT, *flags_for(fields, tmp_path))
        tokens, parts = run["tokens"], parts_of_json(run)
        chunks = list(llm.stream(PROMPT, **fields))
        for reply in batched[index], *map(vars, (many[index], awaited[index], chunks[-1].reply)):
            assert (reply["tokens"], parts_of_json(reply)) == (tokens, parts), fields
            assert (reply["stop_reason"], reply["raw_text"]) == (run["stop_reason"], run["raw_text"]), fields
        assert parts_of_chunks(chunks) == parts, fields
        assert parts_of_chat(batched_bodies[index]["response"]["body"]) == parts, fields
        if run["tool_call_errors"]:  # The server has its own rules for a bad call, which it may have begun to send.
            served = server.post("/v1/chat/completions", **fields, messages=MESSAGES, return_token_ids=True)
            assert served["choices"][0]["token_ids"] == tokens, fields
        else:
            for route, served in served_chats(server, fields).items():
                assert served == (tokens, parts), (route, fields)
        seen["stop in a thought"] += any(stop in run["reasoning"] for stop in fields.get("stop", ()))
        seen["stop in an answer"] += run["stop_reason"] == "stop"
        seen["call"] += bool(run["tool_calls"])
        seen["valid JSON"] += run.get("valid", False)
        seen["spent budget"] += fields.get("reasoning_budget") == 1 and "Yes" not in run["reasoning"]
    assert all(seen.values()), seen


def test_random_raw_requests_give_the_same_reply_everywhere(model, server, llm, longdraft, result, tmp_path):
    rng, reasons = random.Random(0), set()
    requests = [random_settings(rng) for _ in range(15)]
    bodies = [
        {"custom_id": str(index), "url": "/v1/completions", "body": fields | {"prompt": PROMPT}}
        for index, fields in enumerate(requests)
    ]
    for fields, batched in zip(requests, batch_results(longdraft, model, tmp_path / "bodies", bodies), strict=True):
        run = result("run", "-m", model, "--backend", "cpu", "-no-cnv", "-p", PROMPT, *flags_for(fields, tmp_path))
        reply = llm.generate(PROMPT, raw=True, **fields)
        (choice,) = server.post("/v1/completions", prompt=PROMPT, return_token_ids=True, **fields)["choices"]
        completion = server.post("/completion", prompt=PROMPT, return_tokens=True, **fields)
        assert run["tokens"] == reply.tokens == choice["token_ids"] == completion["tokens"], fields
        assert run["text"] == reply.text == choice["text"] == completion["content"], fields
        assert batched["response"]["body"]["choices"][0]["text"] == run["text"], fields
        reasons.add(run["stop_reason"])
    assert {"stop", "eos"} <= reasons


def test_a_stop_string_ends_the_answer_and_never_the_thought(llm):
    reply = llm.generate(PROMPT, temperature=0, stop="look")
    assert (reply.reasoning, reply.text, reply.stop_reason) == ("Hm. Yes, look.", "I ", "stop")


def test_a_flag_that_is_typed_with_its_default_value_wins_over_a_request_file(model, result, tmp_path):
    (body := tmp_path / "body.json").write_text(json.dumps({"messages": MESSAGES, "max_tokens": 3, "temperature": 0}))
    line = "run", "-m", model, "--backend", "cpu", "--messages", body
    assert len(result(*line)["tokens"]) == 3
    assert result(*line, "-n", -1)["stop_reason"] == "eos"
