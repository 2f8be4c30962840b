"""Rewrites a conversation into the form that one chat template takes."""

import hashlib
import json
from itertools import takewhile

from longdraft.gguf_loader.reply_formats import THINK
from longdraft.runtime.chat.messages import ClosedThought, Message, TextParts
from longdraft.runtime.chat.template_traits import TemplateTraits


def fitted(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    messages = [_fitted_message(message, traits) for message in messages]
    if any("tool_calls" in message for message in messages) and traits.calls and traits.calls.id_pattern:
        _rename_calls(messages, traits.calls.id_pattern)
    has_later_system = any(message["role"] == "system" for message in messages[1:])
    if has_later_system and not traits.keeps_later_system_messages:
        messages = _with_one_system_message(messages)
    return messages


def _fitted_message(given: Message, traits: TemplateTraits) -> Message:
    message = dict(given)
    if isinstance(message["content"], TextParts):
        message["content"] = traits.between_parts.join(message["content"].parts)
    if message["role"] == "assistant":
        _split_thought(message, traits)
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
    # Some templates have another name for the thought. gpt-oss's refuses it beside both text and a call.
    is_refused = message["content"] and "tool_calls" in message
    if "reasoning_content" in message and "reasoning_content" not in traits.source and not is_refused:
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


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """A later one becomes user text in its place. Moving it to the front would change the whole cached prefix."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    result = [_joined(leading)] if leading else []
    follows_system = False
    for message in messages[len(leading) :]:
        is_system = message["role"] == "system"
        if is_system:
            message = message | {"role": "user"}
        if (is_system or follows_system) and result and result[-1]["role"] == message["role"] == "user":
            message = _joined([result.pop(), message])  # some templates refuse two in a row
        result.append(message)
        follows_system = is_system
    return result


def _joined(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}
