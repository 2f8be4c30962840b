"""Translates the body of an OpenAI request, with llama.cpp's and vLLM's additions, into the fields of a batch line."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.options import SEEDS, GenerateOptions

ToolChoice = Literal["auto", "none", "required"]

_FOR_THE_SERVICE = "id", "user", "stream", "stream_options", "store", "metadata", "service_tier"
_RENAMED = {"max_completion_tokens": "max_tokens", "thinking_budget_tokens": "reasoning_budget"}
_REASONING_FORMATS = "auto", "none", "deepseek", "deepseek-legacy"
# Fields that would change the reply and are not implemented. Each may have the value that asks for nothing.
_UNSUPPORTED: dict[str, Any] = {
    "echo": False,
    "suffix": "",
    "best_of": 1,
    "modalities": ["text"],
    "functions": [],
    **dict.fromkeys(("audio", "web_search_options")),
    # These are llama.cpp's.
    "typical_p": 1,
    "top_n_sigma": -1,
    "lora": [],
    "grammar_lazy": False,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    **dict.fromkeys(("mirostat", "xtc_probability", "dynatemp_range"), 0),
    # These are vLLM's.
    "min_tokens": 0,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "use_beam_search": False,
    "add_generation_prompt": True,
    "stop_token_ids": [],
    "bad_words": [],
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "truncate_prompt_tokens")),
}


@dataclass(frozen=True)
class BodyExtras:
    """What a body says beyond the fields of a batch line."""

    model: str | None = None  # it is only echoed
    reasoning_effort: str | None = None
    reasoning_format: str | None = None
    template_variables: dict[str, Any] | None = None
    grammar: str | None = None
    tool_choice: ToolChoice | None = None
    tool_name: str | None = None
    parallel_calls: bool = True

    def options(self, defaults: GenerateOptions) -> GenerateOptions:
        variables = self.template_variables or {}
        options = replace(
            defaults,
            template_variables={**defaults.template_variables, **variables},
            reasoning_format=self.reasoning_format or defaults.reasoning_format,
            tool_choice=self.tool_choice or defaults.tool_choice,
            tool_name=self.tool_name,
            parallel_calls=self.parallel_calls,
        )
        if self.grammar:
            options = replace(options, grammar=self.grammar, schema=None)
        if "enable_thinking" in variables:  # the body wins over -rea
            options = replace(options, enable_thinking=None)
        if self.reasoning_effort == "none":
            return replace(options, enable_thinking=False)
        return replace(options, reasoning_effort=self.reasoning_effort or defaults.reasoning_effort)


def split_body(body: dict[str, Any]) -> tuple[dict[str, Any], BodyExtras]:
    """`body` has no null fields."""
    fields = {name: value for name, value in body.items() if name not in _FOR_THE_SERVICE}
    for name, harmless in _UNSUPPORTED.items():
        if (value := fields.pop(name, harmless)) != harmless:
            raise BadInput(f'"{name}": {json.dumps(value):.60} is not supported. Leave it out.')
    for theirs, ours in _RENAMED.items():
        if theirs in fields:
            fields[ours] = fields.pop(theirs)
    _translate_sampling(fields)
    if (top := pop_typed(fields, "top_logprobs", int, "a whole number")) is not None:
        if top and fields.get("logprobs") is not True:
            raise BadInput('"top_logprobs" needs "logprobs": true.')
        fields["logprobs"] = top if fields.get("logprobs") else False
    if "response_format" in fields:
        fields["json_schema"] = _schema_of(fields.pop("response_format"))
    if fields.get("reasoning_format", "auto") not in _REASONING_FORMATS:
        raise BadInput(f'"reasoning_format" must be one of {", ".join(_REASONING_FORMATS)}.')
    return fields, BodyExtras(
        pop_typed(fields, "model", str, "text"),
        pop_typed(fields, "reasoning_effort", str, "text"),
        fields.pop("reasoning_format", None),
        pop_typed(fields, "chat_template_kwargs", dict, "an object"),
        pop_typed(fields, "grammar", str, "text"),
        *_tool_choice(fields.pop("tool_choice", None)),
        pop_typed(fields, "parallel_tool_calls", bool, "true or false") is not False,
    )


def pop_typed(fields: dict[str, Any], name: str, kind: type, description: str) -> Any:
    """Remove a field, and return its value or None."""
    value = fields.pop(name, None)
    if value is not None and type(value) is not kind:
        raise BadInput(f'"{name}" must be {description}, but it is {json.dumps(value):.60}.')
    return value


def _translate_sampling(fields: dict[str, Any]) -> None:
    if (penalty := fields.pop("repetition_penalty", 1)) != 1:  # vLLM's, which covers the whole text
        fields |= {"repeat_penalty": penalty, "repeat_last_n": -1}
    for name in ("repeat_last_n", "dry_penalty_last_n"):
        if fields.get(name) == -1:
            fields[name] = 2**31 - 1
    if type(seed := fields.get("seed")) is int and not -1 <= seed <= SEEDS:  # OpenAI's seeds have 64 bits
        fields["seed"] = seed % SEEDS
    biases = fields.get("logit_bias")
    if isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
        biases = {str(token): bias for token, bias in biases}
    if isinstance(biases, dict):
        fields["logit_bias"] = {token: "-inf" if bias is False else bias for token, bias in biases.items()}


def _tool_choice(given: Any) -> tuple[ToolChoice | None, str | None]:
    match given:
        case None | "auto" | "none" | "required":
            return given, None
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function" | "custom", "name": str(name)}:
            return "required", name
    raise BadInput(
        f'"tool_choice" must be auto, none, required or a named function, but it is {json.dumps(given):.60}.'
    )


def _schema_of(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return response_format.get("schema") or {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
    raise BadInput('"response_format" needs the "type" text or json_object, or json_schema with its "schema".')
