"""Translates the flags on the prompt, on sampling and on stopping into a request's fields."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Collection
from typing import Any

from longdraft.cli.flags.groups import PromptFlags, SamplingFlags, StopFlags
from longdraft.cli.flags.other_flags import AUTO, OFF, ON
from longdraft.cli.flags.prompt import given_template
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note_once
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.chat.strict_json import parse_json
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.options import GenerateOptions, date_of
from longdraft.runtime.request import Request
from longdraft.runtime.requests.fields import BODY_FIELDS, names_for_errors, with_fields
from longdraft.runtime.requests.openai_body import body_fields
from longdraft.runtime.sampling import SAMPLING_SETTINGS, Sampling
from longdraft.runtime.text_files import as_json, read_json, read_text, typed_text

_BIAS = re.compile(r"([0-9]{1,9})([-+](?:inf|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?))", re.I)


def _read_grammar(flags: PromptFlags) -> str | None:
    if flags.grammar_file:
        return read_text("--grammar-file", flags.grammar_file)
    return typed_text("--grammar", flags.grammar, escapes=False) if flags.grammar else None


def read_schema(flags: PromptFlags) -> Any:
    if flags.schema_file:
        return read_json("-jf", flags.schema_file)
    if flags.schema is not None:
        if flags.schema.endswith(".json"):
            raise BadInput(f"-j takes the text of a schema. For the file {flags.schema}, use -jf.")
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


def _prompt_fields(flags: PromptFlags, has_template: bool) -> dict[str, tuple[str, Any]]:
    """By the flag's name in its group: the field that it gives, and that field's value."""
    if flags.date:
        date_of(flags.date, "--template-date")
    fields = {
        **dict.fromkeys(("schema", "schema_file"), ("json_schema", read_schema(flags))),
        **dict.fromkeys(("grammar", "grammar_file"), ("grammar", _read_grammar(flags))),
        "date": ("template_date", flags.date),
        "keeps_thoughts": ("reasoning_preserve", flags.keeps_thoughts),
        "raw": ("raw", flags.raw),
        "reasoning_format": ("reasoning_format", flags.reasoning_format),
    }
    if not has_template:
        return fields
    return fields | {
        "template_variables": ("chat_template_kwargs", _template_variables(flags)),
        "reasoning": ("enable_thinking", _enable_thinking(flags)),
        "effort": ("reasoning_effort", None if flags.effort == "default" else flags.effort),
    }


def _reply_fields(stop: StopFlags, sampling: SamplingFlags, escapes: bool) -> dict[str, tuple[str, Any]]:
    """As `_prompt_fields`."""
    breakers = [typed_text("a DRY breaker", text, escapes) for text in sampling.dry_breakers or ()]
    message = typed_text("--reasoning-budget-message", stop.budget_message, escapes=False)
    return {
        **{name: (name, getattr(sampling, name)) for name in ("seed", *SAMPLING_SETTINGS)},
        "dry_last_n": ("dry_penalty_last_n", sampling.dry_last_n),
        "dry_breakers": ("dry_sequence_breakers", breakers),
        "biases": ("logit_bias", tuple(map(_bias, sampling.biases or ()))),
        "predict": ("max_tokens", stop.predict),
        "stops": ("stop", [typed_text("-r", text, escapes) for text in stop.stops or ()]),
        "ignore_eos": ("ignore_eos", stop.ignore_eos),
        "stop_on_loop": ("stop_on_loop", stop.stop_on_loop),
        "budget": ("reasoning_budget", stop.budget),
        "budget_message": ("reasoning_budget_message", message),
        "least_thought": ("reasoning_min", stop.least_thought),
        "extension": ("reasoning_extend", typed_text("--reasoning-extend", stop.extension, escapes=False)),
        "context_shift": ("context_shift", stop.context_shift),
        "keep": ("keep", stop.keep),
    }


def typed_fields(stop: StopFlags, sampling: SamplingFlags, typed: Collection[str]) -> dict[str, Any]:
    """The request fields of the flags that were typed."""
    return dict(field for name, field in _reply_fields(stop, sampling, escapes=True).items() if name in typed)


def field_of_flag(name: str, value: Any) -> dict[str, Any]:
    """The request field that this value of a flag gives, if it gives one. `name` is the flag's in its group."""
    groups: list[Any] = [PromptFlags(), StopFlags(), SamplingFlags()]
    prompt, stop, sampling = (dataclasses.replace(x, **{name: value}) if hasattr(x, name) else x for x in groups)
    field, converted = (_prompt_fields(prompt, has_template=True) | _reply_fields(stop, sampling, escapes=True))[name]
    return {} if converted is None else {field: converted}


class FlagRequests:
    """Builds requests from flags."""

    def __init__(
        self,
        engine: LLMEngine,
        flags: PromptFlags,
        logprobs: int | None = None,
        given: ChatInput | None = None,
        typed: Collection[str] = (),
    ) -> None:
        """`given` may hold a whole request's settings. A flag wins over those if it is `typed`, or is no default."""
        self._flags = flags
        self._typed = typed
        self.template = given_template(flags)
        self.builder = engine.builder(self.template)
        self._prompt_fields = _prompt_fields(flags, has_template=bool(self.builder.prompter))
        self._logprobs = logprobs
        self._file_fields = body_fields(given.settings if given else {})
        if not self.builder.prompter and (flags.template or flags.template_file or flags.template_variables):
            note_once("the --chat-template flags have no effect on raw text")
        if not self.builder.prompter and (flags.reasoning, flags.effort) != (PromptFlags.reasoning, PromptFlags.effort):
            note_once("-rea and --reasoning-effort have no effect on raw text")
        if self._file_fields.pop("n", 1) != 1:
            note_once('"n" has an effect only on a batch line')

    def with_flags(self, flags: PromptFlags) -> "FlagRequests":
        """For other flags on reasoning. The template stays."""
        changed = copy.copy(self)
        changed._flags, changed._prompt_fields = flags, _prompt_fields(flags, has_template=bool(self.builder.prompter))
        return changed

    def for_engine(self, engine: LLMEngine) -> "FlagRequests":
        changed = copy.copy(self)
        changed.builder = engine.builder(self.template)
        return changed

    def build(self, question: ChatInput, stop: StopFlags, sampling: SamplingFlags) -> tuple[Request, ParseSettings]:
        return self.builder.build(question, self.options(stop, sampling).seeded(), names_for_errors(self._file_fields))

    def sampling(self, sampling: SamplingFlags, stop: StopFlags) -> Sampling:
        return self.builder.sampling(self.options(stop, sampling), names_for_errors())

    def with_seed(self, sampling: SamplingFlags) -> SamplingFlags:
        """The seed is the flag's, or else that of a request in a file, or else a random one."""
        return dataclasses.replace(sampling, seed=self.options(StopFlags(), sampling).seeded().seed)

    def options(self, stop: StopFlags, sampling: SamplingFlags) -> GenerateOptions:
        groups = self._flags, stop, sampling
        changed = {
            name for group in groups for name, x in vars(group).items() if x not in (getattr(type(group), name), [])
        }
        by_flag = self._prompt_fields | _reply_fields(stop, sampling, self._flags.escape)
        fields = dict(by_flag[name] for name in by_flag if name in changed or name in self._typed)
        fields = {name: value for name, value in (fields | {"logprobs": self._logprobs}).items() if value is not None}
        return with_fields(with_fields(GenerateOptions(), self._file_fields, BODY_FIELDS), fields)
