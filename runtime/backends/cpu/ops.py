"""Each op as calls of compiled kernels."""

import struct
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from runtime.backends.backend import Step
from runtime.backends.cpu import attention, matmul, packing, sample, staging
from runtime.backends.cpu.builder import F32, LANES, vec
from runtime.backends.cpu.compiler import Emitter, compiled
from runtime.backends.cpu.isa import Isa
from runtime.backends.cpu.kernel import Kernel
from runtime.backends.cpu.pool import Pool, make_table
from runtime.backends.ops import Gated, KvCache, Normed, Rotation, Source, Span, Target, Weight
from runtime.backends.sizes import ceil_div
from runtime.backends.workspace import Workspace

Argument = Span | Tensor | int | float

_TILE_BYTES = 256 << 10  # of weights; long enough to stream well
_TILES_PER_THREAD = 6  # so that the threads finish together


def _words(argument: Argument) -> list[int]:
    """A matrix is passed as its address and its bytes per row; anything else as one word."""
    if isinstance(argument, Span):
        return [argument.state.data_ptr()]
    if isinstance(argument, Tensor):
        return [argument.data_ptr(), argument.stride(0) * argument.element_size()][: 1 + (argument.ndim == 2)]
    return list(struct.unpack("i", struct.pack("f", argument))) if isinstance(argument, float) else [argument]


def take_rows(k: Kernel) -> None:
    (first, live), (origin, _) = k.span(), k.span()
    x, out = k.matrix(), k.matrix()
    k.tile(k.constant(first.type, 1))
    with k.loop(0, live) as row, k.loop(0, out.row_bytes, 4 * LANES) as offset:
        (out[row] + offset).store((x[first - origin + row] + offset).load(vec(F32)))


class CpuOps:
    def __init__(self, isa: Isa, threads: int, zeros: Callable[..., Tensor]) -> None:
        self._isa, self._threads = isa, threads
        self._pool = Pool(isa, threads)
        self._workspace = Workspace(zeros)
        self._recording: list[list[int]] | None = None

    def _launch(self, kernel: tuple[Emitter, *tuple[Hashable, ...]], *arguments: Argument) -> None:
        """Run a kernel now, or add it to the table that is being recorded."""
        call = [compiled(self._isa, *kernel).address, *(word for argument in arguments for word in _words(argument))]
        if self._recording is None:
            self._pool.run(make_table([call]))
        else:
            self._recording.append(call)

    def record(self, step: Step) -> Step:
        self._recording = []
        try:
            step()
            table = make_table(self._recording)
        finally:
            self._recording = None
        return lambda: self._pool.run(table)

    def embed(self, span: Span, tokens: Tensor, table: Weight, out: Tensor) -> None:
        self._launch((packing.embed, table.type), span, tokens, table.columns, table.data[0], out)

    def rotation(self, span: Span, turns: Tensor, magnitude: float, out: Rotation) -> None:
        self._launch((attention.rotation,), span, turns, len(turns), float(magnitude), out.cos, out.sin)

    def linear(self, span: Span, source: Source, targets: Sequence[Target], add: bool = False) -> None:
        staged = {name: self._stage(span, source, name) for name in dict.fromkeys(w.type for w, _ in targets)}
        for weight, out in targets:
            panels = weight.data[0]
            per_tile = min(_TILE_BYTES // panels.shape[1], len(panels) // (_TILES_PER_THREAD * self._threads))
            sizes = len(panels), max(per_tile, 1), weight.columns
            self._launch((matmul.matmul, weight.type), span, *sizes, add, panels, staged[weight.type], out)

    def attend(self, span: Span, q: Tensor, k: Tensor, v: Tensor, turn: Rotation, cache: KvCache, out: Tensor) -> None:
        options = cache.head_size, cache.keys.type, cache.values.type
        shared = span, cache.heads, cache.keys.data[0], cache.values.data[0], q.shape[1] // k.shape[1]
        self._launch((attention.turn_and_store, *options), *shared, q, k, v, turn.cos, turn.sin)
        self._launch((attention.attention, *options), *shared, q, out)

    def take_rows(self, span: Span, whole: Span, x: Tensor, out: Tensor) -> None:
        self._launch((take_rows,), span, whole, x, out)

    def sample(self, span: Span, logits: Tensor, tokens: Tensor, settings: Tensor, picks: Tensor) -> None:
        work = self._workspace.get("sample", span.width, sample.work_words(logits.shape[1]), dtype=torch.int32)
        self._launch((sample.sample,), span, tokens, settings, logits.shape[1], logits, work, picks)

    def _stage(self, span: Span, source: Source, type_name: str) -> Tensor:
        layout, columns, batch = staging.StagedBlock.of(type_name), source.x.shape[1], self._isa.tokens
        shape = ceil_div(span.width, batch), ceil_div(columns, layout.values) * batch * layout.nbytes
        staged = self._workspace.get(type_name, *shape, dtype=torch.uint8)
        extra: tuple[Argument, ...] = ()
        if isinstance(source, Normed):
            extra = source.scale, float(source.eps)
        elif isinstance(source, Gated):
            extra = (source.gate,)
        self._launch((staging.stage, type_name, type(source).__name__), span, columns, staged, source.x, *extra)
        return staged
