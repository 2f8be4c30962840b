"""The model that is served, and the way from a request's fields to the replies that it asks for."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.chat_input import ChatInput, as_tools
from longdraft.runtime.chat.messages import read_messages
from longdraft.runtime.chat.template import RenderedChat, encode_within
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.errors import TooLong
from longdraft.runtime.options import SEEDS, GenerateOptions, Spell
from longdraft.runtime.request import Request
from longdraft.runtime.requests.builder import UNREADABLE_CALLS, RequestBuilder
from longdraft.runtime.requests.fields import (
    BODY_FIELDS,
    MAX_SAMPLES,
    names_for_errors,
    pop_typed,
    with_fields,
)
from longdraft.runtime.requests.openai_body import body_fields
from longdraft.runtime.requests.other_fields import unsupported
from longdraft.server.choice import Choice
from longdraft.server.errors import Overflow

Body = dict[str, Any]  # with no null fields

_MIN_COUNT_LIMIT = 1 << 18  # tokens. A text is counted up to this many, or up to twice the context.
_PROMPT_FIELDS = "messages", "tools", "prompt"
_ONLY_IN_COMPLETIONS = {
    "n": 1,
    "n_cmpl": 1,
    "logprobs": False,
    "top_logprobs": 0,
}  # with their neutral values
_MOST_LISTED = 20  # unknown fields in a note
_MOST_BIASED_CHARACTERS = 1 << 16


def chat_body(body: Body, translated: Collection[str], own: Body) -> Body:
    """The body of a chat completion, from another dialect's. Its `translated` fields give way to `own`."""
    for name, neutral in _ONLY_IN_COMPLETIONS.items():
        if name not in translated and body.get(name, neutral) != neutral:
            raise unsupported(name, body[name], "Ask /v1/chat/completions for that.")
    kept = {name: value for name, value in body.items() if name not in (*translated, *_ONLY_IN_COMPLETIONS)}
    return kept | {name: value for name, value in own.items() if value is not None}


@dataclass
class Task:
    """The replies that one HTTP request asks for."""

    model: str
    options: GenerateOptions
    streams: bool
    returns_ids: bool
    spell: Spell
    cache_salt: str
    is_cached: bool  # whether it may share prefixes with other requests
    choices: list[Choice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tools: Any = None  # as the body has them, without those that its `tool_choice` does not allow

    @property
    def samples(self) -> int:
        """Of each prompt."""
        return self.options.samples

    @property
    def prompt_tokens(self) -> int:
        return sum(len(choice.request.prompt) for choice in self.choices[:: self.samples])

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self.choices[:: self.samples])

    @property
    def generated_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def add(self, request: Request, parsing: ParseSettings, piece: Callable[[int], bytes]) -> None:
        for index in range(self.samples):
            self.choices.append(Choice(len(self.choices), request.sample(index), parsing, piece))

    def note(self, text: str) -> None:
        """A note can quote the request, so it goes into the reply and not into the log."""
        self.notes.append(text)

    def extra_fields(self) -> Body:
        """The fields that every dialect adds to a finished reply."""
        first, notes = self.choices[0], self.notes + [text for choice in self.choices for text in choice.notes]
        figures = {"seed": first.request.seed, "timings": first.timings()}
        if date := first.request.template_date:
            figures["template_date"] = date
        return figures | {"notes": list(dict.fromkeys(notes))} if notes else figures

    def token_ids(self) -> Body:
        """For a dialect that has one reply."""
        first = self.choices[0]
        return {"prompt_token_ids": first.request.prompt, "token_ids": first.ids} if self.returns_ids else {}


class ServedModel:
    """Its methods run in worker threads, since templates and tokenizers take time."""

    def __init__(self, names: list[str], builder: RequestBuilder, defaults: GenerateOptions, lora: list[float]) -> None:
        """A default seed of -1 gives each request a random one. `lora` has the scale of each adapter."""
        self._lora = [{"id": index, "scale": scale} for index, scale in enumerate(lora)]
        self.names = names
        self.builder = builder
        self.defaults = defaults
        self.tokenizer = builder.tokenizer
        self.context = builder.context
        self.count_limit = max(_MIN_COUNT_LIMIT, 2 * self.context)

    def task(self, body: Body) -> Task:
        """It has the body's settings, and no prompt yet."""
        own = dict(body)
        streams = pop_typed(own, "stream", bool, "true or false") or False
        returns_ids = pop_typed(own, "return_token_ids", bool, "true or false") or False
        cache_salt = pop_typed(own, "cache_salt", str, "text") or ""
        is_cached = pop_typed(own, "cache_prompt", bool, "true or false") is not False
        self._check_start_up_fields(own)
        self._encode_biased_texts(own)
        fields = body_fields(own)
        pop_typed(fields, "model", str, "text")
        defaults = replace(self.defaults, seed=-1) if fields.get("seed") in (-1, SEEDS) else self.defaults
        options = with_fields(defaults, {"tool_choice": "auto"} | fields, BODY_FIELDS).seeded()
        if (keep := pop_typed(fields, "n_keep", int, "a whole number")) is not None and options.context_shift:
            options = replace(options, keep=keep)
        task = Task(self.names[0], options, streams, returns_ids, names_for_errors(fields), cache_salt, is_cached)
        if unknown := [name for name in fields if name not in BODY_FIELDS and name not in _PROMPT_FIELDS]:
            listed = ", ".join(f"{json.dumps(name):.60}" for name in unknown[:_MOST_LISTED])
            task.note(f"these fields have no effect: {listed}")
        task.tools = fields.get("tools")
        return task

    def _check_start_up_fields(self, body: Body) -> None:
        """Whether these fields of llama-server would change the reply depends on the server's flags."""
        if (lora := body.pop("lora", [])) not in ([], self._lora):
            raise unsupported("lora", lora, "The adapters and their scales are set when the server starts.")
        if (discard := body.pop("n_discard", 0)) != 0 and self.defaults.context_shift:
            raise unsupported("n_discard", discard, "A context shift always drops half.")

    def _encode_biased_texts(self, body: Body) -> None:
        """As in llama-server, a text in "logit_bias" stands for each of its tokens."""
        biases = body.get("logit_bias")
        if isinstance(biases, dict):
            pairs = [
                (int(key) if key.isascii() and key.isdigit() and len(key) < 10 else key, x) for key, x in biases.items()
            ]
        elif isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
            pairs = [(token, bias) for token, bias in biases]
        else:
            return
        if sum(len(token) for token, _ in pairs if isinstance(token, str)) > _MOST_BIASED_CHARACTERS:
            raise BadInput(f'The texts in "logit_bias" are longer than {_MOST_BIASED_CHARACTERS:,} characters.')
        encode = self.tokenizer.encode_plain
        body["logit_bias"] = [
            [each, x] for token, x in pairs for each in (encode(token) if isinstance(token, str) else [token])
        ]

    def chat_task(self, body: Body) -> Task:
        """`body` is a chat completion's."""
        task = self.task(body)
        chat = _chat_input(body, task)
        prompter = self.builder.prompter
        if not prompter:
            raise BadInput("The model has no chat template. Start the server with --chat-template-file.")
        if chat.tools and task.options.tool_choice != "none" and not prompter.with_tools.calls:
            has_place = "tools" in prompter.with_tools.source
            cause = UNREADABLE_CALLS if has_place else "the chat template has no place for them"
            raise BadInput(f"Tools cannot be used: {cause}. Start the server with --chat-template-file.")
        try:
            task.add(*replace(self.builder, note=task.note).build(chat, task.options, task.spell), self.tokenizer.piece)
        except TooLong as error:  # An agent needs the count, to know how much of its history to drop.
            raise Overflow(error.tokens or len(self.chat_ids(body)), self.context) from error
        return task

    def text_task(self, body: Body, prompts: list[Any], scores_prompts: bool = False) -> Task:
        """Each prompt is text, or an array of ids and texts."""
        task = self.task(body)
        if len(prompts) * task.samples > MAX_SAMPLES:
            raise BadInput(f'The prompts times "n" are more than {MAX_SAMPLES}, which is the limit.')
        builder = replace(self.builder, note=task.note)
        for prompt in prompts:
            with self._reporting_overflow():
                if not (ids := self.encode(prompt, self.count_limit)):
                    raise BadInput('The "prompt" is empty.')
                request, parsing = builder.build_raw(ids, replace(task.options, reasoning_format="none"), task.spell)
            if scores_prompts and request.grammar:
                raise BadInput("A prompt's log probabilities cannot be combined with a schema or a grammar.")
            task.add(replace(request, scores_prompt=scores_prompts), parsing, self.tokenizer.piece)
        return task

    def rendered(self, body: Body) -> RenderedChat:
        """The prompt that a chat completion's body would get. It may be longer than the context."""
        task = self.task(body)
        chat = _chat_input(body, task)
        if task.options.tool_choice == "none":
            chat = replace(chat, tools=None)
        builder = replace(self.builder, context=self.count_limit, note=task.note)
        with self._reporting_overflow():
            return builder.chat_prompt(chat, task.options, task.spell).rendered

    def chat_ids(self, body: Body) -> list[int]:
        with self._reporting_overflow():
            return self.rendered(body).ids(self.count_limit)

    def encode(self, prompt: Any, limit: int, adds_bos: bool = True) -> list[int]:
        """As in llama.cpp, only a text at the start gets the BOS token."""
        parts = prompt if isinstance(prompt, list) else [prompt]
        ids: list[int] = []
        with self._reporting_overflow():
            for part in parts:
                if isinstance(part, str):
                    ids += encode_within(self.tokenizer, part, limit, adds_bos=adds_bos and not ids)
                else:
                    ids.append(self.checked_id(part))
                if len(ids) > self.count_limit:
                    raise Overflow(None, self.context, self.count_limit)
        return ids

    def checked_id(self, token: Any) -> int:
        vocabulary = self.builder.model.architecture.vocabulary
        if type(token) is not int or not 0 <= token < vocabulary:
            raise BadInput(f"{token!r:.40} is neither text nor a token id from 0 to {vocabulary - 1:,}.")
        return token

    @contextmanager
    def _reporting_overflow(self) -> Iterator[None]:
        try:
            yield
        except TooLong as error:
            raise Overflow(error.tokens, self.context, self.count_limit) from error


def _chat_input(body: Body, task: Task) -> ChatInput:
    messages = read_messages(body.get("messages"), '"messages"', on_mended=task.note)
    return ChatInput(messages, as_tools(task.tools, '"tools"'))
