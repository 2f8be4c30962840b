import dataclasses

import numpy as np
import pytest
import torch

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import (
    AttentionArgs,
    Experts,
    Glu,
    Normed,
    Ops,
    Plain,
    RopeAngles,
    Routing,
    SamplerBuffers,
)
from longdraft.runtime.backends.sampling_rule import SETTINGS_WORDS
from longdraft.runtime.backends.sizes import BatchShape
from longdraft.runtime.engine.checks import GuardError
from longdraft.runtime.engine.guards import GuardedOps
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.errors import RunFailure
from tests.support import sidecars, tiny
from tests.support.backends import ALL, batch_of, cache_types, make_backend
from tests.support.runs import GREEDY, WatchedRunner, generate, with_head


class Calls:
    """Valid arguments for each op. Nothing is behind the guards, so a call that gets through fails differently."""

    def __init__(self, small):
        self.backend = backend = make_backend("reference")
        self.ops, self.batch = GuardedOps(None, backend.device), batch_of(backend, 0, 1)
        self.weight = backend.load(small.tensors["blk.1.ffn_up.weight"])
        self.x, self.out, self.words = self.rows(72), self.rows(104), backend.zeros(SETTINGS_WORDS, dtype=torch.int32)

    def rows(self, columns):
        return self.backend.rows(16, columns)

    def linear(self, source=None, out=None):
        self.ops.linear(self.batch, source or Plain(self.x), [(self.weight, self.out if out is None else out)])

    def experts(self, bias=None, follows_router=False):
        up, down = dataclasses.replace(self.weight, bias=bias), dataclasses.replace(self.weight, rows=72, columns=104)
        routing, source = Routing(self.rows(1).view(torch.int32), self.rows(1)), Normed(self.x, torch.ones(72), 0.1)
        self.ops.experts(
            self.batch, source, routing, Experts(up, up, down, follows_router=follows_router), self.x, True
        )

    def embed(self, **changes):
        self.ops.embed(dataclasses.replace(self.batch, **changes), self.weight, self.x)

    def sample(self, logits, settings):
        self.ops.sample(self.batch, logits, SamplerBuffers(settings[None], *[self.words[None]] * 3), self.words)

    def elsewhere(self):
        return dataclasses.replace(self.weight, data=(self.weight.data[0].to("meta"),))

    def attend(self, q, k, pages=1):
        cache, angles = (
            self.backend.new_cache("blk.4", 2, 8, pages, cache_types("f16")),
            RopeAngles(self.rows(8), self.rows(8)),
        )
        self.ops.attend(
            self.batch, self.rows(q), self.rows(k), self.rows(16), AttentionArgs(angles, cache), self.rows(q)
        )


LINEAR = r"linear \(blk.1.ffn_up.weight\) on cpu: expected "
CASES = {
    LINEAR + r"x of shape \(16 or more, 72\), got \(16, 104\)": lambda c: c.linear(Plain(c.out)),
    LINEAR + r"out of shape \(16 or more, 104\), got \(15, 104\)": lambda c: c.linear(out=c.out[:15]),
    LINEAR + "x with a row stride of 80, got 72": lambda c: c.linear(Plain(c.x.contiguous())),
    LINEAR + "x with a last stride of 1, got 16": lambda c: c.linear(Plain(torch.zeros(72, 16).T)),
    LINEAR + "x of type float32, got float16": lambda c: c.linear(Plain(c.x.half())),
    LINEAR + "x on cpu, got meta": lambda c: c.linear(Plain(c.x.to("meta"))),
    LINEAR + r"x with no empty dimension, got \(0, 72\)": lambda c: c.linear(Plain(c.x[:0])),
    LINEAR + r"norm of shape \(72,\), got \(71,\)": lambda c: c.linear(Normed(c.x, torch.ones(71), 0.1)),
    LINEAR + "gate of shape": lambda c: c.linear(Glu(c.x, c.out)),
    r"attend \(blk.4\).*k of shape": lambda c: c.attend(32, 24),
    r"attend \(blk.4\).*multiple of 16, got 24": lambda c: c.attend(24, 16),
    "embed.*batch of type int32": lambda c: c.embed(table=c.batch.table.long()),
    "embed.*a page table of type int32": lambda c: c.embed(pages=c.batch.pages.long()),
    "embed.*a page table of shape": lambda c: c.embed(pages=c.batch.pages[0]),
    "embed.*at least one row, got 0": lambda c: c.embed(shape=BatchShape(0, 1, True)),
    "rotation.*frequencies of type float64": lambda c: c.ops.rotation(c.batch, torch.ones(72), 1, RopeAngles(c.x, c.x)),
    "embed.*a batch table with words up to": lambda c: c.embed(table=c.batch.table[:9]),
    "embed.*table on cpu, got meta": lambda c: c.ops.embed(c.batch, c.elsewhere(), c.x),
    LINEAR + "weight on cpu, got meta": lambda c: c.ops.linear(c.batch, Plain(c.x), [(c.elsewhere(), c.out)]),
    r"attend \(blk.4\).*cache with no empty dimension": lambda c: c.attend(32, 16, pages=0),
    "sample.*settings of shape": lambda c: c.sample(c.x, c.words[:9]),
    "sample.*vocabulary of at most 16777216, got 16777217": lambda c: c.sample(
        make_backend("cpu").rows(16, 2**24 + 1), c.words
    ),
    r"experts \(blk.1.ffn_up.weight\).*a source that the router has just read": lambda c: c.experts(
        follows_router=True
    ),
    r"experts.*bias of shape \(1, 104\), got \(104,\)": lambda c: c.experts(bias=torch.ones(104)),
    "take_rows.*x of shape": lambda c: c.ops.take_rows(c.batch, c.x, c.out),
    "sample.*picks of shape": lambda c: c.sample(c.x, c.words),
}


@pytest.mark.parametrize("message", CASES)
def test_a_bad_argument_stops_the_launch(small, message):
    with pytest.raises(GuardError, match=message):
        CASES[message](Calls(small))


@pytest.mark.parametrize(
    ("position", "ids", "scored", "message"),
    [
        (0, [5] * 33, 1, "a captured width, from 1 to 32, got 33"),
        (0, [], 0, "a captured width, from 1 to 32, got 0"),
        (0, [5] * 20, 17, "scored rows up to 16, got 17"),
        (254, [5] * 3, 1, "rows within a cache of 256, got rows up to 257"),
        (7, [5, 267], 1, "token ids from 0 to 266, got 267"),
        (7, [-1], 1, "token ids from 0 to 266, got -1"),
    ],
)
def test_a_bad_step_is_stopped_before_it_runs(small, position, ids, scored, message):
    runner = WatchedRunner(small, make_backend("cpu"), 256, chunk=32)
    runner.stages = []  # so that nothing can run
    with pytest.raises(GuardError, match=f"small.gguf at position {position} on cpu: expected {message}"):
        runner.feed(position, ids, scored)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slot": 0}, r"distinct slots below 2, got \[0, 0\]"),
        ({"slot": 2}, "distinct slots below 2"),
        ({"pages": [1]}, "pages for positions up to 257, got 1 pages"),
        ({"pages": [1, 1]}, "distinct pages below 3"),
        ({"pages": [1, 3]}, "distinct pages below 3"),
    ],
)
def test_a_bad_slot_or_page_is_stopped_before_the_step_runs(small, changes, message):
    runner = WatchedRunner(small, make_backend("cpu"), slots=2, spare_pages=1)
    second = Rows.committed(256, [5], 1)._replace(slot=1, pages=[1, 2])
    assert len(runner.step([Rows.committed(0, [5], 1), second])) == 2
    with pytest.raises(RunFailure, match=f"guard in .* expected {message}"):
        runner.step([Rows.committed(0, [5], 1), second._replace(**changes)])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("tensor", ["blk.0.attn_v", "blk.0.attn_k", "blk.1.ffn_gate", "output"])
def test_a_nan_in_any_weight_reaches_the_guard_on_the_logits(name, tensor, tmp_path):
    metadata, tensors = tiny.llama_parts(("Q8_0",), width=64, hidden=96, heads=2, head_size=32)
    tensors[f"{tensor}.weight"][1][3, :2] = np.array([np.nan], np.float16).view(np.uint8)
    runner = WatchedRunner(
        ModelFile.open(tiny.write_gguf(tmp_path / "nan.gguf", metadata, tensors)), make_backend(name)
    )
    with pytest.raises(GuardError, match="nan.gguf at position 2.*logits that are finite"):
        generate(runner, [5, 6, 7], GREEDY, 1)


def test_a_failing_device_is_reported_with_the_step_and_its_free_memory(small, monkeypatch):
    def fail(*_):
        raise RuntimeError("illegal address")

    backend = make_backend("cpu")
    runner = WatchedRunner(small, backend, graphs=False)
    monkeypatch.setattr(backend.ops, "attend", fail)
    monkeypatch.setattr(backend, "condition", lambda: " and 5 MiB free")
    with pytest.raises(RunFailure, match="position 9 on cpu failed, with 2 rows and 5 MiB free: illegal address"):
        runner.feed(9, [5, 6], 1)


class Recorder:
    """Stands behind the guards, and keeps one call of each op."""

    def __init__(self):
        self.calls = {}

    def __getattr__(self, op):
        return lambda *arguments: self.calls.setdefault(op, arguments)


def spoiled(value):
    """Copies of a call's arguments, each with one of its tensors on the wrong device."""
    if torch.is_tensor(value):
        yield value.to("meta")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from (dataclasses.replace(value, **{field.name: x}) for x in spoiled(getattr(value, field.name)))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from (getattr(value, "_make", tuple)([*value[:index], x, *value[index + 1 :]]) for x in spoiled(item))


def test_every_tensor_of_every_op_is_checked(tmp_path):
    backend, file = make_backend("reference"), tiny.model(tmp_path, "qwen35moe")
    backend.ops = recorder = Recorder()
    with_head(file, file, backend)
    own = sidecars.backbone_of(tiny.sizes_of("deepseek4"))
    head = sidecars.write_block_drafter(tmp_path / "d.gguf", own, [1], rank=16, reduced=50)
    with_head(tiny.model(tmp_path, "deepseek4", ratios=(4, 4)), head, backend)
    for kind in (sidecars.lilicorr, sidecars.dflash2):
        head = sidecars.write_block_drafter(tmp_path / "d.gguf", tiny.sizes_of("qwen3"), [1], head=kind)
        with_head(tiny.model(tmp_path, "qwen3"), head, backend)
    for architecture in ("nemotron_h", "lfm2", "deepseek2", "qwen4exp"):
        WatchedRunner(tiny.model(tmp_path, architecture), backend)
    assert recorder.calls.keys() == {name for name in vars(Ops) if not name.startswith("_")}
    for op, arguments in recorder.calls.items():
        for bad in spoiled(arguments):
            with pytest.raises(GuardError, match=f"{op} .* on cpu, got meta"):
                getattr(GuardedOps(None, backend.device), op)(*bad)
