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
        self._open: dict[tuple[str | None, str], list[tuple[Choice, Ticket]]] = {}

    @contextmanager
    def holding(self, key_digest: str | None, own_id: str, choices: list[tuple[Choice, Ticket]]) -> Iterator[None]:
        self._open[key_digest, own_id] = choices
        try:
            yield
        finally:
            del self._open[key_digest, own_id]

    def end_thought(self, key_digest: str | None, own_id: str) -> bool:
        """Return whether such a completion is under way."""
        choices = self._open.get((key_digest, own_id), [])
        for choice, ticket in choices:
            closing = closing_budget(self._tokenizer, choice.parsing, choice.request.segments[-1])
            self._thread.answer_now(ticket, closing)
        return bool(choices)


def control(completions: list[OpenCompletions], key_digest: str | None, body: Body) -> Body:
    """`completions` are those of each loaded model."""
    if not isinstance(body.get("id"), str) or not body["id"]:
        raise BadInput('The body needs the "id" of a completion that is under way.')
    if body.get("action") != "reasoning_end":
        raise BadInput('"action" must be "reasoning_end".')
    if any(each.end_thought(key_digest, body["id"].removeprefix("chatcmpl-")) for each in completions):
        return {"success": True}
    return {"success": False, "message": "No completion with this id is under way."}
