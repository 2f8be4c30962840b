"""Translates the flags on the prompt, on sampling and on stopping into `GenerateOptions`."""

import contextlib
import dataclasses
import re
import secrets
from typing import Any

from cli.flags import PromptFlags, SamplingFlags, StopFlags, spellings
from cli.messages import note_once
from cli.other_flags import AUTO, OFF, ON
from cli.prepared import Prepared
from cli.prompt import find_template
from cli.text_files import as_json, read_json, typed_text
from gguf_loader.errors import BadInput
from runtime.chat.chat_input import ChatInput
from runtime.chat.strict_json import parse_json
from runtime.chat.transcript import ReplyFormat
from runtime.options import SEEDS, GenerateOptions, dry_breakers_of, limit_of
from runtime.request import Request
from runtime.request_builder import RequestBuilder
from runtime.sampling import SAMPLING_SETTINGS, Sampling

_BIAS = re.compile(r"([0-9]{1,9})([-+](?:inf|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?))", re.I)
_FLAGS = {field.name: spellings(field)[0] for field in dataclasses.fields(SamplingFlags)} | {
    "logit_bias": "--logit-bias",
    "ignore_eos": "--ignore-eos",
    "logprobs": "--logprobs",
    "enable_thinking": "-rea",
    "reasoning_effort": "--reasoning-effort",
    "reasoning_budget": "--reasoning-budget",
    "budget_message": "--reasoning-budget-message",
}


def flag_of(setting: str) -> str:
    return _FLAGS[setting]


def with_seed(flags: SamplingFlags) -> SamplingFlags:
    return dataclasses.replace(flags, seed=secrets.randbelow(SEEDS)) if flags.seed in (-1, SEEDS) else flags


def read_schema(flags: PromptFlags) -> Any:
    if flags.schema_file:
        return read_json("-jf", flags.schema_file)
    if flags.schema is not None:
        return as_json("The text after -j", typed_text("-j", flags.schema, escapes=False))
    return None


def _bias(text: str) -> tuple[int, float]:
    if not (match := _BIAS.fullmatch(text)):
        raise BadInput(f"--logit-bias {text:.40}: write a token's id and a bias, as in 42+1 or 42-inf.")
    return int(match[1]), float(match[2])


def _template_variables(flags: PromptFlags) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(variables := parse_json(flags.template_variables or "{}"), dict):
            return variables
    raise BadInput("""--chat-template-kwargs must be a JSON object, such as '{"enable_thinking": false}'.""")


def _enable_thinking(flags: PromptFlags) -> bool | None:
    reasoning = flags.reasoning.lower()
    if reasoning not in (*ON, *OFF, *AUTO):
        raise BadInput(f"-rea must be on, off or auto, but it is {flags.reasoning!r}.")
    return None if reasoning in AUTO else reasoning in ON


class FlagRequests:
    """Builds requests from flags. The files that the prompt flags name are read once, here."""

    def __init__(self, prepared: Prepared, flags: PromptFlags, logprobs: int | None = None) -> None:
        self._flags = flags
        self._logprobs = logprobs
        self._schema = read_schema(flags)
        self.template = find_template(flags, prepared.target.file)
        self.builder = RequestBuilder(prepared.target, prepared.tokenizer, self.template, prepared.longest, note_once)
        if not self.template and (flags.template or flags.template_file or flags.template_variables):
            note_once("the --chat-template flags have no effect on raw text")
        if not self.template and (flags.reasoning, flags.effort) != (PromptFlags.reasoning, PromptFlags.effort):
            note_once("-rea and --reasoning-effort have no effect on raw text")

    def ask(self, question: ChatInput, stop: StopFlags, sampling: SamplingFlags) -> tuple[Request, ReplyFormat]:
        return self.builder.build(question, self.options(stop, sampling), flag_of)

    def sampling(self, sampling: SamplingFlags, stop: StopFlags) -> Sampling:
        return self.builder.sampling(self.options(stop, sampling), flag_of)

    def options(self, stop: StopFlags, sampling: SamplingFlags) -> GenerateOptions:
        flags = self._flags
        breakers = [typed_text("a DRY breaker", text, flags.escape) for text in sampling.dry_breakers or ()]
        return GenerateOptions(
            seed=sampling.seed,
            sampling={name: value for name in SAMPLING_SETTINGS if (value := getattr(sampling, name)) is not None},
            logit_bias=tuple(map(_bias, sampling.biases or ())),
            dry_breakers=dry_breakers_of(breakers) if breakers else None,
            max_tokens=limit_of(stop.predict),
            stops=tuple(typed_text("-r", text, flags.escape) for text in stop.stops or ()),
            ignore_eos=stop.ignore_eos,
            stop_on_loop=stop.stop_on_loop,
            schema=self._schema,
            logprobs=self._logprobs,
            raw=flags.raw,
            template_variables=_template_variables(flags) if self.template else {},
            enable_thinking=_enable_thinking(flags) if self.template else None,
            reasoning_effort=flags.effort if self.template and flags.effort != "default" else None,
            reasoning_format=flags.reasoning_format,
            reasoning_budget=limit_of(stop.budget),
            budget_message=typed_text("--reasoning-budget-message", stop.budget_message, escapes=False),
        )
