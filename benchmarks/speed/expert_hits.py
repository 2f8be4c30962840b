"""Replays a trained model's routing through the policy of the expert cache. It needs no GPU, and times nothing.

    python -m benchmarks.speed.expert_hits ibm-granite/granite-3.1-1b-a400m-instruct TEXT...

transformers reads the first tokens of each text. They are then replayed as one run, a token in each step. A line of
JSON gives the result for each share of the experts that the cache holds.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
import typer
from numpy.typing import NDArray

from longdraft.runtime.backends.cuda.expert_choice import ExpertChoice, Swap

_SHARES = 0.125, 0.25, 0.5, 0.75
_MOST_SWAPS = 16  # about what one upload holds of Qwen3.6's experts


def routing(checkpoint: str, texts: list[Path], tokens: int) -> tuple[NDArray[np.int32], int]:
    """The chosen experts as [token, layer, rank], and the number of experts in a layer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    count, used, layers = model.config.num_local_experts, model.config.num_experts_per_tok, []

    def note_choice(router: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        (matrix,) = router.parameters()
        layers.append((inputs[0].flatten(0, -2) @ matrix.T).topk(used).indices)

    for name, module in model.named_modules():
        if name.endswith(".router"):
            module.register_forward_pre_hook(note_choice)
    chosen = []
    for path in texts:
        with torch.no_grad():
            model.base_model(tokenizer(path.read_text(), return_tensors="pt").input_ids[:, :tokens])
        chosen.append(torch.stack(layers, 1))
        layers.clear()
    return torch.cat(chosen).int().numpy(), count


def replay(chosen: NDArray[np.int32], experts: int, slots: int) -> dict[str, float]:
    """As on a card, an expert enters the cache one step after its victim has left."""
    choice, pending, copies = ExpertChoice(chosen.shape[1], experts, slots), list[Swap](), 0
    for token in chosen:
        for layer, own in enumerate(token):
            choice.look_up(layer, own[None])
        choice.age()
        choice.admit(pending)
        pending = choice.evict(_MOST_SWAPS)
        copies += len(pending)
    return {"hit_rate": round(choice.hits / choice.lookups, 3), "copies_per_lookup": round(copies / choice.lookups, 4)}


def main(checkpoint: str, texts: list[Path], tokens: int = 1000) -> None:
    chosen, experts = routing(checkpoint, texts, tokens)
    for share in _SHARES:
        print(json.dumps({"cached_share": share} | replay(chosen, experts, round(share * experts))))


if __name__ == "__main__":
    typer.run(main)
