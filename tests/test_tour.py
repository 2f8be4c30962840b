"""Runs each command of docs/tour.md after the install, with the small model that the tour offers for a quick try."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.lines import records
from tests.support.paths import ROOT
from tests.support.servers import wait_until


@pytest.mark.hub
def test_the_tour_works(tmp_path):
    tour = (ROOT / "docs/tour.md").read_text().replace("SmolLM3-3B", "SmolLM2-135M-Instruct")
    variables = {"XDG_CONFIG_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    variables |= {"LLAMA_ARG_N_PREDICT": "16", "LLAMA_ARG_PORT": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    options = {"cwd": tmp_path, "env": os.environ | variables, "text": True}
    define = f'longdraft() {{ "{sys.executable}" -m longdraft "$@"; }}\n'

    def run(script):
        typed = "Hello\n" if "longdraft chat" in script else ""
        done = subprocess.run(["bash", "-ec", define + script], input=typed, capture_output=True, **options)
        assert done.returncode == 0, (script, done.stderr)
        return done.stdout + done.stderr

    *blocks, (_, serve), (_, curl) = re.findall(r"(?s)```(sh|toml)\n(.*?)```", tour)
    shown = ""
    for kind, text in blocks:
        if kind == "toml":
            (tmp_path / "longdraft").mkdir(exist_ok=True)
            (tmp_path / "longdraft/config.toml").write_text(text)
        else:
            shown += run(text)
    assert all(text in shown for text in ("presets.brief.reasoning", "fits", "which has 1 turn", "2 answered"))
    assert json.loads((tmp_path / "reply.json").read_text())["text"] and (tmp_path / "fast.txt").read_text()
    assert [bool(record["text"]) for record in records(tmp_path / "answers.jsonl")] == [True, True]

    with open(tmp_path / "log", "w") as log:
        server = subprocess.Popen([sys.executable, "-m", "longdraft", *serve.split()[1:]], stderr=log, **options)
    try:
        wait_until(lambda: "the model is ready" in (tmp_path / "log").read_text() or server.poll() is not None)
        url = re.search(r"listening on (\S+)", (tmp_path / "log").read_text())[1]
        assert json.loads(run(curl.replace("http://127.0.0.1:8080", url)))["choices"][0]["message"]["content"]
    finally:
        server.kill()
        server.wait()
