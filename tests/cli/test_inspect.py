import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support import tiny


def test_it_says_what_a_file_is_and_plans_for_cards_that_are_not_there(longdraft, small_path, tmp_path):
    tiny.write_gguf(tmp_path / "m.gguf", *tiny.llama_parts(), split_max_tensors=9, small_first_shard=True)
    flags = "-m", tmp_path / "m-00003-of-00004.gguf", "-md", small_path, "--assume-devices", "48G,32g,0M", "-ts", "2,1"
    code, out, _ = longdraft("inspect", *flags, "-devd", "CUDA1", "--json")
    facts, size = json.loads(out), sum(data.nbytes for _, data in tiny.llama_parts()[1].values())
    expected = {"architecture": "llama", "shards": 4, "layers": 2, "context": 1024, "vocabulary": 267, "holds": []}
    expected |= {"bytes": size, "parameters": size // 4, "types": {"F32": size}, "template": tiny.TEMPLATE}
    assert code == 0 and facts.items() >= (expected | {"serves_as": ["draft-simple"]}).items()
    plan = facts["plan"]
    no_experts = {"experts_on_cpu": [], "cached_experts": 0, "streams_experts": False}
    assert plan["stages"] == [
        {"device": "CUDA0", "layers": [0, 1], "output": False} | no_experts,
        {"device": "CUDA1", "layers": [], "output": True} | no_experts,
    ]
    assert [(d["name"], d["free"] >> 30, d["drafter"] > 0) for d in plan["devices"]] == [
        ("CUDA0", 48, False),
        ("CUDA1", 32, True),
    ]
    _, text, err = longdraft("inspect", *flags, "-p", "hi", "--temp", 0)
    assert "no effect on the plan" in err
    assert "4 shards" in text and "CUDA0 [layers 0-1], CUDA1 [output]" in text and "49,152" in text


def test_it_says_whether_the_model_fits_and_names_each_context(longdraft, small_path):
    line = "inspect", "-m", small_path, "--assume-devices", "300M", "-ngl", 99
    code, out, _ = longdraft(*line, "-c", 512)
    assert code == 0 and out.endswith("\nThe model fits in memory.\n")
    contexts = [row for row in out.splitlines() if "context " in row]
    assert contexts == ["trained context   1,024 tokens", "planned context   512 tokens"]
    code, out, _ = longdraft(*line, "-c", 200_000)
    assert code == 2 and out.endswith("\nThe model does not fit in the free memory of CUDA0.\n")
    code, out, _ = longdraft(*line[:-2], "-c", 200_000)
    assert code == 0 and "The model fits only with" in out and out.endswith(" on the CPU.\n")


def test_one_of_a_thing_is_singular(longdraft, tmp_path):
    out = longdraft("inspect", "-m", tiny.write_llama(tmp_path / "one.gguf", layers=1), "--assume-devices", "8G")[1]
    assert "llama, 1 layer\n" in out and ", 1 shard\n" in out
    moe = tiny.model(tmp_path, "qwen35moe").path
    assert "experts of 1 layer on" in longdraft("inspect", "-m", moe, "--assume-devices", "8G", "-ncmoe", 1)[1]
    assert "[layer 2 and output]" in longdraft("inspect", "-m", moe, "--assume-devices", "8G", "-ngl", 2)[1]


def test_it_shows_what_slots_cost_and_they_change_nothing_else(longdraft, tmp_path):
    line = "inspect", "-m", tiny.model(tmp_path, "qwen35").path, "--assume-devices", "8G", "-c", 1024
    one, eight = (json.loads(longdraft(*line, "-np", slots, "--json")[1])["plan"] for slots in (1, 8))
    assert (one["slots"], one["slots_bytes"], eight["slots"], eight["cache_tokens"]) == (1, 0, 8, 8 * 1024)
    assert (one["context"], one["stages"]) == (eight["context"], eight["stages"])
    assert (
        sum(b["total"] - a["total"] for a, b in zip(one["devices"], eight["devices"], strict=True))
        == eight["slots_bytes"]
        > 0
    )
    assert "8 slots, which share a cache of 8,192 tokens" in longdraft(*line, "-np", 8)[1]


def test_it_loads_neither_torch_nor_weights(small_path):
    block = "import sys, longdraft.gguf_loader.header as h; sys.modules['torch'] = h.StoredTensor.read_rows = None"
    command = [
        sys.executable,
        "-c",
        f"{block}; from longdraft.cli.app import main; main()",
        "inspect",
        "-m",
        small_path,
    ]
    assert subprocess.run([*command, "--assume-devices", "8G"], capture_output=True).returncode == 0


def test_a_plan_that_does_not_fit_is_refused_with_numbers_and_flags(longdraft, small_path):
    code, out, err = longdraft(
        "inspect", "-m", small_path, "--assume-devices", "300M", "-ngl", 99, "-c", 200_000, "--json"
    )
    assert (code, json.loads(out)["plan"]["fits"]) == (2, False)
    assert "does not fit on CUDA0" in err and "caches" in err and "-ngl auto" in err
    fitting = err.split("fit: -c ")[1].split(";")[0]
    assert longdraft("inspect", "-m", small_path, "--assume-devices", "300M", "-ngl", 99, "-c", fitting)[0] == 0


def test_layers_left_to_the_cpu_and_widened_weights_are_noted(longdraft, tmp_path):
    path = tiny.write_mixed_llama(tmp_path / "m.gguf", types=("TQ1_0",))
    code, out, err = longdraft("inspect", "-m", path, "--assume-devices", "100M", "--json")
    facts = json.loads(out)
    assert code == 0 and "3 of 3 layers" in err and "TQ1_0 weights are widened to TQ2_0" in err
    assert facts["plan"]["devices"][0]["weights"] >= facts["parameters"] * 66 / 256 > 1.15 * facts["types"]["TQ1_0"]


@pytest.mark.parametrize(
    ("architecture", "tensors", "holds", "serves_as", "error"),
    [
        ("dflash", ["markov_w1"], [], ["draft-dspark"], "belongs after -md"),
        ("dflash", ["fc"], [], ["draft-dflash"], "belongs after -md"),
        ("qwen35", ["blk.4.nextn.eh_proj"], [], ["draft-mtp"], "belongs after -md"),
        ("glm5-next", ["blk.0.attn_norm", "blk.4.nextn.eh_proj"], ["draft-mtp"], [], "architecture 'glm5-next'"),
    ],
)
def test_a_file_that_cannot_run_is_still_described(longdraft, tmp_path, architecture, tensors, holds, serves_as, error):
    stored = {f"{name}.weight": ("F32", np.zeros(8, np.float32)) for name in tensors}
    path = tiny.write_gguf(tmp_path / "m.gguf", {"general.architecture": architecture}, stored)
    code, out, err = longdraft("inspect", "-m", path, "--json")
    facts = json.loads(out)
    assert (code, facts["holds"], facts["serves_as"], facts["plan"]) == (2, holds, serves_as, None)
    assert error in err and error in facts["error"]
    assert longdraft("inspect", "-m", path)[1].endswith("so there is no memory plan.\n")
    assert error in longdraft("-m", path, "-p", "hi")[2]


@pytest.mark.parametrize(
    ("flags", "hosted"),
    [
        (["-cmoe"], [0, 1, 2]),
        (["-ncmoe", 2], [0, 1]),
        (["-ot", "exps=CPU"], [0, 1, 2]),
        (["-ot", r"blk\.(0|9)\.ffn_.*_exps\.=CPU,blk\.[2]{1,2}\.ffn_(up|down)_exps=cpu"], [0, 2]),
        (["-ot", ".ffn_.*_exps.=CPU", "-ngl", 2], [2]),
        ([], []),
    ],
)
def test_flags_keep_experts_on_the_cpu(longdraft, tmp_path, flags, hosted):
    path = tiny.model(tmp_path, "qwen35moe").path
    plan = json.loads(longdraft("inspect", "-m", path, "--assume-devices", "8G", *flags, "--json")[1])["plan"]
    assert (plan["stages"][-1]["device"], plan["stages"][-1]["experts_on_cpu"]) == ("CUDA0", hosted)
    assert any(device["name"] == "CPU" and device["weights"] for device in plan["devices"]) == bool(hosted)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("exps=CUDA0", "only to the CPU"), ("(=CPU", "not a regular expression"), ("attn=CPU", "Only experts")],
)
def test_a_tensor_override_that_cannot_be_obeyed_is_refused(longdraft, tmp_path, pattern, message):
    code, _, err = longdraft("inspect", "-m", tiny.model(tmp_path, "qwen3moe").path, "-ot", pattern)
    assert code == 2 and message in err
