"""Which of the `gpu` tests are quick in the PTX executor, and which cannot run there. The rest are marked slow.

Each pattern is a regular expression for the start of a test's id, without its folders and its "test_".
"""

import re

import pytest

# Between them these launch every kernel. Compiling takes most of their time, so they share models where they can.
QUICK = [
    r"ptx_executor",
    r"attention",
    r"cuda_graphs",
    r"cuda_loading",
    r"experts",
    r"portable_experts.*::test_small",
    r"expert_offload.*::test_(?!experts_on_the_card.*(deepseek4|gpt-oss)|many_sequences|each_family)",
    r"triton_versions",
    r"weights.*(Q4_K|Q6_K|Q8_0|F16|IQ4_XS|IQ3_S|MXFP4|F8_E4M3|norm_each_head)",
    r"cache_types.*::test_(attention_agrees.*turbo3 turbo4|a_float_type|exact_copies)",
    r"sampler.*::test_(?!sampled_tokens_follow)",
    r"deepseek.*::test_(?!a_rejected_draft)",
    r"qwen.*qwen35moe",
    r"families.*::test_logits_agree",
    r"mtp.*::test_drafts_agree",
    r"block_drafters.*plain_implementation.*reduced dspark",
    r"op_promise.*(gpt-oss|qwen35moe|draft_head)",
    r"promise.*::test_a_draft_token_that_breaks",
    r"split.*::test_a_card_and_the_cpu",
    r"card_check.*(planted|rounds_otherwise|without_tensor_cores.*Q4_K)",
    r"cuda_tuning.*another_weight_type",
    r"whole_runs.*::test_the_command",
]

TOO_LONG = {
    r"promise.*::test_a_long_drafted_run": "it takes over 40,000 steps, at depths of up to 20,000 tokens",
    r"many_sequences.*::test_the_same_with_many_seeds": "it serves 31 times the requests of the test with two seeds",
    r"reference_line.*\[(60-100000|26695-3000)": "it runs ten layers of DeepSeek-V4 over 30,000 tokens or more",
}


def matches(pattern, test_id):
    return bool(re.match(rf"[\w/]*/test_{pattern}", test_id))


def mark_for_the_executor(item):
    item.add_marker(pytest.mark.cuda_offline)
    if not any(matches(pattern, item.nodeid) for pattern in QUICK):
        item.add_marker(pytest.mark.slow)
    for pattern, reason in TOO_LONG.items():
        if matches(pattern, item.nodeid):
            item.add_marker(pytest.mark.skip(f"too long for the PTX executor: {reason}"))
