"""The prefix cache on disk saves a second prefill, and never changes the text."""

import errno
import json
import os
import random
import signal

import pytest

from longdraft import LLM
from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.kv_cache import prefix_files
from tests.support import tiny
from tests.support.lines import NOISY, TEXT, batch_file, records
from tests.support.servers import Server, hybrid

DOCUMENT = TEXT * 4  # It has 1,612 tokens.
pytestmark = pytest.mark.usefixtures("disk_cache")


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def ask(result, small_path):
    """Returns the reply's tokens, how many of the prompt's were reused, and the notes."""

    def run(prompt, *flags):
        reply = result("-m", small_path, "--backend", "cpu", "-c", 4096, "-p", prompt, "-s", 1, "-n", 9, *NOISY, *flags)
        return reply["tokens"], reply["stats"]["reused_tokens"], reply["stderr"]

    return run


@pytest.mark.parametrize("drafts", [False, True])
def test_a_second_question_on_a_document_prefills_only_what_is_new(family, ask, drafts):
    flags = *family[0], *family[1] * drafts
    assert ask(f"{DOCUMENT} one?", *flags)[1] == 0
    for question, unread in (("one?", 0), ("and what about another?", 64)):
        tokens, reused, _ = ask(f"{DOCUMENT} {question}", *flags)
        assert reused >= len(DOCUMENT) - unread
        assert (tokens, 0) == ask(f"{DOCUMENT} {question}", *flags, "--no-disk-cache")[:2]


@pytest.mark.parametrize(
    ("architecture", "cache"),
    [("qwen3", "f16"), ("qwen3", "turbo4"), ("qwen35moe", "q8_0"), ("gemma4", "f16"), ("deepseek4", "f16")],
)
def test_any_walk_through_prompts_gives_the_text_of_a_fresh_run(architecture, cache, ask, tmp_path):
    flags = "-m", tiny.model(tmp_path, architecture, ("Q8_0",)).path, "-no-cnv", "-ctk", cache, "-ctv", cache
    rng, prompts, hits = random.Random(0), [DOCUMENT[:900]], 0
    for _ in range(10):
        base = rng.choice(prompts)
        kept = base[: len(base) - rng.choice([0, 0, 1, 16, 70, 300])]
        prompts.append(kept + "".join(rng.choices("0123456789", k=rng.choice([0, 1, 40, 256, 600]))))
        tokens, reused, _ = ask(prompts[-1], *flags, "-ub", rng.choice([64, 100, 512]))
        assert tokens == ask(prompts[-1], *flags, "--no-disk-cache")[0]
        hits += reused > 0
    assert hits >= 5


def test_run_batch_chat_the_api_and_the_server_share_it(ask, longdraft, small_path, tmp_path):
    common = "-m", small_path, "--backend", "cpu", "-c", 4096, "-n", 2
    with LLM(small_path, backend="cpu", context=4096) as llm:
        llm.generate(DOCUMENT, max_tokens=2)
    reused = [ask(DOCUMENT)[1], json.loads(longdraft("chat", *common, "-st", "--json", DOCUMENT)[1])["stats"]]
    longdraft("batch", batch_file(tmp_path / "in", {"id": 1, "prompt": DOCUMENT}), "-o", tmp_path / "out", *common)
    with Server(*common) as server:
        served = server.post("/v1/chat/completions", messages=[{"role": "user", "content": DOCUMENT}])
    (line,) = records(tmp_path / "out")
    counts = reused[0], reused[1]["reused_tokens"], line["stats"]["reused_tokens"], served["timings"]["cache_n"]
    assert set(counts) == {served["usage"]["prompt_tokens"] - 1}


def test_it_is_private_and_models_shows_and_prunes_it(ask, longdraft, disk_cache):
    ask(DOCUMENT)
    assert {path.stat().st_mode & 0o077 for path in (disk_cache, *disk_cache.rglob("*"))} == {0}
    sizes = {use["what"]: use["bytes"] for use in json.loads(longdraft("models", "--json")[1])["disk"]}
    assert sizes["cached prompts"] == sum(path.stat().st_size for path in files_in(disk_cache)) > 0
    assert prefix_files.remove_all_prefixes() == sizes["cached prompts"] and not any(disk_cache.iterdir())


def test_nothing_is_kept_of_a_short_prompt_or_where_the_user_wants_no_files(
    ask, longdraft, small_path, disk_cache, tmp_path
):
    ask("Hi")
    for flags in (["--no-disk-cache"], ["--no-history"], ["--disk-cache-limit", 0]):
        ask(DOCUMENT, *flags)
    lines = batch_file(tmp_path / "in", {"id": 1, "prompt": DOCUMENT})
    assert longdraft("batch", lines, "-o", "-", "-m", small_path, "--backend", "cpu", "-c", 4096, "-n", 2)[0] == 0
    private = [{"id": str(x), "prompt": DOCUMENT} | x for x in ({"cache_prompt": False}, {"cache_salt": "s"})]
    lines = batch_file(tmp_path / "in", *private), "-o", tmp_path / "out"
    assert longdraft("batch", *lines, "-m", small_path, "--backend", "cpu", "-c", 4096, "-n", 2)[0] == 0
    with LLM(small_path, backend="cpu", context=4096, disk_cache=False) as llm:
        llm.generate(DOCUMENT, max_tokens=2)
    assert not disk_cache.exists()


def test_nothing_is_written_if_prefill_beats_loading(ask, disk_cache, monkeypatch):
    monkeypatch.setattr(prefix_files, "_USUAL_RATE", 1000)
    ask(DOCUMENT)
    assert not disk_cache.exists()


def test_another_cache_type_or_an_edited_model_finds_nothing(ask, tmp_path):
    path = tiny.write_llama(tmp_path / "m.gguf")
    ask(DOCUMENT, "-m", path)
    assert ask(DOCUMENT, "-m", path, "-ctk", "bf16", "-ctv", "bf16")[1] == 0 < ask(DOCUMENT, "-m", path)[1]
    assert ask(DOCUMENT, "-m", path, "--rope-freq-base", 500)[1] == 0
    tiny.write_llama(path, seed=1)
    assert ask(DOCUMENT, "-m", path)[1] == 0


def flip_a_bit(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.choice([rng.randrange(200), rng.randrange(len(data))])] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda path, rng: os.truncate(path, rng.choice([0, 10, path.stat().st_size - 1])),
    "removed": lambda path, _: path.unlink(),
    "another file": lambda path, rng: path.write_bytes(rng.choice(files_in(path.parents[1])).read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_never_changes_the_text_and_is_written_again(ask, damage, disk_cache, tmp_path):
    flags, rng = ("-m", hybrid(tmp_path)), random.Random(damage)
    expected, _, _ = ask(DOCUMENT, *flags)
    for _ in range(5):
        DAMAGES[damage](rng.choice(files_in(disk_cache)), rng)
        assert ask(DOCUMENT, *flags)[0] == expected
        assert ask(DOCUMENT, *flags)[1] > len(DOCUMENT) - PAGE


@pytest.mark.parametrize("pattern", ["*.page", "*.snapshot", "*.*"])
def test_one_run_mends_the_empty_files_that_a_power_cut_leaves(ask, pattern, disk_cache, tmp_path):
    flags = "-m", hybrid(tmp_path)
    expected, _, _ = ask(DOCUMENT, *flags)
    for path in disk_cache.rglob(pattern):
        path.write_bytes(b"")
    assert ask(DOCUMENT, *flags)[:2] == (expected, 0) and ask(DOCUMENT, *flags)[1] > len(DOCUMENT)


def test_a_full_disk_costs_only_a_note(ask, disk_cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected = ask(DOCUMENT, "--no-disk-cache")[0]
    monkeypatch.setattr(prefix_files, "_checksum", full)  # It is called once the file is open.
    tokens, _, notes = ask(DOCUMENT)
    assert tokens == expected and notes.count("No space left") == 1 and not files_in(disk_cache)


def test_the_limit_holds_and_the_least_recently_used_prompt_goes_first(ask, disk_cache, monkeypatch):
    """Each prompt has seven files, and the limit has room for sixteen."""
    monkeypatch.setattr(prefix_files, "_SMALLEST_CHARGE", 64 << 20)

    def reused(name):
        count = ask(f"{name}{DOCUMENT}", "--disk-cache-limit", 1)[1]
        assert len(files_in(disk_cache)) <= 16
        return count > len(DOCUMENT)

    monkeypatch.setattr(prefix_files.writer, "_room", 0)
    assert list(map(reused, "abacab")) == [False, False, True, False, True, False]


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_restarted_server_reuses_prompts_and_keeps_keys_and_salts_apart(kind, small_path, tmp_path, disk_cache):
    slow_disk = tmp_path / "sitecustomize.py"
    slow_disk.write_text(
        "import os, time\nreplace = os.replace\n"
        "os.replace = lambda *paths: (time.sleep(0.1 * ('prefixes' in str(paths))), replace(*paths))\n"
    )
    flags = "-m", hybrid(tmp_path) if kind == "hybrid" else small_path, "-c", 4096, "--api-key", "one,two"

    def complete(key, **fields):
        body = {"prompt": DOCUMENT, "n_predict": 9, "seed": 1, "temperature": 4, "return_tokens": True} | fields
        reply = server.http.post("/completion", json=body, headers={"x-api-key": key}).json()
        return reply["tokens"], reply["timings"]["cache_n"]

    with Server(*flags, before=f"import os; os.environ['PYTHONPATH'] = {str(tmp_path)!r}") as server:
        expected, _ = complete("one", cache_prompt=False)
        assert not disk_cache.exists()
        complete("one")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    with Server(*flags) as server:
        others = complete("two"), complete("one", cache_salt="s"), complete("one", cache_prompt=False)
        assert others == ((expected, 0),) * 3 and complete("one") == (expected, len(DOCUMENT) - 1)
