"""Random histories that an API's spec allows, in each of the server's three dialects."""

import itertools
import json
from typing import NamedTuple

_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string", "description": "A file."}}}


class Event(NamedTuple):
    role: str  # system, user, assistant or tool
    text: str | None  # Each text, and each argument of a call, is a word that stands only once in the history.
    calls: tuple[str, ...] = ()  # the argument of each, which is also its id
    call_id: str = ""  # that a result answers
    has_image: bool = False
    thought: str | None = None


def random_history(rng):
    words = (f"word{number:03}x" for number in itertools.count())
    events = [Event("system", next(words))] if rng.random() < 0.6 else []
    for _ in range(rng.randint(1, 8)):
        kind = rng.choices(["user", "reply", "calls", "system"], [4, 3, 4, 1])[0]
        thought = "Let me think." if rng.random() < 0.3 else None
        if kind == "calls":
            calls = tuple(next(words) for _ in range(rng.choice([1, 1, 2, 3])))
            events.append(Event("assistant", next(words) if rng.random() < 0.5 else None, calls, thought=thought))
            events += [Event("tool", next(words), call_id=call, has_image=rng.random() < 0.1) for call in calls]
        elif kind == "reply":
            events.append(Event("assistant", next(words) if rng.random() < 0.85 else None, thought=thought))
        else:
            events.append(Event(kind, next(words), has_image=kind == "user" and rng.random() < 0.2))
    return events


def _chat(events, is_bare):
    messages = []
    for event in events:
        message = {"role": event.role, "content": event.text, "reasoning_content": event.thought}
        if event.has_image:
            message["content"] = [
                {"type": "text", "text": event.text},
                {"type": "image_url", "image_url": {"url": "x"}},
            ]
        if event.calls:
            functions = [{"name": "read", "arguments": json.dumps({"path": call})} for call in event.calls]
            pairs = zip(event.calls, functions, strict=True)
            message["tool_calls"] = [{"id": f"call_{hash_of(x)}", "type": "function", "function": f} for x, f in pairs]
        messages.append(message | ({"tool_call_id": f"call_{hash_of(event.call_id)}"} if event.call_id else {}))
    function = {"name": "read"} | ({} if is_bare else {"description": "Reads.", "parameters": _PARAMETERS})
    return {"messages": messages, "tools": [{"type": "function", "function": function}], "reasoning_effort": "high"}


def _responses(events, is_bare):
    items = []
    for event in events:
        parts = [{"type": "input_text", "text": event.text}] + [{"type": "input_image"}] * event.has_image
        if event.thought:
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": event.thought}]})
        if event.role == "tool":
            items.append({"type": "function_call_output", "call_id": hash_of(event.call_id), "output": parts})
        elif event.role != "assistant":
            items.append({"role": {"system": "developer"}.get(event.role, event.role), "content": parts})
        elif event.text or not event.calls:
            items.append({"role": "assistant", "content": [{"type": "output_text", "text": event.text or ""}]})
        for call in event.calls:
            arguments = json.dumps({"path": call})
            items.append({"type": "function_call", "call_id": hash_of(call), "name": "read", "arguments": arguments})
    tool = {"type": "function", "name": "read", "parameters": None if is_bare else _PARAMETERS}
    return {"input": items, "tools": [tool], "reasoning": {"effort": "minimal"}}


def _messages(events, is_bare):
    """Results, and a user's text after them, share one message."""
    messages = []
    for event in events:
        blocks = [{"type": "thinking", "thinking": event.thought, "signature": ""}] if event.thought else []
        blocks += [{"type": "text", "text": event.text}] if event.text else []
        blocks += [{"type": "image", "source": {"type": "url", "url": "x"}}] * event.has_image
        blocks += [{"type": "tool_use", "id": hash_of(x), "name": "read", "input": {"path": x}} for x in event.calls]
        if event.role == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": hash_of(event.call_id), "content": blocks}]
        follows_result = messages and any(block["type"] == "tool_result" for block in messages[-1]["content"][-1:])
        if follows_result and event.role in ("tool", "user"):
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": "user" if event.role == "tool" else event.role, "content": blocks})
    tool = {"name": "read", "input_schema": {"type": "object"} if is_bare else _PARAMETERS}
    return {"messages": messages, "tools": [tool], "output_config": {"effort": "max"}}


def hash_of(word):
    """An id that does not hold the word."""
    return word[4:7] * 2


DIALECTS = {"chat": _chat, "responses": _responses, "messages": _messages}


def fault_in(prompt, events, moves_text=False):
    """What is missing or out of order. A template may move the first system message, and a turn's calls."""
    texts = [event.text for event in events if event.text]
    calls = [call for event in events for call in event.calls]
    if missing := [word for word in texts + calls if word not in prompt]:
        return f"{missing[0]} is missing"
    leading = len(list(itertools.takewhile(lambda event: event.role == "system", events)))
    answered = ([event.call_id, event.text] for event in events if event.role == "tool")
    moved = [event.text for event in events if event.role == "assistant" and moves_text]
    for words in ([text for text in texts[leading:] if text not in moved], calls, *answered):
        if (places := [prompt.index(word) for word in words]) != sorted(places):
            return f"{words} are out of order"
    return None
