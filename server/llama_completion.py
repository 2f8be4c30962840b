"""llama-server's own completion route."""

from longdraft.runtime.generation.events import Token
from longdraft.runtime.requests.fields import pop_typed
from longdraft.server.choice import Choice, Update
from longdraft.server.openai_completions import prompts_of
from longdraft.server.served import Body, ServedModel, Task
from longdraft.server.writer import Event, Writer

_STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit"}


def completion(served: ServedModel, body: Body) -> Writer:
    own = dict(body)
    if pop_typed(own, "return_tokens", bool, "true or false"):
        own["return_token_ids"] = True
    return _CompletionWriter(served, served.text_task(own, prompts_of(body)))


class _CompletionWriter(Writer):
    def __init__(self, served: ServedModel, task: Task) -> None:
        super().__init__(task)
        self._piece = served.tokenizer.piece

    def ping(self) -> list[Event]:
        return [Event(self._part(choice, "", [])) for choice in self.task.choices if not choice.finished][:1]

    def update(self, choice: Choice, update: Update) -> list[Event]:
        text = "".join(change.text for change in update.changes)
        if update.token:
            return [Event(self._part(choice, text, [update.token]))]
        rest = [Event(self._part(choice, text, []))] if text else []
        return [*rest, Event(self._part(choice, "", []) | self._ending(choice))]

    def whole(self) -> Body | list[Body]:
        replies = []
        for choice in self.task.choices:
            reply = self._part(choice, choice.text_of("answer"), choice.tokens) | self._ending(choice)
            replies.append(reply if self.task.returns_ids else reply | {"tokens": []})
        return replies if len(replies) > 1 else replies[0]

    def _part(self, choice: Choice, text: str, tokens: list[Token]) -> Body:
        part = {"index": choice.index, "content": text, "tokens": [token.id for token in tokens], "stop": False}
        if self.task.options.logprobs is not None and tokens:
            part["completion_probabilities"] = list(map(self._probabilities, tokens))
        return part

    def _ending(self, choice: Choice) -> Body:
        assert choice.finished
        return self.task.extra_fields() | {
            "stop": True,
            "model": self.task.model,
            "stop_type": _STOP_TYPES[choice.ending],
            "stopping_word": choice.stop_string or "",
            "tokens_predicted": len(choice.tokens),
            "tokens_evaluated": len(choice.request.prompt),
            "tokens_cached": choice.cached_tokens,
            "truncated": choice.ending == "length" and choice.finished.reason == "context",
            "seed": choice.request.sampling.seed,
            "timings": choice.timings(),
        }

    def _probabilities(self, token: Token) -> Body:
        def entry(token_id: int, logprob: float) -> Body:
            piece = self._piece(token_id)
            return {"id": token_id, "token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

        assert token.logprobs
        return entry(token.id, token.logprobs.own) | {"top_logprobs": [entry(*each) for each in token.logprobs.top]}
