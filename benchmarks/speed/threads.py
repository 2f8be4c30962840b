"""Times the CPU back end with 1, 2, 4 and more threads, up to this machine's cores. Prints a line of JSON for each.

    python -m benchmarks.speed.threads

The model is that of `longdraft doctor --report`.
"""

import json

from longdraft.runtime.doctor.benchmark import temporary_model, time_device
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.planning.machines import this_machine


def thread_counts(cores: int) -> list[int]:
    return [*(1 << power for power in range((cores - 1).bit_length())), cores]


def main() -> None:
    cpu = this_machine("cpu", lambda _: None).cpu
    with temporary_model() as path:
        for threads in thread_counts(default_threads()):
            figures = time_device(path, cpu, threads)
            medians = {
                "prompt_tokens_per_second": figures["prompt"]["tokens_per_second"]["median"],
                "decoded_tokens_per_second": figures["decode"][0]["tokens_per_second"]["median"],
                "share_of_bandwidth": figures["bandwidth"]["share"]["median"],
            }
            print(json.dumps({"threads": threads} | {name: round(x, 2) for name, x in medians.items()}), flush=True)


if __name__ == "__main__":
    main()
