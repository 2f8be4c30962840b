"""Translates the body of an OpenAI request, with llama.cpp's and vLLM's additions, into a request's fields."""

import json
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.options import SEEDS
from longdraft.runtime.requests.fields import pop_typed

_FOR_THE_SERVICE = "id", "user", "stream", "stream_options", "store", "metadata", "service_tier"
_RENAMED = {"max_completion_tokens": "max_tokens", "thinking_budget_tokens": "reasoning_budget"}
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


def body_fields(body: dict[str, Any]) -> dict[str, Any]:
    """`body` has no null fields. The result keeps those that are not known, and `model`, which is only echoed."""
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
    if fields.get("reasoning_effort") == "none":
        fields |= {"reasoning_effort": "", "enable_thinking": False}
    return fields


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
