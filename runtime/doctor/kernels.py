"""Checks a device's kernels on a tiny model: against the reference, across step widths, and in a captured step."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from longdraft.gguf_loader.blocks import BLOCK_TYPES
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.batch_table import encode
from longdraft.runtime.backends.host_tensor import reinterpreted
from longdraft.runtime.backends.ops import Batch, Candidates, Lattice
from longdraft.runtime.backends.sampling_rule import DRAFT_LIMIT, DRAFT_WORDS
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, ROW_ALIGNMENT, BatchShape
from longdraft.runtime.doctor.cases import FLOAT_CACHE, Case
from longdraft.runtime.doctor.probes import Scores, scores
from longdraft.runtime.engine.open_backends import open_backend
from longdraft.runtime.models.model import Model
from longdraft.runtime.models.synthetic.synthetic import write_model
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage

_REFERENCE = Device("CPU", "reference", 0)
_CPU = Device("CPU", "cpu", 0)
# The error that an op's output may have, as a share of its size, by the coarsest numbers that go into it.
_FLOAT32_ERROR, _FLOAT16_ERROR, _INTEGER_ERROR = 2e-3, 0.02, 0.12
_SCORED = 16  # tokens at the end of a case's text, whose logits are compared


def check_kernels(device: Device, threads: int | None, case: Case | None) -> str | None:
    """Return what is wrong, or None."""
    if case is None:
        results = (list(_draft_chain(open_backend(each, threads))) for each in (device, _REFERENCE))
        return next((f"{op} is wrong" for (op, got), (_, exact) in zip(*results, strict=True) if got != exact), None)
    with placed_on(device, case) as (placed, ids):
        if case.moves_experts:
            return _moved_experts(placed, threads, ids)
        fault = _distance_from_reference(placed, threads, ids, _allowed_error(case, device))
        if fault or device.backend == "reference":  # The reference back end does not promise equal bits.
            return fault
        return _changed_bits(placed, threads, ids)


@contextmanager
def placed_on(device: Device, case: Case) -> Iterator[tuple[ModelPlan, list[int]]]:
    """Write the case's model to a temporary file. Yield its plan, and the text to run."""
    with tempfile.TemporaryDirectory() as folder:
        model = Model.read(ModelFile.open(write_model(Path(folder, "tiny.gguf"), case.sizes, case.type_of)))
        settings = EngineSettings(512, 128, cache_types=case.cache)
        ids = np.random.default_rng(0).integers(case.sizes.vocabulary, size=case.tokens).tolist()
        yield ModelPlan(model, settings, (Stage(device, model.all_units),)), ids


def _allowed_error(case: Case, device: Device) -> float:
    if case.cache == FLOAT_CACHE and case.weights == "F32":
        return _FLOAT32_ERROR
    is_cache_coarse = any(kind.is_coarser_than_f16 for kind in case.cache)
    # A card multiplies quantized experts as integers. Before sm_80, it does so with all quantized weights.
    is_float = case.weights not in BLOCK_TYPES or (device.capability >= 80 and "moe" not in case.sizes.architecture)
    return _FLOAT16_ERROR if device.backend == "cuda" and is_float and not is_cache_coarse else _INTEGER_ERROR


def _distance_from_reference(placed: ModelPlan, threads: int | None, ids: list[int], allowed: float) -> str | None:
    on_reference = replace(placed, stages=(Stage(_REFERENCE, placed.model.all_units),))
    got, exact = (scores(each, threads, ids, _SCORED) for each in (placed, on_reference))
    for place, error in got.trace.errors(exact.trace).items():
        if error > allowed:
            return f"{place} is off by {error:.1%}" if error < 100 else f"{place} is off by over 100 times its size"
    if not np.isfinite(got.logits).all():
        return "the logits are not finite"
    return "sample picks other tokens" if allowed == _FLOAT32_ERROR and got.picks != exact.picks else None


def _changed_bits(placed: ModelPlan, threads: int | None, ids: list[int]) -> str | None:
    """The wide run has prefill steps, and then one step for all the scored rows. The narrow run only decodes."""
    narrow_plan = replace(placed, settings=replace(placed.settings, chunk=MAX_SPAN_ROWS))
    wide = scores(placed, threads, ids, _SCORED, "bits")
    narrow = scores(narrow_plan, threads, ids, _SCORED, "bits", scored_per_step=1)
    if difference := wide.trace.first_difference(narrow.trace):
        position, place = difference
        return f"{place} gives other bits in a narrow step than in a wide one, at position {position}"
    if not narrow.has_bits_of(wide):
        return "sample picks other tokens in a narrow step than in a wide one"
    if not scores(placed, threads, ids, _SCORED, None).has_bits_of(wide):
        return "a captured step gives other results than an uncaptured one"
    return None


def _moved_experts(placed: ModelPlan, threads: int | None, ids: list[int]) -> str | None:
    """The prompt is one wide step, and each scored token has a decoding step."""
    in_ram = replace(placed.stages[0], host=_CPU, hosted=frozenset(placed.model.layers_with_experts))
    settings = replace(placed.settings, least_streamed_rows=0)

    def run(stage: Stage) -> Scores:
        return scores(replace(placed, settings=settings, stages=(stage,)), threads, ids, _SCORED, None, 1)

    on_cpu = run(in_ram)
    for where, stage in (
        ("on the card", placed.stages[0]),
        ("that are streamed and cached", replace(in_ram, cache_slots=2, streams_experts=True)),
    ):
        if not run(stage).has_bits_of(on_cpu):
            return f"experts {where} give other bits than on the CPU"
    return None


def _draft_chain(backend: Backend) -> Iterator[tuple[str, object]]:
    def words(*values: int) -> torch.Tensor:
        return backend.constant(np.array(values, np.int32))

    batch = Batch(words(*encode([(0, 1, [3], 1, 1, 0)])), words(0, 0).view(1, 2), BatchShape(1, 1, True))
    x, out = backend.rows(1, 3).fill_(2), backend.rows(1, 9)
    backend.ops.scatter(batch, x, words(7, 0, 4), out)
    yield "scatter", out.tolist()
    picks = words(5, np.float32(0.5).view(np.int32).item()).view(1, 2)
    history, drafts = words(0, 0, 0).view(1, 3), words(*[0] * DRAFT_WORDS).view(1, DRAFT_WORDS)
    drafts[0, DRAFT_LIMIT] = 2
    backend.ops.extend(batch, picks, None, history, drafts)
    yield "extend", [each.tolist() for each in (batch.table, history, drafts)]
    yield from _lattice(backend)


def _lattice(backend: Backend) -> Iterator[tuple[str, object]]:
    """One block of three rows. Its numbers are small and whole, so every back end must give exactly the same."""
    rng, ops, size = np.random.default_rng(0), backend.ops, ROW_ALIGNMENT

    def batch_of(ids: list[int], source: int) -> Batch:
        table, pages = (backend.constant(np.array(x, np.int32)) for x in (encode([(0, 0, ids, 0, 0, source)]), [0, 0]))
        return Batch(table, pages.view(1, 2), BatchShape(len(ids), 1, True))

    def filled(values: np.ndarray) -> torch.Tensor:
        return backend.rows(*values.shape).copy_(torch.tensor(values, dtype=torch.float32))

    block, (x, out) = batch_of([1, 2, 2], 0), (filled(rng.integers(-3, 4, (3, 2 * size))) for _ in range(2))
    base = backend.constant(rng.integers(-3, 4, 4 * size).astype(np.float32))
    ops.span_convolution(block, x, filled(rng.integers(-3, 4, (3, 4))), base, out)
    yield "span_convolution", out.tolist()
    ids, slots = (reinterpreted(backend.rows(3, columns), "int32") for columns in (2, 1))
    found = Candidates(ids, backend.rows(3, 2), slots)
    ops.top_candidates(block, x, found)
    yield "top_candidates", [each.tolist() for each in (ids, found.logits, slots)]
    qkv = rng.integers(-3, 4, (3, 2, 3, size)) * np.array([0, 1, 1])[:, None]  # with no queries, the bias decides
    bias = backend.constant(np.where(np.arange(16) % 2, 0, -1e4).astype(np.float32))
    ops.attend_candidates(block, filled(qkv.reshape(3, -1)), bias, 2, 1, out)
    yield "attend_candidates", out.tolist()
    logits, vectors = backend.rows(1, 2 * size), filled(rng.integers(-3, 4, (3, size)))
    ops.score_candidates(batch_of([int(ids[1, 1])], 2), Lattice(found, vectors, x, out, vectors, True), logits)
    yield "score_candidates", logits.tolist()
