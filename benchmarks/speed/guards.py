"""The share of a decoding step that guards take, from a profile. Profiling slows Python, so this is an upper bound.

python -m benchmarks.speed.guards MODEL.gguf
"""

import cProfile
import pstats
from pathlib import Path

import typer

from benchmarks.common.runners import load
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.sampling import Sampling


def main(model: Path, steps: int = 50) -> None:
    runner = load(model, EngineSettings(512))
    runner.sampler.set(0, Sampling(0).packed(runner.vocabulary))
    with cProfile.Profile() as profile:
        for position in range(steps):
            runner.step_alone(Rows.committed(position, [0], 1, range(position)))
    times = pstats.Stats(profile).get_stats_profile().func_profiles
    guards = times["shape_of"].cumtime + times["_collect"].tottime  # before and after the step
    print(f"{times['step'].cumtime / steps * 1e3:.1f} ms a step; guards take {guards / times['step'].cumtime:.2%}")


if __name__ == "__main__":
    typer.run(main)
