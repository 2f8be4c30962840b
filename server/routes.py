"""The table of routes, and the reading of request bodies."""

from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import say
from longdraft.runtime.chat.strict_json import parse_json
from longdraft.runtime.requests.fields import without_nulls
from longdraft.server import anthropic_messages, llama_completion, openai_completions, openai_responses, status, tokens
from longdraft.server.access import HEALTH_PATHS, KEY_NUMBER
from longdraft.server.errors import ApiError, as_api_error
from longdraft.server.large_json import LargeJsonResponse
from longdraft.server.replying import GenerationResponse, Shared
from longdraft.server.served import Body, ServedModel
from longdraft.server.writer import Writer

MAX_BODY_BYTES = 16 << 20

Endpoint = Callable[[Request], Awaitable[Response]]

_GENERATING: dict[str, Callable[[ServedModel, Body], Writer]] = {
    "/v1/chat/completions": openai_completions.chat_completion,
    "/chat/completions": openai_completions.chat_completion,
    "/v1/completions": openai_completions.text_completion,
    "/v1/responses": openai_responses.response,
    "/responses": openai_responses.response,
    "/v1/messages": anthropic_messages.message,
    "/completion": llama_completion.completion,
    "/completions": llama_completion.completion,
}
_COMPUTING: dict[str, Callable[[ServedModel, Body], Body]] = {
    "/v1/messages/count_tokens": anthropic_messages.count_tokens,
    "/v1/responses/input_tokens": openai_responses.count_input_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/apply-template": tokens.apply_template,
}


def make_app(served: ServedModel, shared: Shared, slots: int, lists_slots: bool, provenance: Body) -> Starlette:
    queue = shared.queue

    def generating(prepare: Callable[[ServedModel, Body], Writer]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            queue.check_ready()
            queue.check_room(1)
            data = await _read_body(request)
            try:
                return GenerationResponse(shared, await run_in_threadpool(lambda: prepare(served, _parsed(data))))
            finally:
                if queue.is_stopping:  # Stopping ends a running template, whose error is then not the request's fault.
                    queue.check_room(1)

        return endpoint

    def computing(compute: Callable[[ServedModel, Body], Body]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            data = await _read_body(request)
            return await run_in_threadpool(lambda: LargeJsonResponse(compute(served, _parsed(data))))

        return endpoint

    def describing(describe: Callable[[Request], Any]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            queue.check_ready()
            return JSONResponse(describe(request))

        return endpoint

    def slot_list(_: Request) -> list[Body]:
        if not lists_slots:
            raise ApiError(501, "The server was started with --no-slots.")
        return status.slot_list(served, queue, slots)

    async def control(request: Request) -> Response:
        body = await run_in_threadpool(_parsed, await _read_body(request))
        return JSONResponse(shared.completions.control(request.scope.get(KEY_NUMBER), body))

    async def metrics(_: Request) -> Response:
        return Response(shared.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    descriptions: dict[str, Callable[[Request], Any]] = {
        **dict.fromkeys(HEALTH_PATHS, lambda _: {"status": "ok"}),
        **dict.fromkeys(("/v1/models", "/models"), lambda _: status.models(served)),
        "/v1/models/{name:path}": lambda request: status.model_entry(served, request.path_params["name"]),
        "/props": lambda _: status.properties(served, slots, provenance),
        "/slots": slot_list,
        "/tokenizer_info": lambda _: tokens.tokenizer_info(served),
    }
    routes = [Route(path, generating(prepare), methods=["POST"]) for path, prepare in _GENERATING.items()]
    routes += [Route(path, computing(compute), methods=["POST"]) for path, compute in _COMPUTING.items()]
    routes += [Route(path, describing(describe)) for path, describe in descriptions.items()]
    routes += [Route("/metrics", metrics), Route("/v1/chat/completions/control", control, methods=["POST"])]
    errors = ApiError, BadInput, ValidationError, HTTPException, Exception
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refuse))


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise BadInput("The body was cut off.") from None
    return bytes(data)


def _parsed(data: bytes) -> Body:
    try:
        body = parse_json(data.decode("utf-8-sig"))
    except ValueError as error:
        raise BadInput(f"The body is not valid JSON: {error}.") from error
    if not isinstance(body, dict):
        raise BadInput("The body must be a JSON object.")
    return without_nulls(body)


async def _refuse(request: Request, error: Exception) -> Response:
    """An error's message can quote the request, and so can an unknown path. Neither goes to the log."""
    refusal, path = as_api_error(error), request.scope["path"]
    if path in _GENERATING or path in _COMPUTING:
        say(f"{path} | refused with {refusal.status}, {refusal.type}")
    return refusal.response(path)
