"""Command lines for long runs, on each kind of model."""

import json

import pytest

from tests.support import sidecars, tiny

FAMILIES = ["qwen3", "qwen35moe", "deepseek4"]  # dense, hybrid, and compressed
NOISY = "--temp", 4, "--top-k", 0, "--min-p", 0, "--repeat-penalty", 1.2, "--dry-multiplier", 1, "--ignore-eos"
TEXT = " ".join(str(n * n) for n in range(90))


@pytest.fixture(params=FAMILIES)
def family(request, tmp_path_factory):
    """The flags for a model, and those for its drafter."""
    folder = tmp_path_factory.mktemp(request.param)
    path, drafter = tiny.model(folder, request.param, ("Q8_0",), group_rank=32).path, ["--spec-type", "draft-mtp"]
    if request.param == "qwen3":
        drafter = ["-md", path, "--spec-type", "draft-simple"]
    elif request.param == "deepseek4":
        own = sidecars.backbone_of(tiny.sizes_of("deepseek4"), 1)
        drafter = ["-md", sidecars.write_block_drafter(folder / "d.gguf", own, [2, 3], rank=16).path]
        drafter += ["--spec-type", "draft-dspark"]
    return ["-m", path, "--backend", "cpu"], drafter


@pytest.fixture
def result(longdraft):
    def run(*line, code=0):
        got, out, err = longdraft(*line, "--json")
        assert got == code, err
        return json.loads(out) | {"stderr": err}

    return run


def records(path):
    """Without the checksums that a run file's lines have."""
    lines = map(json.loads, path.read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "check"} for line in lines]


def batch_file(path, *items):
    path.write_text("".join(f"{item if isinstance(item, str) else json.dumps(item)}\n" for item in items))
    return path
