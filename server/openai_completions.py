"""OpenAI's chat completions and text completions."""

from abc import abstractmethod
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.partial_json import arguments_so_far
from longdraft.runtime.generation.events import Token
from longdraft.runtime.requests.fields import pop_typed
from longdraft.runtime.requests.openai_format import (
    chat_logprobs,
    chat_message,
    logprobs_entry,
    text_logprobs,
    tool_call,
    usage,
)
from longdraft.server.choice import Block, Choice, Update
from longdraft.server.served import Body, ServedModel, Task
from longdraft.server.writer import Event, Writer

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "calls": "tool_calls", "length": "length"}


def chat_completion(served: ServedModel, body: Body) -> Writer:
    return _ChatWriter(served, served.chat_task(body), body)


def text_completion(served: ServedModel, body: Body) -> Writer:
    own = dict(body)
    echoes, prompts = pop_typed(own, "echo", bool, "true or false"), prompts_of(body)
    task = served.text_task(own, prompts, scores_prompts=bool(echoes) and own.get("logprobs", False) is not False)
    return _TextWriter(served, task, body, prompts if echoes else None)


def prompts_of(body: Body) -> list[Any]:
    """An array with an id in it is one prompt. Any other array is several."""
    prompt = body.get("prompt")
    if not isinstance(prompt, str | list) or prompt == []:
        raise BadInput('"prompt" must be text, an array of token ids, or an array of those.')
    return [prompt] if isinstance(prompt, str) or any(type(part) is int for part in prompt) else prompt


class _CompletionWriter(Writer):
    """The envelope that both kinds share."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, served: ServedModel, task: Task, body: Body) -> None:
        super().__init__(task)
        self._piece = served.tokenizer.piece
        stream_options = pop_typed(dict(body), "stream_options", dict, "an object") or {}
        self._includes_usage = stream_options.get("include_usage") is True

    @abstractmethod
    def _whole_choice(self, choice: Choice) -> Body: ...

    def whole(self) -> Body:
        choices = [
            self._choice(choice, choice.tokens, True) | self._whole_choice(choice) for choice in self.task.choices
        ]
        return (
            self._envelope(self.whole_object, choices) | self._usage() | self.task.extra_fields() | self._prompt_ids()
        )

    def closing(self) -> list[Event]:
        counts = [Event(self._envelope(self.chunk_object, []) | self._usage() | self.task.extra_fields())]
        return [*(counts if self._includes_usage else []), Event("[DONE]")]

    def _chunk(self, choice: Choice, update: Update, fields: Body) -> Event:
        own = self._choice(choice, [update.token] if update.token else [], is_last=update.token is None)
        chunk = self._envelope(self.chunk_object, [own | fields])
        if update.token is None and all(each.finished for each in self.task.choices):
            chunk |= self.task.extra_fields()
        return Event(chunk)

    def _needs_empty_chunk(self, update: Update) -> bool:
        """Whether a token that adds no text still needs a chunk."""
        return update.token is None or self.task.returns_ids or self.task.options.logprobs is not None

    def _choice(self, choice: Choice, tokens: list[Token], is_last: bool) -> Body:
        fields: Body = {"index": choice.index, "finish_reason": _FINISH_REASONS[choice.ending] if is_last else None}
        if self.task.returns_ids:
            fields["token_ids"] = [token.id for token in tokens]
        return fields

    def _entries(self, tokens: list[Token]) -> list[Body] | None:
        if self.task.options.logprobs is None:
            return None
        return [logprobs_entry(token.id, token.logprobs, self._piece) for token in tokens]

    def _envelope(self, kind: str, choices: list[Body]) -> Body:
        identity = {"id": f"{self.prefix}-{self.id}", "object": kind, "created": self.created}
        return identity | {"model": self.task.model, "choices": choices}

    def _prompt_ids(self) -> Body:
        return {"prompt_token_ids": self.task.choices[0].request.prompt} if self.task.returns_ids else {}

    def _usage(self) -> Body:
        cached = {"prompt_tokens_details": {"cached_tokens": self.task.cached_tokens}}
        reasoning = sum(choice.thought_tokens for choice in self.task.choices)
        return {"usage": usage(self.task.prompt_tokens, self.task.generated_tokens, reasoning) | cached}


class _ChatWriter(_CompletionWriter):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Event]:
        delta = {"role": "assistant", "content": None}
        return [Event(self._bare_chunk(choice, delta) | self._prompt_ids()) for choice in self.task.choices]

    def ping(self) -> list[Event]:
        return [Event(self._bare_chunk(choice, {})) for choice in self.task.choices if not choice.finished][:1]

    def update(self, choice: Choice, update: Update) -> list[Event]:
        deltas: list[Body] = []
        for kind, block, text in update.changes:
            if block.kind == "call" and self._is_custom(block):
                if kind == "end":
                    deltas.append({"tool_calls": [{"index": choice.calls.index(block)} | self._call(block)]})
            elif block.kind == "call" and kind != "end":
                call = tool_call(block.id, block.name, "") if kind == "start" else {"function": {"arguments": text}}
                deltas.append({"tool_calls": [{"index": choice.calls.index(block)} | call]})
            elif kind == "delta":
                deltas.append({"reasoning_content" if block.kind == "thought" else "content": text})
        if update.token is None:
            if not choice.calls and not choice.text_of("answer"):
                deltas.append({"content": ""})
            deltas.append({})
        elif not deltas and self._needs_empty_chunk(update):
            deltas.append({})
        if not deltas:
            return []
        logprobs = chat_logprobs(self._entries([update.token]), self._piece) if update.token else None
        last = self._chunk(choice, update, {"delta": deltas.pop(), "logprobs": logprobs})
        return [*(Event(self._bare_chunk(choice, delta)) for delta in deltas), last]

    def _is_custom(self, block: Block) -> bool:
        tools = (tool for tool in self.task.tools if tool.get("type") == "custom" and "custom" in tool)
        return any(tool["custom"]["name"] == block.name for tool in tools)

    def _call(self, block: Block) -> Body:
        call = tool_call(block.id, block.name, block.text)
        if not self._is_custom(block):
            return call
        text = str(arguments_so_far(block.text).get("input", ""))
        return {"id": call["id"], "type": "custom", "custom": {"name": block.name, "input": text}}

    def _bare_chunk(self, choice: Choice, delta: Body) -> Body:
        return self._envelope(self.chunk_object, [{"index": choice.index, "delta": delta, "finish_reason": None}])

    def _whole_choice(self, choice: Choice) -> Body:
        message = chat_message(choice.text_of("answer"), choice.text_of("thought"), list(map(self._call, choice.calls)))
        return {"message": message, "logprobs": chat_logprobs(self._entries(choice.tokens), self._piece)}


class _TextWriter(_CompletionWriter):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, served: ServedModel, task: Task, body: Body, echoed: list[Any] | None) -> None:
        super().__init__(served, task, body)
        self._echoed = echoed
        self._offsets: dict[Choice, int] = {}  # into the text of each choice that has begun to stream

    def ping(self) -> list[Event]:
        chunks = [{"index": choice.index, "text": ""} for choice in self.task.choices if not choice.finished]
        return [Event(self._envelope(self.chunk_object, [chunk | {"finish_reason": None}])) for chunk in chunks[:1]]

    def update(self, choice: Choice, update: Update) -> list[Event]:
        text = "".join(change.text for change in update.changes)
        if not text and not self._needs_empty_chunk(update):
            return []
        return [self._chunk(choice, update, self._fields(choice, text, [update.token] if update.token else []))]

    def _whole_choice(self, choice: Choice) -> Body:
        return self._fields(choice, choice.text_of("answer"), choice.tokens)

    def _fields(self, choice: Choice, text: str, tokens: list[Token]) -> Body:
        """A choice's first fields also have its prompt, if that is echoed."""
        entries, fields = self._entries(tokens), Body()
        if choice not in self._offsets:
            self._offsets[choice] = 0
            if self.task.returns_ids:
                fields["prompt_token_ids"] = choice.request.prompt
            if self._echoed:
                text = self._prompt_text(self._echoed[choice.index // self.task.samples], choice) + text
                entries = None if entries is None else self._prompt_entries(choice) + entries
        fields |= {"text": text, "logprobs": text_logprobs(entries, self._offsets[choice])}
        self._offsets[choice] += sum(len(entry["text"]) for entry in entries or ())
        return fields

    def _prompt_text(self, prompt: Any, choice: Choice) -> str:
        if isinstance(prompt, str):
            return prompt
        return b"".join(map(self._piece, choice.request.prompt)).decode(errors="replace")

    def _prompt_entries(self, choice: Choice) -> list[Body]:
        scores = choice.prompt_logprobs
        return [logprobs_entry(token, scores.get(at), self._piece) for at, token in enumerate(choice.request.prompt)]
