"""Carries a layer's inputs from a card to its experts on the CPU, and their result back: one pinned copy each way."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from longdraft.runtime.backends.backend import Mailbox, Transfer, padded_rows
from longdraft.runtime.backends.cuda.batch import HEADER_WORDS, live_rows
from longdraft.runtime.backends.cuda.launcher import Launcher
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.tiles import COPY_BLOCK
from longdraft.runtime.backends.ops import Batch
from longdraft.runtime.backends.sizes import ceil_div


@triton.jit
def pack_rows(
    batch: tl.tensor, sources: tl.tuple, widths: tl.tuple, packet: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr
) -> None:
    """The packet's first row gets the batch table's header. Each later row gets one live row of every source."""
    wait_for_inputs()
    row, column = tl.program_id(0), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    is_header = (row == 0) & (column < HEADER_WORDS)
    tl.store(packet + column, tl.load(batch + column, is_header), is_header)
    if row < live_rows(batch):
        out = packet + (row + 1) * stride
        for index in tl.static_range(len(sources)):
            inside = column < widths[index]
            tl.store(out + column, tl.load(sources[index] + row * widths[index] + column, inside), inside)
            out += widths[index]


def _words(rows: Tensor) -> Tensor:
    return padded_rows(rows).view(torch.int32)


class PinnedTransfer(Transfer):
    """The step waits for the card once, in `send`. That wait also ends the last copy from the result's buffer."""

    def __init__(
        self,
        pairs: Sequence[tuple[Tensor, Tensor]],
        launch: Launcher,
        mailbox: Callable[[Tensor], Mailbox],
        packet: Tensor,
    ) -> None:
        super().__init__(pairs)
        self._launch, self._packet = launch, mailbox(packet)
        self._sources = tuple(_words(here) for here, _ in pairs)
        self._twins = [_words(there).numpy() for _, there in pairs]
        self._result = mailbox(self._sources[-1])

    def record(self, batch: Batch) -> None:
        widths, packet = tuple(source.shape[1] for source in self._sources), self._packet.tensor
        grid = batch.width, ceil_div(max(widths), COPY_BLOCK)
        self._launch(pack_rows, grid, batch.table, self._sources, widths, packet, packet.shape[1], SIZE=COPY_BLOCK)

    def start(self, rows: int) -> None:
        self._packet.request(1 + rows)

    def send(self, batch: Batch, host_batch: Batch, rows: int) -> None:
        self._packet.await_request()
        packet, start = self._packet.host, 0
        host_batch.table.numpy()[: HEADER_WORDS.value] = packet[0, : HEADER_WORDS.value]
        for twin in self._twins:
            twin[:rows] = packet[1 : 1 + rows, start : start + twin.shape[1]]
            start += twin.shape[1]

    def bring_back(self, rows: int) -> None:
        self._result.host[:rows] = self._twins[-1][:rows]
        self._result.send(0, rows)
