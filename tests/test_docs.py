"""The manual against the code."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from cli.app import app
from cli.reference import reference

ROOT = Path(__file__).parent.parent
PAGES = pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name)


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference(), "run: python -m cli.reference > docs/flags.md"


def test_the_flag_reference_has_every_spelling_of_every_command():
    listed = set(re.findall(r"`(-[\w-]+)", reference()))
    for command in typer.main.get_command(app).commands.values():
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


@PAGES
def test_the_flags_in_example_lines_exist(page):
    commands = typer.main.get_command(app).commands
    for line in re.findall(
        r"(?m)(?:^|\| |/bin/)longdraft (-.*|[a-z]+ .*)",
        "".join(re.findall(r"(?s)```sh(.*?)```", page.read_text())).replace("\\\n", ""),
    ):
        words = shlex.split(line, comments=True)
        known = {x for option in commands.get(words[0], commands["run"]).params for x in option.opts}
        assert {word for word in words if re.match(r"--?[a-z]", word)} <= known, line
