"""Mistakes that people make with long inputs and with other tools' habits get a message that says what to do."""

import pytest


@pytest.mark.parametrize(("word", "command"), [("list", "models"), ("ps", "models"), ("pull", "models pull")])
def test_a_command_of_ollama_is_not_taken_as_a_prompt(longdraft, small_path, word, command):
    code, out, err = longdraft(word, "-m", small_path)
    assert (code, out) == (2, "") and f"`longdraft {command}`" in err and f"longdraft run {word}" in err


@pytest.mark.parametrize(("name", "kind"), [("paper.pdf", "pdftotext"), ("photo.png", "image"), ("a.txt", "UTF-8")])
def test_a_file_that_is_no_text_is_named_for_what_it_is(run_small, tmp_path, name, kind):
    (path := tmp_path / name).write_bytes(b"%PDF\x89\xff\xfe\xc3")
    code, _, err = run_small("-f", path)
    assert code == 2 and kind in err


def test_a_prompt_beyond_the_trained_length_gets_no_advice_to_raise_the_context(run_small):
    code, _, err = run_small("-no-cnv", "-p", "x y " * 2000)
    assert code == 2 and "trained on 1,024 tokens" in err and "-c" not in err.splitlines()[-1]
    code, _, err = run_small("-no-cnv", "-p", "x y " * 100, "-c", 256)
    assert code == 2 and "trained" not in err and "-c" in err.splitlines()[-1]


def test_inspect_checks_the_length_of_a_prompt_file_as_run_does(longdraft, result, small_path, tmp_path):
    (path := tmp_path / "prompt.txt").write_text("x y " * 60)
    line = "-m", small_path, "--backend", "cpu", "-f", path
    count = len(result(*line, "-n", 1)["prompt_tokens"])
    code, out, _ = longdraft("inspect", *line)
    assert code == 0 and f"The prompt has {count} tokens" in out
    inspected, run = (longdraft(command, *line, "-c", 64) for command in ("inspect", "run"))
    assert inspected[0] == run[0] == 2 and inspected[2].splitlines()[-1] == run[2].splitlines()[-1]
