"""A run reports all that decides its text, so that it can be repeated."""

import json
import re
import subprocess
from datetime import date

import pytest

from longdraft.runtime.planning import plan_report
from longdraft.runtime.storage import arithmetic
from tests.support import tiny
from tests.support.lines import NOISY, TEXT, batch_file, records
from tests.support.paths import ROOT
from tests.support.servers import Server

DATED = "Today is {{ strftime_now('%d %B %Y') }}. {% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture
def dated(small_path):
    return "-m", small_path, "--backend", "cpu", "--chat-template", DATED, "-s", 1, "-n", 12, *NOISY


def test_the_reported_date_repeats_a_run(dated, result, monkeypatch):
    days = [date.today().isoformat()]
    today = result(*dated, "-p", "hi")
    assert today["template_date"] in [*days, date.today().isoformat()]
    assert f"seed 1 | date {today['template_date']} |" in today["stderr"]
    assert result(*dated, "-p", "hi", "--template-date", today["template_date"])["tokens"] == today["tokens"]
    fixed = result(*dated, "-p", "hi", "--template-date", "2001-09-09")
    assert fixed["prompt_tokens"] != today["prompt_tokens"]
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1000000000")
    assert result(*dated, "-p", "hi")["tokens"] == fixed["tokens"]


def test_a_template_that_prints_the_time_reports_it_and_one_without_a_date_reports_none(dated, result):
    timed = result(*dated, "-p", "hi", "--chat-template", DATED.replace("%Y", "%Y %H:%M:%S"))
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}", timed["template_date"])
    assert "template_date" not in result(*dated, "-p", "hi", "--chat-template", "chatml")


@pytest.mark.parametrize(("flags", "epoch"), [(["--template-date", "31.12.2026"], ""), ([], "today")])
def test_a_bad_date_is_refused(dated, longdraft, monkeypatch, flags, epoch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", epoch)
    code, _, err = longdraft(*dated, "-p", "hi", *flags)
    assert code == 2 and ("--template-date must be" if flags else "SOURCE_DATE_EPOCH must be") in err


def test_a_resumed_run_and_a_resumed_batch_keep_their_date(dated, result, longdraft, tmp_path):
    then = "--template-date", "2001-09-09"
    result(*dated, "-p", "hi", *then, "--save", tmp_path / "run")
    assert result("resume", tmp_path / "run", "-n", 20)["template_date"] == "2001-09-09"
    items = [{"id": n, "prompt": "hi"} for n in range(2)]
    first, both = batch_file(tmp_path / "first", items[0]), batch_file(tmp_path / "both", *items)
    longdraft("batch", both, "-o", tmp_path / "whole", *dated, *then)
    longdraft("batch", first, "-o", tmp_path / "out", *dated, *then)
    code, _, err = longdraft("batch", both, "-o", tmp_path / "out", *dated, "--template-date", "2002-01-01")
    assert code == 2 and "was begun with another date" in err
    code, _, err = longdraft("batch", both, "-o", tmp_path / "out", *dated)
    assert code == 0 and "date 2001-09-09" in err and "other settings" not in err
    assert [x["tokens"] for x in records(tmp_path / "out")] == [x["tokens"] for x in records(tmp_path / "whole")]


def test_the_server_reports_the_date_and_takes_one(dated, result):
    expected = result(*dated, "-p", "hi", "--template-date", "2001-09-09")
    with Server(*dated) as server:
        body = {"messages": [{"role": "user", "content": "hi"}], "return_token_ids": True}
        reply = server.post("/v1/chat/completions", **body, template_date="2001-09-09")
        assert (reply["template_date"], reply["choices"][0]["token_ids"]) == ("2001-09-09", expected["tokens"])
        assert server.post("/v1/chat/completions", **body)["template_date"] > "2026"
        assert server.http.get("/props").json()["provenance"] == expected["provenance"]


def test_a_run_reports_its_model_devices_arithmetic_and_release(result, small, longdraft):
    found = result("-m", small.path, "--backend", "cpu", "-p", "hi", "-n", 1, "-ctv", "f32")["provenance"]
    assert f"longdraft {found.pop('release')}\n" == longdraft("--version")[1]
    assert [each["layers"] for each in found.pop("devices")] == [small.value("llama.block_count", int) + 1]
    assert found == {
        "model": small.identity,
        "cache_types": ["f16", "f32"],
        "arithmetic": arithmetic.ARITHMETIC,
        "triton": None,
        "placement_flags": [],
    }


def test_the_release_names_a_commit_of_the_clone():
    root = ROOT
    if not (root / ".git").exists():
        pytest.skip("this is no clone")
    commit = re.search(r"\+g([0-9a-f]+)", arithmetic.release_number())
    revision = commit[1] if commit else f"v{arithmetic.release_number()}"
    assert subprocess.run(["git", "cat-file", "-e", revision], cwd=root).returncode == 0


def test_another_release_with_the_same_arithmetic_reuses_stored_work(result, small_path, tmp_path, monkeypatch):
    first = result("-m", small_path, "--backend", "cpu", "-p", TEXT, "-n", 3, *NOISY, "--save", tmp_path / "run")
    monkeypatch.setattr(arithmetic, "version", lambda _: "9.9")
    arithmetic.release_number.cache_clear()
    resumed = result("resume", tmp_path / "run", "-n", 6)
    arithmetic.release_number.cache_clear()
    assert first["provenance"]["release"] != resumed["provenance"]["release"] == "9.9"
    assert resumed["stats"]["reused_tokens"] > 300 and "may differ" not in resumed["stderr"]


@pytest.mark.parametrize("share", [0.15, 0.3, 0.6, 0.8])
def test_the_flags_of_the_note_repeat_a_placement_on_a_card_with_more_room(longdraft, tmp_path, monkeypatch, share):
    monkeypatch.setattr("longdraft.runtime.planning.plan.PROGRAM_BYTES", {"cpu": 0, "cuda": 0})
    model = tiny.model(tmp_path, "qwen3moe", ("F32",), layers=6, width=256, expert_hidden=256).path
    verdicts, verdict = [], plan_report.fit_verdict
    monkeypatch.setattr(plan_report, "fit_verdict", lambda *given: (verdicts.append(given), verdict(*given))[1])

    def plan(*flags):
        line = "inspect", "-m", model, "-c", 256, "-ub", 16, "--fit-target", 0, *flags
        longdraft(*line)
        return json.loads(longdraft(*line, "--json")[1])["plan"]

    whole = next(each for each in plan("--assume-devices", "9G")["devices"] if each["name"] == "CUDA0")
    small_card = whole["total"] - int((1 - share) * whole["weights"])
    tight = plan("--assume-devices", f"{small_card >> 20}M")
    notes = []
    monkeypatch.setattr(plan_report, "note", notes.append)
    plan_report.accept(*verdicts[-1])
    (flags,) = [text.partition("to repeat the run, add ")[2].split() for text in notes if "the text depends" in text]
    assert (
        plan("--assume-devices", "9G", *flags)["stages"] == tight["stages"] != plan("--assume-devices", "9G")["stages"]
    )
