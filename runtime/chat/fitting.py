"""Rewrites a conversation into the form that one chat template takes. `turn_order.py` has the rules for whole turns."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from longdraft.gguf_loader.reply_formats import THINK
from longdraft.runtime.chat.messages import ClosedThought, Message, TextParts
from longdraft.runtime.chat.template_traits import TemplateTraits
from longdraft.runtime.chat.turn_order import in_accepted_order


def with_plain_text(given: Message, traits: TemplateTraits) -> Message:
    """Join the parts of its content, and take a thought out of it."""
    message = dict(given)
    if isinstance(message["content"], TextParts):
        message["content"] = traits.between_parts.join(message["content"].parts)
    if message["role"] == "assistant":
        _split_thought(message, traits)
    return message


def fitted(
    messages: list[Message],
    traits: TemplateTraits,
    has_tools: bool = True,
    note: Callable[[str], None] = lambda _: None,
) -> list[Message]:
    messages = [with_plain_text(message, traits) for message in messages]
    messages = in_accepted_order(messages, partial(traits.keeps, has_tools=has_tools), note)
    messages = [_fitted_message(message, traits) for message in messages]
    if any("tool_calls" in message for message in messages) and traits.calls and traits.calls.id_pattern:
        _rename_calls(messages, traits.calls.id_pattern)
    return messages


def fitted_tools(tools: list[Message], traits: TemplateTraits) -> list[Message]:
    """Only the prompt changes. Calls are still checked against the schemas as they were given."""
    if not traits.takes_bare_tools:
        tools = list(map(_completed_tool, tools))
    if not traits.takes_type_lists:
        tools = _with_single_types(tools)
    return tools


def _completed_tool(tool: Message) -> Message:
    """A tool's description and its parameters are optional, but some templates need them."""
    function = dict(tool["function"])
    function["description"] = function.get("description") or ""
    function["parameters"] = function.get("parameters") or {"type": "object"}
    if "properties" not in function["parameters"]:
        function["parameters"] = function["parameters"] | {"properties": {}}
    return tool | {"function": function}


def _with_single_types(value: Any) -> Any:
    """A schema with a list of types keeps the first that is not null."""
    if isinstance(value, list):
        return list(map(_with_single_types, value))
    if not isinstance(value, dict):
        return value
    simplified = {key: _with_single_types(each) for key, each in value.items()}
    if isinstance(value.get("type"), list):
        simplified["type"] = next((name for name in value["type"] if name != "null"), "null")
    return simplified


def _fitted_message(given: Message, traits: TemplateTraits) -> Message:
    message = dict(traits.completed(given))
    if "reasoning_content" in message and "reasoning_content" not in traits.source:
        _rename_thought(message, traits)
    if "tool_calls" in message:
        message["tool_calls"] = [_fitted_call(call, traits) for call in message["tool_calls"]]
    if "tool_call_id" in message:
        message["tool_call_id"] = _fitted_id(message["tool_call_id"], traits)
    return message


def _split_thought(message: Message, traits: TemplateTraits) -> None:
    """A reply whose thought was opened by the template comes back with only the closing tag."""
    tags = traits.thought or THINK
    thought, closing, answer = message["content"].partition(tags.closing)
    is_mention = thought.endswith((" ", "`", '"', "'")) and not answer.startswith("\n")
    if closing and not is_mention and "reasoning_content" not in message and not tags.next_message:
        message["reasoning_content"] = ClosedThought(thought.lstrip().removeprefix(tags.opening).strip("\n"))
        message["content"] = answer.lstrip("\n")


def _rename_thought(message: Message, traits: TemplateTraits) -> None:
    """gpt-oss's template refuses a thought beside both text and a call. It shows that text as a thought anyway."""
    if message["content"] and "tool_calls" in message and not traits.keeps("user thought+text+call result"):
        if "thinking" in traits.source:
            message["content"] = "\n\n".join(filter(None, (message["reasoning_content"], message["content"])))
    else:
        message.setdefault("thinking", message["reasoning_content"])


def _fitted_call(call: Message, traits: TemplateTraits) -> Message:
    if traits.wants_arguments_as_text:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call = call | {"function": call["function"] | {"arguments": arguments}}
    call_id = _fitted_id(call.get("id"), traits)
    return call if call_id is None else call | {"id": call_id}


def _fitted_id(call_id: object, traits: TemplateTraits) -> object:
    length = traits.calls.id_length if traits.calls else None
    if length is None or (isinstance(call_id, str) and len(call_id) == length):
        return call_id
    return hashlib.sha256(str(call_id).encode()).hexdigest()[:length]


def _rename_calls(messages: list[Message], pattern: str) -> None:
    """Give each call the id that the model would have written, and its result the same one."""
    new_ids: dict[str, str] = {}
    for message in messages:
        for index, call in enumerate(message.get("tool_calls", ())):
            new_id = new_ids[str(call.get("id"))] = pattern.format(call["function"]["name"], index)
            message["tool_calls"][index] = call | {"id": new_id}
        if "tool_call_id" in message:
            message["tool_call_id"] = new_ids.get(str(message["tool_call_id"]), message["tool_call_id"])
