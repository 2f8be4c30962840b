"""llama-server's `POST /v1/chat/completions/control`, which ends the thought of a reply that is under way."""

from collections.abc import Iterator
from contextlib import contextmanager

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.requests.budgets import closing_budget
from longdraft.runtime.worker.engine_thread import EngineThread, Ticket
from longdraft.server.choice import Choice
from longdraft.server.served import Body


class OpenCompletions:
    """Its methods belong to the event loop. A completion can be reached only with the API key that began it."""

    def __init__(self, thread: EngineThread, tokenizer: Tokenizer) -> None:
        self._thread = thread
        self._tokenizer = tokenizer
        self._open: dict[tuple[int | None, str], list[tuple[Choice, Ticket]]] = {}

    @contextmanager
    def holding(self, key_number: int | None, own_id: str, choices: list[tuple[Choice, Ticket]]) -> Iterator[None]:
        self._open[key_number, own_id] = choices
        try:
            yield
        finally:
            del self._open[key_number, own_id]

    def control(self, key_number: int | None, body: Body) -> Body:
        if not isinstance(body.get("id"), str) or not body["id"]:
            raise BadInput('The body needs the "id" of a completion that is under way.')
        if body.get("action") != "reasoning_end":
            raise BadInput('"action" must be "reasoning_end".')
        choices = self._open.get((key_number, body["id"].removeprefix("chatcmpl-")))
        if not choices:
            return {"success": False, "message": "No completion with this id is under way."}
        for choice, ticket in choices:
            self._thread.answer_now(
                ticket, closing_budget(self._tokenizer, choice.parsing, choice.request.segments[-1])
            )
        return {"success": True}
