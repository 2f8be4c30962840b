"""Streaming Markdown, as a terminal emulator shows it."""

import re

import numpy as np
import pytest

from longdraft.cli.terminal.markdown import inline, stream
from longdraft.cli.terminal.markdown.stream import MarkdownStream
from tests.support.terminal import Emulator

REPLY = """# A title

Some **bold words** and *slanted* ones, with `code` and a [link](https://example.org/a), in a sentence that is long \
enough to need more than one row on either screen.

- an item that is long enough to wrap on the narrow screen
  1. a nested one
> a quote

```python
def double(number):
    '''Two
    for lines'''
    return number * 2  # a comment that is wider than the narrow screen
```

| name | count |
|---|--:|
| **apples** | 3 |

---
Code: handlers[name](x), {a}_{i} + {b}_{j}.
Kept: 2*3*4, __init__.py, snake_case_name, \\(x\\), <div>, &amp;, *args and a[0].
The end."""


@pytest.fixture(autouse=True)
def colours(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)


def drawn(pieces, columns):
    written, screen = [], Emulator(columns)
    markdown = MarkdownStream(written.append, lambda: columns)
    for piece in pieces:
        markdown.feed(piece)
    markdown.flush()
    screen.feed("".join(written).replace("\n", "\r\n").encode())
    return screen, "".join(written)


def cut_at_random(text, rng):
    cuts = np.flatnonzero(rng.random(len(text)) < 0.3).tolist()
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("columns", [40, 120])
def test_markup_becomes_looks_and_other_text_stays(columns):
    screen, written = drawn(REPLY, columns)
    lines = screen.lines()
    words = " ".join(" ".join(lines).split())
    assert lines[0] == "A title" and screen.look_of("A title").bold
    assert screen.look_of("bold").bold and screen.look_of("slanted").italics and not screen.look_of("Some").bold
    assert "Some bold words and slanted ones, with code and a link (https://example.org/a), in a sentence" in words
    assert {"  1. a nested one", "│ a quote", "def double(number):"} <= set(lines)
    assert ("  the narrow screen" in lines) == (columns == 40)
    assert screen.look_of("def ").fg != "default"
    assert screen.look_of("for lines").fg == screen.look_of("Two").fg != screen.look_of("return").fg
    assert re.search(r"name +count\n─+\napples +3", "\n".join(lines)) and "```" not in words
    assert "Code: handlers[name](x), {a}_{i} + {b}_{j}." in words
    assert words.endswith(r"Kept: 2*3*4, __init__.py, snake_case_name, \(x\), <div>, &amp;, *args and a[0]. The end.")
    assert not re.search(r"\x1b(?!\[[\d;]*m)", written), "only colours, so nothing is moved or erased"


@pytest.mark.parametrize("columns", [40, 120])
def test_the_screen_does_not_depend_on_where_tokens_end(columns):
    rng, whole = np.random.default_rng(0), drawn([REPLY], columns)[0]
    for _ in range(8):
        assert drawn(cut_at_random(REPLY, rng), columns)[0].rows() == whole.rows()


def test_no_letter_is_lost_or_repeated_in_random_markup():
    rng = np.random.default_rng(1)
    parts = [
        "**",
        "*",
        "_",
        "`",
        "```",
        "\n",
        "\n",
        " ",
        " ",
        "|",
        "#",
        "- ",
        "> ",
        "[",
        "](",
        ")",
        "~~",
        "\\",
        "漢",
        "\t",
    ]
    for _ in range(100):
        text = "".join(rng.choice(parts) if rng.random() < 0.6 else "x" * rng.integers(1, 30) for _ in range(40))
        assert "".join(drawn(cut_at_random(text, rng), 40)[0].lines()).count("x") == text.count("x"), text


@pytest.mark.parametrize("start", ["", "**", "```python\n", "| b |\n|---|\n|"])
@pytest.mark.parametrize("token", ["word ", "xxxx", "漢字漢字", "word\n", "| word |\n"])
def test_little_text_waits_and_little_is_parsed_however_long_the_reply(start, token, monkeypatch):
    parsed, written = [0], []
    monkeypatch.setattr(stream, "parse", lambda text, style: parsed.append(len(text)) or inline.parse(text, style))
    markdown = MarkdownStream(written.append, lambda: 80)
    markdown.feed(start)
    for _ in range(1000):
        markdown.feed(token)
    letter = token.strip("| \n")[0]
    assert "".join(written).count(letter) >= 900 * token.count(letter)
    assert max(parsed) < 2100


def test_text_after_a_resize_wraps_at_the_new_width():
    written, width = [], [120]
    markdown = MarkdownStream(written.append, lambda: width[0])
    markdown.feed("early " * 30 + "\n```\nthis line of code began on the wide screen and")
    width[0] = 40
    markdown.feed(" ends\n```\n" + "late " * 30)
    markdown.flush()
    lines = "".join(written).split("\n")
    assert len(lines[0]) > 110 and "this line of code began on the wide screen and ends" in lines
    assert max(len(line) for line in lines if "late" in line) == 39
