"""Translates a request to Anthropic's Messages API into the body of a chat completion."""

import re
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.messages import LEFT_OUT
from longdraft.server.served import Body

# Claude Code changes this line often, which would spoil the cached prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}

_Content = str | list[dict[str, Any]]


class _Message(BaseModel, strict=True):
    role: Literal["user", "assistant", "system"]
    content: _Content


class _Thinking(BaseModel, strict=True):
    type: str = "adaptive"
    budget_tokens: int | None = None


class _ToolChoice(BaseModel, strict=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(BaseModel, strict=True):
    effort: str | None = None
    format: dict[str, Any] | None = None


class _Request(BaseModel, strict=True):
    messages: list[_Message]
    system: _Content = ""
    tools: list[dict[str, Any]] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: dict[str, Any] | None = None
    stop_sequences: list[str] | None = None
    chat_template_kwargs: dict[str, Any] = {}


class Translation(NamedTuple):
    chat: Body
    skipped_tools: list[str]  # the types of those that Anthropic hosts or defines


def translate(body: Body) -> Translation:
    request = _Request.model_validate(body)
    if not request.messages:
        raise BadInput('"messages" must hold at least one message.')
    texts = (_BILLING_HEADER.sub("", part["text"]) for part in _parts(request.system))
    system = [{"type": "text", "text": text} for text in texts if text]
    messages: list[Body] = [{"role": "system", "content": system}] if system else []
    for message in request.messages:
        messages += [_assistant(message.content)] if message.role == "assistant" else _others(message)
    choice, variables = request.tool_choice, dict(request.chat_template_kwargs)
    if request.thinking.type in ("enabled", "disabled"):
        variables["enable_thinking"] = request.thinking.type == "enabled"
    own = {
        "messages": messages,
        "tools": [_function(tool) for tool in request.tools if not _is_hosted(tool)],
        "tool_choice": _TOOL_CHOICES.get(choice.type) or {"type": "function", "name": choice.name},
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "stop": request.stop_sequences,
        "reasoning_budget": request.thinking.budget_tokens,
        "reasoning_effort": request.output_config.effort,
        "response_format": request.output_config.format or request.output_format,
        "chat_template_kwargs": variables,
    }
    chat = {name: value for name, value in body.items() if name not in ("n", "logprobs", "top_logprobs")}
    chat |= {name: value for name, value in own.items() if value is not None}
    return Translation(chat, [f"{tool['type']!s:.40}" for tool in request.tools if _is_hosted(tool)])


def _is_hosted(tool: Body) -> bool:
    return tool.get("type") not in (None, "custom") and "input_schema" not in tool


def _function(tool: Body) -> Body:
    function = {"name": tool.get("name"), "description": tool.get("description") or ""}
    function["parameters"] = tool.get("input_schema") or {}
    if tool.get("strict"):
        function["strict"] = True
    return {"type": "function", "function": function}


def _parts(content: Any, is_tool_result: bool = False) -> list[Body]:
    parts = []
    for block in content if isinstance(content, list) else [{"type": "text", "text": content or ""}]:
        match block:
            case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                parts.append({"type": "text", "text": text})
            case {"type": "image" | "document"} if is_tool_result:
                parts.append({"type": "text", "text": LEFT_OUT})
            case _:
                kind = block.get("type") if isinstance(block, dict) else None
                raise BadInput(f"A content block of type {kind!r:.40} cannot be used here. The model reads only text.")
    return parts


def _assistant(content: _Content) -> Body:
    message: Body = {"role": "assistant", "content": content if isinstance(content, str) else ""}
    for block in content if isinstance(content, list) else ():
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            case {"type": "redacted_thinking"}:
                pass
            case {"type": str(kind)} if kind == "server_tool_use" or kind.endswith("_tool_result"):
                pass  # a hosted tool's work, from a turn with another server
            case {"type": "tool_use", "name": name}:
                function = {"name": name, "arguments": block.get("input")}
                message.setdefault("tool_calls", []).append({"id": block.get("id"), "function": function})
            case _:
                message["content"] += _parts([block])[0]["text"]
    return message


def _others(message: _Message) -> list[Body]:
    """The results of tools come first, each as a message of its own."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    messages, rest = [], []
    for block in message.content:
        if block.get("type") == "tool_result":
            content = _parts(block.get("content"), is_tool_result=True)
            messages.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})
        else:
            rest.append(block)
    if rest or not messages:
        messages.append({"role": message.role, "content": _parts(rest)})
    return messages
