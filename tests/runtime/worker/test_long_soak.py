"""A run of 100,000 drafted tokens, whose worker and command are both killed on the way."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.lines import NOISY
from tests.support.servers import hybrid, wait_until

COUNT = 100_000


@pytest.mark.slow
def test_a_long_run_with_kills_equals_a_plain_one(tmp_path):
    longdraft, run = (sys.executable, "-m", "longdraft"), tmp_path / "run"
    line = *longdraft, "-m", hybrid(tmp_path), "--backend", "cpu", "-t", 1, "-p", "hi", "-s", 1, *NOISY
    line += "-n", COUNT, "-c", COUNT + 1024, "--json"
    plain = json.loads(subprocess.check_output([*map(str, line), "--spec-type", "none"]))["tokens"]
    commands = iter([(*line, "--spec-type", "draft-mtp", "--save", run), *[(*longdraft, "resume", run, "--json")] * 9])
    memory = {}

    def start():
        with (tmp_path / "out").open("wb") as out:
            return psutil.Popen(list(map(str, next(commands))), stdout=out)

    def reach(count):
        """Return the worker."""
        wait_until(lambda: run.exists() and run.read_bytes().count(b"\n") > count, 1200, pause=0.5)
        (worker,) = command.children()
        memory[count] = [each.memory_info().rss >> 20 for each in (command, worker)]
        return worker

    command = start()
    for count, number in {2_000: signal.SIGKILL, 10_000: signal.SIGSEGV, 18_000: signal.SIGSTOP}.items():
        reach(count).send_signal(number)
    for count, number in {26_000: signal.SIGKILL, 34_000: signal.SIGTERM, 42_000: signal.SIGINT}.items():
        reach(count)
        command.send_signal(number)
        command.wait()
        command = start()
    reach(50_000).kill()
    reach(97_000)
    assert command.wait() == 0
    reply = json.loads((tmp_path / "out").read_bytes())
    print({"MiB of the command and the worker, by token": memory, "stats": reply["stats"]})
    assert reply["tokens"] == plain and len(plain) == COUNT
    assert reply["stats"]["recoveries"] == 1 and reply["stats"]["drafted"] and "fallback" not in reply["stats"]
