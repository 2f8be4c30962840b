"""OpenAI's Responses API, with nothing stored."""

import itertools
from typing import Any

from longdraft.runtime.chat.partial_json import arguments_so_far
from longdraft.server.choice import Block, Change, Choice, Update
from longdraft.server.errors import ApiError, Overflow
from longdraft.server.responses_input import OfferedTool, Translation
from longdraft.server.served import Body, ServedModel, Task
from longdraft.server.writer import Event, Writer

_ECHOED = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "instructions": None, "metadata": {}}
_TEXT_KINDS = {"thought": "reasoning_text", "answer": "output_text"}


def response(served: ServedModel, body: Body) -> Writer:
    translation = Translation(body)
    chat, tools = translation.chat, translation.tools
    try:
        writer = _ResponseWriter(served.chat_task(chat), body, tools)
    except Overflow as error:
        writer = _ResponseWriter(served.task(chat), body, tools)
        if not writer.task.streams:
            raise
        writer.early_error = error  # Codex compacts only if the error is an event
    writer.task.notes += translation.notes
    return writer


def count_input_tokens(served: ServedModel, body: Body) -> Body:
    return {"object": "response.input_tokens", "input_tokens": len(served.chat_ids(Translation(body).chat))}


class _ResponseWriter(Writer):
    def __init__(self, task: Task, body: Body, tools: dict[str, OfferedTool]) -> None:
        super().__init__(task)
        self._echoed = {name: body.get(name, default) for name, default in _ECHOED.items()}
        self._tools = tools
        self._numbers = itertools.count()

    def opening(self) -> list[Event]:
        return [self._event("created", response=self._response("in_progress")), *self.ping()]

    def ping(self) -> list[Event]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def update(self, choice: Choice, update: Update) -> list[Event]:
        return [event for change in update.changes for event in self._change(change)]

    def closing(self) -> list[Event]:
        whole = self.whole()
        return [self._event(whole["status"], response=whole)]

    def failure(self, error: ApiError) -> list[Event]:
        code = (
            Overflow.CODE if isinstance(error, Overflow) else "invalid_prompt" if error.status < 500 else "server_error"
        )
        return [
            self._event("failed", response=self._response("failed") | {"error": {"code": code, "message": str(error)}})
        ]

    def whole(self) -> Body:
        task = self.task
        (choice,) = task.choices
        response = self._response("completed") | {"output": [self._item(block, True) for block in choice.blocks]}
        if choice.ending == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        usage = {
            "input_tokens": task.prompt_tokens,
            "input_tokens_details": {"cached_tokens": task.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": task.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.thought_tokens},
            "total_tokens": task.prompt_tokens + task.generated_tokens,
        }
        return response | {"usage": usage} | task.extra_fields() | task.token_ids()

    def _response(self, status: str) -> Body:
        identity = {"id": f"resp_{self.id}", "object": "response", "created_at": self.created, "model": self.task.model}
        return identity | self._echoed | {"status": status, "output": [], "error": None, "incomplete_details": None}

    def _event(self, name: str, /, **fields: Any) -> Event:
        return Event({"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields, f"response.{name}")

    def _item(self, block: Block, is_done: bool) -> Body:
        status = {"status": "in_progress" if not is_done else "incomplete" if block.error else "completed"}
        if block.kind == "call":
            return self._call_item(block, is_done) | status
        content = [_part(block, block.text)] if is_done else []
        if block.kind == "thought":
            return {"id": f"rs_{block.id}", "type": "reasoning", "summary": [], "content": content} | status
        return {"id": f"msg_{block.id}", "type": "message", "role": "assistant", "content": content} | status

    def _call_item(self, block: Block, is_done: bool) -> Body:
        tool = self._tools[block.name]
        item: Body = {"id": f"fc_{block.id}", "call_id": f"call_{block.id}", "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            text = str(arguments_so_far(block.text).get("input", "")) if is_done else ""
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": block.text if is_done else ""}

    def _change(self, change: Change) -> list[Event]:
        kind, block, text = change
        item = self._item(block, is_done=kind == "end")
        place = {"item_id": item["id"], "output_index": block.index}
        events = []
        if kind == "start":
            events.append(self._event("output_item.added", output_index=block.index, item=item))
        if block.kind != "call":
            events += self._text_events(change, place | {"content_index": 0})
        elif item["type"] == "custom_tool_call":
            if kind == "end":
                events.append(self._event("custom_tool_call_input.delta", **place, delta=item["input"]))
                events.append(self._event("custom_tool_call_input.done", **place, input=item["input"]))
        elif kind == "delta":
            events.append(self._event("function_call_arguments.delta", **place, delta=text))
        elif kind == "end":
            events.append(self._event("function_call_arguments.done", **place, name=item["name"], arguments=block.text))
        if kind == "end":
            events.append(self._event("output_item.done", output_index=block.index, item=item))
        return events

    def _text_events(self, change: Change, place: Body) -> list[Event]:
        kind, block, text = change
        name, logprobs = _TEXT_KINDS[block.kind], Body(logprobs=[]) if block.kind == "answer" else {}
        if kind == "start":
            return [self._event("content_part.added", **place, part=_part(block, ""))]
        if kind == "delta":
            return [self._event(f"{name}.delta", **place, delta=text, **logprobs)]
        return [
            self._event(f"{name}.done", **place, text=block.text, **logprobs),
            self._event("content_part.done", **place, part=_part(block, block.text)),
        ]


def _part(block: Block, text: str) -> Body:
    part: Body = {"type": _TEXT_KINDS[block.kind], "text": text}
    return part | {"annotations": []} if block.kind == "answer" else part
