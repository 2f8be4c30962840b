import json

import pytest

from tests.support import tiny
from tests.support.lines import NOISY
from tests.support.servers import hybrid

THOUGHT = "abcdefgh"


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """The flags of a run that thinks THOUGHT, and answers OK. After any other text, it starts again."""
    pieces = ["<think>", *THOUGHT, "</think>", *"OK"]
    path = tiny.reciting(tmp_path_factory.mktemp("reciter") / "m.gguf", pieces).path
    return "-m", path, "--backend", "cpu", "-p", "hi", "--temp", 0, "-s", 1


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """The flags for a hybrid whose template opens a thought, which it never closes. Its tags are ordinary text."""
    return "-m", hybrid(tmp_path_factory.mktemp("thinker")), "--backend", "cpu", "-c", 512, *NOISY


@pytest.fixture
def saved(result, small_path, tmp_path):
    """A run file of 60 tokens, and its reply."""
    path = tmp_path / "a.run"
    return path, result("-m", small_path, "--backend", "cpu", "-p", "hi", "-s", 1, *NOISY, "-n", 60, "--save", path)


def edit_line(path, at, **changes):
    """Of the token with this index. Its checksum stays as it was, unless that is among the changes."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    next(line for line in lines if line.get("at") == at and "tokens" in line).update(changes)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
