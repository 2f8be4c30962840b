"""The request fields of OpenAI, Anthropic, llama-server and vLLM that longdraft does not obey."""

import json
from typing import Any

from longdraft.gguf_loader.errors import BadInput

# These cannot change the reply. Some only tune a feature that is refused below.
_HARMLESS = {
    *("id", "user", "stream", "stream_options", "store", "metadata", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
    # Anthropic's
    *("betas", "cache_control", "inference_geo", "speed", "billing_policy", "user_profile_id", "workspace_id"),
    # llama-server's
    *("id_slot", "n_cache_reuse", "backend_sampling", "reasoning_control", "preserved_tokens"),
    *("xtc_threshold", "dynatemp_exponent", "mirostat_tau", "mirostat_eta", "adaptive_decay"),
    *("speculative.n_max", "speculative.n_min", "speculative.p_min"),
    # vLLM's
    *("request_id", "session_id", "priority", "stream_interval", "length_penalty", "truncation_side"),
    *("spaces_between_special_tokens", "media_io_kwargs", "mm_processor_kwargs"),
}

# These would change the reply. Each may have the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "modalities": (["text"],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
    # Anthropic's
    "mcp_servers": ([],),
    **dict.fromkeys(("container", "thread", "resumption"), ()),
    # llama-server's
    "typical_p": (1,),
    "min_keep": (0, 1),
    "parse_tool_calls": (True,),
    "samplers": (
        ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
        "edskypmxt",
    ),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("grammar_triggers", "response_fields"), ([],)),
    **dict.fromkeys(("mirostat", "xtc_probability", "dynatemp_range", "n_indent"), (0,)),
    **dict.fromkeys(("generation_prompt", "chat_parser", "chat_format"), ()),
    **dict.fromkeys(("reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_end_tags"), ()),
    # vLLM's
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search", "watermarking"), (False,)),
    "return_tokens_as_token_ids": (False,),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning"), (True,)),
    **dict.fromkeys(("bad_words", "logits_processors"), ([],)),
    "vllm_xargs": ({},),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "logprob_token_ids", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("chat_template", "prompt_embeds", "repetition_detection", "structural_tag"), ()),
}
# These fields of llama-server would change the reply too, unless their value is at most this.
_OFF_UP_TO = {"top_n_sigma": 0, "t_max_predict_ms": 0, "adaptive_target": -1e-9}
_DROPPED = {*_HARMLESS, *_UNSUPPORTED, *_OFF_UP_TO}


def unsupported(name: str, value: Any, advice: str = "Leave it out.") -> BadInput:
    return BadInput(f'"{name}": {json.dumps(value):.60} is not supported. {advice}')


def without_other_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Refuse those that would change the reply, and drop the others."""
    for name, value in body.items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise unsupported(name, value)
        if name in _OFF_UP_TO and not (type(value) in (int, float) and value <= _OFF_UP_TO[name]):
            raise unsupported(name, value)
    return {name: value for name, value in body.items() if name not in _DROPPED}
