"""The RoPE flags act as the same settings in a file would, and stay with a saved run."""

import pytest

from longdraft.cli.app import command_group
from longdraft.cli.flags.groups import ModelFlags
from longdraft.cli.flags.load import model_source
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.config.model_files import open_target
from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.models.rope import Rope
from longdraft.runtime.models.shape import Shape
from tests.support.lines import NOISY, records

RUN = command_group().commands["run"]
YARN = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 128"
YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 128}


def opened(path, line):
    given = RUN.make_context("run", line.split()).params
    flags = ModelFlags(path, **{name: value for name, value in given.items() if name.startswith(("rope_", "yarn_"))})
    return open_target(model_source(flags), COMMAND_LINE)


def rope_of(file):
    return Rope.read(file, Shape.read(file))


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        (YARN, YARN_KEYS),
        ("--rope-scale 2", {"scaling.factor": 2.0}),
        ("--rope-scale 8 --rope-freq-scale 0.5", {"scaling.factor": 2.0}),
        ("--rope-freq-base 77", {"freq_base": 77.0}),
        (f"{YARN} --yarn-ext-factor 0", {"scaling.factor": 4.0}),
        (f"{YARN} --yarn-attn-factor 2", YARN_KEYS | {"scaling.attn_factor": 2.0}),
        (f"{YARN} --yarn-beta-fast 4", YARN_KEYS | {"scaling.yarn_beta_fast": 4.0}),
        (f"{YARN} --yarn-beta-slow 8", YARN_KEYS | {"scaling.yarn_beta_slow": 8.0}),
    ],
)
def test_the_flags_act_as_the_keys_of_a_file_and_change_its_identity(small, line, keys):
    metadata = small.metadata | {f"llama.rope.{key}": value for key, value in keys.items()}
    file = opened(small.path, line)
    assert rope_of(file) == rope_of(ModelFile(small.path, metadata, small.tensors)) != rope_of(small)
    assert file.identity != small.identity


def test_the_default_values_leave_the_model_as_it_is(small):
    line = "--rope-freq-base 0 --rope-freq-scale 0 --yarn-orig-ctx 0 --yarn-ext-factor -1 --yarn-beta-fast -1"
    assert opened(small.path, line).identity == small.identity


def test_yarn_stretches_the_trained_context(small):
    trained, file = Shape.read(small).context, opened(small.path, "--rope-scaling yarn --rope-scale 4")
    assert Shape.read(file).context == 4 * trained
    assert rope_of(file) == rope_of(opened(small.path, f"{YARN} --yarn-orig-ctx {trained}"))


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        ("--yarn-orig-ctx 99", "--yarn-orig-ctx"),
        ("--rope-scaling none --rope-scale 2", "--rope-scale"),
        ("--rope-scaling yarn", "--rope-scaling yarn"),
    ],
)
def test_an_idle_flag_is_noted(small, capsys, line, idle):
    assert rope_of(opened(small.path, line)) == rope_of(small)
    assert f"{idle} has no effect without" in capsys.readouterr().err


def test_a_saved_run_keeps_them_and_a_prompt_cache_tells_them_apart(small, result, longdraft, tmp_path):
    run, cache = tmp_path / "run", ("--prompt-cache", tmp_path / "cache")
    line = "-m", small.path, "--backend", "cpu", "-p", "abc def " * 9, "-s", 1, *NOISY, "-n", 40
    plain, whole = result(*line, *cache), result(*line, *cache, *YARN.split())
    assert whole["tokens"] != plain["tokens"] and "made with another model" in whole["stderr"]
    result(*line, *YARN.split(), "-n", 5, "--save", run)
    assert records(run)[0]["flags"]["--rope-scale"] == 4
    code, _, err = longdraft("resume", run, "--rope-freq-scale", 0.5)
    assert code == 2 and "other RoPE flags" in err
    assert result("resume", run, "-n", 40, "--rope-freq-scale", 0.25)["tokens"] == whole["tokens"]
