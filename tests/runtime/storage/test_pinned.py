"""Compares this release with earlier ones. Run files and prompt caches trust the version numbers that these guard."""

import pytest

from longdraft.runtime.backends.cpu.backend import CpuBackend
from longdraft.runtime.backends.cpu.isa import best_isa
from longdraft.runtime.generation.events import Note, Token
from longdraft.runtime.models.model import ARCHITECTURES
from longdraft.runtime.storage.arithmetic import ARITHMETIC, CPU_LOGIT_HASHES
from longdraft.runtime.worker.job import PromptCache
from tests.support import pinned
from tests.support.backends import make_backend, same_bits
from tests.support.runs import random_prompt


@pytest.mark.parametrize("kernels", ["avx512vnni", "avx2", "neon"])
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *pinned.OTHER_TYPES])
def test_the_logits_have_the_bits_of_this_arithmetic_version(architecture, kernels, tmp_path):
    found = pinned.logits_hash(tmp_path, architecture, make_backend(kernels))
    assert found == CPU_LOGIT_HASHES[ARITHMETIC][architecture], "the bits changed: see runtime/storage/arithmetic.py"


def test_the_hash_sees_a_change_of_rounding(tmp_path):
    """The portable kernels round each product before they add it, and the native ones do not."""
    assert pinned.logits_hash(tmp_path, "qwen2", make_backend("portable")) != CPU_LOGIT_HASHES[ARITHMETIC]["qwen2"]


@pytest.mark.skipif(not best_isa().fuses, reason="the file was written by the native kernels")
def test_a_stored_state_file_continues_with_the_bits_of_a_fresh_run(tmp_path):
    prompt = pinned.STATE_PROMPT + random_prompt(5, seed=1)
    fresh, fresh_logits = pinned.run_hybrid(tmp_path, prompt, None)
    resumed, logits = pinned.run_hybrid(tmp_path, prompt, PromptCache(pinned.STATE_FILE, writes=False))
    assert [event for event in resumed if isinstance(event, Note)] == []
    assert resumed[-1].stats.reused_tokens == len(pinned.STATE_PROMPT)
    assert [event for event in resumed if isinstance(event, Token)] == [x for x in fresh if isinstance(x, Token)]
    assert same_bits(logits, fresh_logits)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tensors_without_torch_give_the_same_bits(architecture, tmp_path):
    backend = CpuBackend(2, with_torch=False)
    if not best_isa().fuses:
        pytest.skip("the portable kernels round differently")
    assert pinned.logits_hash(tmp_path, architecture, backend) == CPU_LOGIT_HASHES[ARITHMETIC][architecture]
