"""Writes finished replies as OpenAI's chat completions and text completions.

A reply is given as the fields of `--json`.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from longdraft.runtime.generation.events import Logprobs

Fields = dict[str, Any]
Piece = Callable[[int], bytes]


def logprobs_entry(token: int, logprobs: Logprobs | None, piece: Piece) -> Fields:
    """As `--json` gives it. The first token of a prompt has no log probability."""

    def entry(token_id: int, logprob: float | None) -> Fields:
        return {"id": token_id, "text": piece(token_id).decode(errors="replace"), "logprob": logprob}

    if logprobs is None:
        return entry(token, None) | {"top": None}
    return entry(token, logprobs.own) | {"top": [entry(*each) for each in logprobs.top]}


def _finish_reason(reply: Fields) -> str:
    if reply["stop_reason"] not in ("eos", "stop"):
        return "length"
    return "tool_calls" if reply["tool_calls"] else "stop"


@dataclass(frozen=True)
class Completion:
    id: str  # without OpenAI's prefix
    model: str
    replies: list[Fields]  # to one prompt
    piece: Piece

    def as_chat(self) -> Fields:
        choices = [
            {"message": self._message(index, reply), "logprobs": chat_logprobs(reply.get("logprobs"), self.piece)}
            for index, reply in enumerate(self.replies)
        ]
        return self._body("chatcmpl", "chat.completion", choices)

    def as_text(self) -> Fields:
        choices = [
            {"text": reply["raw_text"], "logprobs": text_logprobs(reply.get("logprobs"))} for reply in self.replies
        ]
        return self._body("cmpl", "text_completion", choices)

    def _body(self, prefix: str, kind: str, choices: list[Fields]) -> Fields:
        return {
            "id": f"{prefix}-{self.id}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
            "choices": [
                {"index": index, **choice, "finish_reason": _finish_reason(self.replies[index])}
                for index, choice in enumerate(choices)
            ],
            "usage": usage(
                len(self.replies[0]["prompt_tokens"]),
                sum(len(reply["tokens"]) for reply in self.replies),
                sum(reply["stats"]["reasoning_tokens"] for reply in self.replies),
            ),
        }

    def _message(self, choice: int, reply: Fields) -> Fields:
        calls = [
            tool_call(f"{self.id}_{choice}_{number}", call["name"], json.dumps(call["arguments"], ensure_ascii=False))
            for number, call in enumerate(reply["tool_calls"])
        ]
        return chat_message(reply["text"], reply["reasoning"], calls)


def usage(prompt: int, generated: int, reasoning: int) -> Fields:
    counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
    return counts | {"completion_tokens_details": {"reasoning_tokens": reasoning}}


def tool_call(identifier: str, name: str, arguments: str) -> Fields:
    return {"id": f"call_{identifier}", "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_message(answer: str, thought: str, calls: list[Fields]) -> Fields:
    message: Fields = {"role": "assistant", "content": answer}
    if thought:
        message["reasoning_content"] = thought
    if calls:
        message |= {"content": answer or None, "tool_calls": calls}
    return message


def chat_logprobs(entries: list[Fields] | None, piece: Piece) -> Fields | None:
    def entry(of: Fields) -> Fields:
        return {"token": of["text"], "logprob": of["logprob"], "bytes": list(piece(of["id"]))}

    if entries is None:
        return None
    return {"content": [entry(each) | {"top_logprobs": list(map(entry, each["top"]))} for each in entries]}


def text_logprobs(entries: list[Fields] | None, offset: int = 0) -> Fields | None:
    if entries is None:
        return None
    texts = [entry["text"] for entry in entries]
    return {
        "tokens": texts,
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [None if entry["top"] is None else _by_text(entry["top"]) for entry in entries],
        "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
    }


def _by_text(top: list[Fields]) -> dict[str, float]:
    """Where two tokens print alike, the likelier one is kept."""
    logprobs: dict[str, float] = {}
    for entry in top:
        logprobs.setdefault(entry["text"], entry["logprob"])
    return logprobs
