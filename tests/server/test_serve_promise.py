"""A served reply equals `run`'s, whatever else happens in the server."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import jsonschema
import psutil
import pytest

from tests.support import fp8_models, lines, tiny
from tests.support.servers import NOISY, TEMPLATE, Server, hybrid, wait_until

CHAT = "/v1/chat/completions"
NOISY_FLAGS = "--temp", 4, "--top-k", 0, "--min-p", 0, "--ignore-eos"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hybrid(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(model):
    with Server("-m", model, "-c", 100_000, "-np", 4, "--sse-ping-interval", 0.05) as started:
        yield started


def user(text):
    return [{"role": "user", "content": text}]


def reply(server, messages, seed=1, count=30, **fields):
    return server.post(CHAT, messages=messages, seed=seed, max_tokens=count, return_token_ids=True, **NOISY | fields)


def ids_of(reply):
    return reply["choices"][0]["token_ids"]


def endless(server, seed=0):
    return server.events(CHAT, messages=user("on"), seed=seed, return_token_ids=True, **NOISY)


def test_every_route_gives_the_ids_of_run_while_others_are_served(server, model, result):
    alone = result("-m", model, "--backend", "cpu", "-p", "hi", "-s", 7, "-n", 40, *NOISY_FLAGS, "--logprobs", 2)
    common = {"seed": 7, "max_tokens": 40, "return_token_ids": True} | NOISY
    bodies = {
        CHAT: {"messages": user("hi"), "logprobs": True, "top_logprobs": 2},
        "/v1/completions": {"prompt": alone["prompt_tokens"]},
        "/v1/responses": {"input": "hi"},
        "/v1/messages": {"messages": user("hi")},
        "/completion": {"prompt": alone["prompt_tokens"]},
    }
    other = endless(server)
    list(islice(other, 5))
    with ThreadPoolExecutor(5) as pool:
        chat, text, *others, own = pool.map(lambda path: server.post(path, **common | bodies[path]), bodies)
    other.close()
    assert [ids_of(chat), ids_of(text), *(each["token_ids"] for each in others), own["tokens"]] == [alone["tokens"]] * 5
    assert text["choices"][0]["text"] == own["content"] == alone["raw_text"]
    assert chat["choices"][0]["message"]["reasoning_content"] == alone["reasoning"] and chat["seed"] == 7
    logprobs = chat["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in logprobs] == [entry["logprob"] for entry in alone["logprobs"]]
    chunks = [chunk["choices"][0] for chunk in server.events(CHAT, **common | bodies[CHAT])]
    assert [token for chunk in chunks for token in chunk.get("token_ids", [])] == alone["tokens"]
    assert [entry for chunk in chunks for entry in (chunk.get("logprobs") or {"content": []})["content"]] == logprobs


def test_samples_have_consecutive_seeds_and_a_request_with_no_seed_reports_its_own(server):
    three = reply(server, user("hi"), seed=5, n=3)
    assert [choice["token_ids"] for choice in three["choices"]] == [
        ids_of(reply(server, user("hi"), s)) for s in (5, 6, 7)
    ]
    first, second = (reply(server, user("hi"), seed=None) for _ in range(2))
    assert ids_of(first) == ids_of(reply(server, user("hi"), first["seed"])) != ids_of(second)


def test_an_echoed_prompt_has_the_logprobs_that_its_tokens_had_when_generated(server):
    start = list(range(5, 45))
    made = server.post("/v1/completions", prompt=start, max_tokens=50, logprobs=1, return_token_ids=True, **NOISY)
    body = {"prompt": [start + ids_of(made), start[:1]], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    long, short = (choice["logprobs"] for choice in server.post("/v1/completions", **body)["choices"])
    assert long["token_logprobs"][40:-1] == made["choices"][0]["logprobs"]["token_logprobs"]
    assert long["top_logprobs"][40:-1] == made["choices"][0]["logprobs"]["top_logprobs"]
    assert [(len(each["tokens"]), each["token_logprobs"][0]) for each in (long, short)] == [(91, None), (2, None)]
    assert None not in long["token_logprobs"][1:]
    chunks = [chunk["choices"][0] for chunk in server.events("/v1/completions", **body)]
    logprobs = [chunk["logprobs"] for chunk in chunks if chunk["index"] == 0 and chunk.get("logprobs")]
    assert {key: [x for each in logprobs for x in each[key]] for key in long} == long
    (only,) = server.openai.completions.create(model="any", prompt="abc", echo=True, logprobs=0, max_tokens=0).choices
    assert (only.text, only.logprobs.text_offset, only.finish_reason) == ("abc", [0, 1, 2], "length")


def test_an_agents_next_turn_reads_only_what_is_new_despite_side_requests(server):
    history = user(lines.TEXT * 3)
    for turn in range(3):
        answer = reply(
            server,
            history,
            chat_template_kwargs={"enable_thinking": False},
            grammar="root ::= [xyz]{200}",
            count=999,
            ignore_eos=False,
        )
        usage = answer["usage"]
        if turn:
            assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] < 30
        for side in range(6):
            reply(server, user(f"{turn}{side} title?"), count=3)
        history += [answer["choices"][0]["message"], *user("more")]


SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Tokyo", "Oslo", "Lima"]}, "note": {"type": "string", "maxLength": 9}},
    "required": ["city", "note"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "time")]


def test_drafts_and_other_requests_corrupt_no_call(model):
    def calls(server, seed):
        fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
        return reply(server, user("<function=weather>\n<parameter=city>\nTokyo"), seed, 400, ignore_eos=False, **fields)

    expected = None
    for method in (None, "mtp", "ngram"):
        config = json.dumps(
            {"method": method, "num_speculative_tokens": 3} | ({"prompt_lookup_max": 2} if method == "ngram" else {})
        )
        flags = [f"--speculative-config={config}"] if method else ["--spec-type", "none"]
        with (
            Server(model, "--max-num-seqs", 8, "--max-model-len", "1K", *flags) as server,
            ThreadPoolExecutor(8) as pool,
        ):
            alone, together = ([*each(lambda seed: calls(server, seed), range(16))] for each in (map, pool.map))
        expected = expected or list(map(ids_of, alone))
        for replies in (alone, together):
            assert list(map(ids_of, replies)) == expected
            for each in replies:
                (call,) = each["choices"][0]["message"]["tool_calls"]
                jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
            accepted, drafted = (
                sum(each["timings"][key] for each in replies) for key in ("draft_n_accepted", "draft_n")
            )
            assert 0 < accepted < drafted if method else not drafted


def test_an_fp8_hybrid_with_a_3_bit_cache_and_ngram_drafts_calls_tools_as_without_drafts(tmp_path):
    """This set-up garbled tool calls in vLLM. The prompt is four times as long as the cache's exact tail."""
    metadata, tensors = tiny.parts_of("qwen35moe")
    packed, _ = fp8_models.quantize_parts(tensors)
    path = tiny.write_gguf(tmp_path / "fp8.gguf", metadata | {"tokenizer.chat_template": TEMPLATE}, packed)
    question = user(f"{lines.TEXT * 2} <function=weather>\n<parameter=city>\nTokyo")
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}

    def replies(*flags):
        with (
            Server(path, "--kv-cache-dtype", "turboquant_3bit_nc", "-np", 4, *flags) as server,
            ThreadPoolExecutor(4) as pool,
        ):
            assert "-ctk turbo3 -ctv turbo3" in server.log
            return list(pool.map(lambda seed: reply(server, question, seed, 400, ignore_eos=False, **fields), range(8)))

    config = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2})
    plain, drafted = replies("--spec-type", "none", "--enforce-eager"), replies("--speculative-config", config)
    assert list(map(ids_of, drafted)) == list(map(ids_of, plain))
    for each in drafted:
        (call,) = each["choices"][0]["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
        assert each["usage"]["prompt_tokens"] > 4 * 128
    accepted, made = (sum(each["timings"][key] for each in drafted) for key in ("draft_n_accepted", "draft_n"))
    assert 0 < accepted < made


def test_a_named_tool_and_a_response_format_are_enforced(server):
    free = {"count": 400, "ignore_eos": False, "reasoning_effort": "none"}
    named = reply(
        server, user("hi"), tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}}, **free
    )
    assert [call["function"]["name"] for call in named["choices"][0]["message"]["tool_calls"]] == ["time"]
    shaped = reply(
        server, user("hi"), response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}, **free
    )
    jsonschema.validate(json.loads(shaped["choices"][0]["message"]["content"]), SCHEMA)


def raw_request(server, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    data = json.dumps(body).encode()
    connection.sendall(
        b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), len(data), data)
    )
    return connection


@pytest.mark.parametrize("streams", [True, False])
def test_a_disconnect_cancels_a_request_that_decodes_reads_or_waits(server, streams):
    server.wait_until_idle()
    before = server.metric("tokens_predicted_total"), server.log.count("cancelled")
    prompts = ["a", "b", "c", "x" * 90_000, "waits"]
    connections = []
    for text in prompts:
        connections.append(raw_request(server, {"messages": user(text), "stream": streams} | NOISY))
        wait_until(
            lambda: server.metric("requests_processing") + server.metric("requests_deferred") == len(connections)
        )
    wait_until(lambda: all(slot["is_processing"] for slot in server.http.get("/slots").json()))
    assert server.http.get("/health").status_code == 200 and server.metric("requests_deferred") == 1
    for connection in reversed(connections):
        connection.close()
    server.wait_until_idle()
    assert (
        server.metric("tokens_predicted_total") - before[0] < 50_000 and server.log.count("cancelled") == before[1] + 5
    )


def counted_during(server, action):
    """By how much each counter of /metrics grows."""
    names = "prompt_tokens", "prompt_tokens_cached", "prompt_seconds", "tokens_predicted", "tokens_predicted_seconds"
    names += "spec_decode_num_draft_tokens", "recoveries"
    server.wait_until_idle()
    before = [server.metric(f"{name}_total") for name in names]
    action()
    server.wait_until_idle()
    return {name: server.metric(f"{name}_total") - old for name, old in zip(names, before, strict=True)}


def test_the_metrics_grow_by_the_usage_of_a_reply(server):
    replies = []
    grown = counted_during(server, lambda: replies.extend(reply(server, user("count " * 99)) for _ in range(2)))
    prompt = sum(each["usage"]["prompt_tokens"] for each in replies)
    cached = sum(each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies)
    assert cached > 0 and (grown["prompt_tokens"], grown["prompt_tokens_cached"]) == (prompt - cached, cached)
    assert grown["tokens_predicted"] == 60


def test_the_metrics_count_the_time_drafts_and_recoveries_of_a_client_that_leaves(model):
    def leave_after_a_recovery():
        stream = endless(server)
        list(islice(stream, 20))
        server.worker.kill()
        wait_until(lambda: "takes over" in server.log)
        reached = server.http.get("/slots").json()[0]["n_decoded"] + 50
        wait_until(lambda: server.http.get("/slots").json()[0]["n_decoded"] > reached)
        stream.close()

    with Server("-m", model, "-c", 100_000, "--spec-type", "draft-mtp") as server:
        grown = counted_during(server, leave_after_a_recovery)
    assert grown["recoveries"] == 1 and grown["tokens_predicted"] > 50
    assert grown["prompt_seconds"] > 0 and grown["tokens_predicted_seconds"] > 0
    assert grown["spec_decode_num_draft_tokens"] > 0


def test_the_metrics_count_the_part_of_a_prompt_that_was_read_before_a_disconnect(server):
    def leave_during_prefill():
        with raw_request(server, {"messages": user("z" * 90_000)}):
            wait_until(lambda: server.metric("kv_cache_usage_ratio") > 0)
            reply(server, user("b"), count=60)  # its steps also read chunks of the long prompt

    grown = counted_during(server, leave_during_prefill)
    # The short prompt alone is far below 200 tokens.
    assert 200 < grown["prompt_tokens"] < 90_000 and grown["tokens_predicted"] == 60


def test_a_short_prompt_passes_a_long_one_whose_stream_gets_pings(server):
    long = server.events("/v1/messages", messages=user("y" * 90_000), max_tokens=1)
    assert [event["type"] for event in islice(long, 3)] == ["message_start", "ping", "ping"]
    assert len(ids_of(reply(server, user("short"), count=5))) == 5
    assert server.http.get("/slots").json()[0]["n_decoded"] == 0
    long.close()
    server.wait_until_idle()


def test_a_reader_that_never_reads_stalls_nobody(server):
    body = {"messages": user("a"), "stream": True, "logprobs": True, "top_logprobs": 100} | NOISY
    with raw_request(server, body):
        wait_until(lambda: server.http.get("/slots").json()[0].get("n_decoded", 0) > 2000)  # 16 MB of events
        assert len(ids_of(reply(server, user("b")))) == 30
    server.wait_until_idle()


def test_open_streams_go_on_with_the_same_text_when_the_worker_dies(server):
    streams = [endless(server, seed) for seed in range(3)]
    chunks = [list(islice(stream, 20)) for stream in streams]
    first = server.worker
    first.kill()
    reached = max(slot.get("n_decoded", 0) for slot in server.http.get("/slots").json()) + 200
    for seed, stream in enumerate(streams):
        ids = [token for chunk in chunks[seed] for token in chunk["choices"][0].get("token_ids", [])]
        while len(ids) < reached:
            ids += next(stream)["choices"][0].get("token_ids", [])
        stream.close()
        assert ids == ids_of(reply(server, user("on"), seed, len(ids)))
    assert server.worker != first and "takes over 3 requests" in server.log


def memory_of(server):
    return sum(process.memory_info().rss for process in (psutil.Process(server.process.pid), server.worker))


@pytest.mark.parametrize("tokens", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["deepseek4"], indirect=True)
def test_deepseek_with_dspark_soaks_on_four_slots_and_a_split(family, tokens):
    def client(number):
        return server.post(
            "/v1/completions",
            prompt=f"{number} go",
            seed=number,
            max_tokens=tokens // 20,
            return_token_ids=True,
            **NOISY,
        )

    flags = *family[0], *family[1], "-np", 4, "-dev", "CPU,CPU,CPU", "-c", tokens // 16, "-cram", 0
    with Server(*flags) as server, ThreadPoolExecutor(4) as pool:
        replies, memory = [], []
        for first in range(0, 20, 4):
            replies += pool.map(client, range(first, first + 4))
            memory.append(memory_of(server))
        assert ids_of(client(19)) == ids_of(replies[19]) and "takes over" not in server.log
        server.wait_until_idle()
    assert sum(each["usage"]["completion_tokens"] for each in replies) == tokens
    assert sum(each["timings"]["draft_n_accepted"] for each in replies) > 0 and memory[-1] < 1.02 * memory[1], memory
