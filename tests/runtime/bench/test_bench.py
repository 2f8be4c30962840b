"""`longdraft bench`: what it runs and how it reports. No test depends on a time."""

import json
import re
import sys

import pytest

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.bench import timing
from longdraft.runtime.bench.drafts import recommendation
from longdraft.runtime.bench.peer import peer_turns
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.models.model import Model
from longdraft.runtime.models.synthetic import synthetic
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.planning.stage import Stage
from longdraft.runtime.planning.traffic import bytes_per_token
from tests.support import sidecars, tiny


@pytest.fixture
def bench(longdraft, monkeypatch):
    monkeypatch.setattr(timing, "_PROBE_BYTES", 1 << 24)
    return lambda *flags: longdraft("bench", "--backend", "cpu", "--rounds", 2, "--depths", "300,99999", *flags)


@pytest.fixture
def peer(tmp_path):
    """Stands for llama-bench, and keeps its arguments."""
    (path := tmp_path / "llama-bench").write_text(
        f"#!{sys.executable}\nimport json, sys\nprint(*sys.argv[1:], file=open({str(tmp_path / 'calls')!r}, 'a'))\n"
        "for speed in [50, 4][sys.argv[4] == '0' :] * len(sys.argv[2].split(',')):\n"
        "    print(json.dumps({'avg_ts': speed}))\n"
    )
    path.chmod(0o755)
    return path


def test_each_drafter_and_length_is_measured_on_each_prompt(bench, small_path, peer, tmp_path):
    line = "-m", small_path, "-md", small_path, "-n", 13, "--ignore-eos", "--spec-draft-n-max", 3, "-t", 1
    code, out, err = bench(*line, "--peer", peer.parent, "--plot", tmp_path / "plot.png", "--json")
    results = json.loads(out)
    assert "depth 99,999 is skipped: it needs a context of 100,063 tokens, and the context is 1,024" in err
    assert "so bench uses its built-in prompts: prose, reasoning, code, editing" in err
    assert code == 0 and (tmp_path / "plot.png").read_bytes()[1:4] == b"PNG"
    assert [row["prompt"] for row in results["drafts"][::6]] == ["prose", "reasoning", "code", "editing"]
    rows = [(row["drafter"], row["length"], row["added_bytes"] > 0) for row in results["drafts"][:6]]
    models = [("draft-simple", n, True) for n in (1, 2, 3)]
    assert rows == [("none", 0, False), ("ngram-simple", 3, False), *models, ("auto", 3, True)]
    assert [row["accepted_length"] for row in results["drafts"][2:5]] == [2, 3, 4]  # the model drafts for itself
    assert [row["rows"] for row in results["steps"]] == list(range(1, 17))
    for row, theirs in [(results["prompt"], 50), *((row, 4) for row in results["decode"])]:
        assert row["ratio"]["median"] == pytest.approx(row["tokens_per_second"]["median"] / theirs)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert [call.split()[7] for call in calls] == ["0", "300"] * 2 and "-t 1" in calls[0]

    _, text, err = bench(*line, "-p", "hi")
    assert text.splitlines()[-2] == "Every draft setting produced the same text as decoding without drafts."
    assert "Time of one forward pass, by batch size." in text and "built-in" not in err
    assert "plain" not in text and "rows" not in text
    assert "your prompt" in text and "prose" not in text and text.splitlines()[-1].startswith("Use --spec-type ")


@pytest.mark.parametrize("architecture", ["llama", "deepseek4"])
def test_a_synthetic_model_gets_step_costs_only(bench, architecture, monkeypatch, tmp_path):
    monkeypatch.setitem(synthetic.REAL, "tiny", (tiny.sizes_of(architecture), lambda _: "F16"))
    results = json.loads(bench("--synthetic", "tiny", "--plot", tmp_path / "plot.svg", "--json")[1])
    assert (results["drafts"], results["recommendation"], len(results["steps"])) == ([], None, 16)


@pytest.mark.parametrize(
    ("name", "size", "read"), [("llama-2-7b", 3.83e9, 3.75e9), ("qwen3.6-35b-a3b", 21.6e9, 1.96e9)]
)
def test_real_shapes_have_their_size_and_a_token_reads_only_its_experts(name, size, read, tmp_path):
    model, device = Model.read(sidecars.real_model(tmp_path, name)), Device("CPU", "cpu", 0)
    assert synthetic.file_bytes(*synthetic.REAL[name]) == pytest.approx(size, rel=0.03)
    placed = ModelPlan(model, None, (Stage(device, model.all_units),))
    assert bytes_per_token(placed, device) == pytest.approx(read, rel=0.05)


def test_the_recommendation_is_the_best_over_all_prompts_and_auto_wins_a_near_tie():
    def best(auto):
        gains = {("none", 0): (1, 1), ("ngram-simple", 7): (0.7, 3), ("draft-mtp", 2): (1.5, 1.5), ("auto", 15): auto}
        rows = [{"drafter": d, "length": n, "speed_up": {"median": x}} for (d, n), own in gains.items() for x in own]
        return recommendation(rows)["flags"]

    assert [best((1.2, 1.2)), best((1.45, 1.45))] == ["--spec-type draft-mtp --spec-draft-n-max 2", "--spec-type auto"]


@pytest.mark.parametrize(("chunk", "is_noted"), [(4, True), (256, False)])
def test_a_prefill_chunk_that_spoils_the_figures_is_noted(bench, small_path, chunk, is_noted):
    code, _, err = bench("-m", small_path, "-p", "hi", "-n", 2, "--spec-type", "none", "--rounds", 1, "-ub", chunk)
    assert code == 0 and ("makes prefill slow" in err) == is_noted


def test_a_change_of_text_stops_it(bench, small_path, monkeypatch):
    append = Generation._append
    monkeypatch.setattr(
        Generation, "_append", lambda own, pick, forced: append(own, 9 if own.stats.drafted else pick, forced)
    )
    code, _, err = bench("-m", small_path, "-md", small_path, "-p", "hi", "-n", 9, "--ignore-eos")
    assert code == 1 and "The text changed between a run with `--spec-type " in err
    assert len(set(re.findall(r"`(--spec-type [^`]*)`", err))) == 2


def test_with_one_round_and_no_drafter_it_claims_no_median_and_no_comparison(bench, small_path):
    text = bench("-m", small_path, "-p", "hi", "-n", 4, "--ignore-eos", "--spec-type", "none", "--rounds", 1)[1]
    assert "Each figure comes from 1 round." in text and "same text" not in text
    assert text.endswith("Drafting is off with these flags, so no drafter was measured.\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--synthetic gpt", "Choose from: llama-2-7b"),
        ("--synthetic qwen3-8b -m x", "Leave out -m"),
        ("--synthetic deepseek-v4-flash --layers 999 --experts 1024", "does not fit"),
        ("--depths deep", "--depths must be"),
        ("--plot x.txt", "end in .png"),
        ("--peer absent", "is not llama-bench"),
    ],
)
def test_a_bad_flag_is_refused(bench, flags, message):
    code, out, err = bench(*flags.split())
    assert (code, out) == (2, "") and message in err


def test_one_peer_process_takes_all_turns(peer, tmp_path):
    assert list(peer_turns(peer, ["a", "b", "a"], [9], 5, 70)) == [[50, 4]] * 3
    assert (tmp_path / "calls").read_text() == "-m a,b,a -p 9 -n 5 -d 70 -r 1 -o jsonl\n"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo no room >&2; exit 1", "failed on a: no room"),
        ("echo hello", "does not work as"),
        ("echo '{\"avg_ts\": 0}'", "reported"),
    ],
)
def test_a_peer_that_fails_is_named_with_the_cause(peer, script, message):
    peer.write_text(f"#!/bin/sh\n{script}\n")
    with pytest.raises(BadInput, match=message):
        list(peer_turns(peer, ["a"], [0], 5, 0))
