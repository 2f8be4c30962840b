"""Anthropic's Messages API."""

from typing import Any

from longdraft.runtime.chat.partial_json import arguments_so_far
from longdraft.server.anthropic_input import Translation
from longdraft.server.choice import Block, Choice, Update
from longdraft.server.errors import ApiError
from longdraft.server.served import Body, ServedModel
from longdraft.server.writer import Event, Writer

_STOP_REASONS = {"eos": "end_turn", "stop": "stop_sequence", "calls": "tool_use", "length": "max_tokens"}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def message(served: ServedModel, body: Body) -> Writer:
    translation = Translation(body)
    task = served.chat_task(translation.chat)
    task.notes += translation.notes
    return _MessageWriter(task)


def count_tokens(served: ServedModel, body: Body) -> Body:
    return {"input_tokens": len(served.chat_ids(Translation(body).chat))}


def _event(name: str, **fields: Any) -> Event:
    return Event({"type": name} | fields, name)


def _content(block: Block, text: str) -> Body:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments_so_far(text)}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _refuse_malformed_calls(choice: Choice) -> None:
    """Clients would drop the broken argument and run the call with the rest. `max_tokens` warns them by itself."""
    error = next((block.error for block in choice.calls if block.error), None)
    if error and not (choice.finished and choice.ending == "length"):
        raise ApiError(502, f"The model wrote a malformed tool call: {error}. Try again, or make the tool strict.")


class _MessageWriter(Writer):
    def opening(self) -> list[Event]:
        """The cached tokens are not known yet. The last delta corrects the usage."""
        return [_event("message_start", message=self._message() | {"stop_reason": None, "stop_sequence": None})]

    def ping(self) -> list[Event]:
        return [_event("ping")]

    def update(self, choice: Choice, update: Update) -> list[Event]:
        _refuse_malformed_calls(choice)
        events = []
        for kind, block, text in update.changes:
            if kind == "start":
                events.append(_event("content_block_start", index=block.index, content_block=_content(block, "")))
            elif kind == "delta":
                name, field = _DELTAS[block.kind]
                events.append(_event("content_block_delta", index=block.index, delta={"type": name, field: text}))
            else:
                if block.kind == "thought":
                    signature = {"type": "signature_delta", "signature": ""}
                    events.append(_event("content_block_delta", index=block.index, delta=signature))
                events.append(_event("content_block_stop", index=block.index))
        return events

    def closing(self) -> list[Event]:
        extras = self.task.extra_fields() | self.task.token_ids()
        return [_event("message_delta", delta=self._ending(), usage=self._usage(), **extras), _event("message_stop")]

    def failure(self, error: ApiError) -> list[Event]:
        return [Event(error.for_anthropic(), "error")]

    def whole(self) -> Body:
        _refuse_malformed_calls(self.task.choices[0])
        content = [_content(block, block.text) for block in self.task.choices[0].blocks]
        return (
            self._message() | {"content": content} | self._ending() | self.task.extra_fields() | self.task.token_ids()
        )

    def _message(self) -> Body:
        identity = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.task.model}
        return identity | {"content": [], "usage": self._usage()}

    def _ending(self) -> Body:
        (choice,) = self.task.choices
        stop_string = choice.stop_string if choice.ending == "stop" else None
        is_full = choice.ending == "length" and choice.finished and choice.finished.reason == "context"
        reason = "model_context_window_exceeded" if is_full and not choice.calls else _STOP_REASONS[choice.ending]
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self) -> Body:
        task = self.task
        return {
            "input_tokens": task.prompt_tokens - task.cached_tokens,
            "cache_read_input_tokens": task.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": task.generated_tokens,
        }
