"""Bold, italics, code and links within a line."""

import os
import re

from markdown_it import MarkdownIt
from rich.color import ColorSystem
from rich.style import Style

Span = tuple[str, Style]

PLAIN, DIM = Style.null(), Style(dim=True)
_CODE = Style(color="cyan")
_STYLES = {"strong": Style(bold=True), "em": Style(italic=True), "s": Style(strike=True), "link": Style(underline=True)}
# Backslashes, entities and HTML stay as they were written, since they are often LaTeX or code.
_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "strikethrough", "link"])
_MARKUP = re.compile(r"[`*_~\[]")
_OPENER = re.compile(r"`|(?<![A-Za-z0-9*_])(?:\*+|_+|~~)(?:[^\s*_]|$)|\[[^\]]*$|\]\([^)]*$")
_ENDS_IN_A_WORD = re.compile(r"[A-Za-z0-9)}\]]$")


def styled(text: str, style: Style) -> str:
    if os.environ.get("NO_COLOR"):
        style = style.without_color
    return style.render(text, color_system=ColorSystem.STANDARD)


def parse(text: str, base: Style = PLAIN) -> tuple[list[Span], bool]:
    """Return the spans, and whether the text has a marker that later text might close."""
    if not _MARKUP.search(text):
        return [(text, base)], False
    spans: list[Span] = []
    styles, closings, is_open = [base], list[str](), False
    for token in _PARSER.parseInline(text)[0].children or ():
        if token.nesting > 0:
            link = token.attrs.get("href", "")
            # As in __init__, 2*3*4 and handlers[name](x), a marker may be part of the text.
            if token.markup == "__" or (spans and _ENDS_IN_A_WORD.search(spans[-1][0])):
                spans.append((token.markup or "[", styles[-1]))
                styles.append(styles[-1])
                closings.append(token.markup or f"]({link})")
            else:
                spans.append(("", styles[-1]))
                styles.append(styles[-1] + _STYLES[token.type.removesuffix("_open")])
                closings.append(f" ({link})" if link else "")
        elif token.nesting < 0:
            styles.pop()
            spans.append((closings.pop(), styles[-1]))
        elif token.type == "code_inline":
            spans.append((token.content, styles[-1] + _CODE))
        else:
            spans.append((token.content, styles[-1]))
            is_open |= bool(_OPENER.search(token.content))
    return spans, is_open
