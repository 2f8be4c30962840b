"""What a draft head adds to reading a prompt. It is timed within the run, since two runs differ by more than it costs.

python -m benchmarks.speed.draft_head -m MODEL.gguf --spec-type draft-mtp -f PROMPT [any other flag of `longdraft run`]
"""

import cProfile
import pstats
import resource
import sys
from contextlib import suppress
from pathlib import Path

from longdraft.cli import app
from longdraft.cli.terminal.messages import say


def main() -> None:
    sys.argv[1:1] = "run", "-n", "1", "--no-recover", "--no-disk-cache"
    with cProfile.Profile() as profile, suppress(SystemExit):
        app.main()
    entries = pstats.Stats(profile).stats.items()  # type: ignore[attr-defined]
    times = {f"{Path(file).stem}.{name}": cumulative for (file, _, name), (*_, cumulative, _) in entries}
    whole, head = times["scheduler._run_step"], times.get("head_engine.follow", 0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    say(f"the head adds {head / (whole - head):.1%} to a prompt of {whole:.2f} s; the peak is {peak:,.0f} MiB")


if __name__ == "__main__":
    main()
