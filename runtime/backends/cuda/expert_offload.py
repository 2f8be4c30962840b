"""Lets a card work on experts that are kept in RAM. The bits are the same wherever an expert is computed.

| step | the card | the CPU |
|---|---|---|
| decoding, with a cache | multiplies by the cached experts, and adds up all products | multiplies by the others |
| wide enough to pay for the copy | does everything, on streamed and cached experts | gathers experts for the copy |
| any other | waits | does everything |
"""

import timeit
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from longdraft.gguf_loader.progress import say
from longdraft.runtime.backends.backend import Mailbox
from longdraft.runtime.backends.batch_table import LIVE_ROWS
from longdraft.runtime.backends.cpu import layout as cpu_layout
from longdraft.runtime.backends.cpu.backend import CpuBackend
from longdraft.runtime.backends.cuda import layout
from longdraft.runtime.backends.cuda.backend import CudaBackend
from longdraft.runtime.backends.cuda.expert_cache import ExpertCache, HostedLayer
from longdraft.runtime.backends.cuda.expert_products import Window
from longdraft.runtime.backends.cuda.expert_stream import ExpertStream
from longdraft.runtime.backends.cuda.uploader import Uploader
from longdraft.runtime.backends.ops import Batch, Weight

_TIMINGS = 3  # The first one meets the page faults.
_TIMED_ROWS = 128  # enough for the CPU to be bound by arithmetic, as it is in any step that is worth streaming


class ExpertOffload:
    """It serves one stage. Its methods take the index of a layer among `layers`."""

    def __init__(self, backend: CudaBackend, host: CpuBackend, layers: Sequence[HostedLayer], streams: bool) -> None:
        card, count = backend.card, layers[0].on_card.experts.up.count
        piece_bytes = layout.piece_bytes(count, max(layer.expert_bytes for layer in layers))
        uploader = Uploader(card, host, piece_bytes)
        self.cache = ExpertCache(card, uploader, layers, backend.mailbox(len(layers), count))
        self.cache.fill()
        self.least_streamed_rows = 0  # `prepare_streaming` sets it
        self._backend, self._host, self._layers = backend, host, layers
        self._products = backend.ops.expert_products
        self._stream = None
        if streams:
            self._stream = ExpertStream(card, uploader, backend.zeros(layout.RING_PIECES, piece_bytes, dtype="uint8"))
        self._missed: dict[int, Mailbox] = {}  # the CPU's products, by the width of the step

    @property
    def streams(self) -> bool:
        return self._stream is not None

    # A decoding step takes these in order. `multiply_hits`, `multiply_misses` and `combine` are captured.

    def multiply_hits(self, index: int, batch: Batch) -> None:
        self._products.multiply_cached(batch, self._layers[index].on_card, self.cache.table.tensor[index])

    def skip_hits(self, index: int, rows: int) -> bool:
        """Take the cached experts out of the CPU's routing. Return whether any work is left for it."""
        call = self._layers[index].on_host
        experts = call.routing.experts.numpy()[:rows]
        is_hit = self.cache.choice.look_up(index, experts)
        experts[is_hit] = call.experts.up.count
        return not is_hit.all()

    def multiply_misses(self, index: int, host_batch: Batch) -> None:
        call = self._layers[index].on_host
        self._host.ops.expert_products(host_batch, call.source, call.routing, call.experts)

    def send_misses(self, index: int, width: int, rows: int) -> None:
        call = self._layers[index].on_host
        used, down = call.routing.experts.shape[1], call.experts.down
        products = self._host.workspace.get(cpu_layout.expert_products(width, used, down.columns, down.rows)[-1])
        mailbox = self._missed[width]
        mailbox.host[: rows * used] = products.numpy()[: rows * used].view(np.int32)
        mailbox.send(0, rows * used)

    def combine(self, index: int, batch: Batch) -> None:
        call = self._layers[index].on_card
        if batch.width not in self._missed:
            buffer = layout.missed_products(batch.width, call.routing.experts.shape[1], call.experts.down.rows)
            self._missed[batch.width] = self._backend.card.mailbox(self._backend.workspace.get(buffer))
        missed = self._missed[batch.width].tensor.view(torch.float32)
        self._products.combine_with_misses(batch, call, self.cache.table.tensor[index], missed)

    # A wide step.

    def stream(self, index: int, batch: Batch) -> None:
        self._stream_some(index, batch, self.cache.choice.missing(index))

    def prepare_streaming(self, batch: Batch, host_batch: Batch, least_rows: int | None) -> None:
        """The batch is empty. Unless `least_rows` is given, find the width at which streaming starts to gain."""
        for index in range(len(self._layers)):  # One expert is enough to compile a layer's kernels.
            self._stream_some(index, batch, self.cache.choice.missing(index)[:1])
        self._backend.wait()
        if least_rows is None:
            copy_seconds = min(timeit.repeat(partial(self._stream_and_wait, batch), number=1, repeat=_TIMINGS))
            least_rows = round(copy_seconds / self._cpu_seconds_per_row(host_batch))
            if least_rows > batch.width:
                gain = f"streaming experts to {self._backend.device} gains only from {least_rows:,} tokens in a step"
                say(f"{gain}, so the CPU computes them in prefill; raise -ub, or add --no-op-offload")
        self.least_streamed_rows = least_rows

    def _stream_and_wait(self, batch: Batch) -> None:
        self.stream(0, batch)
        self._backend.wait()

    def _stream_some(self, index: int, batch: Batch, missing: np.ndarray) -> None:
        layer = self._layers[index]
        in_ram = {id(slots): stack for stack, slots in layer.stacks}

        def windows(slots: Weight) -> Iterator[Window]:
            assert self._stream
            return self._stream.windows(in_ram[id(slots)], slots.data[0], missing)

        self._products.multiply_streamed(batch, layer.on_card, self.cache.table.tensor[index], windows)

    def _cpu_seconds_per_row(self, host_batch: Batch) -> float:
        """All rows choose the same experts, so that reading them costs as little for each row as in a wide step."""
        call, rows = self._layers[0].on_host, min(_TIMED_ROWS, host_batch.width)
        experts, header = call.routing.experts.numpy(), host_batch.table.numpy()
        experts[:rows], header[LIVE_ROWS] = np.arange(experts.shape[1]), rows
        run = partial(self._host.ops.expert_products, host_batch, call.source, call.routing, call.experts)
        seconds = min(timeit.repeat(run, number=1, repeat=_TIMINGS))
        header[LIVE_ROWS] = 0
        return seconds / rows
