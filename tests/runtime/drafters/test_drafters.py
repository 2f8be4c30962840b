import random
from types import SimpleNamespace

import pytest

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.vocabulary import check_same_vocabulary
from longdraft.runtime.drafters.drafter import Ask, DraftState
from longdraft.runtime.drafters.drafters import Drafters
from longdraft.runtime.drafters.ngram import NgramDrafter
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.drafters.small_model import SmallModelDrafter
from longdraft.runtime.engine.rows import Pick
from tests.support import tiny
from tests.support.backends import make_backend
from tests.support.by_hand import Guesser
from tests.support.runs import SAMPLED, WatchedRunner, by_small_model, generate, random_prompt


def test_the_longest_match_wins_and_then_the_latest():
    rng, drafts = random.Random(0), 0
    for _ in range(50):
        drafter, tokens = NgramDrafter(5), []
        for _ in range(40):
            tokens += rng.choices([0, 1, 0xD800], k=rng.randint(1, 3))
            matches = [
                (n, end) for n in range(2, 6) for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]
            ]
            length, end = max(matches, default=(1, 0))
            assert drafter.propose(tokens, 8) == (tokens[end:] * 8)[: 8 if length == 5 else length - 1]
            drafts += bool(matches)
    assert drafts > 1000


def test_a_draft_below_the_minimum_passes_to_the_next_drafter():
    model = SimpleNamespace(can_catch_up=True, least_guess_cost=0)
    model.guess = lambda asks, _: [[Pick(7, 1)] * ask.limit for ask in asks]

    def draft(shortest, longest_by_model):
        request = DraftState([1, 2, 3, 4, 5, 9, 1, 2], None, SAMPLED, DraftSettings(15, 12, longest_by_model, shortest))
        drafters = Drafters(model)
        drafters.open(request)
        return drafters.propose([Ask(request, 15)], 1, 15)[0]

    assert [draft(1, 3), draft(2, 0), draft(2, 1), draft(2, 3)] == [[3], [], [], [7, 7, 7]]


def test_a_model_drafts_from_the_accepted_text_whatever_it_guessed_before(small):
    backend, rng, tokens = make_backend("cpu"), random.Random(0), random_prompt(20)
    guesser = Guesser(SmallModelDrafter(WatchedRunner(small, backend), 10**6), SAMPLED)
    fresh = WatchedRunner(small, backend)
    for _ in range(40):
        limit = rng.randint(1, 4)
        draft = guesser.draft(tokens, limit)
        assert draft == generate(fresh, tokens, SAMPLED, limit).tokens
        tokens = tokens + draft[: rng.randint(0, 4)] + random_prompt(rng.choice([0, 1, 1, 20]), rng.randrange(99))


def test_a_model_stops_drafting_where_it_is_unsure(small):
    runner, prompt = WatchedRunner(small, make_backend("cpu")), random_prompt(20)
    plain = generate(runner, prompt, SAMPLED, 15)
    chances = [
        (row[token] - row.topk(40).values.logsumexp(0)).exp()
        for row, token in zip(plain.logits, plain.tokens, strict=True)
    ]
    first_doubt = next(i for i in range(1, 15) if chances[i] < 0.99 * min(chances[:i]))
    guesser = Guesser(SmallModelDrafter(runner, runner.vocabulary), SAMPLED)
    assert guesser.draft(prompt, 15, min_probability=chances[first_doubt] * 1.005) == plain.tokens[:first_doubt]


@pytest.mark.parametrize("padded_is_target", [True, False])
def test_padding_rows_on_either_side_are_fine(small, tmp_path, padded_is_target):
    files = [small, ModelFile.open(tiny.write_llama(tmp_path / "padded.gguf", padding=200))]
    target, draft = (WatchedRunner(file, make_backend("cpu")) for file in files[:: -1 if padded_is_target else 1])
    check_same_vocabulary(*files)
    plain = generate(target, [5], SAMPLED, 40)
    assert (max(plain.tokens) >= len(tiny.TOKENS)) == padded_is_target
    generate(target, [5], SAMPLED, 40, by_small_model(draft, target, 3)).assert_same_as(plain)


def test_another_vocabulary_is_refused_with_the_first_difference(small, tmp_path):
    texts = [*tiny.TOKENS[:40], "zz", "yy", *tiny.TOKENS[42:]]
    other = ModelFile.open(tiny.write_llama(tmp_path / "other.gguf", {"tokenizer.ggml.tokens": texts}))
    with pytest.raises(BadInput, match="token 40 is 'F' in the first and 'zz' in the second"):
        check_same_vocabulary(small, other)
