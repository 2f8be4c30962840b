"""What `batch` reads and writes besides its own lines: samples, OpenAI's lines, tables and standard streams."""

import functools
import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.batch.items import Items
from longdraft.runtime.engine.model_runner import ModelRunner
from tests.support import tiny
from tests.support.lines import NOISY, TEXT, batch_file, records
from tests.support.paths import DATA, ROOT

USER = [{"role": "user", "content": "hi"}]


@pytest.fixture
def batch(longdraft, small_path, tmp_path):
    def run(*items, flags=(), code=0):
        line = "batch", batch_file(tmp_path / "in", *items), "-o", tmp_path / "out", "-m", small_path, "-s", 1, "-n", 8
        got, _, err = longdraft(*line, "--backend", "cpu", "--ignore-eos", *flags)
        assert got == code, err
        return records(tmp_path / "out")

    return run


def openai(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "m"} | body}


def test_samples_have_consecutive_seeds_and_share_one_reading_of_the_prompt(family, longdraft, result, tmp_path):
    line = *family[0], *family[1], "-no-cnv", "-n", 20, *NOISY
    items = batch_file(tmp_path / "in", {"id": 1, "prompt": TEXT, "n": 3, "seed": 7, "logprobs": 1})
    assert longdraft("batch", items, "-o", tmp_path / "out", *line)[0] == 0
    (record,) = records(tmp_path / "out")
    assert record["samples"][0].items() <= record.items() and not (tmp_path / "out.runs").exists()
    assert [sample["stats"]["reused_tokens"] for sample in record["samples"]] == [0, len(TEXT) - 1, len(TEXT) - 1]
    for seed, sample in enumerate(record["samples"], 7):
        alone = result(*line, "-p", TEXT, "-s", seed, "--logprobs", 1)
        assert (sample["seed"], sample["tokens"], sample["logprobs"]) == (seed, alone["tokens"], alone["logprobs"])


def test_an_interrupted_item_keeps_its_finished_samples(batch, tmp_path, monkeypatch):
    item, flags = {"id": 1, "prompt": "x", "n": 3, "logprobs": 2}, ("--spec-type", "none", "-np", 1, *NOISY)
    (whole,), step, steps = batch(item, flags=flags), ModelRunner.step, []
    (tmp_path / "out").unlink()

    def interrupted(runner, rows):
        steps.append(rows)
        if len(steps) == 13:
            raise KeyboardInterrupt
        return step(runner, rows)

    monkeypatch.setattr(ModelRunner, "step", interrupted)
    assert batch(item, flags=flags, code=130) == []
    (resumed,) = batch(item, flags=flags)
    assert [sample["stats"]["resumed_tokens"] for sample in resumed["samples"]] == [8, 4, 0]
    assert [sample["logprobs"] for sample in resumed["samples"]] == [sample["logprobs"] for sample in whole["samples"]]


def test_openai_lines_get_the_replies_of_run_in_openais_format(batch, result, small_path):
    settings = {"seed": 5, "temperature": 2, "stop": None, "user": "u"}
    chat, text = batch(
        openai("c", messages=USER, max_completion_tokens=5, n=2, logprobs=True, top_logprobs=2, **settings),
        openai("t", "/v1/completions", prompt="hi", logprobs=1, **settings),
    )
    line = "-m", small_path, "--backend", "cpu", "--ignore-eos", "-p", "hi", "--temp", 2
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("c", None, 200)
    body = chat["response"]["body"]
    for index, choice in enumerate(body["choices"]):
        alone = result(*line, "-n", 5, "-s", 5 + index, "--logprobs", 2)
        assert (choice["index"], choice["finish_reason"]) == (index, "length")
        assert choice["message"] == {"role": "assistant", "content": alone["text"]}
        entries = choice["logprobs"]["content"]
        assert [entry["logprob"] for entry in entries] == [entry["logprob"] for entry in alone["logprobs"]]
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == alone["raw_text"]
        assert {len(entry["top_logprobs"]) for entry in entries} == {2}
    prompt_tokens = len(alone["prompt_tokens"])
    assert (body["object"], body["model"], len(body["choices"])) == ("chat.completion", "m", 2)
    assert body["usage"] == {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 10,
        "total_tokens": prompt_tokens + 10,
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    (choice,), alone = text["response"]["body"]["choices"], result(*line, "-n", 8, "-s", 5, "-no-cnv", "--logprobs", 1)
    assert choice["text"] == alone["text"]
    assert choice["logprobs"]["token_logprobs"] == [entry["logprob"] for entry in alone["logprobs"]]


def test_openai_lines_can_call_tools_and_follow_a_schema(longdraft, tmp_path):
    pieces = ["<tool_call>", '{"name": "f", "arguments": {"x": "é"}}', "</tool_call>"]
    model = tiny.reciting(tmp_path / "m.gguf", pieces, "{{ tools }}" + tiny.TEMPLATE).path
    tools, schema = [{"type": "function", "function": {"name": "f"}}], {"schema": {"const": 7}}
    items = batch_file(
        tmp_path / "in",
        openai("call", messages=USER, tools=tools),
        openai("no call", messages=USER, tools=tools, tool_choice="none"),
        openai("schema", messages=USER, response_format={"type": "json_schema", "json_schema": schema}),
    )
    assert longdraft("batch", items, "-o", tmp_path / "out", "-m", model, "--temp", 0, "-n", 30)[0] == 0
    call, no_call, kept = (record["response"]["body"]["choices"][0] for record in records(tmp_path / "out"))
    assert (call["finish_reason"], call["message"]["content"]) == ("tool_calls", None)
    assert call["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"x": "é"}'}
    assert (no_call["finish_reason"], no_call["message"]["content"]) == ("stop", "".join(pieces))
    assert json.loads(kept["message"]["content"]) == 7


BAD_OPENAI = {
    "not valid JSON": "{",
    '"url" must be': openai("a", "/v1/embeddings", input="x"),
    'a "body" with "messages"': openai("b", prompt="x"),
    "A tool call is required, but there are no tools": openai("c", messages=USER, tool_choice="required"),
    '"echo": true is not supported': openai("d", "/v1/completions", prompt="x", echo=True),
    '"response_format" needs': openai("e", messages=USER, response_format={"type": "xml"}),
    '"n" must be from 1 to 128': openai("f", messages=USER, n=0),
    '"logprobs" must be from 0 to 100': openai("g", messages=USER, logprobs=True, top_logprobs=101),
    '"best_of": 5 is not supported': openai("i", messages=USER, best_of=5),
    '"top_logprobs" needs': openai("h", messages=USER, top_logprobs=2),
}


def test_openai_results_resume_and_their_errors_are_tried_again(batch):
    good = openai("good", messages=USER)
    first, *errors = batch(good, *BAD_OPENAI.values(), code=1)
    for line, (message, record) in enumerate(zip(BAD_OPENAI, errors, strict=True), 2):
        assert message in record["error"]["message"] and (record["response"], record["error"]["line"]) == (None, line)
    kept, mended = batch(good, openai("a", messages=USER))
    assert kept == first and (mended["custom_id"], mended["error"]) == ("a", None)


def test_an_openai_answer_that_filled_the_context_goes_on_in_a_longer_one(batch):
    item = openai("a", messages=USER, max_tokens=300, n=2)
    (cut,) = batch(item, flags=("-c", 256))
    assert batch(item, flags=("-c", 256)) == [cut] and cut["response"]["body"]["usage"]["completion_tokens"] < 600
    (longer,) = batch(item, flags=("-c", 512))
    assert longer["response"]["body"]["usage"]["completion_tokens"] == 600


def test_a_begun_item_starts_again_if_its_template_is_given_other_values(batch):
    flags = "--chat-template", "{{ reasoning_effort }}"
    item = functools.partial(openai, "a", messages=USER, max_tokens=300)
    batch(item(reasoning_effort="low"), flags=(*flags, "-c", 256))
    (again,) = batch(item(reasoning_effort="xhigh"), flags=(*flags, "-c", 512))
    assert again["response"]["body"]["usage"]["prompt_tokens"] == len("xhigh")


def test_stored_openai_results_of_format_1_are_kept_and_continued(batch, tmp_path):
    stored = (DATA / "batch-openai-1.jsonl").read_bytes()
    (tmp_path / "out").write_bytes(stored)
    assert [record["custom_id"] for record in batch(openai("a", messages=USER), openai("b", messages=USER))] == [
        "a",
        "b",
    ]
    assert (tmp_path / "out").read_bytes().startswith(stored)


def test_one_of_our_lines_may_still_carry_a_custom_id(batch):
    (record,) = batch({"id": 1, "custom_id": "c", "prompt": "x", "logprob": -1})
    assert (record["id"], len(record["tokens"])) == (1, 8)


ROWS = [
    {"id": "007", "prompt": 'Say "a, b"; then\né', "temperature": 0.5, "max_tokens": 3, "ignore_eos": True},
    {"id": "b", "prompt": "12"},
]
TABLES = {
    "commas": 'id,prompt,temperature,max_tokens,ignore_eos\n007,"Say ""a, b""; then\né",0.5,3,true\nb,12,,,\n',
    "spaced": 'id, prompt, temperature, max_tokens, ignore_eos\n007, "Say ""a, b""; then\né", 0.5, 3, yes\nb, 12\n',
    "semicolons": "\ufeffsep=;\r\nID;Prompt;Temperature;Max tokens;ignore_eos\r\n"
    '007;"Say ""a, b""; then\r\né";0,5;3,0;TRUE\r\n;;;;\r\nb;12\r\n',
    "tabs": "Prompt\t\t\n\n\tid\t prompt \ttemperature\tmax_tokens\tignore_eos\t\n"
    '0\t007\t"Say ""a, b""; then\né"\t.5\t3\t1\n1\tb\t12\t\t\t\t\t\n',
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_gives_the_fields_of_the_same_lines(form, tmp_path):
    (path := tmp_path / "table").write_bytes(TABLES[form].encode())
    with closing(Items(path)) as items:
        assert [(item.fields, item.fault) for item in items] == [(row, "") for row in ROWS]


def test_a_table_with_no_ids_numbers_its_rows_and_one_column_needs_no_quotes(batch, result, small_path):
    first, second = batch("prompt", "a, b; c", "", '"d\ne"')
    assert (first["id"], second["id"]) == (1, 2)
    for record, prompt in ((first, "a, b; c"), (second, "d\ne")):
        alone = result(
            "-m", small_path, "--backend", "cpu", "--ignore-eos", "-n", 8, "-s", record["seed"], "-p", prompt
        )
        assert (record["prompt_tokens"], record["tokens"]) == (alone["prompt_tokens"], alone["tokens"])


def test_a_row_that_could_be_misread_gets_an_error_record(batch):
    spilled, thousand, nameless = batch("id,prompt,max_tokens", "1,a, b,3", "2,x,1.000", ",y,3", code=1)
    assert "more cells than the header" in spilled["error"] and spilled["line"] == 2
    assert 'must be a whole number, but it is "1.000"' in thousand["error"] and 'no "id"' in nameless["error"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,question\n1,x", 'no "prompt" column'),
        ("prompt,Prompt\na,b", "two columns named 'prompt'"),
        ('id,prompt\n1,x\n2,"open\n3,y', "line 3 .* stray quote"),
        ("id,prompt\n1,x\n1,y", "Lines 2 and 3"),
        ("id,prompt\n", "is empty"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(tmp_path, text, message):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(BadInput, match=message):
        Items(path)


def test_a_dash_is_a_standard_stream(batch, small_path, tmp_path):
    def piped(text, *line):
        line = *line, "-m", small_path, "--backend", "cpu", "--ignore-eos", "-n", 8, "--no-recover"
        command = [sys.executable, "-m", "longdraft", *map(str, line)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, input=text, capture_output=True, text=True, cwd=folder, env=environment)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    (folder := tmp_path / "empty").mkdir()
    (expected,) = batch({"id": 1, "prompt": "x"})
    assert piped("prompt\nx\n", "batch", "-", "-o", "-", "-s", 1)["tokens"] == expected["tokens"]
    assert piped("x", "-f", "-", "-s", expected["seed"], "--json")["tokens"] == expected["tokens"]
    assert not list(folder.iterdir())
