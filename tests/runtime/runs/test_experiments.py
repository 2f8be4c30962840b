"""Samples, votes, sweeps, expected answers and extended results."""

import itertools
import json
import random
import re
from collections import Counter

import pytest

from longdraft.runtime.batch.scores import _is_right
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.requests.vote import Vote
from tests.runtime.storage.test_resume import kill
from tests.support.lines import batch_file, records

COIN = "--grammar", 'root ::= [a-z]{5,30} "=" [12] " or =" [123]', "--temp", 9
PATTERN = r"=(\d)"


def winner(answers):
    return next(iter(Counter(filter(None, answers)).most_common(1)), [None])[0]


def test_a_vote_is_settled_by_the_fewest_samples_after_which_no_others_could_change_its_winner():
    for total in range(1, 6):
        vote, winners = Vote("[a-d]", total), {}
        for answers in itertools.product(["", *"abcd"], repeat=total):
            for count in range(1, total + 1):
                winners.setdefault(answers[:count], set()).add(winner(answers))
        for answers in itertools.product(["", *"abc"], repeat=total):
            fewest = next(count for count in range(1, total + 1) if len(winners[answers[:count]]) == 1)
            assert vote.settled_by(answers) == fewest and vote.settled_by(answers[: fewest - 1]) is None
            assert vote.fields(list(answers[:fewest]))["answer"] == winner(answers)


@pytest.mark.parametrize(
    ("pattern", "answer"), [(r"\d+", "34"), (r"is (\d+)", "12"), (r"x(\d)|y(\d)", "3"), (r"\d*", "34"), ("z", None)]
)
def test_an_answer_is_the_last_match_or_its_group(pattern, answer):
    assert Vote(pattern, 1).answer_in("x1 is 12, y34.") == answer


def without_stats(reply):
    return {name: x for name, x in reply.items() if name not in ("stats", "stderr", "samples", "batch")}


def test_run_reports_the_same_samples_and_vote_with_any_slots(result, longdraft, small_path):
    line = "-m", small_path, "--backend", "cpu", "-c", 256, "-p", "hi", *COIN
    stopped_early = 0
    for seed in (1, 20, 40):
        full = result(*line, "-s", seed, "--samples", 7)["samples"]
        assert full[3]["tokens"] == result(*line, "-s", seed + 3)["tokens"]
        for slots in (1, 7):
            voted = result(*line, "-s", seed, "--samples", 7, "--vote", PATTERN, "-np", slots)
            count = Vote(PATTERN, 7).settled_by(each["text"] for each in full)
            assert list(map(without_stats, voted["samples"])) == list(map(without_stats, full[:count]))
            assert voted["vote"]["answer"] == winner(each["text"][-1] for each in full)
            assert voted["vote"]["counts"] == Counter(each["text"][-1] for each in full[:count])
        stopped_early += count < 7
    assert stopped_early
    assert longdraft(*line, "-s", 40, "--samples", 7, "--vote", PATTERN)[1] == full[voted["vote"]["sample"]]["text"]


@pytest.fixture
def sampled(monkeypatch):
    """It counts the tokens that the model has sampled."""
    counts, take = Counter(), Generation.take

    def counting(generation, picks, draft):
        taken = take(generation, picks, draft)
        counts.update((generation.request.seed, *generation.reply[: x.index + 1]) for x in taken if not x.is_forced)
        return taken

    monkeypatch.setattr(Generation, "take", counting)
    return counts


@pytest.fixture
def batch(longdraft, thinker, tmp_path):
    items = batch_file(tmp_path / "in.jsonl", *({"id": n, "prompt": f"hi {n}"} for n in range(3)))

    def run(name, *flags, model=thinker):
        code, _, err = longdraft("batch", items, "-o", tmp_path / name, *model, "-s", 1, *flags)
        assert code == 0, err
        return records(tmp_path / name)

    return run


def tokens_of(record):
    return [(each["tokens"], each.get("logprobs"), each.get("forced")) for each in record.get("samples", [record])]


@pytest.mark.parametrize("slots", [1, 4])
def test_each_result_of_a_sweep_equals_its_own_run_and_no_token_is_generated_twice(batch, sampled, slots):
    line = "-n", 70, "--samples", 2, "--logprobs", 1
    swept = batch("swept", *line, "--sweep", "reasoning-budget=30,0,-1,10", "-np", slots)
    assert max(sampled.values()) == 1
    assert [(x["id"], x["sweep"]) for x in swept] == [
        (n, {"reasoning-budget": b}) for n in range(3) for b in (30, 0, -1, 10)
    ]
    for index, budget in enumerate((30, 0, -1, 10)):
        alone = batch(f"alone{budget}", *line, "--reasoning-budget", budget)
        assert list(map(tokens_of, swept[index::4])) == list(map(tokens_of, alone))
    assert len({str(tokens_of(record)) for record in swept}) == 12


def test_a_sweep_of_budgets_shares_a_thought_that_was_extended(batch, reciter):
    model, line = (*reciter[:4], "--temp", 0), ("--reasoning-min", 12, "--reasoning-extend", "..e")
    swept = batch("swept", *line, "--sweep", "reasoning-budget=-1,9,10,12", model=model)
    for index, budget in enumerate((-1, 9, 10, 12)):
        assert tokens_of(swept[index]) == tokens_of(
            batch(f"{index}", *line, "--reasoning-budget", budget, model=model)[0]
        )


def test_other_flags_are_swept_in_every_combination_and_a_rerun_adds_only_new_values(batch, sampled):
    swept = batch("swept", "-n", 9, "--sweep", "temp=1,3", "--sweep", "seed=5,6")
    assert [record["sweep"] for record in swept[:4]] == [{"temp": t, "seed": s} for t in (1, 3) for s in (5, 6)]
    assert list(map(tokens_of, swept[1::4])) == list(map(tokens_of, batch("alone", "-n", 9, "--temp", 1, "-s", 6)))
    sampled.clear()
    more = batch("swept", "-n", 9, "--sweep", "seed=5,6", "--sweep", "temp=1,3,2")
    assert more[:12] == swept and len(more) == 18 and sampled.total() == 6 * 9


def test_extend_goes_on_with_a_larger_limit_and_more_samples_and_nothing_else_does(batch, sampled):
    first = batch("out", "-n", 10, "--samples", 2, "--logprobs", 1)
    line = "-n", 25, "--samples", 3, "--logprobs", 1
    assert batch("out", *line) == first
    assert batch("out", *line, "--extend", "--temp", 1) == first
    assert batch("out", "-n", 5, "--samples", 3, "--logprobs", 1, "--extend") == first
    extended = batch("out", *line, "--extend")
    assert max(sampled.values()) == 1 and batch("out", *line, "--extend") == extended
    assert list(map(without_stats, extended)) == list(map(without_stats, fresh := batch("fresh", *line)))
    assert list(map(tokens_of, extended)) == list(map(tokens_of, fresh))


def test_an_extension_that_is_killed_loses_nothing(batch, thinker, tmp_path):
    first = batch("out", "-n", 10)
    line = "batch", tmp_path / "in.jsonl", "-o", tmp_path / "out", *thinker, "-s", 1, "-n", 40, "--extend", "-np", 1
    kill(random.Random(0), *line, "--spec-type", "none", after_tokens=60)
    assert records(tmp_path / "out")[:3] == first and len(records(tmp_path / "out")) == 4
    extended = batch("out", "-n", 40, "--extend")
    assert list(map(tokens_of, extended)) == list(map(tokens_of, batch("fresh", "-n", 40)))
    assert extended[1]["stats"]["resumed_tokens"] > 10


def test_a_batch_votes_alike_with_any_slots_and_prints_its_accuracy(longdraft, small_path, tmp_path):
    (table := tmp_path / "q.csv").write_text(
        "Prompt,Gold Answer,Topic\n" + "".join(f"q{n},{n % 3 + 1}.0,t\n" for n in range(6))
    )
    line = "batch", table, "-m", small_path, "--backend", "cpu", "-c", 256, "-s", 1, *COIN, "--samples", 5
    line += "--vote", PATTERN, "--expect", "Gold Answer", "--sweep", "top-k=2,40"
    code, out, err = longdraft(*line, "-o", tmp_path / "a", "-np", 1, "--plot", tmp_path / "a.svg", "--keep-columns")
    assert code == 0 and "no effect" not in err and "top-k=40" in (tmp_path / "a.svg").read_text()
    results = records(tmp_path / "a")
    assert results[0]["columns"] == {"Gold Answer": "1.0", "gold_answer": "1.0", "topic": "t"}
    right = [sum(f"{x['vote']['answer']}.0" == x["columns"]["Gold Answer"] for x in results[at::2]) for at in (0, 1)]
    rows = [row.split() for row in out.splitlines()[1:]]
    assert rows == [[k, "6", f"{count / 6:.1%}", "0.0"] for k, count in zip(("2", "40"), right, strict=True)]
    assert 0 < sum(right) < 12 and longdraft(*line, "-o", tmp_path / "a")[1] == out

    code, piped, err = longdraft(*line, "-o", "-", "-np", 8, "--keep-columns", "topic")
    assert out in err
    for one, other in zip(results, map(json.loads, piped.splitlines()), strict=True):
        assert (one["vote"], tokens_of(one)) == (other["vote"], tokens_of(other))


@pytest.mark.parametrize(
    ("text", "expected", "is_right"),
    [
        ("3 and 4 make\n**1,200.**", "1200", True),
        ("1200, or rather 12", "1200", False),
        ("It is .5", "5", False),
        ("It is .5", "0.50", True),
        ("So...5", "5", True),
        ("between 3-4", "4", True),
        ("x = -4", "4", False),
        ("x=-4", "-4", True),
        ("0.00001", "1e-05", True),
        ("The answer is B, a mammal.", "A", False),
        ("A mammal, so (B).", "b", True),
        ("A mammal, so (B).", "A", False),
        ("**c**", "C", True),
        ("Not Rome.\nIt is  PARIS.", "paris", True),
        ("Paris?\nNo, Parisian Rome", "Paris", False),
    ],
)
def test_without_a_vote_the_end_of_the_answer_is_scored(text, expected, is_right):
    assert _is_right(text, expected) == is_right


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--vote (", "is not a regular expression"),
        ("--sweep threads=1,2", "must name a sampling or stop flag"),
        ("--sweep temp", "and then its values"),
        ("--sweep temp=hot", "valid (float|number)"),
        ("--sweep top-p=0.5,2", "--top-p must be from 0 to 1"),
        ("--sweep temp=1 --sweep temperature=2", "names one flag twice"),
        ("--expect missing", "has the column 'missing'"),
        ("--keep-columns missing", "has the column 'missing'"),
        ("--plot a.png", "needs --expect"),
        ("--expect id --plot a.txt", "end in .png"),
    ],
)
def test_a_bad_experiment_is_refused_and_writes_nothing(longdraft, small_path, tmp_path, flags, cause):
    items = batch_file(tmp_path / "in", {"id": 1, "prompt": "hi"})
    code, _, err = longdraft("batch", items, "-o", tmp_path / "out", "-m", small_path, *flags.split())
    assert code == 2 and re.search(cause, err) and list(tmp_path.iterdir()) == [items]
