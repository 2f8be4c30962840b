"""Lines of OpenAI's Batch API: a body is translated into the fields of our lines, and answered in its own format."""

import json
from dataclasses import dataclass, replace
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.requests.fields import pop_typed
from longdraft.runtime.requests.openai_body import body_fields
from longdraft.runtime.requests.openai_format import Completion
from longdraft.runtime.requests.other_fields import unsupported

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def is_openai_line(line: dict[str, Any]) -> bool:
    """One of our own lines may carry a `custom_id` too."""
    is_ours = "id" in line and ("prompt" in line or "messages" in line)
    return "custom_id" in line and not is_ours


@dataclass(frozen=True)
class OpenAiLine:
    """What such a line says beyond the fields of ours."""

    url: str = CHAT
    model: str | None = None  # it is only echoed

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
    fields = body_fields(line["body"])
    if lora := fields.pop("lora", None):
        raise unsupported("lora", lora)
    return fields, OpenAiLine(url, pop_typed(fields, "model", str, "text"))
