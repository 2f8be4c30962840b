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
from starlette.types import ASGIApp, Receive, Scope, Send

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.strict_json import HalfCharacter, parse_json
from longdraft.runtime.requests.fields import pop_typed, without_nulls
from longdraft.server import anthropic_messages, llama_completion, openai_completions, openai_responses, status, tokens
from longdraft.server.access import HEALTH_PATHS, KEY_DIGEST
from longdraft.server.control import control
from longdraft.server.errors import ApiError, as_api_error
from longdraft.server.large_json import LargeJsonResponse
from longdraft.server.log import log
from longdraft.server.model_instance import ModelInstance
from longdraft.server.model_pool import ManyModels, ModelPool
from longdraft.server.replying import GenerationResponse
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


class _Deferred(Response):
    """It does its work while it is sent, so that a model can be held until the last byte."""

    def __init__(self, respond: ASGIApp) -> None:
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def make_app(pool: ModelPool, lists_slots: bool) -> Starlette:
    def generating(prepare: Callable[[ServedModel, Body], Writer]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            pool.check_room()
            body, notes = await _parsed_body(request)

            async def respond(scope: Scope, receive: Receive, send: Send) -> None:
                async with pool.holding(_model_name(body), request.is_disconnected) as instance:
                    instance.shared.queue.check_ready()
                    try:
                        writer = await run_in_threadpool(prepare, instance.served, body)
                    finally:
                        # Stopping ends a running template, whose error is not the request's fault.
                        pool.check_running()
                    writer.task.notes += notes
                    await GenerationResponse(instance.shared, writer)(scope, receive, send)

            return _Deferred(respond)

        return endpoint

    def computing(compute: Callable[[ServedModel, Body], Body]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body, _ = await _parsed_body(request)
            async with pool.describing(_model_name(body), request.is_disconnected) as instance:
                return await run_in_threadpool(lambda: LargeJsonResponse(compute(instance.served, body)))

        return endpoint

    def describing(describe: Callable[[ModelInstance], Any]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            pool.check_health()
            async with pool.describing(request.query_params.get("model"), request.is_disconnected) as instance:
                return JSONResponse(describe(instance))

        return endpoint

    async def properties(request: Request) -> Response:
        if isinstance(pool, ManyModels) and not request.query_params.get("model"):
            pool.check_health()
            return JSONResponse(status.router_properties())
        return await describing(status.properties)(request)

    async def no_slots(_: Request) -> Response:
        raise ApiError(501, "The server was started with --no-slots.")

    async def health(_: Request) -> Response:
        pool.check_health()
        return JSONResponse({"status": "ok"})

    async def models(_: Request) -> Response:
        pool.check_health()
        entries = [status.model_entry(name, pool.instances.get(name)) for name in await pool.names()]
        return JSONResponse({"object": "list", "data": entries})

    async def model(request: Request) -> Response:
        pool.check_health()
        name = request.path_params["name"]
        return JSONResponse(status.model_entry(name, pool.instances.get(await pool.listed_name(name))))

    async def control_thought(request: Request) -> Response:
        body, _ = await _parsed_body(request)
        completions = [instance.shared.completions for instance in pool.instances.values() if instance.queue]
        return JSONResponse(control(completions, request.scope.get(KEY_DIGEST), body))

    async def metrics(_: Request) -> Response:
        return Response(pool.settings.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    reading: dict[str, Endpoint] = {
        **dict.fromkeys(HEALTH_PATHS, health),
        **dict.fromkeys(("/v1/models", "/models"), models),
        "/v1/models/{name:path}": model,
        "/props": properties,
        "/slots": describing(status.slot_list) if lists_slots else no_slots,
        "/tokenizer_info": describing(lambda instance: tokens.tokenizer_info(instance.served)),
        "/metrics": metrics,
    }
    routes = [Route(path, generating(prepare), methods=["POST"]) for path, prepare in _GENERATING.items()]
    routes += [Route(path, computing(compute), methods=["POST"]) for path, compute in _COMPUTING.items()]
    routes += [Route(path, endpoint) for path, endpoint in reading.items()]
    routes.append(Route("/v1/chat/completions/control", control_thought, methods=["POST"]))
    errors = ApiError, BadInput, ValidationError, HTTPException, Exception
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refuse))


def _model_name(body: Body) -> str | None:
    name: str | None = pop_typed(dict(body), "model", str, "text")
    return name


async def _parsed_body(request: Request) -> tuple[Body, list[str]]:
    """With notes on what was mended."""
    return await run_in_threadpool(_parsed, await _read_body(request))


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


def _parsed(data: bytes) -> tuple[Body, list[str]]:
    """Agents cut a tool's output in the middle of an emoji, and then send it with every later request."""
    notes = []
    try:
        try:
            body = parse_json(text := data.decode("utf-8-sig"))
        except HalfCharacter:
            body = parse_json(text, mends=True)
            notes.append("half of a character, such as a cut emoji, is replaced by U+FFFD")
    except ValueError as error:
        raise BadInput(f"The body is not valid JSON: {error}.") from error
    if not isinstance(body, dict):
        raise BadInput("The body must be a JSON object.")
    return without_nulls(body), notes


async def _refuse(request: Request, error: Exception) -> Response:
    """An error's message can quote the request, and so can an unknown path. Neither goes to the log."""
    refusal, path = as_api_error(error), request.scope["path"]
    if path in _GENERATING or path in _COMPUTING:
        log(path, f"refused with {refusal.status}, {refusal.type}")
    return refusal.response(path)
