"""The command that tunes the tiles. No test depends on a time."""

import json
from dataclasses import fields, replace

import pytest
import torch

from gguf_loader.model_file import ModelFile
from runtime.backends.cuda.tiles import Tuned
from runtime.models.model import Model
from tests import tiny
from tests.cuda_stand_ins import InterpretedCard

tune_cuda = pytest.importorskip("benchmarks.tune_cuda")


def test_the_fastest_values_that_fit_and_keep_the_bits_reach_the_table(small_path, tmp_path, monkeypatch):
    def trial(card, model, tuned):
        if tuned.step_stages == 7:
            raise tune_cuda.OutOfResources(2, 1, "shared memory")
        step = tuned.step_columns / tuned.step_stages
        return tune_cuda.Trial(step, tuned.prompt_stages / tuned.prompt_batches, bytes(tuned.step_columns < 128))

    (table := tmp_path / "tuned.json").write_text('{"80": {"timed_on": "other"}}')
    for name in ("benchmarks.tune_cuda.TABLE", "runtime.backends.cuda.tiles.TABLE"):
        monkeypatch.setattr(name, table)
    monkeypatch.setattr(tune_cuda, "Card", InterpretedCard)
    monkeypatch.setattr(tune_cuda, "try_on", trial)
    tune_cuda.main(small_path)
    assert Tuned.of(90) == replace(Tuned(), step_columns=128, step_stages=5, prompt_batches=8)
    assert [entry["timed_on"] for entry in json.loads(table.read_text()).values()] == ["other", "interpreter"]
    assert set(tune_cuda.CHOICES) == {field.name for field in fields(Tuned)}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the command itself compares them on a card")
def test_the_extremes_of_every_setting_give_close_logits(tmp_path):
    model = Model.read(
        ModelFile.open(
            tiny.write_llama(
                tmp_path / "m.gguf", types=("Q4_0",), layers=1, width=256, hidden=64, heads=2, head_size=32
            )
        )
    )
    extremes = (Tuned(**{name: pick(x) for name, (x, _) in tune_cuda.CHOICES.items()}) for pick in (min, max))
    low, high = (tune_cuda.try_on(InterpretedCard(), model, tuned, 17, 1, 1).logits for tuned in extremes)
    assert torch.allclose(*(torch.frombuffer(bytearray(x), dtype=torch.float32) for x in (low, high)), 1e-2, 1e-2)
