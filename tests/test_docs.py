"""The manual against the code."""

import re
import shlex

import pytest

from longdraft.cli.app import command_group
from longdraft.cli.reference import reference
from tests.support.paths import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = pytest.mark.parametrize("page", MANUAL, ids=lambda x: x.name)
FLAGS_OF_OTHER_PROGRAMS = {
    "--context-shift",  # llama.cpp
    "-fa",  # ik_llama.cpp
    "-rtr",  # ik_llama.cpp
    "--busy",  # benchmarks/speed/plain.py
    "--depth",  # benchmarks/speed/plain.py
}


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference(), "run: python -m longdraft.cli.reference > docs/flags.md"


def test_the_flag_reference_has_every_spelling_of_every_command():
    listed = set(re.findall(r"`(-[\w-]+)", reference()))
    for command in command_group().commands.values():
        assert {x for option in command.params for x in (*option.opts, *option.secondary_opts) if x[0] == "-"} <= listed


@PAGES
def test_links_and_named_source_files_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (path := page.parent / (target or page.name)).exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert (
            any(any(ROOT.glob(f"{top}/**/{name}")) for top in ("cli", "runtime", "gguf_loader", "tests"))
            or (ROOT / name).exists()
        ), name


def example_lines(page):
    """Each `longdraft ...` in a shell block or in a sentence, as a list of words."""
    text = page.read_text()
    blocks = "".join(re.findall(r"(?s)```sh(.*?)```", text)).replace("\\\n", "")
    lines = re.findall(r"(?m)(?:^|\| |/bin/)longdraft (-.*|[a-z]+ .*)", blocks)
    lines += re.findall(r"`longdraft ([^`\n]+)`", text)
    return [shlex.split(line, comments=True) for line in lines]


def spellings(command):
    return {spelling for option in command.params for spelling in (*option.opts, *option.secondary_opts)}


def test_the_flags_in_example_lines_exist():
    commands = command_group().commands
    lines = [words for page in MANUAL for words in example_lines(page)]
    assert len(lines) > 15
    own = spellings(command_group()) | {"--help"}
    for words in lines:
        flags = {word for word in words if re.match(r"--?[a-z]", word)}
        assert flags <= spellings(commands.get(words[0], commands["run"])) | own, words


def test_the_flags_that_the_text_names_exist():
    """The two pages of flags are left out: other tests compare them with the code."""
    known = set().union(*map(spellings, command_group().commands.values()))
    pages = [page for page in MANUAL if not page.name.endswith("flags.md")]
    named = {(page.name, flag) for page in pages for flag in re.findall(r"`(--?[a-z][\w-]*)", page.read_text())}
    assert {"run.md", "troubleshooting.md"} <= {page for page, _ in named}
    assert {flag for _, flag in named} - known == FLAGS_OF_OTHER_PROGRAMS
