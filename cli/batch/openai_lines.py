"""Lines of OpenAI's Batch API: a body is translated into the fields of our lines, and answered in its own format."""

import json
from dataclasses import dataclass, replace
from typing import Any

from gguf_loader.errors import BadInput
from runtime.chat.openai_format import Completion
from runtime.options import GenerateOptions

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"

_FOR_THE_SERVICE = "id", "user", "stream", "stream_options", "store", "metadata", "service_tier"
# Fields that would change the reply and are not implemented. Each may have the value that asks for nothing.
_UNSUPPORTED: dict[str, Any] = {
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "echo": False,
    "suffix": "",
    "best_of": 1,
    # These are vLLM's.
    "min_tokens": 0,
    "repetition_penalty": 1,
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")),
}


def is_openai_line(line: dict[str, Any]) -> bool:
    """One of our own lines may carry a `custom_id` too."""
    is_ours = "id" in line and ("prompt" in line or "messages" in line)
    return "custom_id" in line and not is_ours


@dataclass(frozen=True)
class OpenAiLine:
    """What such a line says beyond the fields of ours."""

    url: str = CHAT
    model: str | None = None  # it is only echoed
    reasoning_effort: str | None = None
    template_variables: dict[str, Any] | None = None

    def options(self, defaults: GenerateOptions) -> GenerateOptions:
        variables = {**defaults.template_variables, **(self.template_variables or {})}
        options = replace(defaults, raw=defaults.raw or self.url == TEXT, template_variables=variables)
        if "enable_thinking" in (self.template_variables or {}):  # the line wins over -rea
            options = replace(options, enable_thinking=None)
        if self.reasoning_effort == "none":
            return replace(options, enable_thinking=False)
        return replace(options, reasoning_effort=self.reasoning_effort or defaults.reasoning_effort)

    def answer(self, custom_id: object, completion: Completion) -> dict[str, Any]:
        completion = replace(completion, model=self.model or completion.model)
        body = completion.as_text() if self.url == TEXT else completion.as_chat()
        response = {"status_code": 200, "request_id": f"req_{completion.id}", "body": body}
        return {"id": f"batch_req_{completion.id}", "custom_id": custom_id, "response": response, "error": None}


def error_record(record_id: str, custom_id: object, line: int, error: Exception) -> dict[str, Any]:
    code = "invalid_request" if isinstance(error, BadInput) else "server_error"
    described = {"code": code, "message": str(error), "line": line}
    return {"id": f"batch_req_{record_id}", "custom_id": custom_id, "response": None, "error": described}


def translated(line: dict[str, Any]) -> tuple[dict[str, Any], OpenAiLine]:
    """`line` has no null fields, and nor has its body."""
    url = line.get("url", CHAT)
    if url not in (CHAT, TEXT):
        raise BadInput(f'"url" must be {CHAT} or {TEXT}, but it is {json.dumps(url):.60}.')
    needed = "messages" if url == CHAT else "prompt"
    if not isinstance(line.get("body"), dict) or needed not in line["body"]:
        raise BadInput(f'A line for {url} needs a "body" with "{needed}".')
    fields = {name: value for name, value in line["body"].items() if name not in _FOR_THE_SERVICE}
    if fields.get("tool_choice") == "none":
        fields |= {"tools": [], "tool_choice": "auto"}
    if not fields.get("tools"):
        fields.pop("parallel_tool_calls", None)
    for name, harmless in _UNSUPPORTED.items():
        if (value := fields.pop(name, harmless)) != harmless:
            raise BadInput(f'"{name}": {json.dumps(value):.60} is not supported. Leave it out.')
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if (top := _taken(fields, "top_logprobs", int, "a whole number")) is not None:
        if top and fields.get("logprobs") is not True:
            raise BadInput('"top_logprobs" needs "logprobs": true.')
        fields["logprobs"] = top if fields.get("logprobs") else False
    if "response_format" in fields:
        fields |= _schema_field(fields.pop("response_format"))
    return fields, OpenAiLine(
        url,
        _taken(fields, "model", str, "text"),
        _taken(fields, "reasoning_effort", str, "text"),
        _taken(fields, "chat_template_kwargs", dict, "an object"),
    )


def _taken(fields: dict[str, Any], name: str, kind: type, description: str) -> Any:
    value = fields.pop(name, None)
    if value is not None and type(value) is not kind:
        raise BadInput(f'"{name}" must be {description}, but it is {json.dumps(value):.60}.')
    return value


def _schema_field(response_format: Any) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {"json_schema": None}
        case {"type": "json_object"}:
            return {"json_schema": response_format.get("schema") or {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise BadInput('"response_format" needs the "type" text or json_object, or json_schema with its "schema".')
