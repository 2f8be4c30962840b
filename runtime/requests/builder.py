"""Checks a reply's options against the model, applies the chat template, and makes the `Request`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.reply_formats import THINK
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.backends.sampling_rule import LARGEST_LOGIT, MAX_OFFSETS
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.chat.constraints import constraint_of
from longdraft.runtime.chat.prompter import ChatPrompt, Prompter, is_thinking
from longdraft.runtime.chat.reply_grammar import ReplyGrammar
from longdraft.runtime.chat.template import encode_within
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.errors import TooLong
from longdraft.runtime.models.model import Model
from longdraft.runtime.options import MAX_LOGPROBS, GenerateOptions, Spell
from longdraft.runtime.request import ContextShift, Request, ThinkingBudget
from longdraft.runtime.requests.budgets import budget_of
from longdraft.runtime.sampling import Sampling, unsupported_in_file

MAX_BIASES = MAX_OFFSETS // 2
UNREADABLE_CALLS = "the chat template writes tool calls in a form that longdraft cannot read"

_TAIL = 32  # tokens, which are enough to spell a tag


@dataclass(frozen=True)
class RequestBuilder:
    model: Model
    tokenizer: Tokenizer
    prompter: Prompter | None  # None if the model has no chat template
    context: int  # the longest that the plan can have
    note: Callable[[str], None]  # is told of options that have no effect

    @property
    def templates(self) -> str:
        """The source of all that the prompter may render."""
        return self.prompter.plain.source + self.prompter.with_tools.source if self.prompter else ""

    def build(self, chat: ChatInput, options: GenerateOptions, spell: Spell) -> tuple[Request, ParseSettings]:
        try:
            return self._build(chat, options, spell)
        except TooLong as error:
            trained = self.model.architecture.shape.context
            if (error.tokens or self.context) >= trained:
                cause = str(error).partition(" Raise -c")[0]
                error.args = (f"{cause} The model was trained on {trained:,} tokens, so shorten the prompt.",)
            raise

    def _build(self, chat: ChatInput, options: GenerateOptions, spell: Spell) -> tuple[Request, ParseSettings]:
        if options.tool_choice == "none":
            chat = replace(chat, tools=None)
        if not self.prompter or options.raw:
            return self.build_raw(self._encode_raw(chat, options), options, spell)
        rendered, traits, thinking, is_thinking_off, date = self.chat_prompt(chat, options, spell)
        tools = chat.tools
        if tools and options.tool_choice is None and (options.schema is not None or options.grammar is not None):
            self.note("the answer keeps to its schema or grammar, so no tool can be called")
            tools = None
        for remark in tools.remarks() if tools else ():
            self.note(remark)
        calls = traits.calls if tools else None
        if tools and not calls:
            self.note(UNREADABLE_CALLS)
        tags, before_closing = traits.thought or THINK, traits.before_thought_closing
        parsing = ParseSettings(options.reasoning_format, thinking, tools, tags, calls, before_closing)
        grammar = ReplyGrammar(None if is_thinking_off and not thinking else traits.thought, thinking)
        request = self._request(rendered.ids(self.context), grammar, parsing, options, spell)
        return replace(request, template_date=date), parsing

    def build_raw(self, ids: list[int], options: GenerateOptions, spell: Spell) -> tuple[Request, ParseSettings]:
        """For a prompt that is continued as it is."""
        tail = b"".join(self.tokenizer.piece(token) or b"." for token in ids[-_TAIL:])
        thinking = is_thinking(tail.decode(errors="replace"), THINK)
        parsing = ParseSettings("none" if options.reasoning_format == "auto" else options.reasoning_format, thinking)
        return self._request(ids, ReplyGrammar(THINK, bool(thinking)), parsing, options, spell), parsing

    def chat_prompt(self, chat: ChatInput, options: GenerateOptions, spell: Spell) -> ChatPrompt:
        if not self.prompter:
            raise BadInput("The model has no chat template. Give one with --chat-template-file.")
        self._refuse_huge(chat)
        return self.prompter.prompt(chat, options, spell, self.note)

    def _request(
        self, ids: list[int], grammar: ReplyGrammar, parsing: ParseSettings, options: GenerateOptions, spell: Spell
    ) -> Request:
        if options.logprobs is not None and not 0 <= options.logprobs <= MAX_LOGPROBS:
            raise BadInput(f"{spell('logprobs')} must be from 0 to {MAX_LOGPROBS}, but it is {options.logprobs}.")
        if options.max_tokens is not None and options.min_tokens > options.max_tokens:
            raise BadInput(f"{spell('min_tokens')} must not be more than {spell('max_tokens')}.")
        if max(options.stop_token_ids, default=0) >= (vocabulary := self.model.architecture.vocabulary):
            raise BadInput(f"{spell('stop_token_ids')} must hold ids below {vocabulary:,}.")
        request = Request(
            prompt=ids,
            sampling=self.sampling(options, spell),
            max_tokens=options.max_tokens,
            min_tokens=options.min_tokens,
            ends=self.tokenizer.vocabulary.ends | frozenset(options.stop_token_ids),
            answer_stops=options.stops,
            thinking=grammar.thinking,
            budget=self._budget(parsing, grammar, options, spell),
            stop_on_loop=options.stop_on_loop,
            schema=options.schema,
            logprobs=options.logprobs,
            shift=self.shift(ids, options, spell),
        )
        request.check(self.context)
        text = constraint_of(grammar, parsing, options, self.note)
        if text and not self.tokenizer.vocabulary.ends:
            raise BadInput("A schema, a grammar or a forced call needs a model with an end token, and this has none.")
        if text and options.ignore_eos:
            raise BadInput(f"{spell('ignore_eos')} cannot be used with a schema, a grammar or a rule for tool calls.")
        return replace(request, grammar=text)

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

    def shift(self, prompt: list[int], options: GenerateOptions, spell: Spell) -> ContextShift | None:
        """As in llama.cpp, only tokens of the prompt are kept, and a BOS token always is."""
        if not options.context_shift:
            if options.keep:
                self.note(f"{spell('keep')} has no effect without {spell('context_shift')}")
            return None
        has_bos = prompt[:1] == [self.tokenizer.vocabulary.bos]
        return ContextShift(self.context, len(prompt) if options.keep < 0 else min(options.keep + has_bos, len(prompt)))

    def _refuse_huge(self, chat: ChatInput) -> None:
        size = sum(len(message["content"]) for message in chat.messages)
        if size > self.context * self.tokenizer.longest_token:
            raise TooLong(
                f"The prompt has {size:,} characters, too many for a context of {self.context:,} tokens. Raise -c."
            )

    def _encode_raw(self, chat: ChatInput, options: GenerateOptions) -> list[int]:
        self._refuse_huge(chat)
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
        suppressed = [(token, -math.inf) for token in sorted(self.tokenizer.vocabulary.suppressed)]
        if len(suppressed) + len(options.logit_bias) > MAX_BIASES:
            raise BadInput(
                f"The model suppresses {len(suppressed):,} tokens. With logit biases, the limit is {MAX_BIASES:,}."
            )
        biases = [*options.logit_bias, *suppressed]
        return tuple((token, math.copysign(min(abs(bias), LARGEST_LOGIT), bias)) for token, bias in biases)

    def _budget(
        self, parsing: ParseSettings, grammar: ReplyGrammar, options: GenerateOptions, spell: Spell
    ) -> ThinkingBudget | None:
        has_limit = options.reasoning_budget is not None
        if options.budget_message and not has_limit:
            self.note(f"{spell('budget_message')} has no effect without {spell('reasoning_budget')} or 'answer now'")
        if options.reasoning_extend != GenerateOptions.reasoning_extend and not options.reasoning_min:
            self.note(f"{spell('reasoning_extend')} has no effect without {spell('reasoning_min')}")
        if not (has_limit or options.reasoning_min or options.budget_message):
            return None
        if not (grammar.thought or parsing.thinking or parsing.thought.closing in self.tokenizer.vocabulary.specials):
            given = spell("reasoning_budget" if has_limit else "reasoning_min")
            if has_limit or options.reasoning_min:
                self.note(f"{given} has no effect: the model has no {parsing.thought.opening} token")
            return None
        return budget_of(self.tokenizer, parsing, options)
