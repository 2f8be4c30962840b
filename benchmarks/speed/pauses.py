"""The longest pause of a stream while another client sends a large request.

python -m benchmarks.speed.pauses MODEL.gguf [SERVE FLAGS...]

The model's chat template must take tools. The stream is read by a process of its own, so that this one's work on the
large request cannot delay it. A step that also prefills takes longer than one that only decodes, so each request that
generates is also timed with a plain prompt of as many token ids, which costs the server nothing but its steps.
"""

import json
import multiprocessing
import time
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import httpx
import typer

from benchmarks.common.served import LONGDRAFT, serving

CHAT = "/v1/chat/completions"
Body = dict[str, Any]


def _watch(url: str, is_streaming: Event, is_done: Event, result: "SimpleQueue[float]") -> None:
    body = {"prompt": "Once", "stream": True, "ignore_eos": True, "return_token_ids": True}
    longest, last = 0.0, None
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=600, trust_env=False) as response:
        for _ in filter(None, response.iter_lines()):
            now = time.perf_counter()
            longest, last = max(longest, now - (last or now)), now
            is_streaming.set()
            if is_done.is_set():
                break
    result.put(longest if is_done.is_set() else float("nan"))  # the context was too short


def _longest_pause(http: httpx.Client, path: str, body: Body) -> tuple[float, float, Body]:
    """Return the pause, the seconds of the request, and its answer."""
    is_streaming, is_done = multiprocessing.Event(), multiprocessing.Event()
    result: SimpleQueue[float] = multiprocessing.SimpleQueue()
    content = json.dumps(body)
    watcher = multiprocessing.Process(target=_watch, args=(str(http.base_url), is_streaming, is_done, result))
    watcher.start()
    is_streaming.wait()
    start = time.perf_counter()
    response = http.post(path, content=content)
    seconds = time.perf_counter() - start
    time.sleep(0.5)  # the server frees the reply
    is_done.set()
    pause = result.get()
    watcher.join()
    return pause, seconds, response.raise_for_status().json()


def _tools(round_number: int) -> list[Body]:
    """Each round has others, so that no cache helps."""
    properties = {f"argument_{round_number}_{n}": {"type": "string", "maxLength": 99} for n in range(12)}
    schemas = ({"type": "object", "properties": properties, "required": list(properties)[: n % 12]} for n in range(200))
    return [{"type": "function", "function": {"name": f"tool_{n}", "parameters": x}} for n, x in enumerate(schemas)]


def _requests(round_number: int) -> dict[str, tuple[str, Body]]:
    source = "".join(path.read_text() for path in sorted(Path(__file__).parents[2].glob("runtime/**/*.py")))
    long = [{"role": "user", "content": source[round_number:400_000]}]
    short = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    samples = {"n": 16, "max_tokens": 1000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    return {
        "a short chat": (CHAT, short),
        "counting a 400 KB prompt": ("/v1/messages/count_tokens", {"messages": long}),
        "200 tools": (CHAT, short | {"tools": _tools(round_number)}),
        "200 tools, and a required call": (
            CHAT,
            short | {"tools": _tools(-1 - round_number), "tool_choice": "required"},
        ),
        "16 samples of 1,000 tokens with 20 logprobs": (CHAT, short | samples),
    }


def main(context: typer.Context, model: Path, rounds: int = 3) -> None:
    found: dict[str, list[tuple[float, float, float]]] = {}
    flags = "-m", model, "-c", 131072, "--spec-type", "none", "--no-disk-cache", *context.args
    with serving(*LONGDRAFT, *flags) as (http, _):
        for round_number in range(rounds):
            for name, (path, body) in _requests(round_number).items():
                pause, seconds, answer = _longest_pause(http, path, body)
                count = answer.get("usage", {}).get("prompt_tokens", 1)
                plain = {"prompt": [100] * count, "cache_prompt": False, "max_tokens": 4, "n": body.get("n", 1)}
                found.setdefault(name, []).append((pause, _longest_pause(http, "/v1/completions", plain)[0], seconds))
    print("| the other request | longest pause, s | with its steps alone | its own seconds |\n|---|---|---|---|")
    for name, rows in found.items():
        print(f"| {name} | {' | '.join(f'{max(column):.2f}' for column in zip(*rows, strict=True))} |")


if __name__ == "__main__":
    app = typer.Typer()
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
