"""Who may call, what is refused, and how the server starts and ends."""

import copy
import json
import random
import signal
import socket
from contextlib import ExitStack
from itertools import islice

import httpx
import numpy as np
import pytest

from longdraft.server import routes
from tests.support import tiny
from tests.support.servers import NOISY, Server, hybrid

KEY, SECRET = "k3y-0f-the-server", "a-private-prompt"
USER = [{"role": "user", "content": SECRET}]
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "-c", 8192, "-np", 2, "--max-queue", 2, "--cors-origins", "https://ui.example", "--allowed-hosts", "box"
    with Server("-m", hybrid(tmp_path_factory.mktemp("safety")), *flags, key=KEY) as started:
        yield started


def test_the_key_guards_every_route_but_health(server):
    paths = [
        *routes._GENERATING,
        *routes._COMPUTING,
        "/v1/models",
        "/props",
        "/slots",
        "/metrics",
        "/invocations",
        "/health/",
    ]
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for headers in ({}, {"authorization": f"Bearer {KEY}x"}, {"x-api-key": ""}, {"x-api-key": b"\xff"}):
            codes = {
                stranger.request(method, path, headers=headers).status_code
                for path in paths
                for method in ("GET", "POST")
            }
            assert codes == {401}
        assert stranger.get("/health").status_code == 200
        assert stranger.get("/props", headers={"authorization": f"Bearer {KEY}"}).status_code == 200
        assert stranger.post("/v1/messages").json()["type"] == "error"


def test_a_foreign_host_or_origin_is_refused(server):
    def status(**headers):
        return server.http.post(
            "/tokenize", content=b"{}", headers={"content-type": "text/plain"} | headers
        ).status_code

    assert {status(host=host) for host in ("localhost", "127.0.0.1:9", "[::1]:80", "BOX")} == {200}
    assert {status(host=host) for host in ("evil.example", "localhost.evil.example", "127.0.0.1@evil", "")} == {403}
    assert {status(origin=origin) for origin in ("https://evil.example", "null", "http://localhost:1")} == {403}
    assert status(**{"sec-fetch-site": "cross-site"}) == 403
    assert status(origin="https://ui.example") == status(origin=server.url) == 200
    asking = {"origin": "https://ui.example", "access-control-request-method": "POST"}
    preflight = httpx.options(f"{server.url}{CHAT}", headers=asking, trust_env=False)
    assert preflight.headers["access-control-allow-origin"] == "https://ui.example"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b" " * (17 << 20), 413, "16 MiB"),
        (b"[" * 100_000, 400, "nested more than 100"),
        (b"\xff", 400, "not valid JSON"),
        ({"n": 129}, 400, "from 1 to 128"),
        ({"n": 5}, 400, "takes 4 at a time"),
        ({"stop": ["a"] * 300}, 400, "at most 256"),
        ({"json_schema": {"description": "x" * 300_000}}, 400, "limit of 262,144"),
        ({"json_schema": {"$ref": "http://127.0.0.1:1/schema.json"}}, 400, "cannot be used"),
        ({"mirostat": 2}, 400, "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused(server, body, status, words):
    response = server.http.post(
        CHAT, content=body if isinstance(body, bytes) else json.dumps({"messages": USER} | body)
    )
    assert response.status_code == status and words in response.json()["error"]["message"]


def test_a_full_queue_is_refused_and_then_drains(server):
    streams = [server.events(CHAT, messages=USER, n=2, **NOISY) for _ in range(2)]
    for stream in streams:
        next(stream)
    assert server.http.post(CHAT, json={"messages": USER}).status_code == 429
    for stream in streams:
        stream.close()
    server.wait_until_idle()
    assert server.post(CHAT, messages=USER, max_tokens=1)["choices"]


SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 3}, "b": {"$ref": "#/$defs/b"}}}
SCHEMA |= {"required": ["a"], "$defs": {"b": {"anyOf": [{"enum": [1]}, {"type": "array", "items": {"pattern": "a"}}]}}}
CALL = {"name": "f", "arguments": '{"a": "x"}'}
SAMPLING = {"seed": 1, "temperature": 1, "top_k": 5, "top_p": 1, "stream": False, "logit_bias": {"5": 1}, "stop": ["x"]}
SAMPLING |= {"dry_multiplier": 1, "dry_sequence_breakers": ["a"], "repeat_last_n": 9, "presence_penalty": 1}
GOOD_BODIES = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": SECRET}]},
            {"role": "assistant", "content": "", "reasoning": "r", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "c"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": False},
        "stream_options": {"include_usage": True},
        "reasoning_format": "none",
        "logprobs": True,
        "top_logprobs": 1,
        "n": 2,
    },
    "/v1/completions": {"prompt": [[5, 6], SECRET], "echo": True, "logprobs": 1, "model": "m"},
    "/completion": {"prompt": [SECRET, 5], "n_probs": 1, "grammar": 'root ::= "a"+', "return_tokens": True},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": SECRET},
            {"type": "reasoning", "summary": [{"text": "r"}]},
            {"type": "function_call", "call_id": "1", "namespace": "n"} | CALL,
            {"type": "function_call_output", "call_id": "1", "output": "c"},
            {"role": "assistant", "content": [{"text": "so"}]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
        ],
        "tool_choice": "required",
        "reasoning": {"effort": "none"},
        "text": {"format": {"type": "text"}},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": SECRET}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/v1/messages/count_tokens": {"messages": USER},
    "/tokenize": {"content": SECRET, "with_pieces": True, "parse_special": False},
    "/detokenize": {"tokens": [5, 6]},
    "/apply-template": {"messages": USER},
}
STRANGE = [None, True, False, 0, -1, 2.5, 10**30, -(10**400), 1e308, "", "\0", "é" * 50, "-inf", "#", "(", "object"]
STRANGE += [[], {}, [None], [[]], [{}], [-1], {"": {}}, {"type": []}, {"type": "text"}, {"$ref": "#"}, {"enum": []}]


def damaged(body, rng):
    body = json.loads(json.dumps(body))
    for _ in range(rng.randint(1, 2)):
        places, waiting = [], [body]
        while waiting:
            holder = waiting.pop()
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            places += [(holder, key) for key in keys]
            waiting += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
        if not places:
            break
        holder, key = rng.choice(places)
        if rng.random() < 0.15:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(STRANGE))
    return body


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", GOOD_BODIES)
def test_no_damaged_body_gives_a_500_or_costs_a_reload(server, path, count):
    rng, worker, codes = random.Random(path), server.worker, set()
    good = GOOD_BODIES[path] | (SAMPLING if path in routes._GENERATING else {})
    assert server.http.post(path, json=good | {"max_tokens": 3}).status_code == 200
    for _ in range(count):
        body = damaged(good, rng) | {"max_tokens": 3}
        response = server.http.post(path, json=body)
        assert response.status_code < 500 and "server_error" not in response.text, (body, response.text)
        codes.add(response.status_code)
    assert codes == {200, 400} and server.worker == worker
    assert KEY not in server.log and SECRET not in server.log and "Traceback" not in server.log


def test_sigterm_ends_open_streams_with_an_error_and_leaves_no_process(small_path):
    with Server("-m", small_path, "-c", 500_000) as server:
        stream, worker = server.events(CHAT, messages=USER, **NOISY), server.worker
        list(islice(stream, 9))
        server.process.send_signal(signal.SIGTERM)
        *_, last = stream
        assert last["error"]["type"] == "unavailable_error"
        assert server.process.wait(5) == 0 and not worker.is_running() and "Traceback" not in server.log


def test_health_says_503_while_the_model_loads_and_sigterm_ends_that_too(small_path):
    never_loads = "import time, longdraft.runtime.worker.executor as r; r.Executor.load = lambda *_: time.sleep(999)"
    with Server("-m", small_path, before=never_loads, waits=False) as server:
        assert server.http.get("/health").json()["error"]["code"] == 503
        server.process.terminate()
        assert server.process.wait(5) == 0


def test_a_failed_request_ends_alone_and_is_saved_as_a_run_file(tmp_path, longdraft):
    metadata, tensors = tiny.parts_of("qwen3")
    tensors["token_embd.weight"][1].view(np.float32)[tiny.TOKENS.index("Q")] = np.nan
    model = tiny.write_gguf(tmp_path / "nan.gguf", metadata, tensors)
    with Server("-m", model, "--save-failed", tmp_path / "failed") as server:
        worker = server.worker
        assert server.http.post("/completion", json={"prompt": "aQa"}).status_code == 500
        assert server.post("/completion", prompt="aa", n_predict=1) and server.worker == worker
        refused = server.http.post(CHAT, json={"messages": USER, "tools": [{"name": "f"}], "stream": True})
        assert refused.status_code == 400 and "no place for them" in refused.text
    (saved,) = (tmp_path / "failed").iterdir()
    code, _, err = longdraft("resume", saved)
    assert code == 1 and "logits that are finite" in err


@pytest.fixture
def serve(longdraft, small_path, monkeypatch):
    """Runs the command up to where it would listen. Returns what it has prepared, or else its exit code."""

    def run(*flags):
        started = []
        monkeypatch.setattr("longdraft.server.app.run_server", lambda *arguments: started.extend(arguments))
        code, _, err = longdraft("serve", "-m", small_path, "--backend", "cpu", "--port", 0, *flags)
        return started or code, err

    return run


def test_a_pasted_llama_server_line_works(serve):
    line = "-ngl 99 -fa on -c 512 -np 3 -cb --jinja --metrics --no-webui --no-mmap -a m --temp 0.6 -ctxcp 8 -to 60"
    (planned, _, _), err = serve(*line.split())
    sizes = planned.engine.setup.plan.target.settings
    assert (sizes.context, sizes.slots, planned.names, planned.defaults.sampling) == (
        512,
        3,
        ["m"],
        {"temperature": 0.6},
    )
    assert "-ctxcp has no effect" in err and "-cb" not in err and "warning" not in err


def test_vllms_flags_are_obeyed_noted_or_refused_by_name(serve):
    config = '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 3, "prompt_lookup_max": 6}'
    line = "--enforce-eager --max-model-len=768 --max-num-seqs 5 --served-model-name q --tool-call-parser hermes -tp 1"
    (planned, _, _), err = serve(*line.split(), "--speculative-config", config)
    sizes, drafting = planned.engine.setup.plan.target.settings, planned.engine.drafts.drafting
    assert (sizes.graphs, sizes.context, sizes.slots, planned.names) == (False, 768, 5, ["q"])
    assert (drafting.ngram, drafting.ngram_min, drafting.ngram_size, drafting.tunes) == (4, 3, 6, False)
    assert "--tool-call-parser has no effect" in err
    for flags in (["--tensor-parallel-size", 2], ["--speculative-config", '{"method": "eagle"}'], ["--api-key", ""]):
        code, err = serve(*flags)
        assert code == 2 and flags[0] in err


def test_keys_are_read_from_a_file_as_people_save_it(serve, tmp_path):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone \r\n# a comment\r\n\r\ntwo\r\n")
    assert serve("--api-key", "a,b", "--api-key-file", file)[0][1].keys == ["a", "b", "one", "two"]


def test_listening_beyond_loopback_without_a_key_gets_a_warning(serve, monkeypatch):
    monkeypatch.setattr("longdraft.server.listening.is_local", lambda _: False)
    assert "warning: anyone" in serve()[1] and "warning" not in serve("--api-key", KEY)[1]


@pytest.mark.parametrize("variable", ["LLAMA_API_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("value", ["", " , "])
def test_a_variable_that_holds_no_key_never_opens_the_server(serve, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    code, err = serve()
    assert code == 2 and f"{variable} holds no key" in err
    assert serve("--api-key", KEY)[0][1].keys == [KEY]


def test_a_variable_that_was_set_for_llama_cpp_does_not_open_a_server_without_a_key(serve, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_HOST", "127.0.0.1")
    assert serve()[0] != 2
    monkeypatch.setattr("longdraft.server.listening.is_local", lambda _: False)
    code, err = serve()
    assert code == 2 and "LLAMA_ARG_HOST" in err and "--host 127.0.0.1" in err
    assert serve("--api-key", KEY)[0] != 2 and serve("--host", "127.0.0.1")[0] != 2


@pytest.mark.parametrize(
    ("key", "flags", "admits_any"), [(None, (), False), (KEY, (), True), (None, ("--allowed-hosts", "*"), True)]
)
def test_beyond_loopback_the_host_check_stays_on_unless_there_is_a_key(small_path, key, flags, admits_any):
    """The server listens on loopback, and only takes its address for another."""
    before = "from longdraft.server import listening; listening.is_local = lambda _: False"
    with Server("-m", small_path, *flags, key=key, before=before) as server:

        def status(host):
            return server.http.get("/props", headers={"host": host}).status_code

        own = socket.gethostname()
        assert set(map(status, ("localhost", "192.0.2.7:8080", "[2001:db8::1]", own, f"{own}.local"))) == {200}
        assert set(map(status, ("evil.example", "192.0.2.7.evil.example"))) == {200 if admits_any else 403}


def test_the_server_raises_its_limit_of_open_files(small_path):
    before = "import os, resource as r; r.setrlimit(r.RLIMIT_NOFILE, (1200, r.getrlimit(r.RLIMIT_NOFILE)[1]))"
    before += "; held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1150)]"  # `select` fails past 1,024
    with Server("-m", small_path, before=before) as server, ExitStack() as idle:
        for _ in range(100):
            idle.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)))
        assert server.http.post(CHAT, json={"messages": USER, "max_tokens": 1}, timeout=30).status_code == 200


def test_a_port_that_is_taken_is_refused(serve):
    with socket.create_server(("127.0.0.1", 0)) as other:
        code, err = serve("--port", other.getsockname()[1])
    assert code == 2 and "Cannot listen" in err
