"""A server whose worker or model file is in trouble says so, gets well again, and loses nothing when it is stopped."""

import json
import shutil
import socket
from itertools import islice

import pytest

from tests.support import lines, tiny
from tests.support.servers import NOISY, Server, hybrid, wait_until

ENDLESS = {"prompt": "on", "seed": 1, "return_token_ids": True} | NOISY


def kill_worker(server):
    worker = wait_until(lambda: server.worker)
    worker.kill()
    wait_until(lambda: not worker.is_running())


def test_full_speed_comes_back_once_the_suspect_has_ended(tmp_path):
    slow_to_forget = (
        "from longdraft.runtime.worker import recovery; recovery.TOKENS_TO_FORGET = recovery._TOKENS_TO_FORGET = 10**9"
    )
    flags = "-m", hybrid(tmp_path), "-c", 100_000, "-np", 2, "--spec-type", "draft-mtp", "--spec-draft-n-max", 2
    with Server(*flags, before=slow_to_forget) as server:
        stream = server.events("/v1/completions", **ENDLESS)
        next(stream)
        for kills in (1, 2, 3):
            kill_worker(server)
            wait_until(lambda kills=kills: server.log.count(", context ") > kills)
        slow = server.post("/v1/completions", **ENDLESS, max_tokens=40)
        assert slow["timings"]["draft_n"] == 0 and "without graphs or drafts" in slow["notes"][0]
        assert server.metric("fallback_level") == 2
        stream.close()
        wait_until(lambda: server.metric("fallback_level") == 0)
        fast = server.post("/v1/completions", **ENDLESS, max_tokens=40)
        assert fast["timings"]["draft_n"] > 0 and "notes" not in fast and fast["choices"] == slow["choices"]


def test_health_fails_while_the_model_cannot_be_loaded_and_then_recovers(tmp_path):
    model = tiny.write_llama(tmp_path / "private-name.gguf")
    with Server("-m", model) as server:
        before = server.post("/v1/completions", **ENDLESS, max_tokens=9)["choices"]
        away = shutil.move(model, tmp_path / "away")
        kill_worker(server)
        wait_until(lambda: server.http.get("/health").status_code == 503, 30)
        assert "private-name" not in server.http.get("/health").text
        assert server.http.post("/v1/completions", json=ENDLESS).status_code == 503
        wait_until(lambda: f"{model} cannot be read" in server.log)
        shutil.move(away, model)
        wait_until(lambda: server.http.get("/health").status_code == 200)
        assert server.post("/v1/completions", **ENDLESS, max_tokens=9)["choices"] == before


def test_a_stopped_worker_is_replaced_even_if_a_long_prompt_fills_its_socket(small_path):
    impatient = "from longdraft.runtime.worker import transport as worker; worker._STOPPED_SECONDS = 1"
    with Server("-m", small_path, "-c", 500_000, "-np", 1, before=impatient) as server:
        stopped = server.worker
        stopped.suspend()
        with server.http.stream("POST", "/v1/completions", json={"prompt": [260] * 400_000, "stream": True}):
            wait_until(lambda: "was stopped by a signal" in server.log, 30)
        assert server.post("/v1/completions", prompt="a", max_tokens=1) and not stopped.is_running()


@pytest.mark.parametrize("client", ["reads", "has stopped reading"])
def test_a_stopped_server_saves_the_replies_under_way_and_prints_no_traceback(small_path, tmp_path, result, client):
    body = ENDLESS | {"stream": True, "logprobs": 20}
    with Server("-m", small_path, "-c", 500_000, "--save-failed", tmp_path) as server, socket.socket() as idle:
        if client == "reads":
            stream = server.events("/v1/completions", **body)
            list(islice(stream, 20))
        else:
            idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            idle.connect(("127.0.0.1", server.http.base_url.port))
            text = json.dumps(body)
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
            idle.send((head + text).encode())
            wait_until(lambda: server.http.get("/slots").json()[0].get("n_decoded", 0) > 9000)  # more than buffers hold
        decoded = server.http.get("/slots").json()[0]["n_decoded"]
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log and "ERROR" not in server.log
    (saved,) = tmp_path.glob("run-*.jsonl")
    tokens = [token for record in lines.records(saved) for token in record.get("tokens", [])]
    whole = result(
        "-m", small_path, "--backend", "cpu", "-no-cnv", "-p", "on", "-s", 1, "-n", 50, *lines.NOISY[:6], "--ignore-eos"
    )
    assert len(tokens) >= decoded and result("resume", saved, "-n", 50)["tokens"] == whole["tokens"]


def test_clients_that_leave_and_a_useless_drafter_do_not_flood_the_log(tmp_path):
    bursts = "from longdraft.runtime.worker.executor import Executor as R; step = R.reports\n"
    bursts += "R.reports = lambda r, *a: [x for _ in range(60) if r.has_open_requests for x in step(r, a[0])]"
    with Server("-m", hybrid(tmp_path), "-c", 4096, before=bursts) as server:
        for _ in range(8):
            stream = server.events("/v1/completions", **ENDLESS, max_tokens=2000)
            next(stream)
            stream.close()
            server.post("/v1/completions", **ENDLESS, max_tokens=600)
        assert "socket.send()" not in server.log and server.log.count("the drafter was paused") <= 1
