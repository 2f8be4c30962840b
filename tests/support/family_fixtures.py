"""Checks a folder of tiny models against the results of llama.cpp and transformers that are stored beside them.

The folder has `NAME.gguf`, `NAME.npz` (tokens, and the logits of the last rows) and `greedy.json`.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from tests.support.backends import make_backend
from tests.support.runs import WatchedRunner, all_logits


def check(path: Path, cases: list[dict], backend: str) -> str:
    file, stored = ModelFile.open(path), np.load(path.with_suffix(".npz"))

    def logits(ids: list[int]) -> np.ndarray:
        return all_logits(WatchedRunner(file, make_backend(backend), cache="f32"), ids).numpy()

    expected = stored["transformers_logits"]
    error = abs(logits(stored["tokens"].tolist())[-len(expected) :] - expected).max()
    greedy = prompts = 0
    for case in cases:
        picks = logits(case["prompt_ids"] + case["greedy_ids"][:-1])[-len(case["greedy_ids"]) :].argmax(1)
        greedy += picks.tolist() == case["greedy_ids"]
    report = f"logits within {error:.1e}, greedy ids {greedy} of {len(cases)}"
    try:
        prompts = sum(Tokenizer(file).encode(case["prompt_text"]) == case["prompt_ids"] for case in cases)
    except BadInput as refusal:
        return f"{report}, tokenizer refused: {refusal}"
    return f"{report}, prompt ids {prompts} of {len(cases)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", default="cpu")
    arguments = parser.parse_args()
    for name, entry in json.loads((arguments.folder / "greedy.json").read_bytes()).items():
        try:
            print(f"{name}: {check(arguments.folder / f'{name}.gguf', entry['cases'], arguments.backend)}", flush=True)
        except BadInput as refusal:
            print(f"{name}: refused: {refusal}", flush=True)


if __name__ == "__main__":
    main()
