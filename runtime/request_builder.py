"""Checks a reply's options against the model, applies the chat template, and makes the `Request`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gguf_loader.errors import BadInput
from gguf_loader.tokenizer import Tokenizer
from runtime.backends.sampling_rule import LARGEST_LOGIT, MAX_OFFSETS
from runtime.chat.chat_input import ChatInput
from runtime.chat.markup import THOUGHT, is_thinking
from runtime.chat.template import encode_chat, encode_within
from runtime.chat.transcript import ReplyFormat
from runtime.errors import TooLong
from runtime.models.model import Model
from runtime.options import MAX_LOGPROBS, GenerateOptions, Spell
from runtime.request import Request, ThinkingBudget
from runtime.sampling import Sampling, unsupported_in_file

MAX_BIASES = MAX_OFFSETS // 2


@dataclass(frozen=True)
class RequestBuilder:
    model: Model
    tokenizer: Tokenizer
    template: str  # empty if the model has none
    context: int  # the longest that the plan can have
    note: Callable[[str], None]  # is told of options that have no effect

    def build(self, chat: ChatInput, options: GenerateOptions, spell: Spell) -> tuple[Request, ReplyFormat]:
        has_template = bool(self.template) and not options.raw
        self._refuse_huge(chat)
        ids = self._apply_template(chat, options, spell) if has_template else self._encode_raw(chat, options)
        thinking = is_thinking(ids, self.tokenizer)
        if options.logprobs is not None and not 0 <= options.logprobs <= MAX_LOGPROBS:
            raise BadInput(f"{spell('logprobs')} must be from 0 to {MAX_LOGPROBS}, but it is {options.logprobs}.")
        request = Request(
            prompt=ids,
            sampling=self.sampling(options, spell),
            max_tokens=options.max_tokens,
            ends=self.tokenizer.vocabulary.ends,
            stops=options.stops,
            thinking=thinking if has_template else bool(thinking),
            budget=self._budget(options, spell),
            stop_on_loop=options.stop_on_loop,
            schema=options.schema,
            logprobs=options.logprobs,
        )
        request.check(self.context)
        if options.schema is not None:
            self._check_schema(request, chat, options, spell)
        reasoning_format = options.reasoning_format
        if reasoning_format == "auto" and not has_template:
            reasoning_format = "none"
        return request, ReplyFormat(reasoning_format, thinking, chat.tools if options.schema is None else None)

    def sampling(self, options: GenerateOptions, spell: Spell) -> Sampling:
        file = self.model.file
        for key in unsupported_in_file(file):
            self.note(f"{key} in {file.path.name} has no effect here")
        sampling = Sampling.resolve(file, options.seed, options.sampling, spell)
        tuned = options.sampling.keys() & {"dry_base", "dry_allowed_length", "dry_last_n"}
        if not sampling.dry_multiplier and (tuned or options.dry_breakers is not None):
            self.note(f"the DRY settings have no effect without {spell('dry_multiplier')}")
        return replace(
            sampling,
            banned=tuple(sorted(self.tokenizer.vocabulary.ends)) if options.ignore_eos else (),
            biases=self._biases(options, spell),
            dry_breakers=sampling.dry_breakers if options.dry_breakers is None else options.dry_breakers,
        )

    def _refuse_huge(self, chat: ChatInput) -> None:
        size = sum(len(message["content"]) for message in chat.messages)
        if size > self.context * max(map(len, self.tokenizer.vocabulary.texts), default=0):
            raise TooLong(
                f"The prompt has {size:,} characters, too many for a context of {self.context:,} tokens. Raise -c."
            )

    def _apply_template(self, chat: ChatInput, options: GenerateOptions, spell: Spell) -> list[int]:
        if not chat.is_conversation and not chat.messages[-1]["content"]:
            raise BadInput("The prompt is empty. Give text with -p, with -f or on standard input.")
        if chat.tools and "tools" not in self.template:
            raise BadInput("The chat template has no place for tools. Give another with --chat-template-file.")
        variables: dict[str, Any] = {"enable_thinking": True, **options.template_variables}
        for name in ("enable_thinking", "reasoning_effort"):
            if (value := getattr(options, name)) is not None:
                variables[name] = value
                if name not in self.template:
                    self.note(f"{spell(name)} has no effect: the chat template does not use {name}")
        tools = chat.tools.described if chat.tools else None
        return encode_chat(self.template, chat.messages, self.tokenizer, variables, tools, self.context)

    def _encode_raw(self, chat: ChatInput, options: GenerateOptions) -> list[int]:
        if chat.is_conversation or chat.tools:
            raise BadInput("--messages and --tools need a chat template. Drop -no-cnv, or give --chat-template-file.")
        if not options.raw:
            self.note("the model has no chat template, so the prompt is continued as raw text")
        if len(chat.messages) > 1:
            self.note("-sys has no effect on raw text")
        return encode_within(self.tokenizer, chat.messages[-1]["content"], self.context)

    def _biases(self, options: GenerateOptions, spell: Spell) -> tuple[tuple[int, float], ...]:
        vocabulary = self.model.architecture.vocabulary
        if len(options.logit_bias) > MAX_BIASES:
            raise BadInput(f"There are more than {MAX_BIASES:,} logit biases, which is the limit.")
        for token, _ in options.logit_bias:
            if token >= vocabulary:
                raise BadInput(f"{spell('logit_bias')} names token {token}: write an id below {vocabulary:,}.")
        return tuple((token, math.copysign(min(abs(bias), LARGEST_LOGIT), bias)) for token, bias in options.logit_bias)

    def _budget(self, options: GenerateOptions, spell: Spell) -> ThinkingBudget | None:
        if options.reasoning_budget is None:
            if options.budget_message:
                self.note(f"{spell('budget_message')} has no effect without {spell('reasoning_budget')}")
            return None
        opening, closing = map(self.tokenizer.vocabulary.specials.get, THOUGHT)
        if opening is None or closing is None:
            self.note(f"{spell('reasoning_budget')} has no effect: the model has no {THOUGHT[0]} token")
            return None
        message = tuple(self.tokenizer.encode_plain(options.budget_message))
        return ThinkingBudget(options.reasoning_budget, message, opening, closing)

    def _check_schema(self, request: Request, chat: ChatInput, options: GenerateOptions, spell: Spell) -> None:
        from runtime.generation.constraint import Constraint  # llguidance is needed only here

        if not isinstance(request.schema, dict):
            raise BadInput("""A JSON schema must be an object, such as '{"type": "integer"}', or '{}' for any JSON.""")
        if options.ignore_eos:
            raise BadInput(
                f"{spell('ignore_eos')} cannot be used with a JSON schema, since nothing may follow the JSON."
            )
        Constraint(request.schema, self.tokenizer, self.model.architecture.vocabulary, request.thinking)
        if chat.tools:
            self.note("with a JSON schema the answer is JSON, so no tool can be called")
