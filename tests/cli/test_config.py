"""The configuration file, presets, help and completion."""

import json
import os
import re
import subprocess
import sys

import pytest

from longdraft.cli.app import command_group
from longdraft.cli.flags.help_page import EXAMPLES


@pytest.fixture
def config(tmp_path, monkeypatch, small_path):
    """Writes the file. MODEL stands for a model's path."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (path := tmp_path / "longdraft/config.toml").parent.mkdir()

    def write(text, encoding="utf-8"):
        path.write_bytes(text.replace("MODEL", f"'{small_path}'").encode(encoding))
        return path

    return write


LAYERS = """model = MODEL
n = 2
seed = 1
ignore-eos = true
port = 9000

[presets.Longer]
n = 3
"""


def test_a_flag_beats_the_environment_which_beats_a_preset_which_beats_the_top(config, result, monkeypatch):
    path = config(LAYERS)

    def outcome(*flags):
        reply = result("hi", *flags)
        return len(reply["tokens"]), reply["settings"]["--predict"]["source"], reply["settings"]["--predict"]["from"]

    assert outcome() == (2, "config", f"n in {path}")
    assert outcome("--preset", "longer") == (3, "preset", f"presets.Longer.n in {path}")
    monkeypatch.setenv("LLAMA_ARG_N_PREDICT", "4")
    assert outcome("--preset", "longer") == (4, "environment", "LLAMA_ARG_N_PREDICT")
    assert outcome("--preset", "longer", "-n", 5) == (5, "flag", "-n")


def test_a_switch_is_turned_off_by_a_stronger_source(config, result, monkeypatch):
    config("model = MODEL\noffline = true\nmmap = false\n[presets.a]\noffline = false\nmmap = true")
    assert {"--offline", "--no-mmap"} <= result("inspect")["settings"].keys()
    assert result("inspect", "--preset", "a")["settings"].keys() == {"--model", "--mmap"}
    monkeypatch.setenv("LLAMA_ARG_OFFLINE", "0")
    assert "--offline" not in result("inspect")["settings"]


def test_inspect_shows_where_each_setting_came_from_and_no_secret(config, longdraft):
    path = config(f"hf-token = 'hunter2'\n{LAYERS}")
    code, out, err = longdraft("inspect", "-c", 256)
    assert code == 0 and "no effect" not in err and "hunter2" not in out
    assert re.search(rf"--seed +1 +seed in {path}\n", out) and re.search(r"--ctx-size +256 +the command line", out)


def test_another_model_does_not_get_the_drafter_of_the_default_one(config, result, small_path):
    config("hf = 'absent/absent'\nmodel-draft = 'absent.gguf'\nspec-type = 'draft-simple'\nn = 2\nignore-eos = true")
    assert len(result("run", "hi", "-m", small_path)["tokens"]) == 2


def test_paths_start_at_the_files_folder_or_at_home(config, result, small_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(small_path.parent))
    (tmp_path / "longdraft/system.txt").write_text("Be brief.")
    config(f"model = '~/{small_path.name}'\nsystem-prompt-file = 'system.txt'")
    typed = result("hi", "-n", 1, "--no-config", "-m", small_path, "-sys", "Be brief.")
    assert result("hi", "-n", 1)["prompt_tokens"] == typed["prompt_tokens"] and "settings" not in typed


CLEAN = 'model = MODEL\nseed = 1\nn = 9\ncache-type-k = "f32"\nbackend = "cpu"\nspec-type = "none"\nignore-eos = true\n'


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("f32", "F32").replace("cpu", "CPU").replace("none", "None ").replace("true", '"True"'),
        CLEAN.replace("cache-type-k", "Cache_Type_K").replace("seed = 1", '"--seed" = "1"  # a comment').strip(),
    ],
)
def test_a_file_as_people_save_it_gives_the_result_of_a_clean_one(config, result, saved):
    def outcome(text):
        config(text)
        reply = result("hi")
        return reply["tokens"], {name: origin["value"] for name, origin in reply["settings"].items()}

    assert outcome(saved) == outcome(CLEAN)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ignore-eos = True", "is not valid TOML: Invalid value (at line 2"),
        ("tempp = 1", "tempp in FILE is not a flag that longdraft obeys. Did you mean temp?"),
        ("temp = 'hot'", "Invalid value for temp in FILE"),
        ("temp = [1, 2]", "temp in FILE takes one value"),
        ("temp = 2026-01-01", "temp in FILE must be text or a number"),
        ("top-p = 9", "See top-p in FILE."),
        ("ctk = 'q9'", "See ctk in FILE."),
        ("sysf = 'absent'", "See sysf in FILE."),
        ("ignore-eos = 3", "ignore-eos in FILE must be true or false"),
        ("prompt = 'a'", "prompt in FILE cannot be set in a file"),
        ("[fast]\ntemp = 1", "A preset starts with the line [presets.fast]"),
    ],
)
def test_an_error_names_its_line_or_key(config, longdraft, line, message):
    path = config(f"model = MODEL\n{line}")
    code, _, err = longdraft("run", "hi", "-n", 1)
    assert code == 2 and message.replace("FILE", str(path)) in err


def test_a_missing_preset_and_another_encoding_are_named(config, longdraft):
    config(LAYERS)
    assert "has no preset 'short'. It has: Longer." in longdraft("hi", "--preset", "short")[2]
    config(LAYERS, "utf-16")
    assert "save it as UTF-8" in longdraft("hi")[2]


def test_the_file_is_not_even_read_by_resume_a_bare_doctor_or_a_synthetic_bench(config, result, longdraft, small_path):
    run = config("").with_name("my.run")
    first = result("run", "hi", "-m", small_path, "-n", 3, "--save", run)
    config("not TOML")
    assert longdraft("run", "hi", "-m", small_path)[0] == 2
    assert result("resume", run)["tokens"] == first["tokens"]
    assert "--synthetic absent is not known" in longdraft("bench", "--synthetic", "absent")[2]
    assert command_group().commands["doctor"].make_context("doctor", ["--json"]).params["model"] is None
    assert "a saved run has its own settings" in longdraft("resume", run, "--preset", "a")[2]


def test_a_servers_argument_beats_the_default_model(config):
    config(LAYERS)
    params = command_group().commands["serve"].make_context("serve", ["other.gguf"]).params
    assert (params["model"], params["port"]) == (None, 9000)


def test_a_value_may_follow_an_equals_sign(result, small_path):
    joined = result("run", f"--model={small_path}", "--temp=0", "-n=4", "-p", "--top-k=1")
    assert joined["tokens"] == result("run", "-m", small_path, "--temp", 0, "-n", 4, "--prompt=--top-k=1")["tokens"]


def test_a_flag_of_another_command_gets_the_true_reason(longdraft):
    assert "keeps the prompt, the sampling and the stop rules" in longdraft("resume", "a.run", "--stop-on-loop")[2]
    assert "run does not take this flag; it is for chat" in longdraft("run", "--plain")[2]


@pytest.mark.parametrize("command", [name for name in EXAMPLES if name not in ("models", "chats")])
def test_help_has_examples_and_then_the_everyday_flags_and_every_flag_once(longdraft, config, command):
    config("not TOML")
    code, out, _ = longdraft(command, "--help")
    later = "Model flags:" if command == "show" else "Device flags:"
    assert code == 0 and out.index(f"  longdraft {command}") < out.index("Everyday flags:") < out.index(later)
    options = [each for each in command_group().commands[command].params if each.param_type_name == "option"]
    assert len(re.findall(r"(?m)^  -", out)) == len(options) + 1


def test_the_files_text_does_not_depend_on_the_locale(config, result):
    config(LAYERS.replace("port = 9000", "sys = 'café'"))
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    line = sys.executable, "-m", "longdraft", "run", "hi", "--json", "--no-recover"
    reply = json.loads(subprocess.check_output(line, env=ascii_locale, stdin=subprocess.DEVNULL))
    assert reply["prompt_tokens"] == result("run", "hi")["prompt_tokens"]


def test_a_typed_model_drops_a_presets_drafter_with_a_note(config, run_small):
    config("[presets.fast]\nmodel-draft = MODEL")
    code, _, err = run_small("hi", "-n", 1, "--preset", "fast")
    assert code == 0 and "presets.fast.model-draft" in err and "add -md" in err


def test_the_help_of_models_and_chats_has_examples(longdraft):
    assert "  longdraft chats rm " in longdraft("chats", "--help")[1]
    assert "  longdraft models pull " in longdraft("models", "--help")[1]


@pytest.mark.parametrize("hash_seed", "1234")
def test_help_ignores_a_broken_file_whatever_the_order_of_sets(config, hash_seed):
    config("not TOML")
    line = sys.executable, "-m", "longdraft", "run", "--help"
    assert b"Examples:" in subprocess.check_output(line, env=os.environ | {"PYTHONHASHSEED": hash_seed})


@pytest.mark.parametrize(
    ("line", "wanted"),
    [("bat", "batch"), ("chat --conti", "--continue"), ("-m a.gguf --att", "--attach"), ("run --preset L", "Longer")],
)
def test_the_shell_completes_commands_flags_and_presets(config, line, wanted):
    config(LAYERS)
    words = {"COMP_WORDS": f"longdraft {line}", "COMP_CWORD": str(len(line.split()))}
    environment = os.environ | words | {"_LONGDRAFT_COMPLETE": "complete_bash"}
    assert subprocess.check_output([sys.executable, "-m", "longdraft"], env=environment, text=True).split() == [wanted]
