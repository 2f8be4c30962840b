"""Builds a request from a question and the flags on the prompt, on sampling and on stopping."""

import dataclasses
import math
import re
import secrets
from typing import Any

from cli.flags import PromptFlags, SamplingFlags, StopFlags
from cli.messages import note_once
from cli.prepared import Prepared
from cli.prompt import ChatInput, encode_prompt, find_template
from cli.text_files import as_json, read_json, typed_text
from gguf_loader.errors import BadInput
from runtime.backends.sampling_rule import LARGEST_LOGIT, MAX_OFFSETS
from runtime.chat.markup import THOUGHT, is_thinking
from runtime.chat.transcript import ReplyFormat
from runtime.request import Request, ThinkingBudget
from runtime.sampling import Sampling, unsupported_in_file

SEEDS = 2**32 - 1  # this, like -1, asks for a random one
MAX_BIASES = MAX_OFFSETS // 2

_BIAS = re.compile(r"([0-9]{1,9})([-+](?:inf|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?))", re.I)


def with_seed(flags: SamplingFlags) -> SamplingFlags:
    return dataclasses.replace(flags, seed=secrets.randbelow(SEEDS)) if flags.seed in (-1, SEEDS) else flags


def read_schema(flags: PromptFlags) -> Any:
    if flags.schema_file:
        return read_json("-jf", flags.schema_file)
    if flags.schema is not None:
        return as_json("The text after -j", typed_text("-j", flags.schema, escapes=False))
    return None


class RequestBuilder:
    def __init__(self, prepared: Prepared, flags: PromptFlags) -> None:
        self._prepared, self._tokenizer, self._flags = prepared, prepared.tokenizer, flags
        self.template, self.schema = find_template(flags, prepared.target.file), read_schema(flags)

    def ask(
        self, question: ChatInput, stop: StopFlags, sampling: SamplingFlags, schema: Any = None
    ) -> tuple[Request, ReplyFormat]:
        """`schema` replaces that of the flags."""
        flags, tokenizer, schema = self._flags, self._tokenizer, self.schema if schema is None else schema
        ids = encode_prompt(question, flags, self.template, tokenizer, self._prepared.longest)
        thinking = is_thinking(ids, tokenizer)
        request = Request(
            ids,
            self.sampling(sampling, stop),
            stop.predict if stop.predict >= 0 else None,
            tokenizer.vocabulary.ends,
            tuple(typed_text("-r", text, flags.escape) for text in stop.stops or ()),
            thinking if self.template else bool(thinking),
            self._budget(stop),
            stop.stop_on_loop,
            schema,
        )
        request.check(self._prepared.longest)
        if schema is not None:
            self._check_schema(request, question, stop)
        form = flags.reasoning_format if self.template or flags.reasoning_format != "auto" else "none"
        return request, ReplyFormat(form, thinking, question.tools if schema is None else None)

    def sampling(self, flags: SamplingFlags, stop: StopFlags) -> Sampling:
        file = self._prepared.target.file
        for key in unsupported_in_file(file):
            note_once(f"{key} in {file.path.name} has no effect here")
        banned = tuple(sorted(self._tokenizer.vocabulary.ends)) if stop.ignore_eos else ()
        sampling = Sampling.resolve(file, banned=banned, **dataclasses.asdict(flags))
        breakers = sampling.dry_breakers if not flags.dry_breakers else ()
        for text in flags.dry_breakers or ():
            breakers = () if text == "none" else (*breakers, typed_text("a DRY breaker", text, self._flags.escape))
        tuned = flags.dry_base, flags.dry_allowed_length, flags.dry_last_n, flags.dry_breakers or None
        if not sampling.dry_multiplier and any(value is not None for value in tuned):
            note_once("the --dry flags have no effect without --dry-multiplier")
        if len(flags.biases or ()) > MAX_BIASES:
            raise BadInput(f"There are more than {MAX_BIASES:,} logit biases, which is the limit.")
        return dataclasses.replace(sampling, dry_breakers=breakers, biases=tuple(map(self._bias, flags.biases or ())))

    def _bias(self, text: str) -> tuple[int, float]:
        match, vocabulary = _BIAS.fullmatch(text), self._prepared.target.architecture.vocabulary
        if not match or int(match[1]) >= vocabulary:
            raise BadInput(
                f"--logit-bias {text:.40}: write an id below {vocabulary:,} and a bias, as in 42+1 or 42-inf."
            )
        return int(match[1]), math.copysign(min(abs(float(match[2])), LARGEST_LOGIT), float(match[2]))

    def _budget(self, stop: StopFlags) -> ThinkingBudget | None:
        opening, closing = map(self._tokenizer.vocabulary.specials.get, THOUGHT)
        if stop.budget < 0:
            if stop.budget_message:
                note_once("--reasoning-budget-message has no effect without --reasoning-budget")
            return None
        if opening is None or closing is None:
            note_once(f"--reasoning-budget has no effect: the model has no {THOUGHT[0]} token")
            return None
        message = typed_text("--reasoning-budget-message", stop.budget_message, escapes=False)
        return ThinkingBudget(stop.budget, tuple(self._tokenizer.encode_plain(message)), opening, closing)

    def _check_schema(self, request: Request, question: ChatInput, stop: StopFlags) -> None:
        from runtime.generation.constraint import Constraint  # llguidance is needed only here

        if not isinstance(request.schema, dict):
            raise BadInput("""A JSON schema must be an object, such as '{"type": "integer"}', or '{}' for any JSON.""")
        if stop.ignore_eos:
            raise BadInput("--ignore-eos cannot be used with a JSON schema, since nothing may follow the JSON.")
        Constraint(request.schema, self._tokenizer, self._prepared.target.architecture.vocabulary, request.thinking)
        if question.tools:
            note_once("with a JSON schema the answer is JSON, so no tool can be called")
