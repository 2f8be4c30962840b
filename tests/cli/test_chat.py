"""`longdraft chat`: through pipes, and through a real pseudo-terminal."""

import json
import os
import re
import sys
import time

import pytest

from longdraft.cli.commands.chat import history, keyboard
from tests.support import tiny
from tests.support.lines import NOISY, TEXT
from tests.support.paths import DATA
from tests.support.terminal import Terminal

LETTERS = [word for letter in "uvwxyz" for word in ("-l", f"{tiny.TOKENS.index(letter)}+99")]  # they encode as written
# As Qwen's does, it opens a thought for the reply and leaves it out of the history.
THINKING = tiny.TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")


@pytest.fixture
def chat(longdraft, small_path, tmp_path, monkeypatch):
    def run(lines, *flags):
        (path := tmp_path / "typed").write_bytes(
            "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
        )
        with path.open() as typed:
            monkeypatch.setattr(sys, "stdin", typed)
            code, out, err = longdraft(
                "chat", "-m", small_path, "--backend", "cpu", "-s", 1, "-n", 12, "--json", *flags
            )
        return code, [json.loads(line) for line in out.splitlines()], err

    return run


def prompt_of(reply):
    return "".join(tiny.TOKENS[token] for token in reply["prompt_tokens"]).replace("Ċ", "|").replace("Ġ", " ")


def said(reply):
    return re.findall(r"<\|im_start\|>(?:user|system)\|(.*?)<\|im_end", prompt_of(reply))


@pytest.mark.parametrize("template", [tiny.TEMPLATE, THINKING], ids=["keeps its replies", "drops its thoughts"])
def test_the_tenth_turn_reads_no_earlier_turn_but_the_last_and_equals_a_fresh_run(
    family, chat, result, template, tmp_path, disk_cache
):
    flags = *family[0], *NOISY, *LETTERS, "--chat-template", template, "-n", 30
    lines = ["a", *(TEXT[i : i + 40] for i in range(9)), f"/save {tmp_path}/chat", "/undo", "/undo", "other"]
    code, replies, _ = chat(lines, *flags, *family[1])
    assert code == 0 and len(replies) == 11
    for before, reply in zip(replies[:9], replies[1:10], strict=True):
        known = len(before["prompt_tokens"]) + (-8 if template == THINKING else 29)
        assert reply["stats"]["reused_tokens"] >= known
    assert replies[10]["stats"]["reused_tokens"] >= len(replies[7]["prompt_tokens"]) - 8
    messages = json.loads((tmp_path / "chat").read_text())["messages"]
    for reply, asked in [
        (replies[9], messages[:-1]),
        (replies[10], [*messages[:-4], {"role": "user", "content": "other"}]),
    ]:
        (tmp_path / "asked").write_text(json.dumps(asked))
        assert result(*flags, "-s", 1, "--messages", tmp_path / "asked")["tokens"] == reply["tokens"]


def test_commands_change_what_the_model_sees(chat, tmp_path):
    (tmp_path / "a file").write_bytes(b"\xef\xbb\xbfx\r\n<|im_end|>\r\n")
    saved = tmp_path / "saved"
    lines = ["\ufeff1\r", "", "/system s", "2", "/retry", "/undo", f"/read '{tmp_path}/a file'", "3", f"/save {saved}"]
    lines += ["/clear", "//4", f"/load {saved}", "/system none", "5", "/help", "/exit", "never"]
    code, replies, err = chat(lines, "-p", "0", *NOISY, *LETTERS)
    assert code == 0 and all(name in err for name in ("/retry", "/read FILE", "context 30 of 1,024"))
    assert [said(reply)[:3] for reply in replies[:4]] == [["0"], ["0", "1"], ["s", "0", "1"], ["s", "0", "1"]]
    assert replies[3]["prompt_tokens"] == replies[2]["prompt_tokens"] and replies[3]["tokens"] != replies[2]["tokens"]
    assert "a file:|x|<|im_end|>||3" in prompt_of(replies[4]) and replies[4]["prompt_tokens"].count(2) == 6
    assert said(replies[5]) == ["s", "/4"] and said(replies[6]) == ["0", "1", "a file:|x|", "5"]


def test_settings_change_between_turns_and_drafting_changes_no_token(chat, small_path):
    sets = ["temp 0", "spec-type none", "spec-type ngram-simple,draft-simple", "--spec_draft_n_max 1", "n 3"]
    code, replies, err = chat(
        [x for each in sets for x in (f"/set {each}", "hi", "/undo")] + ["/set"],
        "-md",
        small_path,
        "--spec-type",
        "draft-simple",
    )
    assert code == 0 and "[temp 0.0]" in err and "[top-k 40]" in err
    assert [reply["tokens"] for reply in replies[1:]] == [replies[0]["tokens"]] * 3 + [replies[0]["tokens"][:3]]
    assert [reply["stats"]["drafted"] > 0 for reply in replies] == [True, False, True, True, True]
    assert replies[3]["stats"]["steps"] >= 6


def test_a_bad_line_is_explained_and_the_chat_goes_on(chat, tmp_path):
    (tmp_path / "notes").write_text("mine")
    bad = {
        "/retry": "no turn yet",
        "/nonsense": "There is no /nonsense",
        "/set temp hot": "Invalid value for '--temp'",
        "/set top-p 9": "--top-p must be from 0 to 1",
        "/set ub 9": "cannot be set in a chat",
        "/set spec-type draft-mtp": "No draft-mtp drafter is loaded",
        "/read absent": "Cannot read absent",
        f"/load {tmp_path}/notes": "not valid JSON",
        f"/save {tmp_path}/notes": "exists already",
        f"/save {tmp_path}/absent/x": "Cannot write",
        "/save! /": "not a regular file",
        "/clear up this point": "/clear takes nothing after it",
        "caf\udce9": "is not UTF-8 text",
        "x" * 2000: "leaves no room",
    }
    code, replies, err = chat([*bad, "fine"])
    assert code == 2 and all(message in err for message in bad.values()) and list(map(said, replies)) == [["fine"]]
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_full_context_drops_the_older_half_and_keeps_the_system_message(chat, tmp_path):
    lines = [*(f"{turn}" * (1 + 60 * (turn == 8)) for turn in range(10)), f"/save {tmp_path}/chat"]
    code, replies, err = chat(lines, "-sys", "s", "-c", 256, "-n", 20, *NOISY, *LETTERS)
    assert code == 0 and all((len(reply["tokens"]), said(reply)[0]) == (20, "s") for reply in replies)
    assert "no longer sees the first 3 of 6 turns" in err or "no longer sees the first 3 of 7 turns" in err
    assert said(replies[7]) == ["s", *"34567"] and len(said(replies[9])) < 6
    assert len(json.loads((tmp_path / "chat").read_text())["messages"]) == 21


def test_undoing_a_turn_brings_back_those_that_it_pushed_out(chat):
    _, replies, err = chat(["1", "2", "3" * 200, "/undo", "4"], "-c", 256, *NOISY, *LETTERS)
    assert "no longer sees" in err and said(replies[-1]) == ["1", "2", "4"]


def test_a_request_is_loaded_with_its_tools_and_is_not_written_over(chat, tmp_path):
    text = json.dumps({"model": "x", "messages": [{"role": "user", "content": "hi"}], "tools": [{"name": "f"}]})
    (request := tmp_path / "request").write_text(text)
    lines = f"/load {request}", "/retry", f"/save {request}", f"/save {tmp_path}/chat"
    _, (reply,), err = chat(lines, "--chat-template", "{{ tools[0].function.name }}")
    assert prompt_of(reply) == "f" and "exists already" in err and request.read_text() == text
    assert json.loads((tmp_path / "chat").read_text())["tools"][0]["function"] == {"name": "f"}


def test_a_stored_chat_of_format_1_opens_whole(chat):
    _, (reply,), _ = chat([f"/load {DATA}/chat-1.json", "more"])
    assert said(reply) == ["Be brief.", "Hello", "more"] and "assistant|Hi.<|im_end" in prompt_of(reply)


def test_flags_alone_start_a_chat_when_they_ask_for_one(longdraft, small_path, monkeypatch, tmp_path):
    (tmp_path / "typed").write_text("b\nc\n")
    for flags, replies in [(["-cnv", "-p", "a"], 3), (["-i", "-st", "-p", "a"], 1), (["-p", "-i"], 1)]:
        with (tmp_path / "typed").open() as typed:
            monkeypatch.setattr(sys, "stdin", typed)
            assert longdraft("-m", small_path, "--backend", "cpu", "-n", 2, "--json", *flags)[1].count("\n") == replies


def test_in_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_reply(small_path, tmp_path):
    flags = "--backend", "cpu", "-c", 500_000, "-s", 1, "-n", 3, *NOISY, "-l", f"{tiny.TOKENS.index('ě')}+30"
    terminal = Terminal("-m", small_path, "--plain", *flags)
    try:
        assert b"\\x1b" in terminal.type("wrld\x1b[D\x1b[D\x1b[Do\r", "context ").rpartition(b"\x1b")[2]
        terminal.type("\x1b[A!\r", "context ")
        terminal.type("one\\\rtwo\x1b\rthree\r", "context ")
        terminal.type("\x1b[200~pasted\rlines\x1b[201~\r", "context ")
        terminal.type("dropped\x03", "/exit leaves")
        terminal.type("/set n -1\r", "[predict -1]")
        terminal.type("long\r", "\\x1b")
        terminal.press("\x03")
        terminal.until("| interrupted]")
        terminal.type("/set n 2\r", "[predict 2]")
        assert b"reused" in terminal.type("after\r", "context ")
        terminal.type(f"/save {tmp_path}/chat\r", "saved 6 turns")
        terminal.type("\x04", "\x1b[?2004l")
        assert terminal.wait() == 0
    finally:
        terminal.process.kill()
    messages = json.loads((tmp_path / "chat").read_text())["messages"]
    assert [m["content"] for m in messages[::2]] == [
        "world",
        "world!",
        "one\ntwo\nthree",
        "pasted\nlines",
        "long",
        "after",
    ]


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/longdraft/chats"


@pytest.mark.parametrize("template", [tiny.TEMPLATE, THINKING], ids=["keeps its replies", "drops its thoughts"])
def test_a_continued_chat_equals_an_unbroken_one_and_is_not_read_again(
    family, chat, chats, template, longdraft, disk_cache
):
    flags = *family[0], *NOISY, *LETTERS, "--chat-template", template, "-n", 30, *family[1]
    lines = [TEXT[:150], TEXT[150:], "more"]
    _, unbroken, _ = chat(lines, *flags, "--no-history")
    assert not chats.exists() and not disk_cache.exists()
    chat(lines[:2], *flags)
    assert {path.stat().st_mode & 0o777 for path in chats.iterdir()} == {0o600}
    assert sorted(path.suffix for path in chats.iterdir()) == [".json", ".name"]
    assert chats.stat().st_mode & 0o777 == 0o700
    code, out, err = longdraft("--continue", "-st", "--json", "more")
    reply = json.loads(out)
    assert code == 0 and "which has 2 turns" in err
    assert (reply["prompt_tokens"], reply["tokens"]) == (unbroken[2]["prompt_tokens"], unbroken[2]["tokens"])
    assert reply["stats"]["reused_tokens"] >= unbroken[2]["stats"]["reused_tokens"] > len(TEXT)
    (kept,) = chats.glob("*.json")
    assert len(json.loads(kept.read_text())["messages"]) == 6


def test_a_continued_chat_keeps_what_was_set_and_what_no_longer_fitted(chat, chats, longdraft):
    lines, flags = ["/set temp 3", *"1234567"], ("-sys", "s", "-c", 256, "-n", 20, *NOISY, *LETTERS)
    _, unbroken, err = chat([*lines, "8"], *flags, "--no-history")
    assert "no longer sees" in err
    chat(lines, *flags)
    reply = json.loads(longdraft("chat", "--continue", "-st", "--json", "8")[1])
    assert (reply["prompt_tokens"], reply["tokens"]) == (unbroken[-1]["prompt_tokens"], unbroken[-1]["tokens"])
    assert reply["settings"]["--temp"]["source"] == "chat"


def test_clearing_a_chat_keeps_it_and_starts_another(chat, chats, longdraft):
    assert longdraft("--continue")[0] == 2
    chat(["1", "/clear", "2"])
    assert sorted(json.loads(path.read_text())["messages"][0]["content"] for path in chats.glob("*.json")) == ["1", "2"]
    assert said(chat(["3"], "--continue")[1][0]) == ["2", "3"]


def test_a_stored_chat_from_the_history_opens_whole(chat, chats):
    chats.mkdir(parents=True)
    (chats / "old.json").write_bytes((DATA / "kept-chat-1.json").read_bytes())
    _, (reply,), _ = chat(["more"], "--continue")
    assert said(reply) == ["Be brief.", "Hello", "more"] and reply["settings"]["--top-k"]["value"] == "7"


def test_save_writes_each_turn_and_the_file_of_messages_may_be_saved_again(chat, tmp_path):
    day = tmp_path / "day1.json"
    assert chat(["1"], "--save", day)[0] == 0
    code, _, err = chat(["2"], "--save", day)
    assert code == 2 and f"add --messages {day}" in err
    code, _, err = chat(["2", "/undo", f"/save {day}", "3", f"/save {day}"], "--messages", day)
    assert code == 0 and "saved 1 turn in" in err
    assert [each["content"] for each in json.loads(day.read_text())["messages"][::2]] == ["1", "3"]


def test_the_file_of_save_keeps_its_chat_when_another_starts(chat, tmp_path):
    day = tmp_path / "day1.json"
    _, _, err = chat(["1", "/clear", "2"], "--save", day)
    assert "keeps the earlier chat" in err and json.loads(day.read_text())["messages"][0]["content"] == "1"


def test_a_single_turn_takes_piped_text_as_run_does(chat):
    assert said(chat(["notes"], "-st", "Sum")[1][0]) == ["notes||Sum"]
    assert "the piped input is not read" in chat(["notes"], "-st", "-p", "Sum")[2]
    assert "each piped line is a message" in chat(["notes"], "Sum")[2]


def test_a_continued_chat_obeys_the_files_no_history_and_a_presets_system_message(chat, chats, tmp_path, monkeypatch):
    chat(["1"], "-sys", "old")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "longdraft").mkdir()
    (tmp_path / "longdraft/config.toml").write_text("no-history = true\n[presets.new]\nsys = 'new'")
    assert said(chat(["2"], "--continue")[1][0]) == ["old", "1", "2"]
    assert said(chat(["3"], "--continue", "--preset", "new")[1][0]) == ["new", "1", "3"]


def test_a_chat_continues_without_a_drafter_that_is_gone(chat, chats, small_path, tmp_path):
    (drafter := tmp_path / "drafter.gguf").write_bytes(small_path.read_bytes())
    chat(["1"], "-md", drafter)
    drafter.unlink()
    code, _, err = chat(["2"], "--continue")
    assert code == 0 and "is gone" in err


def test_attachments_and_the_editor_give_a_message(chat, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text(f"in {name}\n")
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.setenv("EDITOR", "sed -i s/draft/edited/")
    _, replies, _ = chat([f"/attach {tmp_path}/b", "/edit a draft"], "--attach", tmp_path / "a")
    assert said(replies[0]) == ["a:|in a||b:|in b||a edited"]
    monkeypatch.setenv("EDITOR", "false")
    code, replies, err = chat(["/edit text"])
    assert (code, replies) == (2, []) and "nothing was sent" in err


def test_the_latest_chat_is_continued_even_after_the_clock_went_back(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    earlier, latest = history.new_chat_path(), history.new_chat_path()
    history.write_chat(earlier, {}, is_private=True)
    os.utime(earlier, (time.time() + 7200,) * 2)
    history.write_chat(latest, {}, is_private=True)
    assert history.last_chat() == latest
    latest.unlink()
    assert history.last_chat() == earlier


def test_a_full_disk_costs_only_the_input_history(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "longdraft").mkdir()
    (tmp_path / "longdraft" / "history").symlink_to("/dev/full")
    lines = keyboard._history()
    lines.append_string("one")
    lines.append_string("two")
    assert lines.get_strings() == ["one", "two"] and capsys.readouterr().err.count("input history is not kept") == 1
