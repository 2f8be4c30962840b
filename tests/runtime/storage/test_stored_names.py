"""Stored files hold these Python names. A new one may be added here. Renaming one needs a migration."""

from dataclasses import fields

import pytest

from longdraft.runtime.options import GenerateOptions
from longdraft.runtime.request import ContextShift, Request, Segment, ThinkingBudget
from longdraft.runtime.sampling import Sampling
from longdraft.runtime.storage.run_header import Header, RecordedPlacement

NAMES = {
    Header: (
        "model arithmetic placement flags request reading batch triton stamp release foreign_tokens reported_provenance"
    ),
    RecordedPlacement: ("kinds offloaded shares experts_on_cpu"),
    Request: (
        "prompt sampling max_tokens ends stops thinking budget stop_on_loop schema logprobs grammar "
        "scores_prompt template_date answer_stops shift later_segments min_tokens"
    ),
    ThinkingBudget: ("tokens message opening closing before_opening least extension text_tags"),
    Segment: "start sampling budget answer_stops stop_on_loop shift inserted answer_now",
    ContextShift: "context keep",
    Sampling: (
        "seed temperature top_k top_p min_p repeat_penalty frequency_penalty presence_penalty "
        "repeat_last_n banned biases dry_multiplier dry_base dry_allowed_length dry_last_n "
        "dry_breakers"
    ),
    # Batch results hold a hash of these.
    GenerateOptions: (
        "seed samples sampling logit_bias dry_breakers max_tokens stops ignore_eos stop_on_loop "
        "schema grammar tool_choice tool_name parallel_calls logprobs raw template_variables date "
        "keeps_thoughts enable_thinking reasoning_effort reasoning_format reasoning_budget "
        "budget_message reasoning_min reasoning_extend context_shift keep vote min_tokens stop_token_ids"
    ),
}


@pytest.mark.parametrize("kind", NAMES, ids=lambda kind: kind.__name__)
def test_the_stored_field_names_are_unchanged(kind):
    assert {field.name for field in fields(kind)} == set(NAMES[kind].split())
