"""Translates a request to OpenAI's Responses API into the body of a chat completion."""

import json
from typing import Any, NamedTuple

from pydantic import BaseModel

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.messages import LEFT_OUT
from longdraft.runtime.chat.tools import custom_as_function
from longdraft.runtime.chat.turn_order import GO_ON
from longdraft.server.hosted_results import as_text
from longdraft.server.served import Body, chat_body

_STATEFUL = "previous_response_id", "conversation", "background", "prompt"
_BOOKKEEPING = "type", "id", "call_id", "status", "caller"  # of a call's item. Its other fields are its arguments.


class _Reasoning(BaseModel, strict=True):
    effort: str | None = None


class _TextOptions(BaseModel, strict=True):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class _Request(BaseModel, strict=True):
    input: str | list[dict[str, Any]] = []
    instructions: str = ""
    tools: list[dict[str, Any]] = []
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    include: list[str] = []


class _ToolUpdate(BaseModel, strict=True):
    replace: list[dict[str, Any]] | None = None
    add: list[dict[str, Any]] | None = None
    remove: list[dict[str, Any]] | None = None


class _ConfigurationUpdate(BaseModel, strict=True):
    reasoning: _Reasoning | None = None
    text: _TextOptions | None = None
    tools: _ToolUpdate | None = None


class OfferedTool(NamedTuple):
    """A tool as the client knows it. The model sees only plain functions."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # its input is one text


class Translation:
    """`chat` is the body of the chat completion, and `notes` say what was left out of it."""

    def __init__(self, body: Body) -> None:
        for name in _STATEFUL:
            if body.get(name):
                raise BadInput(
                    f'"{name}" is not supported, since nothing is stored. Send the whole history as "input".'
                )
        request = _Request.model_validate(body)
        if request.top_logprobs or "message.output_text.logprobs" in request.include:
            raise BadInput("Log probabilities are not supported here. Ask /v1/chat/completions for them.")
        if not (request.input or request.instructions):
            raise BadInput('The request needs an "input".')
        self.notes = ['the field "text.verbosity" has no effect'] if request.text.verbosity else []
        self.tools: dict[str, OfferedTool] = {}  # by the name that the model sees
        self._functions: dict[str, Body] = {}
        self._effort, self._format = request.reasoning.effort, request.text.format
        self._messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
        self._add_tools(request.tools)
        for item in [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input:
            self._add_item(item)
        own = {
            "messages": self._messages or [{"role": "user", "content": GO_ON}],
            "tools": [{"type": "function", "function": function} for function in self._functions.values()],
            "tool_choice": _flat_choice(body.get("tool_choice")),
            "max_tokens": request.max_output_tokens,
            "reasoning_effort": self._effort,
            "response_format": self._format,
        }
        self.chat = chat_body(body, (*_Request.model_fields, *_STATEFUL), own)

    def _add_tools(self, tools: list[Any], namespace: str | None = None) -> None:
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(name), "tools": list(inner)} if namespace is None:
                    self._add_tools(inner, name)
                case {"type": "function" | "custom" as kind, "name": str(name)}:
                    flat = _flat_name(name, namespace)
                    function = {
                        "description": tool.get("description") or "",
                        "parameters": tool.get("parameters") or {},
                    }
                    function = {"name": flat} | (custom_as_function(tool) if kind == "custom" else function)
                    self._functions[flat] = function | {"name": flat} | ({"strict": True} if tool.get("strict") else {})
                    self.tools[flat] = OfferedTool(name, namespace, kind == "custom")
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    self.notes.append(f"the hosted tool {kind:.40} is not offered to the model")
                case _:
                    raise BadInput('A tool needs a "type" and a "name".')

    def _update(self, update: _ConfigurationUpdate) -> None:
        """Chat templates have one list of tools and one effort, so a change holds for the whole conversation."""
        self._effort = (update.reasoning and update.reasoning.effort) or self._effort
        self._format = (update.text and update.text.format) or self._format
        tools = update.tools or _ToolUpdate()
        if tools.replace is not None:
            self._functions.clear()
        for tool in tools.remove or ():
            name, namespace = tool.get("name"), tool.get("namespace")
            for flat, offered in self.tools.items():
                if (offered.name, offered.namespace) == (name, namespace) or offered.namespace == (name or ""):
                    self._functions.pop(flat, None)
        self._add_tools([*(tools.replace or ()), *(tools.add or ())])

    def _add_item(self, item: Body) -> None:
        match item:
            case {"type": "function_call", "name": str(name), "arguments": arguments}:
                self._add_call(item, name, arguments)
            case {"type": "custom_tool_call", "name": str(name), "input": text}:
                self._add_call(item, name, {"input": text})
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                self._add_result(item, output)
            case {"type": "mcp_call", "name": str(name), "arguments": arguments}:
                self._add_call(item, name, arguments)
                self._add_result(item, as_text(item.get("output") or item.get("error") or ""))
            case {"type": "reasoning"}:
                if text := _text(item.get("content") or item.get("summary")):
                    turn = self._assistant_turn()
                    turn["reasoning_content"] = turn.get("reasoning_content", "") + text
            case {"role": "assistant", "content": content} if item.get("type") in (None, "message"):
                turn = self._assistant_turn()
                turn["content"] = "\n\n".join(filter(None, (turn["content"], _text(content))))
            case {"role": role, "content": content} if item.get("type") in (None, "message"):
                self._messages.append({"role": role, "content": content})
            case {"type": "additional_tools" | "tool_search_output", "tools": list(tools)}:
                self._add_tools(tools)
            case {"type": "configuration_update"}:
                self._update(_ConfigurationUpdate.model_validate(item))
            case {"type": str(kind)} if kind not in ("message", "function_call", "function_call_output"):
                self._add_other_item(kind, item)
            case {"id": str()} if "role" not in item and item.get("type") is None:
                self._add_other_item("item_reference", item)
            case _:
                raise BadInput(f'"input" has an item of type {item.get("type")!r:.40} that is incomplete.')

    def _add_other_item(self, kind: str, item: Body) -> None:
        """The calls of a built-in tool become those of a function. A hosted tool's item holds its result too."""
        if kind.endswith("_call_output"):
            self._add_result(item, as_text(item.get("output", "")))
        elif kind.endswith("_call") and kind not in ("tool_search_call", "image_generation_call"):
            arguments = {key: value for key, value in item.items() if key not in (*_BOOKKEEPING, "results", "outputs")}
            self._add_call(item, kind.removesuffix("_call"), arguments)
            if "call_id" not in item:
                self._add_result(item, as_text(item.get("results") or item.get("outputs") or ""))
        else:
            self.notes.append(f"an item of type {json.dumps(kind):.60} is left out of the prompt")

    def _assistant_turn(self) -> Body:
        """Adjacent items of the assistant are one turn."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": ""})
        return self._messages[-1]

    def _add_call(self, item: Body, name: str, arguments: Any) -> None:
        function = {"name": _flat_name(name, item.get("namespace")), "arguments": arguments}
        call = {"id": _call_id(item), "type": "function", "function": function}
        self._assistant_turn().setdefault("tool_calls", []).append(call)

    def _add_result(self, item: Body, output: Any) -> None:
        self._messages.append({"role": "tool", "tool_call_id": _call_id(item), "content": output})


def _call_id(item: Body) -> Any:
    return item.get("call_id") or item.get("id")


def _flat_name(name: str, namespace: object) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def _flat_choice(choice: Any) -> Any:
    match choice:
        case {"name": str(name), "namespace": str(namespace)}:
            return {"type": "function", "name": _flat_name(name, namespace)}
        case {"type": "allowed_tools", "tools": list(tools)}:
            return choice | {"tools": list(map(_flat_choice, tools))}
    return choice


def _text(content: Any) -> str:
    if isinstance(content, str) or content is None:
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": "input_image" | "input_file"}:
                texts.append(LEFT_OUT)
            case _:
                raise BadInput("An assistant's content must be text, or an array of text parts.")
    return "".join(texts)
