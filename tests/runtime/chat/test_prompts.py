"""Prompts as arguments, piped input and attachments."""

import json
import os
import subprocess
import sys

import pytest

from longdraft.cli.flags import attachments
from longdraft.runtime.text_files import MAX_CHARACTERS
from tests.support import tiny


@pytest.fixture
def ask(longdraft, small_path, tmp_path, monkeypatch):
    """Returns the exit code, the text that the model was given, and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*words, piped=b"", command=("run",)):
        (tmp_path / "piped").write_bytes(piped)
        with (tmp_path / "piped").open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            code, out, err = longdraft(*command, *words, "-m", small_path, "-no-cnv", "-n", 1, "--json")
        ids = json.loads(out)["prompt_tokens"] if out else []
        return code, "".join(tiny.TOKENS[each] for each in ids).replace("Ċ", "|").replace("Ġ", " "), err

    return run


@pytest.mark.parametrize("command", [("run",), ()])
def test_the_argument_is_the_prompt_and_piped_input_goes_before_it(ask, command):
    assert ask("Sum up", command=command)[:2] == (0, "Sum up")
    assert ask("Sum up", piped=b"notes\n", command=command)[:2] == (0, "notes||Sum up")
    assert ask(r"C:\new", command=command)[:2] == (0, r"C:\new")
    assert ask("-x is what?", command=command)[:2] == (0, "-x is what?")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "-p", "b"], "since -p or -f gives the prompt"),
        (["a", "-f", "piped"], "since -p or -f gives the prompt"),
        (["a", "b"], "'b': unexpected"),
        (["other.GGUF"], "a model goes after -m"),
        (["a", "--attach", "absent"], "Cannot read absent"),
        (["a", "--attach", "."], "Is a directory"),
        (["a", "--attach", "/dev/zero"], "binary file"),
        (["-f", "-", "--attach", "-"], "only once"),
    ],
)
@pytest.mark.parametrize("command", [("run",), ()])
def test_bad_prompts_exit_2(ask, words, message, command):
    code, _, err = ask(*words, command=command)
    assert code == 2 and message in err


@pytest.mark.parametrize("word", ["chta", "inspet", "resum"])
def test_a_misspelled_command_is_not_taken_as_a_prompt(ask, word):
    code, _, err = ask(word, command=())
    assert code == 2 and f"longdraft run {word}" in err and ask(word)[:2] == (0, word)


def test_attachments_go_under_their_names_however_they_were_saved(ask, tmp_path):
    (tmp_path / "sub").mkdir()
    for path, data in {"a.txt": b"1\n2\n", "b.txt": b"\xef\xbb\xbf1\r\n2\r\n", "sub/a.txt": b"3"}.items():
        (tmp_path / path).write_bytes(data)
    got = ask("Q", "--attach", tmp_path / "a.txt", "--attach", "b.txt", piped=b"in")[1]
    assert got == "a.txt:|1|2||b.txt:|1|2||in||Q"
    assert ask("-p", "Q", "--attach", "a.txt", "--attach", "sub/a.txt")[1] == "a.txt:|1|2||sub/a.txt:|3||Q"
    code, text, err = ask("-p", "Q", "--attach", "-", piped=b"in\n")
    assert (code, text) == (0, "standard input:|in||Q") and "warning" not in err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x89PNG\r\n", "not UTF-8"),
        ("text".encode("utf-16"), "UTF-16"),
        (b"a" * (MAX_CHARACTERS + 1), "longer than the limit"),
    ],
    ids=["binary", "UTF-16", "oversized"],
)
def test_a_file_that_cannot_be_attached_is_refused_before_the_model_is_opened(longdraft, tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    code, _, err = longdraft("run", "-m", "absent.gguf", "-p", "Q", "--attach", tmp_path / "file")
    assert code == 2 and message in err


def test_a_file_name_in_the_wrong_place_gets_a_hint(run_small):
    code, _, err = run_small("--attach", ".ci/run", "README.md", "-n", 1)
    assert "README.md is taken as the prompt" in err
    code, _, err = run_small("-p", "a", "-j", "schema.json")
    assert code == 2 and "use -jf" in err


def test_a_wait_for_a_quiet_pipe_gets_a_note(monkeypatch):
    reader, writer = os.pipe()
    notes = []
    monkeypatch.setattr(attachments, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(
        attachments, "note", lambda text: (notes.append(text), os.write(writer, b"late"), os.close(writer))
    )
    with open(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert attachments.read_pipe() == "late" and "</dev/null" in notes[0]


def test_a_pipe_beside_p_gets_a_warning_and_is_neither_read_nor_waited_for(run_small, ask, monkeypatch):
    assert "--attach -" in ask("-p", "Q", piped=b"notes")[2] and "warning" not in ask("-p", "Q")[2]
    reader, writer = os.pipe()
    with open(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        code, _, err = run_small("-p", "Q", "-n", 1)
        assert code == 0 and "warning: the piped input is not read" in err
        os.write(writer, b"notes")
        os.close(writer)
        assert "warning" in run_small("-p", "Q", "-n", 1)[2] and stdin.read() == "notes"
        assert "warning" not in run_small("-p", "Q", "-n", 1)[2]


def test_the_summary_has_its_own_line_in_a_shared_log(small_path, run_small, tmp_path):
    flags = "-p", "Q", "-n", "3", "-s", "1", "-l", f"{tiny.TOKENS.index('x')}+99"
    with open(tmp_path / "log", "w") as log:
        line = [sys.executable, "-m", "longdraft", "-m", small_path, *flags]
        subprocess.run(line, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)
    *_, text, summary = (tmp_path / "log").read_text().splitlines()
    assert text == run_small(*flags)[1] == "xxx" and " prompt tokens" in summary


def test_an_argument_works_under_nohup(run_small, monkeypatch):
    with open(os.devnull, "w") as unreadable:
        monkeypatch.setattr(sys, "stdin", unreadable)
        assert run_small("Q", "-n", 1)[0] == 0


def test_a_message_gets_the_tokens_of_html_tags_but_none_that_frames_a_turn(result, tmp_path):
    tags = "<table>", "</tr>", "</s>", "<code>", "<tool_response>"
    model = tiny.reciting(tmp_path / "m.gguf", tags, "{{ messages[0].content }}{# a turn may have <code> #}")
    ids = result("-m", model.path, "--backend", "cpu", "-n", 1, "-p", "".join(tags))["prompt_tokens"]
    assert {model.metadata["tokenizer.ggml.tokens"][token] for token in ids} & set(tags) == {"<table>", "</tr>"}
