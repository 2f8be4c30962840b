"""Compares our token ids with llama.cpp's, on seeded text with HTML, code, many scripts and odd white space.

    python -m benchmarks.quality.token_ids PATH/llama-tokenize MODEL.gguf...

A file that holds only a vocabulary is enough. The exit code is 1 if any ids differ.
"""

import json
import os
import random
import subprocess
from pathlib import Path

import typer

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer

_PHRASES = (
    '<table><tr><td class="a b">1,234.50</td></tr></table> <h1>Title</h1> <br/> <code>x&lt;y</code>',
    "def parseHTTPReply(x_1):\n\treturn {'a': [0x1F, 3e-10]}  # it's DONE, we'LL see",
    "https://example.org/a/b?q=1&r=%20 C:\\Users\\new 2027-01-04T10:00:00 1234567890123",
    "Größe naïve ÉCOLE İstanbul Tiếng Việt cafe\u0301 Привет, МИР! Ελληνικά Հայերեն ქართული",  # noqa: RUF001
    "你好，世界。 日本語のテキスト、カタカナ 안녕하세요 １２３ＡＢＣ",  # noqa: RUF001
    "مرحبا بالعالم ٣٤٥ שלום עולם नमस्ते दुनिया தமிழ் สวัสดีครับ",
    "😀 👩\u200d💻 🇩🇪 ∑x² ≤ ½ € “quoted” … →",
)
_GAPS = "", "", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", " \n ", "    ", "\u00a0", "\u3000"


def _text(pieces: int) -> str:
    """Random slices of the phrases, so that every kind of character meets every other."""
    rng, parts = random.Random(0), []
    for _ in range(pieces):
        phrase = rng.choice(_PHRASES)
        start = rng.randrange(len(phrase))
        parts += [phrase[start : start + rng.randint(1, 40)], rng.choice(_GAPS)]
    return "".join(parts)


def _theirs(program: Path, model: Path, text: str) -> list[int]:
    command = [str(program), "-m", str(model), "--stdin", "--ids", "--no-escape", "--log-disable"]
    ids: list[int] = json.loads(subprocess.check_output(command, input=text.encode()))
    return ids


def main(llama_tokenize: Path, models: list[Path], pieces: int = 10_000) -> None:
    text, differs = _text(pieces), False
    for model in models:
        tokenizer = Tokenizer(ModelFile.open(model))
        ours, theirs = tokenizer.encode(text), _theirs(llama_tokenize, model, text)
        if ours == theirs:
            print(f"{model.name}: all {len(ours):,} ids are equal")
            continue
        differs, first = True, len(os.path.commonprefix([ours, theirs]))
        print(f"{model.name}: the ids differ from index {first:,} on")
        for name, ids in ("longdraft", ours), ("llama.cpp", theirs):
            print(f"  {name}: {[tokenizer.vocabulary.texts[token] for token in ids[max(first - 3, 0) : first + 5]]}")
    raise typer.Exit(differs)


if __name__ == "__main__":
    typer.run(main)
