"""The drafts that `auto` takes from a grammar, and from the replies to earlier requests."""

import json

import pytest

from longdraft.runtime.drafters.earlier_replies import EarlierReplies
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler, run_alone
from longdraft.runtime.request import Request
from longdraft.runtime.sampling import Sampling
from tests.support import tiny
from tests.support.backends import make_backend
from tests.support.runs import WatchedRunner, random_prompt


def test_a_draft_ends_with_its_reply_and_salts_that_were_used_once_are_forgotten_first():
    replies = EarlierReplies()
    replies.add("a", [1, 2, 3, 4, 5, 6])
    replies.add("a", [7, 8, 9, 10])
    assert replies.match("a", [0, 1, 2, 3, 4], 15) == (4, [5, 6])
    assert replies.match("a", [4, 5, 6], 15) == replies.match("b", [0, 1, 2, 3, 4], 15) == (0, [])
    for salt in "bcdefghi":
        replies.add(salt, [1, 2, 3, 4])
    assert [replies.match(salt, [1, 2, 3], 1) for salt in "abc"] == [(3, [4]), (0, []), (3, [4])]


@pytest.mark.parametrize(("salt", "is_shared"), [("first", True), ("second", False)])
def test_an_earlier_reply_drafts_only_for_its_own_salt_and_changes_no_token(salt, is_shared, tmp_path):
    scheduler, replies = Scheduler(WatchedRunner(tiny.model(tmp_path, "qwen3"), make_backend("cpu"))), []
    for own_salt in ("first", salt):
        generation = Generation(Request(random_prompt(9), Sampling(seed=1, temperature=5), 80), 512, b"<%d>".__mod__)
        request = RequestState(generation, DraftSettings(ngram=15, tunes=True))
        request.cache_salt = own_salt
        list(run_alone(scheduler, request))
        replies.append(generation)
    assert replies[0].tokens == replies[1].tokens
    assert (replies[1].stats.accepted > 30) == is_shared


def test_the_text_that_a_schema_forces_is_drafted(result, tmp_path):
    keys = ["the first long key", "quite another name"]
    schema = {"properties": dict.fromkeys(keys, {"type": "boolean"}), "required": keys, "additionalProperties": False}
    line = "-m", tiny.model(tmp_path, "qwen3").path, "--backend", "cpu", "-p", "hi", "-s", 1, "-n", 200
    line = *line, "-j", json.dumps({"type": "object"} | schema)
    drafted = result(*line)
    assert drafted["tokens"] == result(*line, "--spec-type", "none")["tokens"]
    assert drafted["stats"]["accepted"] > 15
