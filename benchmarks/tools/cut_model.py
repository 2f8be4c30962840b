"""Writes the first layers of a published model, with its real widths and weight types, and with random weights.

    python -m benchmarks.tools.cut_model glm-4.7-flash-q4_k_m OUT.gguf --layers 9 --vocabulary 30000

The names are those of `tests/data/published`. llama.cpp and ik_llama.cpp load the result too.
"""

import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.random_weights import TOKENS, random_matrix, tokenizer_keys
from longdraft.gguf_loader.sparse_file import write_sparse_gguf
from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.models.synthetic.synthetic import random_tensors
from tests.support.published import parts_of

_PER_EXPERT = "_exps.", "ffn_gate_inp.weight", "ffn_gate_inp.bias", "exp_probs_b"  # in names of tensors
_DISTINCT_ROWS = 4099  # A matrix's rows are drawn from so many, which is much quicker than making each.


def _random_bytes(tensor: StoredTensor, experts: int, seed: int) -> NDArray[Any]:
    if tensor.type in ("F32", "I32"):
        shapes = {tensor.name.removesuffix(".weight"): tensor.shape}
        ((_, values),) = random_tensors(shapes, experts, lambda _: "F32", seed).values()
        return values
    rng, rows = np.random.default_rng(seed), math.prod(tensor.shape[:-1])
    # With small embeddings, all tokens would soon look alike, and would choose the same experts.
    spread = 1 if tensor.name.startswith("token_embd") else 0
    distinct = random_matrix(rng, tensor.type, min(rows, _DISTINCT_ROWS), tensor.shape[-1], spread)
    return distinct[rng.integers(len(distinct), size=rows)] if rows > len(distinct) else distinct


def main(
    name: str,
    out: Path,
    layers: int = 8,
    vocabulary: int = 30000,
    experts: Annotated[int, typer.Option(help="0 keeps them all.")] = 0,
) -> None:
    metadata, tensors = parts_of(name)
    prefix = f"{metadata['general.architecture']}."
    whole_vocabulary = next(shape[0] for each, _, shape in tensors if each == "token_embd.weight")
    blocks, experts = metadata[f"{prefix}block_count"], experts or metadata.get(f"{prefix}expert_count", 0)
    kept = []
    for each, type_name, shape in tensors:
        if not each.startswith("blk.") or int(each.split(".")[1]) < layers:
            shape = tuple(vocabulary if size == whole_vocabulary else size for size in shape)
            kept.append((each, type_name, (experts, *shape[1:]) if any(x in each for x in _PER_EXPERT) else shape))
    changed = {"block_count": layers, "expert_count": experts, "nextn_predict_layers": 0, "vocab_size": vocabulary}
    metadata = {
        key: value[:layers]
        if isinstance(value, list) and len(value) >= blocks
        else changed.get(key.removeprefix(prefix), value)
        for key, value in metadata.items()
        if not key.startswith("tokenizer.")
    }
    write_sparse_gguf(out, metadata | tokenizer_keys(vocabulary - len(TOKENS)), kept)
    with out.open("r+b") as file:
        for seed, tensor in enumerate(ModelFile.open(out).tensors.values()):
            file.seek(tensor.offset)
            _random_bytes(tensor, experts, seed).tofile(file)


if __name__ == "__main__":
    typer.run(main)
