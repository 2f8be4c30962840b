"""`doctor --report` writes what we need to know of a machine, and nothing of its user."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from longdraft.cli.commands.doctor.report_file import anonymous
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.models.synthetic import synthetic
from tests.runtime.doctor.test_doctor import only_cases, shortsighted
from tests.support import tiny
from tests.support.backends import FAST

USER, PROMPT = "alicja", "my secret prompt"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """It also makes the checks and the benchmark small."""
    sizes, types = synthetic.REAL["llama-2-7b"]
    small = replace(sizes, width=256, hidden=256, heads=2, kv_heads=2, vocabulary=300)
    monkeypatch.setitem(synthetic.REAL, "llama-2-7b", (small, types))
    monkeypatch.setattr("longdraft.runtime.bench.timing._PROBE_BYTES", 1 << 20)
    monkeypatch.setattr("longdraft.runtime.doctor.benchmark._ROUNDS", 1)
    only_cases(monkeypatch, "attention", "draft chain")
    (folder := tmp_path / "my files" / USER).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("LOGNAME", USER)
    return folder


@pytest.mark.parametrize("name", FAST)
def test_it_holds_the_versions_the_checks_and_a_benchmark(longdraft, name, tmp_path):
    path, device = tmp_path / "report.json", "CUDA0" if name == "cuda" else "CPU"
    code, out, err = longdraft("doctor", "--report", path, "--backend", name, "-dev", device)
    assert code == 0 and "No fault was found" in out and f"the report is in {path}" in err
    report = json.loads(path.read_text())
    assert {"python", "torch", "triton"} <= report["versions"].keys()
    assert ("driver" in report["versions"]) == (name == "cuda")
    assert [(each["check"], each["fault"]) for each in report["kernels"]] == [
        ("attention", None),
        ("draft chain", None),
    ]
    (timed,) = report["benchmark"]["devices"]
    assert timed["device"] == device and timed["prompt"]["tokens"] == 512
    assert timed["decode"][0]["tokens_per_second"]["median"] > 0


def test_it_holds_no_prompt_user_name_or_home_path_even_when_things_fail(longdraft, home, monkeypatch):
    def fail(*_):
        raise RunFailure(
            f"{USER.title()} cannot run {model.name}: {home}/.cache/x.so or /data/Secret Plans/y.bin is bad"
        )

    shortsighted(monkeypatch, lambda ops, _: ops._recording is not None)
    monkeypatch.setattr("longdraft.runtime.doctor.benchmark.time_device", fail)
    model, path = tiny.write_llama(home / f"{USER}s-model.gguf"), home / "report.json"
    flags = "-p", PROMPT, "-n", 20, "-s", 1, "--ignore-eos", "--prompt-cache", home / "cache", "--include-prompt"
    code, out, _ = longdraft("doctor", "-m", model, *flags, "--backend", "cpu", "--json", "--report", path)
    assert code == 1 and PROMPT in out and str(home) in out
    text = path.read_text()
    assert not any(private in text.lower() for private in ("secret", USER, "my files", str(home.parent.parent)))
    report = json.loads(text)
    assert report["architecture"] == "llama" and "graphs" in report["at_fault"] and report["trials"][1]["differs"]
    assert report["benchmark"]["devices"][0]["fault"] == "... cannot run ...: ... is bad"


def test_a_message_keeps_what_is_no_path():
    message = "linear (blk.0.attn_q.weight) is off by 3%, at 5 tokens/s and 2 GB/s, in Q4_K/Q6_K"
    assert anonymous(message, [512, 0.5, "f16", True, None]) == message


def test_a_grammars_error_loses_the_text_that_it_quotes():
    assert anonymous("The schema or grammar could not be followed: at 'my text'").endswith("followed.")


def test_a_benchmark_that_cannot_run_does_not_lose_the_checks(longdraft, tmp_path, monkeypatch):
    monkeypatch.setattr("longdraft.runtime.doctor.benchmark.cache_folder", lambda: Path("/dev/null/cache"))
    assert longdraft("doctor", "--backend", "cpu", "--report", tmp_path / "report.json")[0] == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["kernels"]) == 2 and "could not be written" in report["benchmark"]["devices"][0]["fault"]


def test_only_an_earlier_report_is_replaced(longdraft, tmp_path, monkeypatch):
    only_cases(monkeypatch)
    (other := tmp_path / "notes.json").write_text('{"mine": 1}')
    for path, cause in [(other, "is not a report"), (tmp_path, "is not a report"), (other / "x", "folder that exists")]:
        code, _, err = longdraft("doctor", "--report", path)
        assert code == 2 and cause in err
    assert other.read_text() == '{"mine": 1}'
    assert [longdraft("doctor", "--backend", "cpu", "--report", tmp_path / "report.json")[0] for _ in range(2)] == [
        0,
        0,
    ]
