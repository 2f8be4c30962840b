"""Mixed load with disconnects and worker kills. The slow form takes an hour."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import cycle, islice

import psutil
import pytest

from tests.support import lines
from tests.support.servers import NOISY, Server, hybrid

CLIENTS, PAUSE_SECONDS = 6, 0.5
TOOLS = [{"name": "now", "parameters": {"properties": {"city": {"enum": ["Oslo", "Lima"]}}}}]


def random_request(rng):
    text = lines.TEXT[: rng.choice([5, 200, 400])] * rng.randint(1, 2) + str(rng.randrange(9))
    messages = [{"role": "user", "content": text}]
    path, body = rng.choice(
        [
            ("/v1/chat/completions", {"messages": messages, "n": rng.randint(1, 2)}),
            ("/v1/completions", {"prompt": text, "echo": True, "logprobs": 1}),
            ("/v1/responses", {"input": text}),
            ("/v1/messages", {"messages": messages}),
        ]
    )
    body |= NOISY | {"seed": rng.randrange(99), "max_tokens": rng.choice([5, 60, 300]), "return_token_ids": True}
    if "chat" in path and rng.random() < 0.5:
        body |= {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none", "ignore_eos": False}
    return path, body


def ids_in(messages):
    """For each choice, from a whole reply or from a stream's events."""
    ids = {}
    for message in messages:
        for holder in message.get("choices") or [message.get("response", message)]:
            ids.setdefault(holder.get("index", 0) if "choices" in message else 0, []).extend(
                holder.get("token_ids", [])
            )
    return ids


@pytest.mark.parametrize(("rounds", "kill_seconds"), [(12, 5), pytest.param(10**6, 45, marks=pytest.mark.slow)])
def test_every_finished_reply_equals_its_run_alone_and_nothing_leaks(tmp_path, rounds, kill_seconds):
    model, requests, events = hybrid(tmp_path), [random_request(random.Random(seed)) for seed in range(60)], Counter()
    with Server("-m", model, "-c", 1280, "-np", 1, "--spec-type", "none") as plain:
        alone = [ids_in([plain.post(path, **body)]) for path, body in requests]
    deadline = time.monotonic() + 3600

    def client(seed):
        rng = random.Random(seed)
        for _ in range(rounds):
            number, way = rng.randrange(len(requests)), rng.choice(["whole", "streamed", "disconnected"])
            path, body = requests[number]
            if way == "disconnected":
                stream = server.events(path, **body)
                list(islice(stream, rng.randint(1, 9)))
                stream.close()
            else:
                messages = [server.post(path, **body)] if way == "whole" else server.events(path, **body)
                assert ids_in(messages) == alone[number]
            events[way] += 1
            if time.monotonic() > deadline:
                break
            time.sleep(PAUSE_SECONDS * rng.random())

    # A margin that no machine has leaves the pool only one context's pages, so requests are pre-empted.
    with (
        Server("-m", model, "-c", 1280, "-np", 4, "--fit-target", 1 << 30) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        signals, memory = cycle((signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP)), []
        while wait(clients, kill_seconds if events["kills"] else 1).not_done:
            if (events["kills"] == 0 or rounds > 99) and (worker := server.worker):
                memory.append([x.memory_info().rss >> 20 for x in (psutil.Process(server.process.pid), worker)])
                worker.send_signal(next(signals))
                events["kills"] += 1
        for each in clients:
            each.result()
        server.wait_until_idle()
        events |= Counter({name: int(server.metric(f"{name}_total")) for name in ("preemptions", "recoveries")})
        print(dict(events), "MiB of the server and the worker before each kill:", memory)
        assert memory[-1][0] < 1.25 * memory[len(memory) // 6][0]
        assert "Traceback" not in server.log and all(events[name] for name in ("kills", "recoveries", "disconnected"))
