"""One port serves every model of the library, and loads each when a request names it."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice

import httpx
import psutil
import pytest

from tests.server.test_serve_soak import ids_in, random_request
from tests.support import tiny
from tests.support.servers import NOISY, Server, hybrid, wait_until

USER = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": USER},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": USER},
    "/completion": {"prompt": "Hi"},
}
NAMES = ["first", "hybrid", "second"]


@pytest.fixture
def folder(tmp_path, monkeypatch, disk_cache):
    """It has three models, and the machine has no others."""
    for name in (
        "HF_HUB_CACHE",
        "HF_HOME",
        "OLLAMA_MODELS",
        "LLAMA_CACHE",
        "XDG_CACHE_HOME",
        "XDG_CONFIG_HOME",
        "HOME",
    ):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    (models := tmp_path / "models").mkdir()
    hybrid(models)
    for seed, name in enumerate(("first", "second")):
        tiny.write_llama(models / f"{name}.gguf", seed=seed)
    return models


def serving(*flags):
    return Server(*flags, waits=False)


def states(server):
    return {entry["id"]: entry["status"]["value"] for entry in server.http.get("/v1/models").json()["data"]}


def loaded(server):
    return [name for name, state in states(server).items() if state == "loaded"]


def ids_from(server, model, path=CHAT):
    reply = server.post(path, model=model, seed=1, max_tokens=20, return_token_ids=True, **NOISY | BODIES[path])
    assert reply["model"] == model
    return reply.get("tokens") or ids_in([reply])[0]


def test_a_request_on_any_route_loads_its_model_and_gets_the_text_of_run(folder, result):
    flags = "--backend", "cpu", "-p", "Hi", "-s", 1, "-n", 20, "--temp", 4, "--top-k", 0, "--min-p", 0, "--ignore-eos"
    with serving("--models-dir", folder, "--models-max", 2) as server:
        assert server.http.get("/health").status_code == 200 and states(server) == dict.fromkeys(NAMES, "unloaded")
        assert server.openai.models.retrieve("first").id == "first" and server.metric("models_loaded") == 0
        for name, path in zip(["first", "second", "first", "hybrid", "first"], BODIES, strict=True):
            raw = ["-no-cnv"] * ("prompt" in BODIES[path])
            assert ids_from(server, name, path) == result("-m", folder / f"{name}.gguf", *flags, *raw)["tokens"]
        assert loaded(server) == ["first", "hybrid"] and len(server.workers) == server.metric("models_loaded") == 2
        workers = server.workers
        server.process.terminate()
        assert server.process.wait(20) == 0 and not any(worker.is_running() for worker in workers)


def test_no_request_names_a_path_or_a_download_and_a_broken_file_harms_no_other(folder, small_path):
    metadata, tensors = tiny.llama_parts()
    del tensors["blk.0.ffn_up.weight"]
    tiny.write_gguf(folder / "broken.gguf", metadata, tensors)
    with serving("--models-dir", folder, "--offline") as server:
        for name in ("absent", str(small_path), str(folder / "first.gguf"), "../models/first", "owner/repo", "-h"):
            for path, body in BODIES.items():
                response = server.http.post(path, json=body | {"model": name})
                assert (
                    response.status_code == 404 and ", ".join(["broken", *NAMES]) in response.json()["error"]["message"]
                )
        assert server.http.post(CHAT, json=BODIES[CHAT]).status_code == 400
        refused = server.http.post(CHAT, json=BODIES[CHAT] | {"model": "broken"})
        assert refused.status_code == 400 and "ffn_up" in refused.text
        assert ids_from(server, "first") and len(server.workers) == 1 and "Traceback" not in server.log


def test_presets_are_served_with_their_flags_and_a_configured_model_is_served_alone(folder, tmp_path):
    (config := tmp_path / "home/longdraft/config.toml").parent.mkdir(parents=True)
    preset = f'[presets.short]\nmodel = "{folder}/first.gguf"\nctx-size = 256\n'
    preset += f'[presets.locked]\nmodel = "{folder}/first.gguf"\napi-key = "k"\n'
    config.write_text(f'models-dir = "{folder}"\n{preset}')
    with serving() as server:
        assert list(states(server)) == ["short", *NAMES] and ids_from(server, "short") == ids_from(server, "first")
        contexts = [server.http.get(f"/v1/models/{name}").json()["max_model_len"] for name in ("short", "first")]
        assert contexts == [256, 1024]
    config.write_text(f'model = "second"\nmodels-dir = "{folder}"\n{preset}')
    with Server() as server:
        assert server.post(CHAT, model="first", max_tokens=1, messages=USER)["model"] == "second.gguf"
    with serving("--models-dir", folder, "--alias", "one,uno") as server:
        assert {server.post(CHAT, model=x, max_tokens=1, messages=USER)["model"] for x in (None, "uno")} == {"one"}
        assert ids_from(server, "first") != ids_from(server, "one")


def test_a_busy_model_is_never_dropped(folder):
    with serving("--models-dir", folder, "--models-max", 1, "-c", 500_000) as server, ThreadPoolExecutor(1) as pool:
        stream = server.events(CHAT, model="first", messages=USER, **NOISY)
        next(stream)
        waiting, reached = pool.submit(ids_from, server, "second"), server.metric("tokens_predicted_total") + 3000
        while server.metric("tokens_predicted_total") < reached:
            assert all("error" not in event for event in islice(stream, 200))
        assert not waiting.done() and loaded(server) == ["first"]
        stream.close()
        assert waiting.result() and loaded(server) == ["second"]


def test_a_client_that_leaves_while_it_waits_holds_up_no_model(folder):
    with serving("--models-dir", folder, "--models-max", 1, "-c", 500_000) as server:
        stream = server.events(CHAT, model="first", messages=USER, **NOISY)
        next(stream)
        with pytest.raises(httpx.ReadTimeout):
            server.http.post(CHAT, json=BODIES[CHAT] | {"model": "second"}, timeout=1)
        assert ids_from(server, "first") and server.metric("requests_processing") >= 1
        stream.close()
        assert "second" not in server.log


def test_a_model_whose_file_was_replaced_is_planned_again(folder):
    with serving("--models-dir", folder) as server:
        ids_from(server, "first")
        (folder / "hybrid.gguf").replace(folder / "first.gguf")
        server.worker.kill()
        wait_until(lambda: server.http.post(CHAT, json=BODIES[CHAT] | {"model": "first", "max_tokens": 1}).is_success)


def test_health_tells_of_a_model_that_cannot_wake(folder):
    with Server("-m", folder / "first.gguf", "-a", "first", "--sleep-idle-seconds", 1) as server:
        wait_until(lambda: not server.workers)
        (folder / "first.gguf").rename(folder / "away")
        assert server.http.post(CHAT, json=BODIES[CHAT]).status_code == server.http.get("/health").status_code == 503
        (folder / "away").rename(folder / "first.gguf")
        assert ids_from(server, "first") and server.http.get("/health").status_code == 200


def test_the_memory_plan_limits_the_models_too(folder):
    """The margin leaves room for any one of them, and no more."""
    margin = (psutil.virtual_memory().total >> 20) * 2
    with serving("--models-dir", folder, "--fit-target", margin) as server:
        for name in NAMES:
            assert ids_from(server, name) and loaded(server) == [name]


@pytest.mark.parametrize("has_one_model", [True, False])
def test_an_idle_model_sleeps_and_wakes_with_the_same_text(folder, has_one_model):
    flags = ("-m", folder / "first.gguf", "-a", "first") if has_one_model else ("--models-dir", folder)
    with Server(*flags, "--sleep-idle-seconds", 1, waits=has_one_model) as server:
        before = ids_from(server, "first")
        wait_until(lambda: not loaded(server) and not server.workers)
        assert server.http.get("/health").status_code == 200 and ids_from(server, "first") == before


@pytest.mark.parametrize("seconds", [0, pytest.param(600, marks=pytest.mark.slow)])
def test_three_models_with_room_for_two_serve_mixed_load_while_workers_are_killed(folder, seconds):
    requests, alone, events = [random_request(random.Random(seed)) for seed in range(12)], {}, Counter()
    requests = [(path, body) for path, body in requests if "tools" not in body]
    for name in NAMES:
        with Server("-m", folder / f"{name}.gguf", "-c", 1280, "-np", 1, "--spec-type", "none") as plain:
            alone[name] = [ids_in([plain.post(path, **body, cache_prompt=False)]) for path, body in requests]

    def client(seed):
        rng, deadline, rounds = random.Random(seed), time.monotonic() + seconds, 0
        while (rounds := rounds + 1) <= 6 or time.monotonic() < deadline:
            name, number = rng.choice(NAMES), rng.randrange(len(requests))
            path, body = requests[number][0], requests[number][1] | {"model": name}
            way = rng.choice(["whole", "streamed", "disconnected"])
            if way == "disconnected":
                stream = server.events(path, **body)
                next(stream)
                stream.close()
            else:
                messages = [server.post(path, **body)] if way == "whole" else server.events(path, **body)
                assert ids_in(messages) == alone[name][number]
            events[way] += 1

    def mebibytes():
        own = psutil.Process(server.process.pid)
        return sum(process.memory_info().rss for process in (own, *server.workers)) >> 20

    flags = "--models-dir", folder, "--models-max", 2, "--sleep-idle-seconds", 2, "-c", 1280, "-np", 2
    with serving(*flags) as server, ThreadPoolExecutor(4) as pool:
        ids_from(server, "first")
        wait_until(lambda: not server.workers)
        idle, rng = mebibytes(), random.Random(0)
        clients = [pool.submit(client, seed) for seed in range(4)]
        while wait(clients, rng.uniform(2, 6) if events["kills"] else 0.5).not_done:
            assert server.metric("models_loaded") <= 2
            with suppress(psutil.NoSuchProcess, IndexError):
                rng.choice(server.workers).send_signal(signal.SIGKILL)
                events["kills"] += 1
        for each in clients:
            each.result()
        wait_until(lambda: not server.workers)
        time.sleep(1)
        print(dict(events), server.log.count("loaded in"), "loads; idle MiB before and after:", idle, mebibytes())
        assert events["kills"] and mebibytes() < 1.25 * idle and "Traceback" not in server.log
