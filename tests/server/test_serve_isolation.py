"""One client of a server can neither see another's prompts in the cache, nor hold up its requests."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat import template
from longdraft.runtime.worker import loaded_models
from longdraft.runtime.worker.job import Job
from longdraft.runtime.worker.protocol import Cancel, Load, Reports, Submit
from longdraft.runtime.worker.service import Service
from tests.support import lines, tiny
from tests.support.servers import Server, hybrid, wait_until

CHAT = "/v1/chat/completions"
KEYS = "first-key", "second-key"


@pytest.fixture(scope="module", params=["dense", "hybrid"])
def server(request, tmp_path_factory, small_path):
    model = hybrid(tmp_path_factory.mktemp("isolation")) if request.param == "hybrid" else small_path
    with Server("-m", model, "-c", 2048, "-np", 2, key=",".join(KEYS)) as started:
        yield started


def cached(server, prompt, key, path="/v1/completions", **fields):
    own = {"/v1/completions": {"prompt": prompt}, "/v1/responses": {"input": prompt}}
    body = own.get(path, {"messages": [{"role": "user", "content": prompt}]}) | {"max_tokens": 2} | fields
    response = server.http.post(path, json=body, headers={"x-api-key": key})
    assert response.status_code == 200, response.text
    return response.json()["timings"]["cache_n"]


def test_keys_do_not_share_cached_prefixes(server):
    first, second = KEYS
    assert [cached(server, f"a{lines.TEXT}", key) > 300 for key in (first, second, first, second)] == [0, 0, 1, 1]


@pytest.mark.parametrize("path", ["/v1/completions", CHAT, "/v1/responses", "/v1/messages"])
def test_salts_do_not_share_cached_prefixes(server, path):
    salts = [f"{path}{salt}" for salt in "abab"]
    found = [cached(server, f"b{lines.TEXT}", KEYS[0], path, cache_salt=salt) for salt in salts]
    assert found[:2] == [0, 0] and min(found[2:]) > 300


def test_a_request_without_cache_prompt_neither_uses_nor_leaves_a_prefix(server):
    found = [cached(server, f"c{lines.TEXT}", KEYS[0], cache_prompt=uses) for uses in (False, True, False, True)]
    assert found[:3] == [0, 0, 0] and found[3] > 300


def test_another_salts_snapshot_never_lengthens_a_hit(server):
    """The second salt holds all the pages, so only a recurrent state of the first could tell it anything."""

    def hit_in_the_middle(salt):
        cached(server, f"d{lines.TEXT}", KEYS[0], cache_salt=salt)
        return cached(server, f"d{lines.TEXT[:200]}!", KEYS[0], cache_salt=salt)

    alone = hit_in_the_middle("alone")
    cached(server, f"d{lines.TEXT[:200]}", KEYS[0], cache_salt="victim")
    assert hit_in_the_middle("spy") == alone


_SLOW_ON_REQUEST = (
    "{% if messages|length > 99 %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}{{ messages[-1].content }}"
)


def history(count):
    return [{"role": ("user", "assistant")[number % 2], "content": "a"} for number in range(count | 1)]


def test_a_slow_template_holds_up_no_other_chat_and_no_shutdown(small_path):
    with Server("-m", small_path, "--chat-template", _SLOW_ON_REQUEST) as server, ThreadPoolExecutor() as pool:
        server.post(CHAT, messages=history(1), max_tokens=1)
        (sandbox,) = [x for x in psutil.Process(server.process.pid).children() if "sandbox" in str(x.cmdline())]
        before = sandbox.cpu_times().user
        slow = pool.submit(server.http.post, CHAT, json={"messages": history(4000)})
        wait_until(lambda: sandbox.cpu_times().user > before + 0.3)
        assert server.post(CHAT, messages=history(1), max_tokens=1) and not slow.done()
        server.process.terminate()
        assert server.process.wait(60) == 0 and not sandbox.is_running()
        assert slow.result().status_code == 503


def test_a_template_gets_more_time_for_a_longer_history(monkeypatch):
    limits = []
    monkeypatch.setattr(template.sandbox, "call", lambda *_, seconds=2: limits.append(seconds))
    for calls in (1, 400, 2000):
        template.render("", {"messages": history(2 * calls)})
    # Gemma 4's template takes 0.9 s for 400 calls on a slow machine, and its time grows with their square.
    assert limits[0] == 2 and limits[1] > 5 * 0.9 and limits[2] > 5 * 0.9 * 25


def test_a_history_of_2000_tool_calls_is_served(tmp_path):
    messages = [{"role": "user", "content": "go"}]
    for number in range(2000):
        call = {"id": f"c{number}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "k"},
        ]
    searching = (
        "{% for m in messages %}{% for other in messages[:loop.index0] %}{% if other.role == m.role %}{% endif %}"
        "{% endfor %}{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.arguments.values() | join }}{% endfor %}{% endfor %}"
    )
    with Server("-m", tiny.write_llama(tmp_path / "m.gguf"), "-c", 4096, "--chat-template", searching) as server:
        assert server.post(CHAT, messages=messages, max_tokens=1)["usage"]["prompt_tokens"] > 2000


def test_other_threads_run_while_a_text_is_encoded(small):
    """The other thread counts its turns. With no switch interval, it gets one only if the lock is given up."""
    import sys

    tokenizer, turns, done = Tokenizer(small), [], threading.Event()
    tokenizer.encode("warm")

    def count():
        while not done.wait(0.001):
            turns.append(None)

    interval, other = sys.getswitchinterval(), threading.Thread(target=count)
    other.start()
    sys.setswitchinterval(1000)
    try:
        before = len(turns)
        tokenizer.encode(lines.TEXT * 1000)
        during = len(turns) - before
    finally:
        sys.setswitchinterval(interval)
        done.set()
    assert during > 0


def test_a_large_reply_is_built_beside_the_event_loop(small_path):
    waits_for_health = """
import urllib.request
from longdraft.server.openai_completions import _CompletionWriter
whole = _CompletionWriter.whole
def slow(writer):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(writer.task.cache_salt, timeout=30)
    return whole(writer)
_CompletionWriter.whole = slow
"""
    with Server("-m", small_path, before=waits_for_health) as server:
        assert server.post("/v1/completions", prompt="a", max_tokens=1, cache_salt=f"{server.url}/health")


def test_json_in_pieces_equals_json_at_once():
    from longdraft.server.large_json import LargeJsonResponse

    def value(rng, depth):
        count = rng.choice([0, 1, 3, 64, 130] if depth < 2 else [0, 2])
        match rng.randrange(4 if depth < 4 else 1):
            case 1:
                return [value(rng, depth + 2) for _ in range(count)]
            case 2:
                return {f'k"{key}': value(rng, depth + 1) for key in range(min(count, 4))}
            case 3:
                return [{"index": index, "x": value(rng, depth + 1)} for index in range(min(count, 3))]
        return rng.choice([None, True, 1.5, -7, 'é"\n'])

    for seed in range(200):
        content = value(random.Random(seed), 0)
        assert (
            LargeJsonResponse(content).body == json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
        )


def test_steps_go_on_while_a_grammar_is_compiled_and_a_cancel_still_reaches_it(small, monkeypatch):
    from longdraft.runtime.generation.events import Finished
    from longdraft.runtime.generation.serving import Serving
    from longdraft.runtime.models.model import Model
    from longdraft.runtime.planning.devices import Device
    from longdraft.runtime.planning.plan import ModelPlan, Plan
    from longdraft.runtime.planning.settings import EngineSettings
    from longdraft.runtime.planning.stage import Stage
    from longdraft.runtime.request import Request
    from longdraft.runtime.worker.job import Setup
    from tests.support.runs import GREEDY

    may_compile, constraint = threading.Event(), loaded_models.Constraint

    def waiting(*arguments):
        assert may_compile.wait(30), "the steps waited for the grammar"
        return constraint(*arguments)

    def ending_of(request_id):
        while True:
            for answer in service.work():
                for own_id, event in answer.reports if isinstance(answer, Reports) else ():
                    if own_id == request_id and isinstance(event, Finished):
                        return event.reason

    monkeypatch.setattr(loaded_models, "Constraint", waiting)
    model, service = Model.read(small), Service()
    placed = ModelPlan(model, EngineSettings(256), (Stage(Device("CPU", "cpu", 0), model.all_units),))
    service.post(Load(Setup(Plan(placed), 1, Serving(0))))
    service.post(Submit({0: Job(Request([5], GREEDY, grammar="start: /a+/")), 1: Job(Request([6], GREEDY, 5))}))
    service.post(Cancel(0))
    assert ending_of(1) == "length"
    may_compile.set()
    assert ending_of(0) == "interrupt"
