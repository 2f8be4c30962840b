"""Translates the body of an OpenAI request, with llama.cpp's and vLLM's additions, into a request's fields."""

from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.options import SEEDS
from longdraft.runtime.requests.fields import pop_typed
from longdraft.runtime.requests.other_fields import unsupported, without_other_fields

# If a body has several names for one field, the last here wins.
_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "n_cmpl": "n",
    **dict.fromkeys(
        ("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"),
        "reasoning_budget",
    ),
}


def body_fields(body: dict[str, Any]) -> dict[str, Any]:
    """`body` has no null fields. The result keeps those that are not known, and `model`."""
    fields = without_other_fields(body)
    for theirs, ours in _RENAMED.items():
        if theirs in fields:
            fields[ours] = fields.pop(theirs)
    _translate_template_fields(fields)
    _translate_allowed_tools(fields)
    _translate_sampling(fields)
    if count := pop_typed(fields, "n_probs", int, "a whole number"):  # llama-server's
        fields["logprobs"] = count
    if (top := pop_typed(fields, "top_logprobs", int, "a whole number")) is not None:
        if top and fields.get("logprobs") is not True:
            raise BadInput('"top_logprobs" needs "logprobs": true.')
        fields["logprobs"] = top if fields.get("logprobs") else False
    if "response_format" in fields:
        fields["json_schema"] = _schema_of(fields.pop("response_format"))
    if fields.get("reasoning_effort") == "none":
        fields |= {"reasoning_effort": "", "enable_thinking": False}
    return fields


def _translate_template_fields(fields: dict[str, Any]) -> None:
    """vLLM has these. A last message of the assistant is always continued, and any other is always answered."""
    match fields.get("messages"):
        case [_, *_, {"role": "assistant"} as last]:
            continues = not last.get("tool_calls")
        case _:
            continues = False
    if fields.pop("continue_final_message", continues) != continues:
        raise unsupported("continue_final_message", not continues, "Only an assistant's last message is continued.")
    if not fields.pop("add_generation_prompt", True) and not continues:
        raise unsupported("add_generation_prompt", False)
    adds_bos = "messages" not in fields  # A chat template writes its own.
    if fields.pop("add_special_tokens", adds_bos) != adds_bos:
        raise unsupported("add_special_tokens", not adds_bos)
    if "documents" in fields:
        variables = pop_typed(fields, "chat_template_kwargs", dict, "an object") or {}
        fields["chat_template_kwargs"] = {"documents": fields.pop("documents")} | variables


def _translate_allowed_tools(fields: dict[str, Any]) -> None:
    """The model is offered only the allowed tools."""
    match fields.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}} | {
            "type": "allowed_tools",
            "mode": mode,
            "tools": list(allowed),
        } if isinstance(fields.get("tools"), list):
            names = list(map(_tool_name, allowed))
            fields |= {"tool_choice": mode, "tools": [tool for tool in fields["tools"] if _tool_name(tool) in names]}


def _tool_name(tool: Any) -> Any:
    described = tool.get("function", tool.get("custom", tool)) if isinstance(tool, dict) else None
    return described.get("name") if isinstance(described, dict) else None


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
