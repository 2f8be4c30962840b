"""Translates the flags on the prompt, on sampling and on stopping into `GenerateOptions`."""

import contextlib
import dataclasses
import os
import re
import secrets
from datetime import UTC, datetime
from typing import Any, NamedTuple

from longdraft.cli.flags.groups import PromptFlags, SamplingFlags, StopFlags, flag_of
from longdraft.cli.flags.other_flags import AUTO, OFF, ON
from longdraft.cli.flags.prompt import find_template, find_tool_template
from longdraft.cli.terminal.messages import note_once
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.chat.prompter import Prompter
from longdraft.runtime.chat.strict_json import parse_json
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.llm_engine import Prepared
from longdraft.runtime.options import SEEDS, GenerateOptions, date_of, dry_breakers_of, limit_of
from longdraft.runtime.request import Request
from longdraft.runtime.requests.builder import RequestBuilder
from longdraft.runtime.requests.fields import json_options, spelling_on
from longdraft.runtime.requests.openai_body import split_body
from longdraft.runtime.sampling import SAMPLING_SETTINGS, Sampling
from longdraft.runtime.text_files import as_json, read_json, read_text, typed_text

_BIAS = re.compile(r"([0-9]{1,9})([-+](?:inf|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?))", re.I)


def with_seed(flags: SamplingFlags, given: ChatInput | None = None) -> SamplingFlags:
    """The seed is the flag's, or else that of a request in a file, or else a random one."""
    seed = flags.seed
    if seed in (-1, SEEDS):
        seed = secrets.randbelow(SEEDS)
        if given and "seed" in given.settings:
            seed = json_options({"seed": given.settings["seed"]}, GenerateOptions(seed)).seed
    return dataclasses.replace(flags, seed=seed)


def _read_grammar(flags: PromptFlags) -> str | None:
    if flags.grammar_file:
        return read_text("--grammar-file", flags.grammar_file)
    return typed_text("--grammar", flags.grammar, escapes=False) if flags.grammar else None


def _over(flags: GenerateOptions, file: GenerateOptions) -> GenerateOptions:
    """The settings of a request in a file, with those that flags have set in their place."""
    defaults = GenerateOptions(seed=-1)
    typed = {name: value for name, value in vars(flags).items() if value != getattr(defaults, name)}
    if flags.schema is not None or flags.grammar is not None:
        typed |= {"schema": flags.schema, "grammar": flags.grammar}
    merged: dict[str, Any] = {
        "sampling": {**file.sampling, **flags.sampling},
        "template_variables": {**file.template_variables, **flags.template_variables},
    }
    return dataclasses.replace(file, **(typed | merged))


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


def given_date(flags: PromptFlags) -> datetime | None:
    """The date that --template-date or SOURCE_DATE_EPOCH fixes."""
    if flags.date:
        return date_of(flags.date, "--template-date")
    if not (seconds := os.environ.get("SOURCE_DATE_EPOCH")):
        return None
    try:
        return datetime.fromtimestamp(int(seconds), UTC).replace(tzinfo=None)
    except (ValueError, OverflowError, OSError):
        raise BadInput(f"SOURCE_DATE_EPOCH must be a number of seconds since 1970, not {seconds!r:.40}.") from None


class PromptFiles(NamedTuple):
    """What the prompt flags give, with the files that they name read."""

    schema: Any
    grammar: str | None
    template: str
    tool_template: str

    @classmethod
    def read(cls, flags: PromptFlags, model: ModelFile) -> "PromptFiles":
        return cls(
            read_schema(flags), _read_grammar(flags), find_template(flags, model), find_tool_template(flags, model)
        )


class FlagRequests:
    """Builds requests from flags."""

    def __init__(
        self,
        prepared: Prepared,
        flags: PromptFlags,
        logprobs: int | None = None,
        given: ChatInput | None = None,
        files: PromptFiles | None = None,
    ) -> None:
        """`given` may hold the settings of a whole request. Without `files`, they are read here, once."""
        self._flags = flags
        self._logprobs = logprobs
        self._schema, self._grammar, self.template, tool_template = files or PromptFiles.read(
            flags, prepared.target.file
        )
        self._file_settings = given.settings if given else {}
        prompter = Prompter(self.template, tool_template, prepared.tokenizer) if self.template else None
        self.builder = RequestBuilder(prepared.target, prepared.tokenizer, prompter, prepared.longest, note_once)
        if not self.template and (flags.template or flags.template_file or flags.template_variables):
            note_once("the --chat-template flags have no effect on raw text")
        if not self.template and (flags.reasoning, flags.effort) != (PromptFlags.reasoning, PromptFlags.effort):
            note_once("-rea and --reasoning-effort have no effect on raw text")

    def ask(self, question: ChatInput, stop: StopFlags, sampling: SamplingFlags) -> tuple[Request, ParseSettings]:
        return self.builder.build(question, self.options(stop, sampling), spelling_on(self._file_settings))

    def sampling(self, sampling: SamplingFlags, stop: StopFlags) -> Sampling:
        return self.builder.sampling(self.options(stop, sampling), flag_of)

    def options(self, stop: StopFlags, sampling: SamplingFlags) -> GenerateOptions:
        options = self._flag_options(stop, sampling)
        if not self._file_settings:
            return options
        fields, extras = split_body(self._file_settings)
        if fields.get("n", 1) != 1:
            note_once('"n" has an effect only on a batch line')
        return _over(options, json_options(fields, extras.options(GenerateOptions(options.seed))))

    def _flag_options(self, stop: StopFlags, sampling: SamplingFlags) -> GenerateOptions:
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
            grammar=self._grammar,
            logprobs=self._logprobs,
            date=given_date(flags),
            keeps_thoughts=flags.keeps_thoughts,
            raw=flags.raw,
            template_variables=_template_variables(flags) if self.template else {},
            enable_thinking=_enable_thinking(flags) if self.template else None,
            reasoning_effort=flags.effort if self.template and flags.effort != "default" else None,
            reasoning_format=flags.reasoning_format,
            reasoning_budget=limit_of(stop.budget),
            budget_message=typed_text("--reasoning-budget-message", stop.budget_message, escapes=False),
        )
