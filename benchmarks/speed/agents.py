"""How much of each prompt the server reuses, while a real coding agent calls tools and is interrupted.

unshare -n sh -c 'ip link set lo up && python -m benchmarks.speed.agents claude PATH/claude MODEL.gguf FLAGS...'

The replies are scripted, so the model may have random weights. FLAGS go to the server.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import typer

from benchmarks.common.served import serving

_WAITS = "touch waiting; sleep 99"
# Each of the user's turns, with the commands that the model then calls. The second turn is interrupted.
_TURNS = {
    "What is in this folder?": ["ls", "cat notes.txt", "wc notes.txt", ""],
    "Run the slow job.": ["echo first", _WAITS],
    "Leave it. Count to 300.": ["seq 300", "echo counted", ""],
    "Thanks.": [""],
}
_SECONDS = 300  # for one turn


class Agent(NamedTuple):
    first: list[str]  # the arguments of the first turn
    later: list[str]
    variables: dict[str, str]


def _agent(name: str, url: str) -> Agent:
    """Their telemetry and their updates are off."""
    if name == "claude":
        first = ["--allowedTools=Bash", "-p"]
        variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}
        quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"
        return Agent(first, ["--continue", *first], variables | dict.fromkeys(quiet, "1"))
    if name == "codex":
        settings = ["model_provider=local", f'model_providers.local={{name="local",base_url="{url}/v1"}}']
        settings += ["model=local", "analytics.enabled=false", "check_for_update_on_startup=false"]
        settings += ["sandbox_mode=workspace-write"]
        first = [*(word for setting in settings for word in ("-c", setting)), "exec", "--skip-git-repo-check"]
        return Agent(first, [*first, "resume", "--last"], {})
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"local": {}}}
    config = {"provider": {"local": provider}, "model": "local/local", "autoupdate": False, "share": "disabled"}
    variables = {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    return Agent(["run"], ["run", "--continue"], variables)


def _take_turn(command: list[str], work: Path, variables: dict[str, str]) -> None:
    with subprocess.Popen(command, cwd=work, env=variables, stdin=subprocess.DEVNULL, stdout=sys.stderr) as process:
        deadline = time.monotonic() + _SECONDS
        while process.poll() is None:
            if (work / "waiting").exists():
                (work / "waiting").unlink()
                process.send_signal(signal.SIGINT)
                print("The agent is interrupted.", file=sys.stderr)
            if time.monotonic() > deadline:
                process.kill()
                sys.exit(f"A turn took more than {_SECONDS} s.")
            time.sleep(0.1)


def main(context: typer.Context, name: Literal["claude", "codex", "opencode"], program: Path, model: Path) -> None:
    if [interface for _, interface in socket.if_nameindex() if interface.startswith(("eth", "en", "wl"))]:
        sys.exit("Run this in a network namespace of its own, as the first lines of this file show.")
    with tempfile.TemporaryDirectory() as folder:
        home, work = Path(folder), Path(folder, "work")
        work.mkdir()
        (work / "notes.txt").write_text("".join(f"Note {number}: water the plants.\n" for number in range(40)))
        (home / "script").write_text("\n".join(command for commands in _TURNS.values() for command in commands))
        flags = "-m", model, "--no-disk-cache", *context.args
        with serving(sys.executable, "-m", "benchmarks.tools.scripted_server", home, *flags) as server:
            agent = _agent(name, str(server.http.base_url).rstrip("/"))
            variables = {"HOME": folder, "PWD": str(work), "PATH": os.environ["PATH"]} | agent.variables
            for number, text in enumerate(_TURNS):
                _take_turn([str(program), *(agent.later if number else agent.first), text], work, variables)
        usages = [json.loads(line) for line in (home / "usage").read_text().splitlines()]
    print("| prompt tokens | reused | as a share of the prompt before |\n|---|---|---|")
    for before, usage in pairwise(usages):
        print(f"| {usage['prompt']:,} | {usage['cached']:,} | {usage['cached'] / before['prompt']:.1%} |")
    print(*dict.fromkeys(note for usage in usages for note in usage["notes"]), sep="\n")


if __name__ == "__main__":
    app = typer.Typer()
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
