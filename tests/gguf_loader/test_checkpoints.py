"""Converted checkpoints of every family against transformers, and the checkpoints that are refused."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.backends import make_backend
from tests.support.by_hand import Driver, head_after
from tests.support.checkpoints import FAMILIES, GLOBAL
from tests.support.runs import WatchedRunner, all_logits, random_prompt, with_head

pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")  # a machine with a card may lack these libraries

from longdraft.gguf_loader.conversion import convert


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """On a busy machine, torch's threads spend longer waiting for each other than these models take."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a family's F32 file and its transformers model, and makes each only once."""
    found = {}

    def get(name):
        if name not in found:
            found[name] = checkpoints.converted(name, tmp_path_factory.mktemp(name))
        return found[name]

    return get


@pytest.fixture
def copied(made, tmp_path):
    """Gives a copy of a family's checkpoint, to be changed."""
    return lambda name: shutil.copytree(made(name)[0].parent, tmp_path / name, ignore=shutil.ignore_patterns("*.gguf"))


def converted(folder, type_name="F32"):
    convert.convert(folder, folder / "again.gguf", type_name)
    return folder / "again.gguf"


def change_config(folder, changes, without=()):
    config = json.loads((folder / "config.json").read_bytes())
    text = config.get("text_config", config)
    text.update(changes)
    for key in without:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in safetensors.load(path.read_bytes()).items()}


def replace_tensors(folder, tensors):
    for path in folder.glob("model*"):
        path.unlink()
    safetensors.save_file({key: x.contiguous().clone() for key, x in tensors.items()}, folder / "model.safetensors")


def values_of(path):
    return {t.name: gguf.dequantize(np.array(t.data), t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def assert_agrees(path, model, backend="reference", ids=None):
    ids = ids or random_prompt(70)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0]
    logits = all_logits(WatchedRunner(ModelFile.open(path), make_backend(backend), cache="f32"), ids)
    torch.testing.assert_close(logits, expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_agree_with_transformers(made, name):
    path, model = made(name)
    assert ModelFile.open(path).architecture == FAMILIES[name].architecture
    for backend in ("reference", "cpu"):
        assert_agrees(path, model, backend)


def test_ministral_without_mscale_keeps_yarns_magnitude(tmp_path):
    rope = dict(FAMILIES["mistral3"].settings["rope_parameters"])
    del rope["mscale"]
    assert_agrees(*checkpoints.converted("mistral3", tmp_path, rope_parameters=rope))


@pytest.mark.parametrize("name", ["qwen35moe", "mixtral", "nemotron-moe"])
def test_stacked_experts_give_the_same_tensors_as_separate_ones(made, copied, name):
    (path, model), folder = made(name), copied(name)
    assert any(".experts.0." in key for key in tensors_in(folder))
    assert any(key.endswith("experts.down_proj") for key in model.state_dict())
    replace_tensors(folder, model.state_dict())
    np.testing.assert_equal(values_of(converted(folder)), values_of(path))


GEMMA3_ROPE = {"rope_theta": 50000, "rope_local_base_freq": 2000, "rope_scaling": {"type": "linear", "factor": 8}}


@pytest.mark.parametrize(
    ("name", "changes", "without"),
    [
        ("gemma3", GEMMA3_ROPE | {"sliding_window_pattern": 6}, ["rope_parameters", "layer_types", "rms_norm_eps"]),
        ("gemma4", {"global_head_dim": 64, "num_global_key_value_heads": 1}, ["per_layer_config"]),
        ("smollm3", {"rope_theta": 2e6, "rope_scaling": None}, ["rope_parameters", "no_rope_layers"]),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": False}, ["layer_types"]),
        ("lfm2", {"block_ff_dim": 96}, ["layer_types", "intermediate_size"]),
        ("glm-flash", {"first_k_dense_replace": 1}, ["mlp_layer_types", "rope_interleave"]),
        ("nemotron", {"hybrid_override_pattern": "M*-", "attention_head_dim": 32}, ["layers_block_type", "head_dim"]),
        ("nemotron-moe", {"layers_block_type": ["mamba", "attention", "moe"], "time_step_limit": [0, np.inf]}, []),
    ],
)
def test_an_older_way_to_write_the_settings_gives_the_same_file(made, copied, name, changes, without):
    change_config(folder := copied(name), changes, without)
    assert converted(folder).read_bytes() == made(name)[0].read_bytes()


@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "gemma4-moe", "lfm2", "nemotron"])
def test_quantizing_spares_routers_convolutions_and_vectors(made, copied, name):
    path, exact = converted(copied(name), "Q8_0"), values_of(made(name)[0])
    for key, tensor in ModelFile.open(path).tensors.items():
        spared = exact[key].ndim == 1 or any(part in key for part in ("gate_inp", "conv1d", "conv.conv", ".bias"))
        spared |= key.endswith(("ssm_a", "ssm_d", "ssm_norm.weight"))
        assert tensor.type == ("F32" if spared else "F16" if exact[key].shape[-1] % 32 else "Q8_0"), key
    for key, values in values_of(path).items():
        np.testing.assert_allclose(values, exact[key], atol=0.004)


def test_one_is_added_to_a_bfloat16_norm_without_rounding(copied):
    folder = copied("qwen3next")
    replace_tensors(folder, tensors := {key: x.bfloat16() for key, x in tensors_in(folder).items()})
    assert (
        values_of(converted(folder))["output_norm.weight"].tolist()
        == (tensors["model.norm.weight"].float() + 1).tolist()
    )


def test_mxfp4_experts_keep_every_value(copied):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = copied("gpt-oss")
    floats, packed = tensors_in(folder), {}
    for key, x in floats.items():
        if key.endswith(("gate_up_proj", "down_proj")):
            shape = len(x), x.shape[2], x.shape[1] // 32
            blocks = packed[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = packed[f"{key}_scales"] = torch.randint(118, 124, shape, dtype=torch.uint8)
            floats[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        else:
            packed[key] = x
    replace_tensors(folder, floats)
    expected = values_of(converted(folder))
    replace_tensors(folder, packed)
    change_config(folder, {"quantization_config": {"quant_method": "mxfp4"}})
    np.testing.assert_equal(values_of(path := converted(folder)), expected)
    assert sum(tensor.type == "MXFP4" for tensor in ModelFile.open(path).tensors.values()) == 6


def test_no_more_than_an_expert_or_a_run_of_rows_is_read_at_once(made, copied, monkeypatch):
    from longdraft.gguf_loader.conversion import plan, shards

    folder, sizes, read = copied("gemma4-moe"), [], shards.Stored.read

    def watched(*arguments):
        sizes.append((piece := read(*arguments)).numel())
        return piece

    monkeypatch.setattr(plan, "_READ_VALUES", 1000)
    monkeypatch.setattr(shards.Stored, "read", watched)
    assert converted(folder).read_bytes() == made("gemma4-moe")[0].read_bytes()
    assert max(sizes) == 64 * 64  # the gate and up of one expert


QWEN_MTP = "mtp.layers.0.", "mtp.norm", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
GLM_MTP = tuple(f"model.layers.2.{name}" for name in ("", "shared_head.norm", "eh_proj", "enorm", "hnorm"))


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek3"])
@torch.no_grad()
def test_the_mtp_head_drafts_as_transformers_layers_do(made, copied, name, tmp_path):
    """transformers drops the head, so a model of one layer stands in for its block."""
    folder, model = copied(name), made(name)[1]
    is_glm = name in ("glm4moe", "deepseek3")
    layer, norm, projection, enorm, hnorm = GLM_MTP if is_glm else QWEN_MTP
    changes = {"first_k_dense_replace": 0} if is_glm else {"layer_types": [GLOBAL]}
    block = checkpoints.write_checkpoint(name, tmp_path / "block", num_hidden_layers=1, **changes).get_decoder()
    own = {norm: block.norm.weight, projection: torch.randn(64, 128) / 8, enorm: torch.rand(64), hnorm: torch.rand(64)}
    head = {layer + k.split(".layers.0.")[1]: x for k, x in tensors_in(tmp_path / "block").items() if ".layers.0." in k}
    replace_tensors(folder, tensors_in(folder) | head | {f"{key}.weight": x for key, x in own.items()})

    def normed(x, key):
        return torch.nn.functional.rms_norm(x, [64], own[key] if is_glm else own[key] + 1, block.config.rms_norm_eps)

    ids, trunk = random_prompt(20), model.get_decoder()
    states = torch.cat([torch.zeros(1, 64), trunk(torch.tensor([ids[:-1]])).last_hidden_state[0]])
    joined = torch.cat([normed(trunk.embed_tokens.weight[ids], enorm), normed(states, hnorm)], 1) @ own[projection].T
    logits = model.lm_head(block(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1])
    assert_drafts(converted(folder), ids, logits)


@torch.no_grad()
def test_nemotrons_two_mtp_layers_draft_as_one_block(made, copied):
    """A model of two layers stands in for the head. The last norm is a LayerNorm, as in llama.cpp."""
    folder, model = copied("nemotron-latent"), made("nemotron-latent")[1]
    block = checkpoints.build("nemotron-latent", layers_block_type=[GLOBAL, "moe"]).model
    block.norm_f = torch.nn.LayerNorm(64, bias=False)
    block.norm_f.weight += torch.rand(64)
    projection, enorm, hnorm = torch.randn(64, 128) / 8, torch.rand(64), torch.rand(64)
    own = {"0.eh_proj": projection, "0.enorm": enorm, "0.hnorm": hnorm, "1.final_layernorm": block.norm_f.weight}
    head = {f"mtp.layers.{key}.weight": x for key, x in own.items()} | block.layers.state_dict(prefix="mtp.layers.")
    for part in ("up", "down"):
        experts = head.pop(f"mtp.layers.1.mixer.experts.{part}_proj")
        head |= {f"mtp.layers.1.mixer.experts.{index}.{part}_proj.weight": x for index, x in enumerate(experts)}
    replace_tensors(folder, tensors_in(folder) | head)

    ids, trunk = random_prompt(20), model.model
    states = torch.cat([torch.zeros(1, 64), trunk(torch.tensor([ids[:-1]])).last_hidden_state[0]])
    inputs = (trunk.embeddings.weight[ids], enorm), (states, hnorm)
    joined = torch.cat([torch.nn.functional.rms_norm(x, [64], norm, 1e-5) for x, norm in inputs], 1) @ projection.T
    logits = model.lm_head(block(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1])
    assert_drafts(converted(folder), ids, logits)


@torch.no_grad()
def test_qwen4s_mtp_head_joins_each_stream_with_the_embedding(made, copied, tmp_path):
    """A model of one layer stands in for the head. Hooks give it the joined streams, and take the trunk's."""
    folder, model = copied("qwen4exp"), made("qwen4exp")[1]
    changes = {"num_hidden_layers": 1, "layer_types": [GLOBAL], "ple_layer_ids": []}
    block = checkpoints.write_checkpoint("qwen4exp", tmp_path / "block", **changes).model
    own = {"fc_embedding": torch.randn(64, 64) / 8, "fc_hidden": torch.randn(64, 64) / 8}
    own |= {"pre_fc_norm_embedding": torch.rand(64), "pre_fc_norm_hidden": torch.rand(256)}
    stored = tensors_in(tmp_path / "block")
    head = {key.replace("model.", "mtp."): x for key, x in stored.items() if "layers." in key or "mixer" in key}
    replace_tensors(folder, tensors_in(folder) | head | {f"mtp.{key}.weight": x for key, x in own.items()})

    def normed(x, key):
        return torch.nn.functional.rms_norm(x, [64], eps=block.config.rms_norm_eps) * (own[key].view(-1, 64) + 1)

    ids, streams = random_prompt(30), []
    with model.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][0])):
        model(torch.tensor([ids[:-1]]))
    states = torch.cat([torch.zeros(1, 256), streams[0]]).view(-1, 4, 64)
    joined = normed(model.model.embed_tokens.weight[ids, None], "pre_fc_norm_embedding") @ own["fc_embedding"].T
    joined = joined + normed(states, "pre_fc_norm_hidden") @ own["fc_hidden"].T
    block.layers[0].register_forward_pre_hook(lambda _, inputs: (joined.view(1, -1, 256), *inputs[1:]))
    logits = model.lm_head(block(torch.tensor([ids]), use_cache=False).last_hidden_state[0, -1])
    assert_drafts(converted(folder), ids, logits)


def test_an_ngram_does_not_reach_back_across_an_end_token(made):
    path, model = made("qwen4exp")
    assert_agrees(path, model, ids=[5, 6, 2, 7, 8, 2, 2, 9, 10, 11])


def assert_drafts(path, ids, logits):
    file = ModelFile.open(path)
    target, drafter = with_head(file, file, make_backend("reference"), 1, cache="f32")
    assert head_after(Driver(target), drafter, ids).draft(ids, 1) == [int(logits.argmax())]
    torch.testing.assert_close(drafter.model.runner.sampler.logits[0], logits, rtol=0, atol=3e-4)


def test_a_head_that_the_settings_claim_and_the_weights_lack_is_not_counted(made, copied):
    change_config(folder := copied("qwen35"), {"mtp_num_hidden_layers": 1})
    assert converted(folder).read_bytes() == made("qwen35")[0].read_bytes()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3", {"model_type": "qwen3_vl_text"}, "model_type = 'qwen3_vl_text'"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "quant_method = 'awq'"),
        ("qwen3", {"quantization_config": {"quant_method": "mxfp4"}}, "quant_method = 'mxfp4'"),
        ("qwen3", {"quantization": {"bits": 4}}, "quant_method = 'unknown'"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"rope_parameters": {"rope_type": "llama3"}}, "rope_type = 'llama3'"),
        ("qwen3", {"num_hidden_layers": "2"}, "layer_types"),
        ("qwen3", {"hidden_size": None}, "damaged or incomplete"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen35", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type = 'longrope'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "attention_factor": 1.0}}, "attention_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gemma3", {"query_pre_attn_scalar": 16}, "query_pre_attn_scalar"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"layer_types": [GLOBAL] * 7}, "layer_types"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 16}}}, "per_layer_config"),
        ("gpt-oss", {"swiglu_limit": 9.0}, "swiglu_limit"),
        ("glm4moe", {"n_group": 3}, "n_group = 3"),
        ("glm4moe", {"topk_group": 1}, "topk_group = 1"),
        ("deepseek3", {"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "mscale_all_dim = None"),
        ("deepseek3", {"rope_parameters": {"type": "yarn", "mscale": 1, "mscale_all_dim": 2}}, "mscale_all_dim = 2"),
        ("deepseek3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek3", {"n_shared_experts": 0}, "n_shared_experts"),
        ("glm-flash", {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
        ("nemotron", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron", {"mamba_conv_bias": False}, "use_conv_bias"),
        ("nemotron", {"layers_block_type": ["mlp", "moe"]}, "but not both"),
        ("nemotron-moe", {"num_nextn_predict_layers": 1, "mtp_layers_block_type": ["moe"]}, "mtp_layers_block_type"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("muse-glimmer", {"layer_rope_theta": [1e4] * 4}, "layer_rope_theta"),
    ],
)
def test_a_setting_that_cannot_be_written_is_refused_without_the_weights(made, name, changes, message, tmp_path):
    for small in ("config.json", "tokenizer.json"):
        shutil.copy(made(name)[0].parent / small, tmp_path)
    convert.read_config(tmp_path)
    change_config(tmp_path, changes)
    with pytest.raises(BadInput, match=message):
        convert.read_config(tmp_path)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("model.layers.0.mlp.adapter.weight", torch.zeros(2), "adapter.weight, which is no part of a qwen3moe"),
        ("model.norm.weight", torch.zeros(64, dtype=torch.int8), "as I8"),
        ("model.layers.1.mlp.experts.2.up_proj.weight", torch.zeros(3, 64), "differ .* in shape"),
        ("model.layers.1.mlp.experts.2.up_proj.weight", None, "incomplete.*experts.2.up_proj"),
        ("model.layers.1.mlp.experts.0.up_proj.weight", None, "incomplete.*experts.0.up_proj"),
    ],
)
def test_a_wrong_tensor_is_named_before_anything_is_written(copied, key, tensor, message):
    folder = copied("qwen3moe")
    replace_tensors(folder, {k: x for k, x in (tensors_in(folder) | {key: tensor}).items() if x is not None})
    with pytest.raises(BadInput, match=message):
        converted(folder)
    assert not list(folder.glob("*.gguf"))


def test_a_missing_shard_is_named(copied):
    (shard := max(copied("qwen2").glob("*.safetensors"))).unlink()
    with pytest.raises(BadInput, match=f"{shard.name} is missing"):
        converted(shard.parent)


TEXT = "Then the other one's CamelCase,  an 12345 é\n\n/in"
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
GPT4 = ENDINGS + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES
TEKKEN = f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|" + r"\p{N}" + SIGNS
GPT4O = f"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|" + r"\p{N}{1,3}" + SIGNS
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)


@pytest.mark.parametrize(
    ("name", "pattern", "pre"),
    [
        ("smollm3", GPT4, "llama-bpe"),
        ("glm4moe", GPT4, "glm4"),
        ("lfm2", GPT4, "lfm2"),
        ("mistral3", TEKKEN, "tekken"),
        ("gpt-oss", GPT4O, "gpt-4o"),
        ("muse-glimmer", GPT4O, "llama4"),
        ("deepseek3", DEEPSEEK, "deepseek-v3"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_split_rule_gets_llama_cpps_name(copied, name, pattern, pre):
    checkpoints.write_tokenizer(folder := copied(name), pattern, whole_words=True)
    file = ModelFile.open(converted(folder))
    assert file.metadata["tokenizer.ggml.pre"] == pre
    assert (
        Tokenizer(file).encode(TEXT) == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "unknown rule"),
        ({"normalizer": {"type": "Lowercase"}}, "unknown rule"),
        ({"model": None}, "damaged"),
    ],
)
def test_an_unknown_tokenizer_is_refused_without_the_weights(made, changes, message, tmp_path):
    folder = made("qwen3")[0].parent
    shutil.copy(folder / "config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_bytes()) | changes))
    with pytest.raises(BadInput, match=message):
        convert.read_config(tmp_path)


def test_a_checkpoint_without_a_tokenizer_is_refused_without_the_weights(made, tmp_path):
    shutil.copy(made("qwen3")[0].parent / "config.json", tmp_path)
    with pytest.raises(BadInput, match="neither tokenizer.json nor tokenizer.model"):
        convert.read_config(tmp_path)


def test_every_end_token_and_the_setting_for_bos_are_kept(copied):
    folder = copied("qwen3")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 20, 21, 22, 23]}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True}))
    tokenizer = Tokenizer(ModelFile.open(converted(folder)))
    assert tokenizer.vocabulary.ends >= {2, 20, 21, 22, 23} and tokenizer.encode("a")[0] == 1


def test_gemmas_bpe_agrees_with_the_original(copied):
    specials = ["<pad>", "<bos>", "<eos>", "<|channel>"]
    texts = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "e", "th", "the", "▁the", "\n"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the")]
    theirs = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(texts)}, merges, byte_fallback=True)
    )
    theirs.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    theirs.add_special_tokens(specials)
    theirs.save(str((folder := copied("gemma4")) / "tokenizer.json"))
    file = ModelFile.open(converted(folder))
    ours = Tokenizer(file)
    assert file.metadata["tokenizer.ggml.model"] == "gemma4"
    assert ours.encode(TEXT) == [1, *theirs.encode(TEXT).ids]
    assert b"".join(map(ours.piece, ours.encode(TEXT + "<|channel>"))).decode() == TEXT + "<|channel>"
