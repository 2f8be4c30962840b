"""How far each cache type moves the next token's distribution from the f16 cache's, late in a long text.

    python -m benchmarks.quality.cache_quality MODEL.gguf TEXT turbo3 turbo4 turbo3:0

A number after a colon is the exact tail. As in llama-perplexity, the second half of the context is scored.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
import typer

from benchmarks.common.runners import load
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.backends.cache_types import CACHE_TYPES, with_tail
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.models.dry_run import Requirements
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.footprint import state_bytes
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.sampling import Sampling


def _settings(cache: str, context: int) -> EngineSettings:
    name, _, tail = cache.partition(":")
    types = CACHE_TYPES[name], CACHE_TYPES[name]
    return EngineSettings(context, cache_types=with_tail(types, int(tail)) if tail else types)


def _logprobs(model: Path, settings: EngineSettings, ids: list[int]) -> Iterator[torch.Tensor]:
    """For the rows of each step of the second half."""
    runner, half = load(model, settings), len(ids) // 2
    runner.sampler.set(0, Sampling(0, temperature=0).packed(runner.vocabulary))
    for position in range(0, half, runner.chunk):
        runner.step_alone(Rows.committed(position, ids[position : min(position + runner.chunk, half)], 0, ids))
    for position in range(half, len(ids), MAX_SPAN_ROWS):
        rows = ids[position : position + MAX_SPAN_ROWS]
        runner.step_alone(Rows.committed(position, rows, len(rows), ids))
        yield torch.from_numpy(runner.sampler.logits[: len(rows)].cpu().numpy()).log_softmax(1)


def main(model: Path, text: Path, caches: list[str], context: int = 8192) -> None:
    torch.set_num_threads(1)  # its threads would spin beside the runner's
    file = ModelFile.open(model)
    ids = Tokenizer(file).encode(text.read_text("utf-8")[: 10 * context])[:context]
    needs = Requirements.of(unit.needs for unit in Model.read(file).units)
    exact = list(_logprobs(model, _settings("f16", context), ids))
    half_bytes = state_bytes(needs, _settings("f16", context), "cpu")
    print("| cache | bytes a token | bits a value | mean KL | 99.9th percentile |\n|---|---|---|---|---|")
    print(f"| f16 | {half_bytes / context:,.0f} | 16 | | |", flush=True)
    for cache in caches:
        pairs = zip(exact, _logprobs(model, _settings(cache, context), ids), strict=True)
        divergences = torch.cat([(p.exp() * (p - q)).sum(1) for p, q in pairs])
        size = state_bytes(needs, _settings(cache, context), "cpu")
        figures = f"{divergences.mean():.4f} | {divergences.quantile(0.999):.3f}"
        print(f"| {cache} | {size / context:,.0f} | {16 * size / half_bytes:.2f} | {figures} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
