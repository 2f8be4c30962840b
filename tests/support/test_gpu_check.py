"""The runner behind `.ci/gpu`, with parts that need no card."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.speed.threads import thread_counts
from tests.support import gpu_check
from tests.support.gpu_check import PARTS, Part
from tests.support.ptx import selection


def collected(root, *arguments):
    command = [sys.executable, "-m", "pytest", "-o", "addopts=", "-q", "--co", *arguments]
    return re.findall(r"(?m)^tests/\S+\.py::.*", subprocess.check_output(command, cwd=root, text=True))


@pytest.mark.cuda_offline
def test_every_test_for_a_card_belongs_to_a_part_and_each_selection_finds_tests(request):
    tests = collected(request.config.rootpath, "-m", "gpu and not hub")
    listed = {word for part in PARTS.values() for word in part.command if word.startswith("tests/")}
    assert {test.partition("::")[0] for test in tests} == listed | {"tests/support/test_ptx_executor.py"}
    for pattern in (*selection.QUICK, *selection.TOO_LONG):
        assert any(selection.matches(pattern, test) for test in tests), pattern
    racecheck = PARTS["racecheck"].command
    assert len(collected(request.config.rootpath, "-m", "gpu", *racecheck[racecheck.index("-n") :])) >= 5


def test_a_part_that_fails_hangs_or_skips_everything_is_recorded_and_stops_no_other(tmp_path, monkeypatch):
    def python(code):
        return Part("", [sys.executable, "-c", code])

    parts = {
        "fails": python("print('1 failed, 2 passed in 0.1s'); exit(1)"),
        "skips": python("print('3 skipped in 0.1s')"),
        "missing": Part("", ["no-such-sanitizer"]),
        "passes": python("print('4 passed, 1 skipped in 0.1s')"),
    }
    with monkeypatch.context() as patch:
        patch.setattr(gpu_check, "PART_SECONDS", 0.2)
        assert not gpu_check.run_parts({"hangs": python("import time; time.sleep(600)")}, tmp_path, {})
    assert not gpu_check.run_parts(parts, tmp_path, {"card": "made up"})
    report = json.loads((tmp_path / "report.json").read_text())
    assert [part["outcome"] for part in report.values()] == ["timed out", "failed", "failed", "not run", "passed"]
    assert report["fails"]["tests"] == {"failed": 1, "passed": 2} and report["passes"]["machine"] == {"card": "made up"}
    assert gpu_check.run_parts({name: parts[name] for name in ("missing", "passes")}, tmp_path, {})


def test_a_run_stops_at_its_deadline_and_keeps_what_it_has_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_SHORTEST_TRY", 0.5)
    peek = f"import json; print(json.dumps(json.load(open({str(tmp_path / 'report.json')!r}))['slow']))"
    slow = f"{peek}; print('[gw0] [ 5%] PASSED a\\n[gw1] [ 9%] FAILED b'); import time; time.sleep(600)"
    parts = {"slow": Part("", [sys.executable, "-c", slow]), "late": Part("", [sys.executable, "-c", ""])}
    assert not gpu_check.run_parts(parts, tmp_path, {}, total_seconds=3)
    report = json.loads((tmp_path / "report.json").read_text())
    assert [part["outcome"] for part in report.values()] == ["timed out", "not reached"]
    assert report["slow"]["tests"] == {"passed": 1, "failed": 1}
    assert report["slow"]["rows"][0]["outcome"] == "unfinished"  # what the report said while the part ran


@pytest.mark.parametrize(("cores", "counts"), [(1, [1]), (2, [1, 2]), (12, [1, 2, 4, 8, 12]), (16, [1, 2, 4, 8, 16])])
def test_the_sweep_of_threads_ends_at_the_machines_cores(cores, counts):
    assert thread_counts(cores) == counts


def test_a_benchmarks_figures_reach_the_report(small_path, tmp_path, capsys):
    command = " ".join(PARTS["bench-dense"].command).replace("--backend cuda", "--backend cpu --spec-type none -n 2")
    command = command.replace("--synthetic llama-2-7b --layers 32", f"-m {small_path} --rounds 1 --depths 0 -p hi")
    assert gpu_check.run_parts({"bench": replace(PARTS["bench-dense"], command=command.split())}, tmp_path, {})
    assert json.loads((tmp_path / "report.json").read_text())["bench"]["figures"]["model"] == "small.gguf"
    assert re.search(
        r"passed, [\d.]+ tokens/s decoding, \d+ tokens/s on a prompt, 8 rows cost", capsys.readouterr().out
    )
