"""Counts the tool calls that arrive corrupt over HTTP, with each kind of drafting, alone and eight at once.

    python -m benchmarks.served_calls MODEL.gguf TOOLS.json QUESTION NAME ARGUMENTS [--flags "-ctk turbo3"]

NAME and the JSON ARGUMENTS are those of the right call. The model needs an MTP head.
The exit code is 1 if a call is corrupt, or if drafts change an id.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import typer

from benchmarks.served import LONGDRAFT, serving

_DRAFTING = {
    "none": ["--spec-type", "none"],
    "MTP": ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}'],
    "n-grams": ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}'],
}


def _reply(http: httpx.Client, body: dict[str, Any], seed: int) -> Any:
    return http.post("/v1/chat/completions", json=body | {"seed": seed}).raise_for_status().json()


def _calls(reply: Any) -> list[tuple[str, Any]]:
    functions = [call["function"] for call in reply["choices"][0]["message"].get("tool_calls", [])]
    return [] if "notes" in reply else [(each["name"], json.loads(each["arguments"])) for each in functions]


def main(model: Path, tools: Path, question: str, name: str, arguments: str, seeds: int = 30, flags: str = "") -> None:
    body = {"messages": [{"role": "user", "content": question}], "tools": json.loads(tools.read_text())}
    body |= {"tool_choice": "auto", "max_tokens": 200, "return_token_ids": True}
    plain, faults = None, 0
    print("| drafts | at once | corrupt | other ids | accepted | rejected |\n|---|---|---|---|---|---|")
    for label, drafting in _DRAFTING.items():
        with serving(*LONGDRAFT, "-m", model, "-np", 8, *drafting, *flags.split()) as server:
            for clients in (1, 8):
                with ThreadPoolExecutor(clients) as pool:
                    replies = list(pool.map(partial(_reply, server.http, body), range(1, seeds + 1)))
                ids = [reply["choices"][0]["token_ids"] for reply in replies]
                plain = plain or ids
                corrupt = sum(_calls(reply) != [(name, json.loads(arguments))] for reply in replies)
                changed = sum(a != b for a, b in zip(ids, plain, strict=True))
                accepted, drafted = (sum(x["timings"][key] for x in replies) for key in ("draft_n_accepted", "draft_n"))
                print(f"| {label} | {clients} | {corrupt} of {seeds} | {changed} | {accepted} | {drafted - accepted} |")
                faults += corrupt + changed
    raise typer.Exit(1 if faults else 0)


if __name__ == "__main__":
    typer.run(main)
