"""`-hf`, through the hub's own library, against a small server on this machine."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import gguf
import pytest
from huggingface_hub import constants

from longdraft.gguf_loader.conversion import convert
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub import checkpoints, download, download_record, hub, hub_names, repository
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.config.options import DraftOptions, Frontend, LoadOptions, ModelSource
from longdraft.runtime.config.prepare import PreparedModel
from tests.support import fp8_models, sidecars, tiny

REPO = "maker/model"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        server.requests.append(self.path)
        server.authorization = self.headers["Authorization"]
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        if self.path.startswith(f"/api/models/{REPO}/revision/"):
            revision = self.path.rpartition("/")[2]
        commit = server.tags.get(revision, revision if revision in server.older else server.commit)
        files = server.older.get(commit, server.files)
        status, body = 200, files.get(name)
        if self.path.partition("/revision/")[0] == f"/api/models/{REPO}":
            body = json.dumps({"id": REPO, "sha": commit, "siblings": [{"rfilename": x} for x in files]}).encode()
        if body is None or (name in server.refused and self.command == "GET"):
            status, body = 404, b"Not found"
        if server.busy:
            server.busy -= 1
            status, body = 429, b"Too many requests"
        etag = hashlib.sha256(body if isinstance(body, bytes) else name.encode()).hexdigest()
        if name and self.command == "GET" and server.faults:
            status, body = {"busy": (503, b"Busy"), "wrong bytes": (200, body[::-1])}[server.faults.pop()]
        if status == 200 and self.headers["Range"] and server.takes_ranges:
            first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
            status, body = 206, body[int(first) : int(last) + 1 if last else None]
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", etag)
        self.send_header("Retry-After", "0")
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if "/resolve/" in self.path:
            self.server.sent.append(len(body))
            self.server.on_download()
        with contextlib.suppress(ConnectionError):  # a client that wanted only the header
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.refused, server.requests = {}, set(), []
        server.busy, server.takes_ranges, server.sent = 0, True, []
        server.faults = []  # for the next requests of a file's bytes
        server.commit, server.on_download = "a" * 40, lambda: None
        server.older, server.tags = {}, {}  # the files of other commits, and those commits' names
        monkeypatch.setenv("MODEL_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "hub"))
        for module in (hub, repository, checkpoints, download_record):  # compiled kernels stay in the shared cache
            monkeypatch.setattr(module, "private_folder", lambda name: tmp_path / "cache" / name)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


SHARDS = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
SIDECARS = ["mmproj-F16.gguf", "m.mmproj-Q8_0.gguf", "dspark-m-Q4_K_M.gguf", "MTP/mtp-m-Q8_0.gguf", "imatrix_m.gguf"]
GGUFS = [*SIDECARS, *SHARDS, "m-BF16.gguf", "m-q4_k_m.gguf", "m-Q4_K.gguf", "m-UD-IQ2_XXS.gguf", "README.md"]


def serve(server, names):
    server.files = {name: name.encode() for name in names}


def fetched(server):
    return sorted({path.split("/", 5)[5] for path in server.requests if "/resolve/" in path})


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("", ["m-q4_k_m.gguf"]),
        (":q8_0", SHARDS),
        (":Q4_K", ["m-Q4_K.gguf"]),
        (":bf16", ["m-BF16.gguf"]),
        (":IQ2_XXS", ["m-UD-IQ2_XXS.gguf"]),
        (":UD-IQ2_XXS", ["m-UD-IQ2_XXS.gguf"]),
    ],
)
def test_all_shards_of_the_quantization_are_fetched_once_and_nothing_else(server, quant, files):
    serve(server, GGUFS)
    path = hub.fetch_model(REPO + quant)
    assert (path.read_text(), fetched(server)) == (files[0], files)
    server.requests.clear()
    assert (hub.fetch_model(REPO + quant), server.requests) == (path, [])


def test_an_exact_file_a_token_and_offline_mode(server):
    serve(server, GGUFS)
    with pytest.raises(BadInput, match="--offline"):
        hub.fetch_model(REPO, SHARDS[1], offline=True)
    assert not server.requests
    path = hub.fetch_model(REPO, SHARDS[1], token="secret")
    assert (fetched(server), server.authorization) == (SHARDS, "Bearer secret")
    assert hub.fetch_model(REPO, SHARDS[0], offline=True) == path


def test_a_missing_quantization_lists_those_that_exist(server):
    serve(server, GGUFS)
    with pytest.raises(BadInput, match="no F16 file. It has: BF16, Q4_K, Q4_K_M, Q8_0, UD-IQ2_XXS."):
        hub.fetch_model(f"{REPO}:F16")


def test_a_cached_model_loads_when_the_hub_is_out_of_reach(server):
    serve(server, SHARDS)
    path = hub.fetch_model(REPO)
    server.shutdown()
    server.server_close()
    assert hub.fetch_model(REPO) == path
    with pytest.raises(BadInput, match="Cannot get maker/model:Q4_0"):
        hub.fetch_model(f"{REPO}:Q4_0")


def test_an_unfinished_download_never_counts_as_cached(server):
    serve(server, SHARDS)
    server.refused = {SHARDS[1]}
    for _ in range(2):
        with pytest.raises(BadInput, match="Cannot get"):
            hub.fetch_model(f"{REPO}:Q8_0")
    server.refused = set()
    assert sorted(path.read_text() for path in hub.fetch_model(f"{REPO}:Q8_0").parent.iterdir()) == SHARDS


@pytest.mark.parametrize(
    ("quant", "tags", "chosen"),
    [
        ("", "BF16 Q4_0 Q8_0", "Q8_0"),
        ("", "BF16 IQ1_S Q5_K_M", "Q5_K_M"),
        ("", "BF16 IQ1_S", "BF16"),
        ("", "Q4_K_M-imat Q8_0", "Q4_K_M-imat"),
        (":FP16", "BF16 fp16", "fp16"),
        (":FP16", "BF16 F16", "F16"),
        (":F16", "BF16 fp16", "fp16"),
        (":Q4_K_M-XL", "Q4_K_M Q4_K_M-XL", "Q4_K_M-XL"),
        (":Q4_K_M", "Q4_K_M Q4_K_M-XL", "Q4_K_M"),
        (":BF16", "BF16-Q4_0 bf16-full", "bf16-full"),
        (":APEX-Mini", "APEX-Mini Q8_0", "APEX-Mini"),
    ],
)
def test_a_type_is_chosen_by_its_name_and_then_needs_no_hub(server, quant, tags, chosen):
    serve(server, [f"m-{tag}.gguf" for tag in tags.split()])
    assert hub.fetch_model(REPO + quant).name == f"m-{chosen}.gguf"
    server.requests.clear()
    assert (hub.fetch_model(REPO + quant).name, server.requests) == (f"m-{chosen}.gguf", [])


def test_a_busy_hub_is_asked_again_and_a_cached_stand_in_is_noted(server):
    serve(server, ["m-Q4_K_M.gguf", "m-Q4_K_M-XL.gguf"])
    hub.fetch_model(f"{REPO}:Q4_K_M-XL")
    server.busy, notes = 6, []
    with pytest.raises(BadInput, match="429.*\n.*busy"):
        hub.fetch_model(f"{REPO}:Q8_0")
    assert hub.fetch_model(REPO, note=notes.append).name == "m-Q4_K_M-XL.gguf"
    assert "uses the cached m-Q4_K_M-XL.gguf" in notes[0] and "429" in notes.pop()
    server.busy = 1
    assert (hub.fetch_model(REPO, note=notes.append).name, notes) == ("m-Q4_K_M.gguf", [])


@pytest.fixture
def partial(server, monkeypatch, tmp_path):
    """What a download of 1,024 bytes leaves when it is interrupted after 768."""
    server.files, get = {"m.gguf": bytes(range(256)) * 4}, download.http_get

    def interrupted(url, file, **options):
        def write(chunk):
            if file.tell() == 768:
                raise KeyboardInterrupt
            file.write(chunk)

        get(url, SimpleNamespace(write=write), **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 256)
        patch.setattr(download, "http_get", interrupted)
        hub.fetch_model(REPO)
    server.sent.clear()
    (path,) = tmp_path.rglob("*.incomplete")
    return path


@pytest.mark.parametrize(
    ("event", "sent"),
    [
        ("nothing", [256]),
        ("the library left an orphan", [256]),
        ("its bytes are damaged", [256, 1024]),
        ("the hub ignores ranges", [1024]),
        ("the hub has a new revision", [999]),
    ],
)
def test_an_interrupted_download_goes_on_and_leaves_no_orphan(server, partial, event, sent):
    if "orphan" in event:
        partial.with_name(partial.name.partition(".")[0] + ".1a2b3c4d.incomplete").touch()
    if "damaged" in event:
        partial.write_bytes(bytes(768))
    if "revision" in event:
        server.files["m.gguf"] = b"x" * 999
    server.takes_ranges = "ranges" not in event
    path = hub.fetch_model(REPO)
    assert (path.read_bytes(), server.sent) == (server.files["m.gguf"], sent)
    assert list(partial.parent.iterdir()) == [path.resolve()]


@pytest.mark.parametrize(
    ("spec", "message"),
    [("maker/absent", "Cannot get maker/absent: .*404"), ("model", "not a repository"), (REPO, "neither")],
)
def test_a_wrong_repository_is_named(server, spec, message):
    serve(server, ["README.md"])
    with pytest.raises(BadInput, match=message):
        hub.fetch_model(spec)


@pytest.fixture
def checkpoint(server, tmp_path):
    tiny.write_checkpoint(tmp_path / "source")
    server.files = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()} | {"onnx/a.json": b"{}"}
    return server


@pytest.mark.parametrize(("quant", "type_name"), [("", "Q8_0"), (":q4_0", "Q4_0"), (":F16", "F16")])
def test_a_checkpoint_is_converted_once(checkpoint, quant, type_name):
    file = ModelFile.open(hub.fetch_model(REPO + quant))
    assert {tensor.type for tensor in file.tensors.values()} == {type_name, "F32"}
    assert (file.metadata["tokenizer.ggml.pre"], file.metadata["tokenizer.chat_template"]) == ("smollm", tiny.TEMPLATE)
    assert "onnx/a.json" not in fetched(checkpoint)
    checkpoint.requests.clear()
    assert (hub.fetch_model(REPO + quant), checkpoint.requests) == (file.path, [])


def test_an_interrupted_conversion_leaves_nothing(checkpoint, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gguf, "quantize", interrupt)
        hub.fetch_model(REPO)
    assert not [path for path in (tmp_path / "cache").rglob("*.gguf*") if path.stat().st_size]
    assert len(ModelFile.open(hub.fetch_model(REPO)).tensors) == 21


def test_what_cannot_be_converted_is_refused_before_its_weights_are_fetched(checkpoint):
    with pytest.raises(BadInput, match="converted to: Q8_0, Q4_0, F16"):
        hub.fetch_model(f"{REPO}:Q4_K_M")
    checkpoint.files["config.json"] = b'{"model_type": "gpt2"}'
    with pytest.raises(BadInput, match="model_type = 'gpt2'"):
        hub.fetch_model(REPO)
    assert not [name for name in fetched(checkpoint) if name.endswith(".safetensors")]


def test_the_tokenizer_is_there_to_be_checked_before_any_weights_are(checkpoint, monkeypatch):
    def refuse(folder):
        raise BadInput(" ".join(sorted(path.name for path in folder.iterdir())))

    monkeypatch.setattr(convert, "read_config", refuse)
    with pytest.raises(BadInput, match="config.json .*tokenizer.json tokenizer_config.json"):
        hub.fetch_model(REPO)
    assert not [name for name in fetched(checkpoint) if name.endswith(".safetensors")]


@pytest.fixture
def fp8_checkpoint(server, tmp_path):
    fp8_models.write_hybrid_checkpoint(tmp_path / "source")
    server.files = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    return server


def test_an_fp8_checkpoint_is_fetched_by_its_index_and_converted_with_a_note(fp8_checkpoint, longdraft, tmp_path):
    fp8_checkpoint.files["consolidated.safetensors"] = b"not in the index"
    notes = []
    file = ModelFile.open(hub.fetch_model(REPO, note=notes.append))
    assert file.tensors["blk.3.ffn_up_exps.weight"].type == "Q8_0"
    assert len(notes) == 1 and "not exact" in notes[0]
    assert "mtp.safetensors" in fetched(fp8_checkpoint) and "consolidated.safetensors" not in fetched(fp8_checkpoint)
    code, out, err = longdraft("-m", tmp_path / "source", "-p", "hi", "-n", 2, "--backend", "reference", "--json")
    assert code == 0 and json.loads(out)["tokens"] and notes[0] in err


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("mlp.experts.2.up_proj.weight_scale_inv", "no scale for layers.0.mlp.experts.2.up_proj.weight,"),
        ("linear_attn.out_proj.weight", "out_proj.weight_scale_inv, but no weight"),
    ],
)
def test_a_missing_or_unused_fp8_scale_is_refused_from_the_index(fp8_checkpoint, lost, message):
    index = json.loads(fp8_checkpoint.files["model.safetensors.index.json"])
    del index["weight_map"][f"model.language_model.layers.0.{lost}"]
    fp8_checkpoint.files["model.safetensors.index.json"] = json.dumps(index).encode()
    with pytest.raises(BadInput, match=message):
        hub.fetch_model(REPO)
    assert not [name for name in fetched(fp8_checkpoint) if name.endswith(".safetensors")]


def test_a_local_checkpoint_is_converted_again_only_when_it_changes(checkpoint, longdraft, tmp_path):
    folder = tmp_path / "source"

    def inspected():
        code, out, err = longdraft("inspect", "-m", folder, "--backend", "cpu", "--json")
        assert code == 0, err
        return json.loads(out), "is converted" in err

    facts, converts = inspected()
    assert converts and "Q8_0" in facts["types"] and facts["path"].startswith(str(tmp_path / "cache"))
    assert (inspected()[0]["path"], inspected()[1]) == (facts["path"], False)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    facts, converts = inspected()
    assert converts and facts["template"] == "{{ messages[0].content }}"
    code, out, _ = longdraft("-m", folder, "-p", "hi", "-n", 2, "--ignore-eos", "--backend", "reference", "--json")
    assert code == 0 and len(json.loads(out)["tokens"]) == 2
    (folder / "config.json").write_text("{")
    assert "damaged" in longdraft("inspect", "-m", folder)[2]
    assert "folder with no checkpoint" in longdraft("inspect", "-m", tmp_path)[2]


def test_a_checkpoint_with_an_unknown_tokenizer_is_refused(tmp_path):
    tiny.write_checkpoint(tmp_path)
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"pre_tokenizer": {"type": "Whitespace"}}))
    with pytest.raises(BadInput, match="unknown rule"):
        convert.convert(tmp_path, tmp_path / "out.gguf", "F16")


@pytest.mark.parametrize(
    ("spec", "kind", "name"),
    [(":BF16", "dspark", "dspark-m-Q8_0.gguf"), (":Q4_K_M", "dspark", SIDECARS[2]), ("", "mtp", SIDECARS[3])],
)
def test_a_sidecar_is_chosen_by_its_kind_and_type_and_then_needs_no_hub(server, spec, kind, name):
    serve(server, [*GGUFS, "dspark-m-Q8_0.gguf", "dflash2-m-Q8_0.gguf"])
    assert hub.fetch_sidecar(REPO + spec, kind).read_text() == name and fetched(server) == [name]
    assert hub.fetch_sidecar(REPO + spec, kind, offline=True).read_text() == name
    assert hub.fetch_sidecar(REPO, "dflash") is None
    with pytest.raises(BadInput, match="Cannot get the dflash sidecar of maker/model.*--offline"):
        hub.fetch_sidecar(REPO, "dflash", offline=True)


def test_spec_type_fetches_the_sidecar_beside_the_model(server, longdraft, tmp_path):
    head = sidecars.write_block_drafter(tmp_path / "d.gguf", tiny.sizes_of("qwen3"), [1], rank=16)
    server.files = {"m.gguf": tiny.model(tmp_path, "qwen3").path.read_bytes(), "dspark-m.gguf": head.path.read_bytes()}
    line = "-hf", REPO, "-p", "hi", "-n", 9, "--ignore-eos", "--backend", "cpu", "--json", "--spec-type"
    assert json.loads(longdraft(*line, "draft-dspark")[1])["stats"]["drafted"] > 0
    code, _, err = longdraft(*line, "draft-dflash")
    assert code == 2 and "needs a sidecar, and maker/model has none" in err


@pytest.fixture
def drafter_of(server, tmp_path):
    """The hub holds a model and its sidecar. Returns the kind of drafter that is chosen, and the notes."""
    head = sidecars.write_block_drafter(tmp_path / "d.gguf", tiny.sizes_of("qwen3"), [1], rank=16)
    server.model = tiny.model(tmp_path, "qwen3").path
    server.files = {"m.gguf": server.model.read_bytes(), "dspark-m.gguf": head.path.read_bytes()}

    def choose(source, **draft):
        notes = []
        prepared = PreparedModel(LoadOptions(source, DraftOptions(**draft)), Frontend(notes.append, str))
        return prepared.drafts.kind, " ".join(notes)

    return choose


def test_a_draft_repository_gives_its_sidecar_with_no_spec_type(server, drafter_of):
    assert drafter_of(ModelSource(server.model), repo=REPO) == ("draft-dspark", "")
    assert fetched(server) == ["dspark-m.gguf"]
    assert drafter_of(ModelSource(server.model), repo=REPO, kinds=("draft-simple",)) == ("draft-simple", "")


def test_a_draft_repository_whose_sidecar_does_not_fit_gives_its_model(server, drafter_of):
    model = server.files.pop("m.gguf")
    server.files["dspark-m.gguf"] = b"{}"
    with pytest.raises(BadInput, match="dspark-m.gguf is not a GGUF"):
        drafter_of(ModelSource(server.model), repo=REPO)
    server.files["m.gguf"] = model
    hub.fetch_model(REPO)
    kind, notes = drafter_of(ModelSource(server.model), repo=REPO)
    assert kind == "draft-simple" and "its sidecar cannot" in notes


@pytest.mark.parametrize("exact_file", [None, "m.gguf"])
def test_auto_uses_the_sidecar_beside_the_model_and_then_needs_no_hub(server, drafter_of, exact_file):
    source = ModelSource(repo=REPO, repo_file=exact_file)
    assert drafter_of(source, kinds=()) == (None, "") and fetched(server) == ["m.gguf"]
    assert drafter_of(ModelSource(repo=REPO, offline=True)) == (None, "")
    server.refused = {"dspark-m.gguf"}
    kind, notes = drafter_of(source)
    assert kind is None and "the sidecar of maker/model is not used" in notes
    server.refused = set()
    assert drafter_of(source) == ("draft-dspark", "")
    server.requests.clear()
    assert (drafter_of(source), server.requests) == (("draft-dspark", ""), [])


def test_auto_does_not_ask_the_hub_again_for_a_sidecar_that_it_lacks(server, drafter_of):
    del server.files["dspark-m.gguf"]
    drafter_of(ModelSource(repo=REPO))
    server.requests.clear()
    assert (drafter_of(ModelSource(repo=REPO)), server.requests) == ((None, ""), [])


@pytest.mark.parametrize("head", ["m-mtp-Q8_0.gguf", "MTP/m-Q8_0-MTP.gguf"])
def test_a_name_with_mtp_inside_is_a_sidecar_only_beside_a_plain_model(head):
    files = ["m-Q4_0.gguf", head]
    assert (hub_names.main_models(files), hub_names.choose_sidecar(files, ["mtp"], "")) == (files[:1], head)
    assert (hub_names.main_models([head]), hub_names.choose_sidecar([head], ["mtp"], "")) == ([head], None)


@pytest.mark.parametrize("faults", [["busy", "busy"], ["wrong bytes"]])
def test_a_file_is_fetched_again_after_a_503_or_wrong_bytes(server, faults):
    serve(server, ["m-Q4_K_M.gguf"])
    server.faults = list(faults)
    assert hub.fetch_model(REPO).read_text() == "m-Q4_K_M.gguf" and not server.faults


def test_a_file_that_keeps_coming_with_wrong_bytes_is_never_cached(server):
    serve(server, ["m-Q4_K_M.gguf"])
    server.faults = ["wrong bytes"] * 2
    with pytest.raises(BadInput, match="SHA-256"):
        hub.fetch_model(REPO)
    assert hub.fetch_model(REPO).read_text() == "m-Q4_K_M.gguf"
