"""The manual against the code."""

import re
import shlex

import pytest

from longdraft.cli.app import command_group
from longdraft.cli.reference import reference
from tests.support.paths import ROOT

MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE = "cli", "server", "runtime", "gguf_loader"
PAGES = pytest.mark.parametrize("page", MANUAL, ids=lambda x: x.name)
FLAGS_OF_OTHER_PROGRAMS = {
    "-rtr",  # ik_llama.cpp
    "--busy",  # benchmarks/speed/plain.py
    "--depth",  # benchmarks/speed/plain.py
    "--strict-skips",  # pytest
}
EXAMPLES_OF_SPELLING = {"-n5", "--top_k"}  # in config.md


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference(), "run: python -m longdraft.cli.reference > docs/flags.md"


def test_the_flag_reference_has_every_spelling_of_every_command():
    listed = set(re.findall(r"`(-[\w-]+)", reference()))
    for command in command_group().commands.values():
        assert {x for option in command.params for x in (*option.opts, *option.secondary_opts) if x[0] == "-"} <= listed


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@PAGES
def test_no_two_headings_have_the_same_anchor(page):
    assert len(anchors(page)) == len(set(anchors(page)))


def test_the_readme_links_to_every_page():
    linked = {ROOT / target for target in re.findall(r"\]\(([^)#]*)", MANUAL[0].read_text())}
    assert ROOT / "docs/dev/architecture.md" in MANUAL
    assert not set(MANUAL[1:]) - linked


@PAGES
def test_links_and_named_source_files_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (path := page.parent / (target or page.name)).exists(), target
        if anchor:
            assert anchor in anchors(path), f"{target}#{anchor}"
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert any(any(ROOT.glob(f"{top}/**/{name}")) for top in (*SOURCE, "tests")) or (ROOT / name).exists(), name
    for folder in re.findall(rf"`((?:{'|'.join(SOURCE)}|tests)/(?:\w+/)*)`", text):
        assert (ROOT / folder).is_dir(), folder
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]+)", text):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), module


def test_the_classes_and_methods_that_the_architecture_names_exist():
    source = "".join(path.read_text() for top in SOURCE for path in ROOT.glob(f"{top}/**/*.py"))
    named = re.findall(r"`((?=\w*[a-z])[A-Z]\w+)(?:\.([a-z_]+))?`", (ROOT / "docs/dev/architecture.md").read_text())
    assert ("LLMEngine", "plan_memory") in named
    for name, method in named:
        bodies = re.findall(rf"(?m)^class {name}\b.*\n((?: .*\n|\n)*)", source)
        assert bodies, name
        assert not method or any(f"def {method}(" in body for body in bodies), f"{name}.{method}"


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
    """flags.md is left out, since it is generated."""
    known = set().union(*map(spellings, command_group().commands.values()))
    pages = [page for page in MANUAL if page.name != "flags.md"]
    named = {(page.name, flag) for page in pages for flag in re.findall(r"`(--?[a-z][\w-]*)", page.read_text())}
    assert {"run.md", "troubleshooting.md", "config.md", "CHANGELOG.md", "testing.md"} <= {page for page, _ in named}
    named -= {("config.md", flag) for flag in EXAMPLES_OF_SPELLING}
    assert {flag for _, flag in named} - known == FLAGS_OF_OTHER_PROGRAMS
