"""A tiny model in each of Ollama's layouts gives the prompt ids and the log probabilities of its plain file."""

import re

import numpy as np
import pytest
from gguf import TokenType

from longdraft.gguf_loader.header import read_header
from longdraft.gguf_loader.identity import read_identity
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.chat.template import render
from tests.support import tiny

TOWER = {"v.patch_embd.bias": ("F32", np.zeros(8, np.float32))}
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


@pytest.mark.parametrize("layout", [gemma3_1b, gemma3_12b, gemma4, ministral3, gpt_oss, qwen35moe])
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
    turns = ("system", "Be brief."), ("user", "Hi "), ("assistant", "Yes?"), ("user", "Go")
    variables = {"messages": [{"role": role, "content": text} for role, text in turns], "bos_token": "<bos>"}
    assert render(file.metadata["tokenizer.chat_template"], variables | {"add_generation_prompt": True}) == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nYes?<end_of_turn>\n"
        "<start_of_turn>user\nGo<end_of_turn>\n<start_of_turn>model\n"
    )


def test_an_early_llama_3_file_gets_its_pre_tokenizer(tmp_path):
    tokens = [*map(str, range(128009)), "<|eot_id|>"]
    file = tiny.saved(tmp_path / "m.gguf", {"general.architecture": "llama", "tokenizer.ggml.tokens": tokens}, TOWER)
    assert file.metadata["tokenizer.ggml.pre"] == "llama-bpe"
