"""The time per token that is spent outside the kernels, early and late in one long run of a tiny model.

    python -m benchmarks.speed.host_work

The run has n-gram drafts, all penalties, a stop string, the loop guard and --save. It uses one process, so the figure
covers both the loop and the printing. The model attends only to a window: a kernel that swept a long cache would
empty the processor's caches, and so slow any Python that follows it.
"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from longdraft.cli import app
from longdraft.cli.terminal.messages import say
from longdraft.runtime.backends.cpu.pool import Pool
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.models.synthetic.sizes import Sizes
from longdraft.runtime.models.synthetic.synthetic import write_model

_DEPTHS, _WINDOW = (10_000, 100_000), 5000
_FLAGS = (
    "-p hi -s 1 --ignore-eos --backend cpu -t 1 --no-recover --spec-type ngram-simple --repeat-penalty 1.1 "
    "--frequency-penalty 0.1 --dry-multiplier 0.8 -r never-seen --stop-on-loop"
)


def main() -> None:
    sizes = Sizes("deepseek4", 1, context=1 << 17, width=32, heads=2, kv_heads=1, rope_dims=16, ratios=(0, 0), hashed=0)
    run, append = Pool.run, Generation._append
    in_kernels, clock = 0.0, list[float]()

    def timed(pool: Pool, table: Any) -> None:
        nonlocal in_kernels
        start = time.perf_counter()
        run(pool, table)
        in_kernels += time.perf_counter() - start

    def counted(generation: Generation, token: int, is_forced: bool) -> Any:
        clock.append(time.perf_counter() - in_kernels)
        return append(generation, token, is_forced)

    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        model = write_model(Path(folder, "m"), sizes, lambda _: "F16")
        sys.argv[1:] = "-m", str(model), "--save", f"{folder}/run", "-n", str(_DEPTHS[-1]), *_FLAGS.split()
        patches = mock.patch.object(Pool, "run", timed), mock.patch.object(Generation, "_append", counted)
        with patches[0], patches[1], contextlib.redirect_stdout(nowhere), contextlib.suppress(SystemExit):
            app.main()
    for depth in _DEPTHS:
        say(f"up to token {depth:,}: {(clock[depth - 1] - clock[depth - 1 - _WINDOW]) / _WINDOW * 1e6:.0f} µs a token")


if __name__ == "__main__":
    main()
