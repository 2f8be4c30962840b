"""`longdraft batch`. Killing it is tested with `resume`."""

import json
import os
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.lines import NOISY, TEXT, batch_file, records
from tests.support.paths import DATA


@pytest.fixture
def batch(longdraft, small_path, tmp_path):
    def run(*flags):
        line = "batch", tmp_path / "in", "-o", tmp_path / "out", "-m", small_path, "--backend", "cpu", "-n", 8
        code, out, err = longdraft(*line, "--ignore-eos", *flags)
        assert out == ""
        return code, err

    return run


def test_a_result_is_what_run_gives_with_the_lines_own_settings(batch, result, small_path, tmp_path):
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "b"}]
    own = {
        "seed": 4,
        "n_predict": 30,
        "temperature": 2,
        "top_k": 9.0,
        "topic": "x",
        "logit_bias": {"50": 2.5},
        "stop": r"\n",
    }
    batch_file(tmp_path / "in", {"id": "a", "prompt": "a", "top_p": None}, {"id": 1, "messages": messages} | own)
    code, err = batch("-sys", "shared")
    assert code == 0 and "the field 'topic' has no effect" in err
    first, second = records(tmp_path / "out")
    flags = "-s", 4, "-n", 30, "--temp", 2, "--top-k", 9, "-l", "50+2.5"
    lines = ["-sys", "shared", "-p", "a", "-s", first["seed"], "-n", 8], ["-sys", "s", "-p", "b", *flags]
    for record, line in zip((first, second), lines, strict=True):
        alone = result("-m", small_path, "--backend", "cpu", "--ignore-eos", *line)
        assert record.keys() == alone.keys() - {"stderr"} | {"id", "batch"}
        assert all(record[key] == alone[key] for key in ("tokens", "prompt_tokens", "text", "stop_reason"))


def test_shared_prefixes_are_reused_and_change_nothing(family, longdraft, tmp_path):
    items, outputs = [{"id": i, "prompt": f"{TEXT}{i}{'?' * 50}"} for i in range(3)], []
    for name, order in (("forwards", items), ("backwards", items[::-1])):
        line = batch_file(tmp_path / "in", *order), "-o", tmp_path / name, "-no-cnv", "-s", 1, "-n", 20, *NOISY
        assert longdraft("batch", *line, *family[0], *family[1])[0] == 0
        outputs.append(records(tmp_path / name))
        assert [record["stats"]["reused_tokens"] for record in outputs[-1]] == [0, len(TEXT), len(TEXT)]
    assert [record["tokens"] for record in outputs[0]] == [record["tokens"] for record in outputs[1][::-1]]


BAD = {
    "not valid JSON": "{",
    'with an "id"': {"prompt": "x"},
    'either a "prompt"': {"id": 1},
    "'temprature' is not known": {"id": 2, "prompt": "x", "temprature": 0},
    '"top_k" must be a whole number': {"id": 3, "prompt": "x", "top_k": True},
    '"top_p" must be from 0 to 1': {"id": 4, "prompt": "x", "top_p": 7},
    '"seed" must be from 0': {"id": 5, "prompt": "x", "seed": 2**40},
    "leaves no room": {"id": 6, "prompt": "x" * 2000},
    "message 1 cannot be used": {"id": 7, "messages": [{}]},
    "write an id below 267": {"id": 8, "prompt": "x", "logit_bias": {"999": 1}},
}


def test_bad_lines_get_error_records_and_are_retried_while_the_rest_is_skipped(batch, tmp_path):
    out, good = tmp_path / "out", [{"id": "good", "prompt": "x"}, {"id": "last", "prompt": "y"}]
    batch_file(tmp_path / "in", good[0], *BAD.values(), good[1])
    assert batch()[0] == 1
    first, *errors, last = records(out)
    for number, (message, record) in enumerate(zip(BAD, errors, strict=True), 2):
        assert message in record["error"] and record["line"] == number
    out.write_bytes(out.read_bytes()[:-30])
    batch_file(tmp_path / "in", *good, {"id": 4, "prompt": "mended"})
    code, err = batch("--temp", 0.8)
    assert (code, [record["id"] for record in records(out)]) == (0, ["good", "last", 4])
    assert records(out)[0] == first and records(out)[1]["tokens"] == last["tokens"]
    assert "2 answered | 1 done before" in err and "1 finished item had other settings" in err


def test_what_would_mix_two_batches_or_lose_a_file_is_refused(batch, tmp_path):
    items, out = [{"id": 1, "prompt": "x"}, {"id": "1", "prompt": "y"}], tmp_path / "out"
    batch_file(tmp_path / "in", *items)
    assert batch("-s", 1)[0] == 0
    before = out.read_bytes()
    (tmp_path / "notes").write_text("my notes")
    for lines, flags, message in [
        ([*items, items[0]], [], "Lines 1 and 3"),
        ([items[0] | {"prompt": "z"}], [], "The prompt of id 1 has changed"),
        (items, ["-sys", "new"], "has changed"),
        (items, ["-m", tiny.write_llama(tmp_path / "other.gguf", seed=1)], "another model"),
        (items, ["-s", 2], "another seed"),
        (items, ["-o", tmp_path / "in"], "not a batch result"),
        (items, ["-o", tmp_path / "notes"], "not a batch result"),
        (items, ["-p", "hi"], "takes its prompts from"),
        ([], [], "is empty"),
        ([items], [], "holds a JSON array"),
    ]:
        batch_file(tmp_path / "in", *lines)
        code, err = batch(*flags)
        assert code == 2 and message in err and out.read_bytes() == before
    assert (tmp_path / "notes").read_text() == "my notes"


def test_a_file_from_windows_gives_the_results_of_a_clean_one(batch, tmp_path):
    lines = [json.dumps({"id": i, "prompt": "é\u2028x"}, ensure_ascii=False) for i in range(2)]
    results = []
    for text in ("\n".join(lines) + "\n", "\ufeff" + "\r\n \r\n".join(lines)):
        (tmp_path / "in").write_bytes(text.encode())
        assert batch("-s", 1, "-o", out := tmp_path / f"out{len(results)}")[0] == 0
        results.append([record["tokens"] for record in records(out)])
    assert results[0] == results[1] and results[0][0] != results[0][1]
    (tmp_path / "in").write_text(lines[0], "utf-16")
    assert "save it as UTF-8" in batch()[1]


def test_stored_results_of_format_1_are_kept_and_continued(batch, tmp_path):
    (out := tmp_path / "out").write_bytes(stored := (DATA / "batch-1.jsonl").read_bytes())
    batch_file(tmp_path / "in", {"id": "a", "prompt": "hi"}, {"id": "b", "prompt": "hi"})
    assert batch()[0] == 0 and out.read_bytes().startswith(stored)
    assert [(record["id"], record["seed"]) for record in records(out)] == [("a", 1982637881), ("b", 224468321)]


def test_an_answer_that_filled_the_context_goes_on_in_a_longer_one(batch, tmp_path):
    batch_file(tmp_path / "in", {"id": 1, "prompt": "x"}, {"id": 2, "prompt": "x", "n_predict": 3})
    assert "1 answer was cut off: the context is full; raise -c" in batch("-c", 256, "-n", 400)[1]
    (out := tmp_path / "out").chmod(0o600)
    cut = records(out)[0]
    assert "2 done before" in batch("-c", 256, "-n", 400)[1] and batch("-c", 512, "-n", 300)[0] == 0
    _, longer = records(out)
    assert (longer["tokens"][:238], longer["stats"]["resumed_tokens"], len(longer["tokens"])) == (
        cut["tokens"],
        238,
        300,
    )
    assert out.stat().st_mode & 0o777 == 0o600 and sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.parametrize("removed", [0, 1])
def test_a_stop_between_a_result_and_the_removal_of_its_files_leaves_nothing(batch, tmp_path, monkeypatch, removed):
    unlink, calls = Path.unlink, iter(range(9))

    def doomed(path, **options):
        if path.name.startswith("item-") and next(calls) == removed:
            raise KeyboardInterrupt
        unlink(path, **options)

    batch_file(tmp_path / "in", {"id": 1, "prompt": TEXT[:99]})
    with monkeypatch.context() as patch:
        patch.setattr("longdraft.runtime.worker.job_state.STATE_SECONDS", 0)
        patch.setattr(Path, "unlink", doomed)
        assert batch("--spec-type", "none")[0] == 130
    first = records(tmp_path / "out")
    assert len(first) == 1 and list(tmp_path.glob("out.runs/*.run"))
    assert batch("--spec-type", "none")[0] == 0
    assert records(tmp_path / "out") == first and not (tmp_path / "out.runs").exists()


def test_a_batch_syncs_by_the_clock_and_keeps_a_run_file_until_its_result_is_on_the_disk(
    longdraft, small_path, tmp_path, monkeypatch
):
    items = batch_file(tmp_path / "in", *({"id": n, "prompt": "x"} for n in range(40)))
    synced, fsync = [], os.fsync

    def watched(descriptor):
        synced.append((len(records(tmp_path / "out")), len(list(tmp_path.glob("out.runs/*.run")))))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    assert longdraft("batch", items, "-o", tmp_path / "out", "-m", small_path, "--backend", "cpu", "-n", 2)[0] == 0
    assert synced == [(40, 40)] and not (tmp_path / "out.runs").exists()


@pytest.mark.parametrize(
    ("change", "keeps_tokens"),
    [(["-ub", 7], True), (["--kv-cache-dtype", "fp8"], False), (["-ctk", "q8_0"], False), (["--temp", 3], False)],
)
def test_a_begun_item_keeps_its_tokens_only_if_the_text_is_the_same(batch, tmp_path, change, keeps_tokens):
    model = "-m", tiny.model(tmp_path, "qwen3", ("Q8_0",)).path
    batch_file(tmp_path / "in", {"id": 1, "prompt": "x"})
    assert batch(*model, "-c", 256, "-n", 300)[0] == 0
    assert batch(*model, "-c", 512, "-n", 300, *change)[0] == 0
    assert bool(records(tmp_path / "out")[0]["stats"]["resumed_tokens"]) == keeps_tokens


@pytest.mark.parametrize(
    ("flag", "before", "after"),
    [
        ("-jf", '{"const": "yes"}', '{"const": 7}'),
        ("--grammar-file", 'root ::= "yes"', 'root ::= "7"'),
        ("--chat-template-file", "{{ messages[0].content }}", "{{ messages[0].content }}:"),
    ],
)
def test_a_batch_that_goes_on_sees_that_a_file_of_its_flags_was_edited(batch, tmp_path, flag, before, after):
    batch_file(tmp_path / "in", {"id": 1, "prompt": "x", "ignore_eos": False})
    for text, is_noted in (before, False), (before, False), (after, True):
        (tmp_path / "file").write_text(text)
        code, err = batch(flag, tmp_path / "file")
        assert code == 0 and ("1 finished item had other settings" in err) == is_noted, err
