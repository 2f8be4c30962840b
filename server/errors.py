"""Errors, in the shapes that each dialect's clients read."""

from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.errors import describe

CANNOT_LOAD = "The model cannot be loaded. The server's log has the cause."
SHUTTING_DOWN = "The server is shutting down."

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    502: "server_error",
    503: "unavailable_error",
}
_ANTHROPIC_TYPES = {
    413: "request_too_large",
    500: "api_error",
    501: "api_error",
    502: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.type = _TYPES.get(status, "invalid_request_error")

    def for_openai(self) -> dict[str, Any]:
        """As llama-server has it, with the status as its code."""
        return {"error": {"code": self.status, "message": str(self), "type": self.type}}

    def for_anthropic(self) -> dict[str, Any]:
        return {"type": "error", "error": {"type": _ANTHROPIC_TYPES.get(self.status, self.type), "message": str(self)}}

    def response(self, path: str) -> JSONResponse:
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return JSONResponse(body, self.status, {"Retry-After": "1"} if self.status in (429, 503) else None)


class Overflow(ApiError):
    """An agent compacts its history only if it recognises this error, and each looks for another wording."""

    CODE = "context_length_exceeded"

    def __init__(self, tokens: int | None, context: int, counted: int = 0) -> None:
        """A prompt that is far too long is `counted` only so far."""
        count = f"more than {max(context, counted)}" if tokens is None else tokens
        message = f"prompt is too long: {count} tokens > {context - 1} maximum. "
        message += (
            f"The request exceeds the available context size: this model's maximum context length is {context} tokens."
        )
        super().__init__(400, message)
        self._sizes = {"n_prompt_tokens": tokens, "n_ctx": context}

    def for_openai(self) -> dict[str, Any]:
        return {"error": {"code": self.CODE, "message": str(self), "type": "exceed_context_size_error"} | self._sizes}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case BadInput():
            return ApiError(400, str(error))
        case ValidationError():
            first = error.errors()[0]
            return ApiError(400, f'"{".".join(map(str, first["loc"])):.100}" cannot be used: {first["msg"]}.')
        case HTTPException(status_code=404):
            return ApiError(404, "There is no such route. longdraft serves text generation only.")
        case HTTPException():
            return ApiError(error.status_code, error.detail)
    return ApiError(500, describe(error))
