"""The chat and the progress bars, on a pseudo-terminal."""

import base64
import json
import re

import pytest

from tests.cli.test_chat import THINKING
from tests.support.lines import NOISY, TEXT, batch_file
from tests.support.terminal import Terminal

COLUMNS = pytest.mark.parametrize("columns", [40, 120])
ANSWER = "# Title\n\n" + "".join(f"- **Item {n}** has words enough to wrap on a narrow screen\n" for n in range(30))
ANSWER += "```python\nreturn 1\n```\n\x1b]0;title\x07\x1b[2J\x9b2J done"
EAGER = "from longdraft.runtime import progress_bars; progress_bars._DELAY = 0; "
EAGER += "from longdraft.cli.terminal import reply_progress; reply_progress._LONG_REPLY_SECONDS = 0"


def saying(text):
    """Python that makes every reply this text, three characters to a token. The model has random weights."""
    return f"""
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.generation.events import *
text = {text!r}
tokens = [Token(index, 9, text[at : at + 3]) for index, at in enumerate(range(0, len(text), 3))]
LLMEngine.events = lambda *_: iter([PromptProgress(9, 9), *tokens, Finished("eos", "", Stats("cpu"))])
"""


@pytest.fixture
def model(small_path):
    return "-m", small_path, "--backend", "cpu", "--no-recover"


@COLUMNS
def test_a_chat_draws_markdown_keeps_the_scroll_back_and_follows_a_resize(model, columns):
    before = saying(f"a thought</think>{ANSWER}")
    flags = "--no-history", "-c", 4096, "--chat-template", THINKING
    with Terminal(*model, *flags, columns=columns, before=before, DISPLAY="", WAYLAND_DISPLAY="") as terminal:
        reply = terminal.type("hi\r", "context ").partition(b"Title")[2]
        first = terminal.lines()
        assert re.findall(r"• Item (\d+) has", "\n".join(first)) == list(map(str, range(30)))
        assert terminal.look_of("Item 7").bold and terminal.look_of("return").fg != "default"
        assert r"\x1b]0;title\x07\x1b[2J\x9b2J done" in first and terminal.screen.title == ""
        assert b"".join(re.findall(rb"\x1b\[2m(.*?)\x1b\[0m", terminal.all)).startswith(b"a thought")
        assert reply and not re.search(rb"\x1b(?!\[[\d;]*m)", reply)
        terminal.type("/copy\r", "clipboard")
        assert base64.b64decode(re.search(rb"\x1b\]52;c;(.*?)\x07", terminal.all)[1]).decode() == ANSWER
        terminal.resize(160 - columns)
        terminal.type("again\r", "context ")
        wide = "• Item 29 has words enough to wrap on a narrow screen"
        assert (wide in first, wide in terminal.lines()[-15:]) == (columns == 120, columns == 40)


def test_plain_shows_the_markup(model):
    with Terminal(*model, "--plain", "--no-history", before=saying(ANSWER)) as terminal:
        terminal.type("hi\r", "context ")
        assert {"# Title", "```python"} <= set(terminal.lines()) and b"\x1b[2J" not in terminal.all


@pytest.mark.parametrize("command", ["run", "chat"])
def test_redirected_output_is_the_models_text_alone(model, tmp_path, command):
    flags = ("-st", "--no-history") if command == "chat" else ()
    with (
        open(tmp_path / "out", "wb") as out,
        Terminal(command, *model, "hi", *flags, before=saying(ANSWER) + EAGER, stdout=out) as terminal,
    ):
        assert terminal.wait() == 0
    assert (tmp_path / "out").read_bytes().decode() == ANSWER + "\n" * (command == "chat")


def bars_in(shown, pattern):
    return [line.rstrip() for line in re.split("[\r\n]", shown.decode(errors="replace")) if re.search(pattern, line)]


@COLUMNS
def test_a_run_shows_its_prompt_and_its_redirected_reply_and_leaves_no_trace(model, tmp_path, columns):
    flags = TEXT, "-c", 200_000, "--temp", 0, "--ignore-eos"
    with (
        open(tmp_path / "out", "wb") as out,
        Terminal("run", *model, *flags, columns=columns, before=EAGER, stdout=out) as terminal,
    ):
        shown = terminal.until("% accepted")
        terminal.press("\x03")
        assert terminal.wait() == 130
    prompt = bars_in(shown, "reading the prompt: .* left")
    assert prompt and max(map(len, prompt)) <= columns
    assert bars_in(terminal.all, r"^[\d,]+ tokens, +[\d.]+/s, \d+% accepted")
    assert not re.search(r"reading the|% accepted|compiling", "\n".join(terminal.lines()))


ENDLESS = """
import itertools, time
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.generation.events import *
def events(*_):
    for n in itertools.count():
        time.sleep(0.01)
        yield {event}
LLMEngine.events = events
"""


@pytest.mark.parametrize(
    ("event", "start"),
    [("PromptProgress(n, 10**5)", "reading the prompt: "), ("Token(987 * 10**27 + n, 9, 'a')", "987,000")],
    ids=["prompt", "reply"],
)
def test_a_runs_bars_follow_a_resize_both_ways(model, tmp_path, event, start):
    """The count of tokens is huge, so that its line is too long for the narrow terminal."""
    before = EAGER + ENDLESS.format(event=event)
    with open(tmp_path / "out", "wb") as out, Terminal("run", *model, "hi", before=before, stdout=out) as terminal:
        for columns in (120, 40, 120):
            terminal.resize(columns)
            # Bars that were drawn before the resize may still be on their way.
            widths = (len(bars_in(start.encode() + terminal.until(start), "")[0]) for _ in range(100))
            assert any(width in (range(41, 121) if columns == 120 else range(30, 41)) for width in widths)


@COLUMNS
def test_a_batch_shows_its_speed_and_its_time_left_and_notes_have_their_own_lines(model, tmp_path, columns):
    items = [{"id": n, "prompt": "a", **({"extra": 1} if n > 2 else {})} for n in range(3000)]
    line = "batch", batch_file(tmp_path / "in.jsonl", *items), "-o", tmp_path / "out.jsonl", "-n", 20, "-np", 1
    with Terminal(*line, *model, *NOISY, columns=columns) as terminal:
        while not bars_in(terminal.all, r"batch: .*\d\d:\d\d left, [\d,]+ tokens/s") or b"extra" not in terminal.all:
            terminal.until("tokens/s")
        assert max(map(len, bars_in(terminal.all, "^batch: "))) <= columns
        notes = [line for line in terminal.lines() if "note: " in line]
        assert len(notes) == 1 and notes[0].startswith("note: ")
        terminal.resize(160 - columns)
        while ("|" in terminal.until("tokens/s").decode(errors="replace")) != (columns == 40):
            pass  # only a wide terminal gets the bar itself
        terminal.press("\x03")
        assert terminal.wait() == 130
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["id"] == 0


def test_the_worker_process_reports_its_load_and_the_command_draws_it(small_path):
    marked = "import longdraft.runtime.progress_bars as bars; real = bars.progress_bar\n"
    marked += "bars.progress_bar = lambda a, *b, **_: real(f'<{a}>', *b[:2], 0)"
    with Terminal("run", "-m", small_path, "--backend", "cpu", "-n", 1, "hi", before=marked) as terminal:
        assert terminal.wait() == 0
    assert b"<loading small.gguf>" in terminal.all and "loading" not in "".join(terminal.lines())


def test_a_model_in_the_environment_starts_a_chat_with_no_flags(small_path):
    with Terminal(LLAMA_ARG_MODEL=str(small_path)) as terminal:
        terminal.type("\x04", "\x1b[?2004l")
        assert terminal.wait() == 0 and b"Type a message" in terminal.all
