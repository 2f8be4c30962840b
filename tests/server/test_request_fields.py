"""The fields of other servers are obeyed, refused by name, or listed in the notes."""

import json

import pytest

from tests.support import tiny
from tests.support.servers import TEMPLATE, Server

REPLY = "One ", "two ", "three.", "</think>", "\n\nAn", " answer", " ends."
USER = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"
BODIES = {CHAT: {"messages": USER}, "/v1/responses": {"input": USER}, "/v1/messages": {"messages": USER}}
END = tiny.TOKENS.index("<|im_end|>")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny.reciting(tmp_path_factory.mktemp("fields") / "m.gguf", REPLY, TEMPLATE)
    with Server("-m", model.path, "-c", 512, "--temp", 0, "-n", 60) as started:
        yield started


def reply(server, path=CHAT, **fields):
    return server.post(path, **BODIES[path] | {"return_token_ids": True} | fields)


def ids(server, path=CHAT, **fields):
    whole = reply(server, path, **fields)
    return whole.get("choices", [whole])[0]["token_ids"]


@pytest.mark.parametrize("path", BODIES)
def test_every_spelling_of_the_thinking_budget_is_obeyed(server, path):
    expected = ids(server, path, reasoning_budget=1)
    assert expected != ids(server, path)
    for name in ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget", "thinking_budget"):
        assert ids(server, path, **{name: 1}) == expected, name


@pytest.mark.parametrize("path", BODIES)
def test_stop_token_ids_end_a_reply_and_min_tokens_holds_every_end_back(server, path):
    whole = ids(server, path)
    assert whole[-1] == END and len(whole) == len(REPLY) + 1
    assert ids(server, path, stop_token_ids=[whole[5]]) == whole[:6]
    assert ids(server, path, min_tokens=len(REPLY)) == whole
    longer = ids(server, path, min_tokens=len(REPLY) + 1)
    assert longer[: len(REPLY)] == whole[:-1] and END not in longer[: len(REPLY) + 1]
    assert ids(server, path, stop_token_ids=[whole[5]], min_tokens=6)[5] != whole[5]


def test_min_tokens_holds_back_a_stop_string_but_not_the_end_of_a_grammar(server):
    def answer(**fields):
        return reply(server, **fields)["choices"][0]["message"]["content"]

    assert (answer(stop=" answer"), answer(stop=" answer", min_tokens=6)) == ("An", "An answer ends.")
    assert answer(grammar='root ::= "ab"', enable_thinking=False, min_tokens=20) == "ab"


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    "fields",
    [
        {"top_n_sigma": 1},
        {"bad_words": ["a"]},
        {"structured_outputs": {"regex": "a"}},
        {"include_stop_str_in_output": True},
        {"add_generation_prompt": False},
        {"lora": [{"id": 0, "scale": 1}]},
        {"stop_token_ids": [10**6]},
        {"min_tokens": 99, "max_tokens": 9},
    ],
    ids=str,
)
def test_a_field_that_would_change_the_reply_is_refused_by_name(server, path, fields):
    response = server.http.post(path, json=BODIES[path] | fields)
    assert response.status_code == 400 and next(iter(fields)) in response.json()["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
def test_only_unknown_fields_get_a_note(server, path):
    neutral = {"top_n_sigma": 0, "bad_words": [], "lora": [], "user": "u", "id_slot": -1, "n_discard": 5}
    assert "notes" not in reply(server, path, **neutral)
    assert reply(server, path, colour="red")["notes"] == ['these fields have no effect: "colour"']


def test_a_logit_bias_may_name_a_text(server):
    assert set(ids(server, logit_bias=[["z", 999]], max_tokens=3)) == {tiny.TOKENS.index("z")}


@pytest.mark.parametrize("path", BODIES)
def test_half_an_emoji_is_replaced(server, path):
    response = server.http.post(path, content=json.dumps(BODIES[path]).replace("Hi", "Hi\\ud83d"))
    mended = server.post(path, **json.loads(json.dumps(BODIES[path]).replace("Hi", "Hi\\ufffd")))
    counts = [x["timings"]["prompt_n"] + x["timings"]["cache_n"] for x in (response.json(), mended)]
    assert counts[0] == counts[1] and "U+FFFD" in response.json()["notes"][0]


def test_an_image_becomes_a_line_of_text(server):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "x"}}]
    whole = reply(server, messages=[{"role": "user", "content": parts}])
    prompt = server.post("/detokenize", tokens=whole["prompt_token_ids"])["content"]
    assert "See" in prompt and "Left out" in prompt and "an image" in whole["notes"][0]


def test_the_reply_names_the_model_that_answered(server):
    assert {reply(server, path, model="any")["model"] for path in BODIES} == {"m.gguf"}


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_a_dialect_with_one_reply_refuses_more(server, path):
    refused = server.http.post(path, json=BODIES[path] | {"n": 2})
    assert refused.status_code == 400 and '"n"' in refused.json()["error"]["message"] and reply(server, path, n=1)
