"""The back ends that shared tests run on, by name."""

import pytest
import torch

from longdraft.runtime.backends.batch_table import encode, table_words
from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.backends.ops import Batch
from longdraft.runtime.backends.sizes import PAGE, BatchShape
from tests.support.cuda_stand_ins import RecordingCard

PAGES = 64
HAS_CARD = torch.cuda.is_available()  # Without one, the tests marked `gpu` run in the PTX executor.
CARD = pytest.param("cuda", marks=pytest.mark.gpu)
FAST = ["cpu", CARD]
ALL = ["reference", *FAST]
# Each form of the kernels: the CPU's instruction sets, and the card's.
KERNELS = ["avx512vnni", "vnni-emulated", "avx2", "neon", "portable", CARD]
SPARE_KERNELS = ("vnni-emulated", "portable")  # slow, and no machine's first choice
QUICK_KERNELS = [pytest.param(name, marks=pytest.mark.slow) if name in SPARE_KERNELS else name for name in KERNELS]


def make_backend(name, threads=2):
    if name == "reference":
        from longdraft.runtime.backends.reference.backend import ReferenceBackend

        return ReferenceBackend()
    return _cuda(name) if name.startswith("cuda") else _cpu(name, threads)


def _cuda(name):
    """`cuda-idle` allocates memory but runs no kernel, so its tests need no `gpu` mark."""
    pytest.importorskip("triton")
    from longdraft.runtime.backends.cuda.backend import CudaBackend

    return CudaBackend(RecordingCard() if name == "cuda-idle" else None)


def _cpu(name, threads):
    from longdraft.runtime.backends.cpu.backend import CpuBackend
    from longdraft.runtime.backends.cpu.isa import usable_isas
    from tests.support.emulated_vnni import EMULATED_VNNI

    isas = {isa.name: isa for isa in (*usable_isas(), EMULATED_VNNI)} | {"cpu": None}
    if name not in isas:
        pytest.skip(f"this processor has no {name}")
    return CpuBackend(threads, isas[name])


def cache_types(names):
    """From one name, or from the keys' and the values' with a space between."""
    return tuple(CACHE_TYPES[name] for name in (names.split() * 2)[:2])


def batch_of_spans(backend, spans, width=16, pages=None):
    """Each span is as `batch_table.encode` takes it. `pages` is the page table; by default it is in order."""
    pages = torch.arange(PAGES + 1)[None] % PAGES if pages is None else torch.as_tensor(pages)
    shape = BatchShape(width, min(len(pages), width), width <= 16)
    words = encode(spans)
    table = torch.tensor(words + [0] * (table_words(shape) - len(words)), dtype=torch.int32)
    return Batch(backend.constant(table), pages.to(backend.device, torch.int32), shape)


def batch_of(backend, first, live, width=16, state_at=None, state_until=None, ids=None, capacity=None):
    """One sequence. `capacity` is the most positions that it can have."""
    span = 0, first, [0] * live if ids is None else ids, first if state_at is None else state_at, state_until or 0, 0
    count = -(-capacity // PAGE) if capacity else PAGES
    return batch_of_spans(backend, [span] if live else [], width, torch.arange(count + 1)[None] % count)


def rows_of(backend, values, width=16):
    buffer = backend.rows(width, values.shape[1])
    buffer[: len(values)] = torch.as_tensor(values)
    return buffer


def same_bits(a, b):
    return torch.equal(a.cpu().contiguous().view(torch.int32), b.cpu().contiguous().view(torch.int32))
