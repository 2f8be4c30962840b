"""The same work on runs from Python, on the server and in the chat."""

import asyncio
import io
import json
import sys

import pytest

from longdraft import LLM, AsyncLLM, BadInput, Verification, read_run
from tests.cli.test_chat import THINKING
from tests.cli.test_terminal import saying
from tests.runtime.runs.conftest import THOUGHT, edit_line
from tests.support import servers
from tests.support.lines import NOISY as NOISY_FLAGS
from tests.support.servers import Server
from tests.support.terminal import Terminal

NOISY = servers.NOISY | {"repeat_penalty": 1.2, "dry_multiplier": 1}


@pytest.fixture(scope="module")
def llm(thinker):
    with LLM(thinker[1], backend="cpu", context=512, slots=2) as loaded:
        yield loaded


def test_python_forks_resumes_verifies_and_reads_as_the_commands_do(llm, result, tmp_path):
    path, new = tmp_path / "a.run", tmp_path / "b.run"
    reply = llm.generate("hi", seed=1, max_tokens=40, save=path, **NOISY)
    assert read_run(path) == reply and llm.fork(path, 7).tokens == reply.tokens
    forked = llm.fork(path, 20, insert="Wait", answer_now=True, temperature=2, save=new)
    flags = "--at", 20, "--insert", "Wait", "--answer-now", "--temp", 2, "--save", tmp_path / "c.run"
    assert forked.tokens == result("fork", path, *flags)["tokens"] and forked.reasoning.endswith("Wait")
    assert llm.verify(new, logprobs=1) == Verification(None, 40) and len(read_run(new).logprobs) == 40
    assert llm.resume(path, answer_now=True, max_tokens=70).text
    edit_line(new, 30, tokens=[forked.tokens[30] ^ 1])
    assert llm.verify(new).first_difference == 30
    for wrong, cause in (({"at": 99}, "the argument at must be from 0 to 70"), ({"at": 1, "raw": True}, "run's raw")):
        with pytest.raises(BadInput, match=cause):
            llm.fork(path, **wrong)


def test_python_sweeps_votes_and_shifts_as_the_commands_do(llm, result, thinker):
    budgets = [20, 0, 9]
    swept = llm.sweep("hi", "reasoning_budget", budgets, seed=1, max_tokens=50, **NOISY)
    for budget, reply in zip(budgets, swept, strict=True):
        assert reply.tokens == llm.generate("hi", seed=1, max_tokens=50, reasoning_budget=budget, **NOISY).tokens
    assert swept[2].stats["resumed_tokens"] >= 9
    line = *thinker, "-p", "hi", "-s", 1
    voted = llm.generate("hi", seed=1, max_tokens=90, n=9, vote="[ab]", reasoning_budget=0, **NOISY)
    expected = result(*line, "-n", 90, "--samples", 9, "--vote", "[ab]", "--reasoning-budget", 0)
    assert voted.vote == expected["vote"] and len(voted.samples) == len(expected["samples"]) < 9
    shifted = llm.generate("hi", seed=1, max_tokens=600, context_shift=True, keep=5, **NOISY)
    assert shifted.tokens == result(*line, "-n", 600, "--context-shift", "--keep", 5)["tokens"]


def test_the_async_twin_has_the_same_methods(reciter, tmp_path):
    async def main():
        async with AsyncLLM(reciter[1], backend="cpu") as llm:
            await llm.generate("hi", temperature=0, max_tokens=4, save=tmp_path / "a")
            swept = await llm.sweep("hi", "reasoning_budget", [1, 2], temperature=0)
            replies = [*swept, await llm.fork(tmp_path / "a", 1, answer_now=True)]
            replies.append(await llm.resume(tmp_path / "a", answer_now=True))
            return [reply.reasoning for reply in replies], await llm.verify(tmp_path / "a", logprobs=0)

    assert asyncio.run(main()) == (["a", "ab", "", "abc"], Verification(None, 8))


def test_the_control_route_ends_the_thought_of_a_stream_for_its_own_key(thinker):
    with Server(*thinker[:2], "-c", 100_000, "--api-key", "other", key="mine") as server:

        def control(completion, key="mine", action="reasoning_end"):
            body = {"id": completion, "action": action}
            return server.http.post("/v1/chat/completions/control", json=body, headers={"x-api-key": key})

        body = {"messages": [{"role": "user", "content": "hi"}], "seed": 1, "return_token_ids": True} | servers.NOISY
        chunks = server.events("/v1/chat/completions", **body, reasoning_control=True)
        completion, ids, thought = next(chunks)["id"], [], ""
        assert control(completion, key="other").json()["success"] is False
        assert control(completion, action="stop").status_code == control("").status_code == 400
        assert control(completion).json() == {"success": True}
        for chunk in chunks:
            (choice,) = chunk["choices"]
            ids, thought = ids + choice.get("token_ids", []), thought + choice["delta"].get("reasoning_content", "")
            if choice["delta"].get("content"):
                break
        chunks.close()
        server.wait_until_idle()
        assert control(completion).json()["success"] is False

        closing = server.post("/tokenize", content="</think>")["tokens"]
        count = next(at for at in range(len(ids)) if ids[at : at + len(closing)] == closing)
        again = server.post("/v1/chat/completions", **body, reasoning_budget=count, max_tokens=len(ids))
        assert again["choices"][0]["token_ids"] == ids
        assert again["usage"]["completion_tokens_details"] == {"reasoning_tokens": count}


@pytest.fixture
def chat(longdraft, monkeypatch, tmp_path):
    def run(lines, *flags):
        (tmp_path / "lines").write_text("".join(f"{line}\n" for line in lines))
        with open(tmp_path / "lines") as file:
            monkeypatch.setattr(sys, "stdin", file)
            code, out, err = longdraft("chat", "--no-history", "--json", *flags)
        return code, list(map(json.loads, io.StringIO(out))), err

    return run


def test_a_chat_continues_a_reply_and_answers_now(chat, reciter, tmp_path):
    lines = ["hi", "/continue", "/set n -1", "/answer", "/answer", "/history"]
    code, replies, err = chat(lines, *reciter[:4], "--temp", 0, "-n", 3, "--save", tmp_path / "chat.json")
    assert [(each["reasoning"], each["text"]) for each in replies] == [("ab", ""), ("cde", ""), ("", "OK")]
    last = json.loads((tmp_path / "chat.json").read_text())["messages"][1:]
    assert last == [{"role": "assistant", "content": "OK", "reasoning_content": THOUGHT[:5]}]
    assert code == 2 and "has begun its answer" in err and "user: hi\nassistant: OK\n" in err


def test_a_chat_turns_reasoning_off_and_changes_its_model(chat, thinker, reciter):
    lines = ["a", "/set reasoning off", "b", "/model missing.gguf", "c", f"/model {reciter[1]}", "/set temp 0", "d"]
    _, (first, second, third, fourth), err = chat(lines, *thinker[:6], "-n", 11, "-s", 1)
    assert first["reasoning"] and not second["reasoning"] and second["text"] and third["text"]
    assert fourth["reasoning"] == THOUGHT and "missing.gguf" in err and '[reasoning "off"]' in err


def test_a_chat_that_is_asked_to_go_on_sees_the_end_of_a_reply_that_filled_its_context(chat, small_path):
    flags = "-m", small_path, "--backend", "cpu", "-c", 256, "--temp", 4, "-s", 1, "--grammar", "root ::= [0-9]{999}"
    _, (story, more), err = chat(["story", "go on"], *flags)
    assert story["stop_reason"] == "context" and "the first 1 of 2 turns" not in err
    tail, prompt = (" ".join(map(str, ids)) for ids in (story["tokens"][-100:], more["prompt_tokens"]))
    assert tail in prompt and "no longer sees the start of the turn before the last" in err


def test_keys_during_a_reply_end_its_thought_and_a_paste_waits_as_one_message(thinker, tmp_path):
    flags = *thinker[:4], "--no-recover", "--no-history", "-c", 100_000, *NOISY_FLAGS, "--save", tmp_path / "chat.json"
    with Terminal("chat", *flags, "-r", "e", "-r", "t") as terminal:
        terminal.type("hi\r", "\x1b[2m")
        terminal.press("/clear\rPASTED\rC\r\x14")
        assert b"PASTED" not in terminal.until("a stop string appeared]")
        terminal.until("PASTED")
        terminal.press("\r")
        terminal.until("\x1b[2m")
        terminal.press("/answer\r")
        terminal.until("a stop string appeared]")
        terminal.type("/exit\r", "exit")
        assert terminal.wait() == 0
    messages = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert [each["content"] for each in messages[::2]] == ["hi", "/clear\nPASTED\nC"]


def test_thoughts_and_help_break_between_words(small_path):
    words = [f"word{number}" for number in range(60)]
    flags = "-m", small_path, "--backend", "cpu", "--no-recover", "--no-history", "--chat-template", THINKING
    with Terminal(*flags, columns=40, before=saying(" ".join(words) + "</think>OK")) as terminal:
        terminal.type("hi\r", "context ")
        terminal.type("/help\r", "slash.")
        shown = " ".join(terminal.lines()).split()
    assert [word for word in shown if word.startswith("word")] == words and {"clipboard.", "generated"} <= set(shown)
