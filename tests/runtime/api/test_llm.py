"""`LLM` and `AsyncLLM`, as scripts, notebooks and servers use them."""

import asyncio
import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import psutil
import pytest

import longdraft as package
from longdraft import LLM, AsyncLLM, BadInput, Reply, RunFailure, TooLong
from longdraft.runtime.api.keywords import LoadKeywords, RequestKeywords, in_keywords
from longdraft.runtime.config.names import NAMES
from longdraft.runtime.requests.fields import FIELDS
from tests.support.lines import records
from tests.support.paths import ROOT
from tests.support.servers import NOISY, wait_until

CONTEXT = 200_000  # so that a request with no limit outlasts every test


@pytest.fixture(scope="module")
def llm(small_path):
    with LLM(small_path, backend="cpu", context=CONTEXT, slots=2) as loaded:
        yield loaded


def wait_until_idle(llm):
    wait_until(lambda: not llm._engine.executor.has_open_requests, seconds=10)


def worker_of(llm):
    return psutil.Process(llm._engine.executor._worker._process.pid)


def test_a_reply_has_the_fields_of_the_json(llm, run_small):
    schema = {"type": "boolean"}
    line = "-p", "hi", "-s", 1, "-n", 9, "--logprobs", 2, "-j", json.dumps(schema), "--json"
    expected = json.loads(run_small(*line)[1])
    reply = llm.generate("hi", seed=1, max_tokens=9, logprobs=2, json_schema=schema)
    assert expected.keys() <= {field.name for field in fields(Reply)}
    assert reply.stats.keys() == expected.pop("stats").keys()
    assert {name: getattr(reply, name) for name in expected} == expected


def test_threads_and_many_prompts_get_the_replies_that_each_has_alone(llm):
    prompts, keywords = [f"prompt {n}" for n in range(9)], NOISY | {"seed": 3, "max_tokens": 30}
    alone = [llm.generate(prompt, **keywords).tokens for prompt in prompts]
    assert len(set(map(tuple, alone))) > 1
    with ThreadPoolExecutor(5) as pool:
        assert [reply.tokens for reply in pool.map(lambda x: llm.generate(x, **keywords), prompts)] == alone
    assert [reply.tokens for reply in llm.generate_many(iter(prompts), **keywords)] == alone
    assert llm.generate_many([]) == []


def test_each_sample_has_the_next_seed(llm):
    samples = llm.generate("hi", seed=np.int64(7), n=3, max_tokens=9, **NOISY).samples
    assert [x.tokens for x in samples] == [llm.generate("hi", seed=n, max_tokens=9, **NOISY).tokens for n in (7, 8, 9)]


def test_a_saved_run_is_resumed_by_the_api_and_by_the_command(llm, result, tmp_path):
    whole = llm.generate("hi", seed=1, max_tokens=40, **NOISY)
    llm.generate("hi", seed=1, max_tokens=10, save=(path := tmp_path / "run"), **NOISY)
    assert llm.resume(path, max_tokens=20).tokens == whole.tokens[:20]
    assert result("resume", path, "-n", 30)["tokens"] == whole.tokens[:30]
    resumed = llm.resume(str(path), max_tokens=40)
    assert (resumed.tokens, resumed.text, resumed.stats["resumed_tokens"]) == (whole.tokens, whole.text, 30)
    before = path.read_bytes()
    assert llm.resume(path, max_tokens=5).tokens == whole.tokens[:5]
    with pytest.raises(BadInput, match="exists"):
        llm.generate("other", save=path)
    assert path.read_bytes() == before


def test_a_dropped_stream_cancels_its_request_and_keeps_its_run_file(llm, tmp_path):
    for count, _ in enumerate(llm.stream("hi", seed=1, save=tmp_path / "run", **NOISY)):
        if count == 5:
            assert llm._engine.executor.has_open_requests
            break
    wait_until_idle(llm)
    assert len(records(tmp_path / "run")) > 1
    assert llm.resume(tmp_path / "run", max_tokens=30).text == llm.generate("hi", seed=1, max_tokens=30, **NOISY).text


def test_a_killed_worker_changes_no_token_and_its_note_goes_to_logging(small_path, caplog):
    keywords = NOISY | {"seed": 1, "max_tokens": 3000}
    with LLM(small_path, backend="cpu", context=4096) as llm:
        stream = llm.stream("hi", **keywords)
        next(stream)
        worker_of(llm).kill()
        reply = list(stream)[-1].reply
        assert reply.stats["recoveries"] == 1 and reply.tokens == llm.generate("hi", **keywords).tokens
    assert [(x.name, x.levelno) for x in caplog.records if "died" in x.message] == [("longdraft", logging.WARNING)]


def test_closing_fails_the_calls_under_way_and_ends_the_worker(small_path):
    with LLM(small_path, backend="cpu", context=CONTEXT) as llm:
        worker, stream = worker_of(llm), llm.stream("hi", **NOISY)
        next(stream)
    for call in lambda: list(stream), lambda: llm.generate("hi"):
        with pytest.raises(RunFailure, match="closed"):
            call()
    assert not worker.is_running()


def test_asyncio_tasks_share_the_model_and_a_cancelled_one_cancels_its_request(llm, small_path):
    keywords = NOISY | {"seed": 2, "max_tokens": 20}

    async def main():
        async with AsyncLLM(small_path, backend="cpu", context=CONTEXT, slots=2) as twin:
            endless = asyncio.create_task(twin.generate("hi", **NOISY))
            await asyncio.to_thread(wait_until, lambda: twin._engine.executor.has_open_requests)
            chunks = [chunk async for chunk in twin.stream("one", **keywords)]
            many = await twin.generate_many(["one", "two"], **keywords)
            assert twin._engine.executor.has_open_requests
            endless.cancel()
            await asyncio.to_thread(wait_until_idle, twin)
        # A notebook calls `LLM` inside a running event loop.
        assert [reply.text for reply in many] == [llm.generate(x, **keywords).text for x in ("one", "two")]
        assert "".join(chunk.text for chunk in chunks) == many[0].text

    asyncio.run(main())


SCRIPT = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
signal.alarm(120)  # the script ends even if the test fails
import longdraft
assert not [name for name in sys.modules if name.startswith(("longdraft.", "numpy"))]
print("started")
llm = longdraft.LLM(sys.argv[1], backend="cpu", context={CONTEXT})
assert not {{"torch", "typer", "longdraft.cli"}} & sys.modules.keys()
try:
    for index, _ in enumerate(llm.stream("hi", **{NOISY})):
        if index == 0:
            print("running", flush=True)
except KeyboardInterrupt:
    reply = llm.generate("hi", max_tokens=5, **{NOISY})
    print(len(reply.tokens), llm._engine.executor.has_open_requests)
"""


def test_a_script_with_no_main_guard_runs_beside_a_cli_py_and_survives_ctrl_c(small_path, tmp_path):
    for name in "cli", "runtime", "server", "gguf_loader":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    command = [sys.executable, "script.py", small_path]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True, **pipes) as script:
        assert [script.stdout.readline(), script.stdout.readline()] == ["started\n", "running\n"], script.stderr.read()
        os.killpg(script.pid, signal.SIGINT)  # as a terminal does
        out, err = script.communicate(timeout=60)
    assert (script.returncode, out) == (0, "5 False\n"), err
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("prompt", "keywords", "cause"),
    [
        ("hi", {"temprature": 1}, "Did you mean temperature?"),
        ("hi", {"top_p": 7}, "top_p"),
        ("hi", {"max_tokens": "9"}, '"max_tokens" must be a whole number'),
        ("hi", {"json_schema": {"type": 7}}, "JSON schema"),
        ("hi", {"stop": object()}, "JSON values"),
        ("\ud800", {}, "valid Unicode"),
        ("", {}, "empty"),
        ([{"role": "user"}, 7], {}, "message"),
        ("hi", {"n": 2, "save": "unused"}, "one reply"),
    ],
)
def test_a_bad_request_is_refused_by_its_keyword(llm, prompt, keywords, cause):
    with pytest.raises(BadInput, match=re.escape(cause)) as raised:
        llm.generate(prompt, **keywords)
    assert not re.search(r"\s--?[a-z]", str(raised.value))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"contxt": 5}, "contxt"),
        ({"threads": 0}, "threads"),
        ({"cache_type_k": "q3"}, "cache_type_k"),
        ({"spec_type": "draft-simple"}, "draft"),
        ({"draft": "missing.gguf"}, "missing.gguf"),
        ({"context": 10**9}, "context"),
    ],
)
def test_a_bad_load_is_refused_by_its_keyword_and_leaves_no_process(small_path, keywords, cause):
    before = set(psutil.Process().children())
    with pytest.raises(BadInput, match=cause) as raised:
        LLM(small_path, backend="cpu", **keywords)
    assert not re.search(r"\s--?[a-z]", str(raised.value))
    assert not [x for x in set(psutil.Process().children()) - before if "transport" in " ".join(x.cmdline())]


def test_a_prompt_that_is_too_long_names_its_place_and_the_context(small_path):
    with LLM(small_path, backend="cpu", context=256) as llm:
        assert llm.tokenize("hi") == llm.generate("hi", raw=True, max_tokens=1).prompt_tokens
        assert llm.plan["context"] == 256
        with pytest.raises(TooLong, match="Prompt 1: .* Raise context"):
            llm.generate_many(["hi", "x y " * 200])


def test_a_progress_bar_counts_the_replies(small_path, capfd):
    with LLM(small_path, backend="cpu", progress=True) as llm:
        llm.generate_many(["a", "b", "c"], max_tokens=2)
    out, err = capfd.readouterr()
    assert not out and "/3 " in err


def test_rewording_leaves_paths_and_commands_alone():
    assert in_keywords("Raise -c, or use -ngl 20.") == "Raise context, or use gpu_layers=20."
    assert in_keywords("Pass --override-kv a.b=bool:false.") == "Pass override_kv={'a.b': False}."
    for text in '["a -c 5 b"]', "/my/-c/m.gguf is missing", "run `longdraft resume -n 5`", 'it is "-c"':
        assert in_keywords(text) == text


def test_the_types_and_the_manual_list_every_keyword():
    assert RequestKeywords.__annotations__.keys() == {*FIELDS, "tools"} - {"temp", "n_predict"}
    options = {names.keyword for names in NAMES.values()} - {None, "model"}
    assert LoadKeywords.__annotations__.keys() == options | {"slots", "chat_template", "progress"}
    for page, names in (
        ("requests.md", [*FIELDS, "tools"]),
        ("python.md", [*LoadKeywords.__annotations__, *package.__all__, *(field.name for field in fields(Reply))]),
    ):
        assert not set(names) - set(re.findall(r"`(\w+)", (ROOT / "docs" / page).read_text()))


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_of_the_manual_run(page, small_path, tmp_path):
    for name in "model.gguf", "small.gguf":
        (tmp_path / name).symlink_to(small_path)
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())
    assert examples
    command, environment = [sys.executable, "-c", "\n".join(examples)], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0 and done.stdout, done.stderr


def test_a_run_that_ended_at_a_stop_string_is_shown_again_with_no_step(llm, result, tmp_path):
    keywords = NOISY | {"seed": 1, "max_tokens": 200, "raw": True}
    stop = re.findall("[a-z]", llm.generate("hi", **keywords).text)[-1]
    first = llm.generate("hi", stop=stop, save=tmp_path / "run", **keywords)
    for again in result("resume", tmp_path / "run"), vars(llm.resume(tmp_path / "run")):
        assert (again["text"], again["tokens"], again["stop_reason"]) == (first.text, first.tokens, "stop")
        assert again["stats"]["steps"] == again["stats"]["prompt_seconds"] == 0


def test_none_in_a_prompts_dictionary_keeps_the_shared_keyword(llm):
    row = {"prompt": "a", "messages": None, "max_tokens": None}
    assert len(llm.generate_many([row], max_tokens=3, ignore_eos=True)[0].tokens) == 3
    own_grammar = {"prompt": "a", "grammar": 'root ::= "x"'}
    assert llm.generate_many([own_grammar], json_schema={"const": 1}, raw=True)[0].text == "x"


def test_relative_paths_and_text_overrides_survive_a_change_of_folder(small_path, tmp_path, monkeypatch):
    monkeypatch.chdir(small_path.parent)
    with LLM(small_path.name, backend="cpu", override_kv={"general.name": "a, b"}) as llm:
        monkeypatch.chdir(tmp_path)
        worker_of(llm).kill()
        first = llm.generate("hi", max_tokens=5, save="run", **NOISY)
    assert (tmp_path / "run.state").exists()
    resumed = subprocess.check_output(
        [sys.executable, "-m", "longdraft", "resume", tmp_path / "run", "--json"], cwd=ROOT
    )
    assert json.loads(resumed)["tokens"] == first.tokens


def test_closing_while_a_new_worker_loads_starts_no_other(small_path):
    with LLM(small_path, backend="cpu") as llm:
        executor, first = llm._engine.executor, llm._engine.executor._worker
        worker_of(llm).kill()
        wait_until(lambda: executor._worker not in (None, first), pause=0.001)
        with contextlib.suppress(psutil.Error):
            worker_of(llm).suspend()
    wait_until(lambda: not llm._thread._thread.is_alive())
    assert executor._worker is None


def test_a_forked_process_is_refused_and_leaves_the_model_running(llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        with pytest.raises(RunFailure, match="forked"):
            llm.generate("hi")
    assert llm.generate("hi", max_tokens=1).tokens


def test_an_argument_of_the_wrong_type_is_bad_input(llm):
    calls = LLM, llm.resume, llm.generate_many, llm.tokenize, llm.generate, lambda x: llm.generate("hi", save=x)
    for call in calls:
        with pytest.raises(BadInput):
            call(3)
