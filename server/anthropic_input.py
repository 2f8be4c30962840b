"""Translates a request to Anthropic's Messages API into the body of a chat completion."""

import json
import re
from typing import Any, Literal

from pydantic import BaseModel

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.messages import LEFT_OUT
from longdraft.server.hosted_results import as_text
from longdraft.server.served import Body, chat_body

# Claude Code changes this line often, which would spoil the cached prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_MEDIA = "image", "document", "container_upload"

_Content = str | list[dict[str, Any]]


class _OutputConfig(BaseModel, strict=True):
    effort: str | None = None
    format: dict[str, Any] | None = None


class _Message(BaseModel, strict=True):
    role: Literal["user", "assistant", "system"]
    content: _Content = ""
    output_config: _OutputConfig | None = None  # A system message can change the effort.


class _Thinking(BaseModel, strict=True):
    type: str = "adaptive"
    budget_tokens: int | None = None


class _ToolChoice(BaseModel, strict=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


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


class Translation:
    """`chat` is the body of the chat completion, and `notes` say what was left out of it."""

    def __init__(self, body: Body) -> None:
        request = _Request.model_validate(body)
        if not request.messages:
            raise BadInput('"messages" must hold at least one message.')
        self.notes: list[str] = []
        self._tools, self._removed = list(request.tools), list[Any]()
        texts = (_BILLING_HEADER.sub("", part["text"]) for part in self._parts(request.system))
        system = [{"type": "text", "text": text} for text in texts if text]
        self._messages: list[Body] = [{"role": "system", "content": system}] if system else []
        effort = request.output_config.effort
        for message in request.messages:
            self._add(message)
            effort = (message.output_config and message.output_config.effort) or effort
        choice, variables = request.tool_choice, dict(request.chat_template_kwargs)
        if request.thinking.type in ("enabled", "disabled"):
            variables["enable_thinking"] = request.thinking.type == "enabled"
        own = {
            "messages": self._messages,
            "tools": self._functions(),
            "tool_choice": _TOOL_CHOICES.get(choice.type) or {"type": "function", "name": choice.name},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "stop": request.stop_sequences,
            "reasoning_budget": request.thinking.budget_tokens,
            "reasoning_effort": effort,
            "response_format": request.output_config.format or request.output_format,
            "chat_template_kwargs": variables,
        }
        self.chat = chat_body(body, _Request.model_fields, own)

    def _functions(self) -> list[Body]:
        functions = []
        for tool in self._tools:
            if tool.get("type") not in (None, "custom") and "input_schema" not in tool:
                self.notes.append(f"the hosted tool {tool['type']!s:.40} is not offered to the model")
            elif tool.get("name") not in self._removed:
                function = {"name": tool.get("name"), "description": tool.get("description") or ""}
                function["parameters"] = tool.get("input_schema") or {}
                functions.append(
                    {"type": "function", "function": function | ({"strict": True} if tool.get("strict") else {})}
                )
        return functions

    def _add(self, message: _Message) -> None:
        if isinstance(message.content, str):
            if message.content or message.role != "system":
                self._messages.append({"role": message.role, "content": message.content})
        elif message.role == "assistant":
            self._add_assistant(message.content)
        else:
            self._add_others(message.role, message.content)

    def _add_assistant(self, blocks: list[Body]) -> None:
        """The result of a hosted tool or an MCP server's tool stands inside the assistant's message, and splits it."""
        message: Body = {"role": "assistant", "content": ""}
        self._messages.append(message)
        for block in blocks:
            if block.get("type") == "mcp_tool_result":
                self._add_result(block)
                continue
            if str(block.get("type")).endswith("_tool_result"):
                self._add_result(block | {"content": as_text(block.get("content"))})
                continue
            if self._messages[-1] is not message:
                self._messages.append(message := {"role": "assistant", "content": ""})
            match block:
                case {"type": "thinking", "thinking": str(text)}:
                    message["reasoning_content"] = message.get("reasoning_content", "") + text
                case {"type": "redacted_thinking"}:
                    pass
                case {"type": "tool_use" | "mcp_tool_use" | "server_tool_use", "name": name}:
                    function = {"name": name, "arguments": block.get("input")}
                    message.setdefault("tool_calls", []).append({"id": block.get("id"), "function": function})
                case _:
                    message["content"] += "".join(part["text"] for part in self._parts([block]))

    def _add_others(self, role: str, blocks: list[Body]) -> None:
        """The results of tools come first, each as a message of its own."""
        results = [block for block in blocks if block.get("type") == "tool_result"]
        for block in results:
            self._add_result(block)
        parts = self._parts([block for block in blocks if block.get("type") != "tool_result"])
        if parts or (role == "user" and not results):
            self._messages.append({"role": role, "content": parts})

    def _add_result(self, block: Body) -> None:
        content = self._parts(block.get("content") or ("Error." if block.get("is_error") else ""))
        self._messages.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})

    def _parts(self, content: Any) -> list[Body]:
        blocks = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
        return [{"type": "text", "text": text} for block in blocks for text in self._texts(block)]

    def _texts(self, block: Any) -> list[str]:
        match block:
            case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
                return [text]
            case {"type": "compaction", "content": str(text)}:
                return [text]
            case {
                "type": "document",
                "source": {"type": "text", "data": inner} | {"type": "content", "content": inner},
            }:
                return [*_labels(block, "title", "context"), *(part["text"] for part in self._parts(inner))]
            case {"type": "search_result", "content": inner}:
                return [*_labels(block, "title", "source"), *(part["text"] for part in self._parts(inner))]
            case {"type": kind} if kind in _MEDIA:
                return [LEFT_OUT]
            case {"type": "tool_addition" | "tool_removal" as kind, "tool": dict(tool)}:
                self._change_tools(tool, is_added=kind == "tool_addition")
            case {"type": str(kind)} if kind not in ("text", "tool_use", "tool_result", "thinking"):
                self.notes.append(f"a content block of type {json.dumps(kind):.60} is left out of the prompt")
            case _:
                kind = block.get("type") if isinstance(block, dict) else None
                raise BadInput(f"A content block of type {kind!r:.40} is incomplete, or cannot be used here.")
        return []

    def _change_tools(self, tool: Body, is_added: bool) -> None:
        """Chat templates have one list of tools, so a change holds for the whole conversation."""
        definition = tool.get("definition") if isinstance(tool.get("definition"), dict) else None
        name = (definition or tool).get("name")
        self._removed = [other for other in self._removed if other != name] + ([] if is_added else [name])
        if definition:
            self._tools = [*(other for other in self._tools if other.get("name") != name), definition]


def _labels(block: Body, *keys: str) -> list[str]:
    return [f"{block[key]}\n" for key in keys if isinstance(block.get(key), str) and block[key]]
