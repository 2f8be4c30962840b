"""The command that tunes the tiles. No test depends on a time."""

import json
from contextlib import suppress
from dataclasses import fields, replace

import pytest

from longdraft.runtime.backends.cuda.tiles import Tiles, Tuned
from tests.support.cuda_stand_ins import RecordingCard

pytest.importorskip("triton")

from benchmarks.tools import tune_cuda


@pytest.fixture
def table(tmp_path, monkeypatch):
    (path := tmp_path / "tuned.json").write_text('{"1": {"timed_on": "other"}}')
    for name in ("benchmarks.tools.tune_cuda.TABLE", "longdraft.runtime.backends.cuda.tiles.TABLE"):
        monkeypatch.setattr(name, path)
    return path


def only_cases(monkeypatch, *names):
    monkeypatch.setattr(tune_cuda, "CASES", {name: tune_cuda.CASES[name] for name in names})


def test_the_fastest_values_that_fit_and_keep_the_bits_reach_the_table(small_path, table, monkeypatch):
    def trial(card, model, tuned):
        if tuned.step_stages == 7:
            raise tune_cuda.OutOfResources(2, 1, "shared memory")
        step = tuned.attention_stages / tuned.step_stages
        return tune_cuda.Trial(step, tuned.prompt_stages / tuned.prompt_batches, bytes(tuned.attention_stages < 3))

    monkeypatch.setattr(tune_cuda, "Card", RecordingCard)
    monkeypatch.setattr(tune_cuda, "try_on", trial)
    only_cases(monkeypatch)
    tune_cuda.main(small_path)
    assert Tuned.of(90) == replace(Tuned(), step_stages=5, prompt_batches=8)
    assert [entry["timed_on"] for entry in json.loads(table.read_text()).values()] == ["other", "recorder"]
    assert set(tune_cuda.CHOICES) == {field.name for field in fields(Tuned)}


@pytest.mark.gpu
def test_a_value_that_changes_the_bits_of_another_weight_type_than_the_timed_one_is_refused(
    small_path, table, monkeypatch
):
    """Here `step_stages` 2 also halves the tiles. That keeps the bits of Q4_0, and changes those of Q4_K."""
    card, step_columns = tune_cuda.Card(), Tiles.step_columns
    if card.capability < 80:
        pytest.skip("without tensor cores, a tile's width changes no sum")

    def halved(tiles, *weight):
        return max(step_columns(tiles, *weight) // (2 if tiles.tuned.step_stages == 2 else 1), 32)

    def trial(card, model, tuned):
        return tune_cuda.Trial(1 if tuned.step_stages == 2 else 2, 1, b"")

    monkeypatch.setattr(Tiles, "step_columns", halved)
    monkeypatch.setattr(tune_cuda, "try_on", trial)
    only_cases(monkeypatch, "Q4_K weights")
    tune_cuda.main(small_path)
    assert Tuned.of(card.capability) == Tuned()


def test_the_width_of_a_tile_is_no_setting_even_if_the_table_has_one(table):
    table.write_text('{"90": {"settings": {"step_columns": 128, "step_stages": 4}}}')
    tuned = Tuned.of(90)
    assert (Tiles(90, tuned, 13000).step_columns("Q4_K", 4096), tuned.step_stages) == (256, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", tune_cuda.CHOICES)
def test_no_value_that_the_tuner_tries_changes_a_bit(name, monkeypatch):
    only_cases(monkeypatch, "Q4_K experts", "f16 cache")
    tried = []
    for value in set(tune_cuda.CHOICES[name][0]) - {getattr(Tuned(), name)}:
        with suppress(tune_cuda.OutOfResources):
            tried.append(tune_cuda.first_change(tune_cuda.Card(), Tuned(**{name: value})))
    assert tried and not any(tried)


@pytest.mark.gpu
def test_a_trial_times_both_kinds_of_work(small):
    trial = tune_cuda.try_on(tune_cuda.Card(), tune_cuda.Model.read(small), Tuned(), 17, 1, 1)
    assert trial.step > 0 and trial.prompt > 0 and any(trial.logits)
