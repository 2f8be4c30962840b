"""Writes one of the models of `longdraft bench --synthetic` to a file that stays, with its MTP head if it has one.

python -m benchmarks.tools.synthetic qwen3.6-35b-a3b OUT.gguf --layers 12
"""

from dataclasses import replace
from pathlib import Path

import typer

from longdraft.runtime.models.synthetic.synthetic import REAL, write_model


def main(name: str, path: Path, layers: int = 0, experts: int = 0) -> None:
    sizes, matrix_type = REAL[name]
    write_model(path, replace(sizes, layers=layers or sizes.layers, experts=experts or sizes.experts), matrix_type)


if __name__ == "__main__":
    typer.run(main)
