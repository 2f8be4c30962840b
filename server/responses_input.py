"""Translates a request to OpenAI's Responses API into the body of a chat completion."""

from typing import Any, NamedTuple

from pydantic import BaseModel

from longdraft.gguf_loader.errors import BadInput
from longdraft.server.served import Body

_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STATEFUL = "previous_response_id", "conversation", "background", "prompt"


class _Reasoning(BaseModel, strict=True):
    effort: str | None = None


class _TextOptions(BaseModel, strict=True):
    format: dict[str, Any] | None = None


class _Request(BaseModel, strict=True):
    input: str | list[dict[str, Any]]
    instructions: str = ""
    tools: list[dict[str, Any]] = []
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    include: list[str] = []


class OfferedTool(NamedTuple):
    """A tool as the client knows it. The model sees only plain functions."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # its input is one text


class Translation(NamedTuple):
    chat: Body
    tools: dict[str, OfferedTool]  # by the name that the model sees
    skipped_tools: list[str]  # the types of hosted tools


def translate(body: Body) -> Translation:
    for name in _STATEFUL:
        if body.get(name):
            raise BadInput(f'"{name}" is not supported, since nothing is stored. Send the whole history as "input".')
    request = _Request.model_validate(body)
    if request.top_logprobs or "message.output_text.logprobs" in request.include:
        raise BadInput("Log probabilities are not supported here. Ask /v1/chat/completions for them.")
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
    for item in items:
        _add_item(messages, item)
    own = {
        "messages": messages,
        "max_tokens": request.max_output_tokens,
        "reasoning_effort": request.reasoning.effort,
        "response_format": request.text.format,
    }
    chat = {name: value for name, value in body.items() if name not in ("n", "logprobs", "top_logprobs")}
    chat |= {name: value for name, value in own.items() if value is not None} | {"tools": []}
    translation = Translation(chat, {}, [])
    for tool in request.tools:
        _add_tool(translation, tool, None)
    match chat.get("tool_choice"):
        case {"name": str(name), "namespace": str(namespace)}:
            chat["tool_choice"] = {"type": "function", "name": _flat_name(name, namespace)}
    return translation


def _flat_name(name: str, namespace: object) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def _add_tool(translation: Translation, tool: Any, namespace: str | None) -> None:
    match tool:
        case {"type": "namespace", "name": str(name), "tools": list(tools)} if namespace is None:
            for inner in tools:
                _add_tool(translation, inner, name)
        case {"type": "function" | "custom" as kind, "name": str(name)}:
            flat = _flat_name(name, namespace)
            function = {"name": flat, "description": _description(tool)}
            function["parameters"] = _CUSTOM_PARAMETERS if kind == "custom" else tool.get("parameters") or {}
            if tool.get("strict"):
                function["strict"] = True
            translation.chat["tools"].append({"type": "function", "function": function})
            translation.tools[flat] = OfferedTool(name, namespace, kind == "custom")
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            translation.skipped_tools.append(kind[:40])
        case _:
            raise BadInput('A tool needs a "type" and a "name".')


def _description(tool: Body) -> Any:
    """A custom tool's grammar is shown to the model. It is not enforced."""
    description = tool.get("description") or ""
    match tool.get("format"):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            return f"{description}\n\nThe input must follow this {syntax} grammar:\n{definition}"
    return description


def _add_item(messages: list[Body], item: Body) -> None:
    match item:
        case {"type": "function_call", "name": str(name), "arguments": arguments}:
            _add_call(messages, item, name, arguments)
        case {"type": "custom_tool_call", "name": str(name), "input": text}:
            _add_call(messages, item, name, {"input": text})
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        case {"type": "reasoning"}:
            turn = _assistant_turn(messages)
            turn["reasoning_content"] = turn.get("reasoning_content", "") + _text(
                item.get("content") or item.get("summary")
            )
        case {"role": "assistant", "content": content} if item.get("type") in (None, "message"):
            _assistant_turn(messages)["content"] += _text(content)
        case {"role": role, "content": content} if item.get("type") in (None, "message"):
            messages.append({"role": role, "content": content})
        case {"type": "web_search_call" | "file_search_call" | "tool_search_call" | "tool_search_output"}:
            pass  # a hosted tool's work, from a turn with another server
        case _:
            raise BadInput(f'"input" has an item of type {item.get("type")!r:.40} that is incomplete or not supported.')


def _assistant_turn(messages: list[Body]) -> Body:
    """Adjacent items of the assistant are one turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _add_call(messages: list[Body], item: Body, name: str, arguments: Any) -> None:
    function = {"name": _flat_name(name, item.get("namespace")), "arguments": arguments}
    call = {"id": item.get("call_id"), "type": "function", "function": function}
    _assistant_turn(messages).setdefault("tool_calls", []).append(call)


def _text(content: Any) -> str:
    if isinstance(content, str) or content is None:
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case _:
                raise BadInput("An assistant's content must be text, or an array of text parts.")
    return "".join(texts)
