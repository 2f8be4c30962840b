"""The promise, for every family and for every optional argument of an op.

A fault in a prefill kernel reaches the logits only through a later layer that reads the prompt's rows. It may also need
keys in several pages, which a card gives to several splits. So each model here has such a layer, and such a prompt.
Even then, rounding to 16 bits can hide a fault. So the tests also compare each op's output at every position.
"""

import pytest
import torch

from longdraft.runtime.backends.ops import AttentionArgs, AttentionMask, Rescale, RopeAngles
from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.doctor.trace import Trace
from longdraft.runtime.models.model import ARCHITECTURES, Model
from tests.gguf_loader.test_lora import adapted, random_pairs, write_adapter
from tests.runtime.backends.test_attention import Layer, random_inputs
from tests.support import tiny
from tests.support.backends import batch_of, make_backend, rows_of, same_bits
from tests.support.op_options import ALL_OPTIONS, NotingOps
from tests.support.runs import SAMPLED, ScriptedDrafter, WatchedRunner, generate, random_prompt

_MIXERS = "attend", "attend_shared", "delta_rule", "short_convolution"  # the ops that read earlier rows

# With this many layers, each family's last layer is of a kind that has come before.
LAYERS = dict.fromkeys(ARCHITECTURES, 4) | {"gemma4": 5}
ADAPTED, RAW_ROUTING = "adapter and exact tail", "experts with raw weights"
CASES = [*LAYERS, ADAPTED, RAW_ROUTING]

# Only draft heads use these masks. A head's rows reach no later layer of the target, so they are compared directly.
HEAD_MASKS = {
    "AttentionMask.first": AttentionMask(300, first=1),
    "AttentionMask.causal": AttentionMask(causal=False),
}


def model_and_cache(case, folder):
    if case == ADAPTED:
        file = tiny.model(folder, "qwen3", ("Q8_0",), head_size=64)
        return adapted(file, (write_adapter(folder / "adapter.gguf", file, random_pairs(file)), 1.0)), "turbo4"
    if case == RAW_ROUTING:
        file = tiny.model(folder, "glm4moe", ("Q8_0",), layers=3)
        file.metadata["glm4moe.expert_weights_norm"] = False
        return file, "f16"
    return tiny.model(folder, case, ("Q8_0",), layers=LAYERS[case]), "f16"


@pytest.mark.parametrize("case", CASES)
def test_speed_settings_change_no_bit(fast, case, tmp_path):
    """The prompt wraps a window's ring of pages. The last run has a stage for each layer, and rejected drafts."""
    (file, cache), prompt = model_and_cache(case, tmp_path), random_prompt(790)

    def traced(chunk, count):
        trace = Trace(len(prompt), exact=True)
        runner = WatchedRunner(file, fast, 1024, cache, watch=trace.watch, chunk=chunk, graphs=False)
        return generate(runner, prompt, SAMPLED, count), trace

    (plain, narrow), (_, wide) = traced(16, 30), traced(300, 1)
    assert narrow.records.keys() == wide.records.keys() and narrow.first_difference(wide) is None

    cuts = range(1, Model.read(file).layers + 1)
    host = make_backend("cpu") if fast.name == "cpu" else None
    runner = WatchedRunner(file, fast, 1024, cache, cuts=cuts, host=host, chunk=300, slots=2)
    drafted = generate(runner, prompt, SAMPLED, 30, ScriptedDrafter(prompt + plain.tokens, [(15, 3), (7, 0), (9, 9)]))
    drafted.assert_same_as(plain)
    assert 0 < drafted.finished.stats.accepted < drafted.finished.stats.drafted


@pytest.mark.parametrize("option", HEAD_MASKS)
def test_a_draft_heads_mask_gives_the_same_bits_in_prefill_and_in_decoding(fast, option):
    inputs, first, results = random_inputs(2 * PAGE + 8, 2, 1, 32), 2 * PAGE - 8, []
    layer, earlier = Layer(fast, 1, 32, "f16", 3 * PAGE), batch_of(fast, 0, first, first, capacity=3 * PAGE)
    keys, values = (rows_of(fast, x[:first], first) for x in inputs[1:])
    fast.ops.store(earlier, keys, values, AttentionArgs(layer.rotation(earlier), layer.cache))
    for width in (16, 80):
        batch, out = batch_of(fast, first, 16, width, capacity=3 * PAGE), fast.rows(width, 64)
        how = AttentionArgs(layer.rotation(batch), layer.cache, mask=HEAD_MASKS[option])
        fast.ops.attend(batch, *(rows_of(fast, x[first:], width) for x in inputs), how, out)
        results.append(out[:16])
    assert same_bits(*results) and results[0].all()


def test_a_draft_heads_shifted_angles_and_centering_have_the_same_bits_in_prefill_and_in_decoding(fast):
    frequencies, results = Layer(fast, 1, 32, "f16").frequencies, []
    for width in (16, 80):
        batch, x = batch_of(fast, PAGE - 8, 16, width), rows_of(fast, random_inputs(16, 1, 1, 32)[0], width)
        angles = RopeAngles(fast.rows(width, 32), fast.rows(width, 32))
        fast.ops.rotation(batch, frequencies, 1, angles, block=4, offset=1)
        fast.ops.rescale(batch, x, Rescale(centers=True), x)
        results.append(torch.cat([angles.cos[:16], angles.sin[:16], x[:16]]))
    assert same_bits(*results) and results[0].any(1).all()


def calls_of(case, folder):
    (file, cache), calls = model_and_cache(case, folder), []
    WatchedRunner(file, make_backend("cpu"), 1024, cache, watch=lambda ops: NotingOps(ops, calls), chunk=16)
    return calls


def test_every_optional_argument_of_an_op_has_one_of_these_tests(tmp_path):
    """A new option needs a case here that uses it before the model's last mixer."""
    tested = {*HEAD_MASKS, "rotation.offset", "Rescale.centers"}
    for case in CASES:
        calls = calls_of(case, tmp_path)
        last_mixer = max(index for index, (op, _) in enumerate(calls) if op in _MIXERS)
        before, after = (set().union(*(used for _, used in part)) for part in (calls[:last_mixer], calls[last_mixer:]))
        assert calls[last_mixer] in calls[:last_mixer], f"only the last layer of {case} has its kind of mixer"
        tested |= before | (after & {"Rescale.cap"})  # the cap acts on the logits themselves
    # These only choose a draft's tokens and its length, and have no prefill form.
    of_drafts = {"extend.confidence", "embed.ids", "Candidates.features", "Lattice.gate", "Lattice.adds_logits"}
    assert ALL_OPTIONS - tested == of_drafts
