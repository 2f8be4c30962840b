"""A tiny model in each of Ollama's layouts gives the prompt ids and the log probabilities of its plain file."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from gguf import TokenType

from longdraft.gguf_loader.header import read_header
from longdraft.gguf_loader.identity import read_identity
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.vocabulary import Vocabulary
from longdraft.runtime.chat.template import render
from longdraft.runtime.chat.template_traits import TemplateTraits
from tests.support import tiny

TOWER = {"v.patch_embd.bias": ("F32", np.zeros(8, np.float32))}
TURNS = ("system", "Be brief."), ("user", "Hi "), ("assistant", "Yes?"), ("user", "Go on")
PROMPT = "the other, and 12345 more: it's $5!\n\nthe end"


def renamed(items, names):
    for pattern, replacement in names.items():
        items = {re.sub(pattern, replacement, name): value for name, value in items.items()}
    return items


def without(metadata, *ends):
    return {key: value for key, value in metadata.items() if not key.endswith(ends)}


# Each of these returns the plain file's metadata and tensors, and then Ollama's.


def gemma3_1b():
    metadata, tensors = tiny.parts_of("gemma3")
    base = without(metadata, "softcapping", "freq_base")
    plain = base | {"gemma3.rope.freq_base": 1e6, "gemma3.rope.freq_base_swa": 500.0}
    theirs = base | {"gemma3.rope.global.freq_base": 1e6, "gemma3.rope.local.freq_base": 500.0}
    return plain, tensors, theirs | {"gemma3.final_logit_softcapping": 30.0}, tensors


def gemma3_12b():
    metadata, tensors = tiny.parts_of("gemma3")
    theirs = without(metadata, "softcapping", "freq_base", "epsilon") | {"gemma3.context_length": 131072}
    keys = {"rope.freq_base": 1e6, "rope.scaling.factor": 8.0, "attention.layer_norm_rms_epsilon": 1e-6}
    plain = theirs | {f"gemma3.{key}": value for key, value in keys.items()}
    for key, extra in ("tokens", "<image_soft_token>"), ("token_type", int(TokenType.USER_DEFINED)):
        theirs[f"tokenizer.ggml.{key}"] = [*plain[f"tokenizer.ggml.{key}"], extra]
    return plain, tensors, theirs, tensors | TOWER


def gemma4():
    metadata, tensors = tiny.parts_of("gemma4")
    plain = metadata | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.pre": "gemma4"}
    scores = [float(token) for token in range(len(plain["tokenizer.ggml.tokens"]))]
    keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores, "tokenizer.ggml.add_bos_token": False}
    names = {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}
    return plain, tensors, plain | keys, renamed(tensors, names) | TOWER


def ministral3():
    metadata, tensors = tiny.parts_of("mistral3")
    plain = metadata | {"tokenizer.ggml.pre": "tekken", "mistral3.rope.scaling.yarn_beta_slow": 0.01}
    names = {"yarn_log_multiplier": "mscale_all_dim", "attention.temperature_scale": "rope.scaling_beta"}
    theirs = renamed(plain, names | {"yarn_beta": "beta"}) | {"tokenizer.ggml.pre": "default"}
    return plain, tensors, theirs, tensors | TOWER


def gpt_oss():
    metadata, tensors = tiny.parts_of("gpt-oss")
    scaling = {"type": "yarn", "factor": 32.0, "original_context_length": 128}
    plain = (
        metadata | {f"gpt-oss.rope.scaling.{key}": x for key, x in scaling.items()} | {"tokenizer.ggml.pre": "gpt-4o"}
    )
    theirs = renamed(without(plain, "scaling.type", "expert_feed_forward_length"), {"gpt-oss": "gptoss"})
    theirs |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    names = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
    return plain, tensors, theirs, renamed(tensors, names)


def qwen35moe():
    plain, tensors = tiny.parts_of("qwen35moe", mtp=False)
    heads = plain[key := "qwen35moe.attention.head_count_kv"]
    counts = [heads * (f"blk.{layer}.attn_k.weight" in tensors) for layer in range(plain["qwen35moe.block_count"])]
    theirs = plain | {key: counts, "qwen35moe.ssm.v_head_reordered": True}
    head = {"mtp.fc.weight": TOWER["v.patch_embd.bias"]}
    return plain, tensors, theirs, renamed(tensors, {r"ssm_dt\.bias": "ssm_dt"}) | TOWER | head


def glm4moelite():
    metadata, tensors = tiny.parts_of("deepseek2", mtp=False, groups=1)
    plain = metadata | {"tokenizer.ggml.pre": "glm4"}
    keys = {"key_length": 64, "value_length": 64, "key_length_mla": 96, "value_length_mla": 64, "head_count_kv": 6}
    theirs = without(plain, "group_count", "group_used_count") | {f"deepseek2.attention.{x}": keys[x] for x in keys}
    theirs = renamed(theirs, {"^deepseek2": "glm4moelite"})
    return plain, tensors, theirs | {"general.architecture": "glm4moelite", "tokenizer.ggml.pre": "default"}, tensors


def lfm2():
    metadata, tensors = tiny.parts_of("lfm2")
    theirs = metadata | {"lfm2.feed_forward_length": 999}
    return (
        metadata | {"tokenizer.ggml.pre": "lfm2"},
        tensors,
        theirs,
        renamed(tensors, {"token_embd_norm": "output_norm"}),
    )


def qwen25vl():
    plain, tensors = tiny.parts_of("qwen2vl")
    theirs = renamed(plain, {"^qwen2vl": "qwen25vl", "dimension_sections": "mrope_section"})
    return (
        plain,
        tensors,
        theirs | {"general.architecture": "qwen25vl", "qwen25vl.vision.block_count": 1},
        tensors | TOWER,
    )


def qwen3vlmoe():
    plain, tensors = tiny.parts_of("qwen3vlmoe")
    theirs = without(plain, "dimension_sections", "deepstack_layers") | {"qwen3vlmoe.norm_top_k_prob": True}
    return plain, tensors, theirs, tensors | TOWER


def qwen3next():
    plain, tensors = tiny.parts_of("qwen3next", mtp=False)
    theirs = plain | {"qwen3next.attention.head_count_kv": [0, 2, 0]}
    return plain, tensors, theirs, renamed(tensors, {r"ssm_dt\.bias": "ssm_dt"})


def nemotron():
    keys, tensors = tiny.parts_of("nemotron_h_moe")
    assert any("ffn_latent_down" in name for name in tensors)
    own = {
        name.replace("latent_down", "latent_in").replace("latent_up", "latent_out"): x for name, x in tensors.items()
    }
    return (
        keys,
        tensors,
        without(keys, "moe_latent_size"),
        own | {"mtp.layers.0.enorm.weight": own["output_norm.weight"]},
    )


LAYOUTS = (
    nemotron,
    gemma3_1b,
    gemma3_12b,
    gemma4,
    ministral3,
    gpt_oss,
    qwen35moe,
    glm4moelite,
    lfm2,
    qwen25vl,
    qwen3vlmoe,
    qwen3next,
)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ollamas_file_gives_the_text_of_the_plain_one(layout, result, tmp_path):
    plain_keys, plain_tensors, keys, tensors = layout()
    line = "--backend", "cpu", "-c", 256, "-no-cnv", "-p", PROMPT, "-n", 12, "-s", 1, "--logprobs", 3, "--ignore-eos"
    expected = result("-m", tiny.write_gguf(tmp_path / "plain.gguf", plain_keys, plain_tensors), *line)
    got = result("-m", tiny.write_gguf(tmp_path / "sha256-blob", keys, tensors), *line)
    assert (got["prompt_tokens"], got["logprobs"]) == (expected["prompt_tokens"], expected["logprobs"])


@pytest.mark.parametrize("layout", [gemma3_1b, ministral3])
def test_the_identity_is_of_the_stored_keys_so_that_saved_runs_still_open(layout, tmp_path):
    file = tiny.saved(tmp_path / "m.gguf", *layout()[2:])
    stored = read_header(file.path)[0]
    assert file.metadata != stored and file.identity == read_identity(file.architecture, stored, file.tensors)
    overridden = ModelFile.open(file.path)
    overridden.metadata[next(iter(file.translated))] = 7.0
    assert overridden.identity != file.identity


def test_a_qwen_file_whose_value_heads_may_be_in_another_order_is_refused(longdraft, tmp_path):
    *_, keys, tensors = qwen35moe()
    path = tiny.write_gguf(tmp_path / "m.gguf", without(keys, "v_head_reordered"), tensors)
    assert longdraft("inspect", "-m", path)[0] == 2


def test_gemma_3_gets_a_chat_template_if_it_has_none(tmp_path):
    *_, keys, tensors = gemma3_1b()
    file = tiny.saved(tmp_path / "m.gguf", without(keys, "chat_template"), tensors)
    variables = {"messages": [{"role": role, "content": text} for role, text in TURNS], "bos_token": "<bos>"}
    assert render(file.metadata["tokenizer.chat_template"], variables | {"add_generation_prompt": True}) == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nYes?<end_of_turn>\n"
        "<start_of_turn>user\nGo on<end_of_turn>\n<start_of_turn>model\n"
    )


def test_an_early_llama_3_file_gets_its_pre_tokenizer(tmp_path):
    tokens = [*map(str, range(128009)), "<|eot_id|>"]
    file = tiny.saved(tmp_path / "m.gguf", {"general.architecture": "llama", "tokenizer.ggml.tokens": tokens}, TOWER)
    assert file.metadata["tokenizer.ggml.pre"] == "llama-bpe"


def test_each_of_ollamas_end_tokens_ends_a_reply(tmp_path):
    *_, keys, tensors = glm4moelite()
    file = tiny.saved(tmp_path / "m.gguf", keys | {"tokenizer.ggml.eos_token_ids": [2, 50, 60]}, tensors)
    assert {2, 50, 60} <= Vocabulary.read(file).ends


def own_template(layout, folder):
    *_, keys, tensors = layout()
    keys = without(keys, "chat_template", "per_layer_input")
    return tiny.saved(folder / "m.gguf", keys, tensors).metadata["tokenizer.chat_template"]


CHAT = [{"role": role, "content": text} for role, text in TURNS]
SCHEMA = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string", "description": "Where."}}}
SCHEMA["properties"] |= {
    "days": {"type": "array", "items": {"type": "integer"}},
    "unit": {"type": "string", "enum": ["C"]},
}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"days": [1], "city": "Oslo"}}}
WITH_CALL = [*CHAT, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
WITH_CALL += [{"role": "tool", "tool_call_id": "abcdefghi", "content": "Cold."}]


def rendered(source, messages, **variables):
    usual = {"messages": messages, "add_generation_prompt": True, "bos_token": "<B>", "eos_token": "<E>"}
    return render(source, usual | {"enable_thinking": True, "tools": None} | variables, "2027-01-02")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_without_a_template_gets_one_that_shows_every_turn(layout, tmp_path):
    text = rendered(own_template(layout, tmp_path), CHAT)
    assert sorted(TURNS, key=lambda turn: text.index(turn[1].strip())) == list(TURNS)


def test_a_plain_file_without_a_template_stays_a_base_model(tmp_path):
    keys, tensors = gemma4()[:2]
    assert (
        "tokenizer.chat_template"
        not in tiny.saved(tmp_path / "m.gguf", without(keys, "chat_template"), tensors).metadata
    )


@pytest.mark.parametrize(("layout", "form"), [(gemma4, "gemma"), (ministral3, "mistral")])
def test_our_templates_for_gemma_4_and_ministral_take_tools(layout, form, small, tmp_path):
    source = own_template(layout, tmp_path)
    assert TemplateTraits(source, Vocabulary.read(small)).calls.name == form
    text = rendered(source, WITH_CALL, tools=TOOLS)
    assert text.index("Where.") < text.index("Oslo") < text.index("Cold.")


@pytest.mark.skipif("TEST_TEMPLATES" not in os.environ, reason="it needs llama.cpp's models/templates")
@pytest.mark.parametrize(
    ("layout", "stem"),
    [
        (gemma4, "google-gemma-4-31B-it"),
        (ministral3, "mistralai-Ministral-3-14B-Reasoning-2512"),
        (gpt_oss, "openai-gpt-oss-120b"),
        (qwen35moe, "Qwen3.5-4B"),
        (glm4moelite, "GLM-4.7-Flash"),
        (lfm2, "LFM2.5-Instruct"),
        (qwen25vl, "Qwen-Qwen2.5-7B-Instruct"),
    ],
)
def test_our_template_writes_the_prompt_that_the_makers_does(layout, stem, tmp_path):
    ours, theirs = own_template(layout, tmp_path), Path(os.environ["TEST_TEMPLATES"], f"{stem}.jinja").read_text()
    cases = [(CHAT, {}), (CHAT[:2], {"enable_thinking": False})]
    if "tools" in ours:
        answered = [*WITH_CALL, {"role": "assistant", "content": "It is cold."}, {"role": "user", "content": "Oh"}]
        cases += [(messages, {"tools": TOOLS}) for messages in (CHAT, WITH_CALL, answered)]
    for messages, variables in cases:
        assert rendered(ours, messages, **variables) == rendered(theirs, messages, **variables)
