"""The whole check of a CUDA card, in parts. `.ci/gpu` runs it.

The most telling part comes first. A part that fails, or that runs out of time, does not stop the rest. Each part is
stopped after 9.5 minutes. A run of all the parts also ends within 25 minutes, and names those that it did not reach.
"""

import argparse
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.paths import ROOT

PART_SECONDS = 570
DEFAULT_RUN_SECONDS = 24 * 60
_SHORTEST_TRY = 20  # seconds. A part is not started with less.


@dataclass(frozen=True)
class Part:
    purpose: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    needs_card: bool = True


def gpu_tests(*names, workers=12):
    """Compiling kernels takes most of the time, so several processes share the card."""
    files = [str(next(ROOT.glob(f"tests/**/test_{name}.py")).relative_to(ROOT)) for name in names]
    options = ["-o", "addopts=", "-m", "gpu and not slow and not hub", "-v", "--tb=short", "--durations=5"]
    workers = min(workers, len(os.sched_getaffinity(0)))
    return [sys.executable, "-m", "pytest", *options, "--dist", "worksteal", "-n", str(workers), *files]


def bench(model, layers):
    """With all its layers. Otherwise `bench` would cut the model down to fit a small host."""
    flags = "--synthetic", model, "--layers", str(layers), "--backend", "cuda", "--json"
    return [sys.executable, "-m", "longdraft", "bench", *flags]


def sanitized(tool, *names, only):
    """Without torch's cache, each tensor is an allocation of its own, so that an access just past it is seen."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *gpu_tests(*names, workers=0), "-k", only]
    return Part(f"compute-sanitizer's {tool}", command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


_OP_FILES = "weights", "experts", "attention", "sampler"
_SOME_OPS = "Q4_K or MXFP4 or grouped or more_parts or across_a_cut or large_vocabulary"

PARTS = {
    "first": Part(
        "the kernels of the common models against the reference, across widths, and in graphs",
        gpu_tests("attention", "experts", "qwen", "cuda_graphs"),
    ),
    "card-check": Part(
        "the check that a card must pass at its first start, and its time",
        [sys.executable, "-m", "benchmarks.speed.card_check"],
    ),
    "real-size": Part(
        "real sizes: 1,000 replays of products with equal bits, and layers against the reference and across widths",
        gpu_tests("real_sizes", workers=4),
    ),
    "bench-dense": Part("the speed of Llama-2-7B Q4_0", bench("llama-2-7b", 32)),
    "promise": Part(
        "the promise across widths, graphs, splits and drafters, and for every family",
        gpu_tests("promise", "op_promise", "split", "recurrent", "rules", "constraint"),
    ),
    "threads": Part(
        "the CPU's speed with 1, 2, 4 and more threads, up to this machine's cores",
        [sys.executable, "-m", "benchmarks.speed.threads"],
        needs_card=False,
    ),
    "bench-experts": Part("the speed of Qwen3.6-35B-A3B Q4_K_M", bench("qwen3.6-35b-a3b", 40)),
    "offload": Part(
        "equal bits of experts on the card, on the CPU, streamed and cached",
        gpu_tests("portable_experts", "expert_offload"),
    ),
    "bench-offload": Part(
        "the speed of Qwen3.6-35B-A3B with its experts in RAM, against the upload rate and without the cache",
        [sys.executable, "-m", "benchmarks.speed.expert_offload"],
    ),
    "runs": Part(
        "whole commands: a drafted run, -dev CUDA0,CUDA0, resume, doctor --report, and the DeepSeek soak",
        gpu_tests("whole_runs", "reference_line", "triton_versions", "doctor_report"),
    ),
    "ops": Part(
        "each weight type and the sampler against the reference, loading, and the guards",
        gpu_tests("weights", "sampler", "cuda_loading", "guards"),
    ),
    "sequences": Part(
        "the promise across requests: random arrivals, cancels, forks, pre-emptions and drafts",
        gpu_tests("many_sequences"),
    ),
    "models": Part(
        "each architecture and draft head against its oracle",
        gpu_tests("answers", "deepseek", "mtp", "block_drafters", "families", "eagle3", "block_drafter_families"),
    ),
    "published": Part(
        "the low-bit weight types and the newer drafters against llama.cpp's answers",
        gpu_tests("llama_cpp_answers", "lattice_drafters", "shortlist"),
    ),
    "cache-and-fp8": Part(
        "each cache type and its promise, and FP8 weights", gpu_tests("cache_types", "integer_attention", "fp8")
    ),
    "checks": Part(
        "the kernel checks of doctor and of every family, and the tuner's settings",
        gpu_tests("doctor", "card_check", "cuda_tuning"),
    ),
    "memcheck": sanitized("memcheck", *_OP_FILES, only=_SOME_OPS),
    "racecheck": sanitized("racecheck", *_OP_FILES, only="Q4_K or more_parts"),
}


def run_part(part, log_path, seconds):
    """Return the part's outcome and its time, with its test counts or its figures."""
    if not shutil.which(part.command[0]):
        return {"outcome": "not run", "reason": f"{part.command[0]} is not installed"}
    started = time.monotonic()
    with log_path.open("w") as log:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | part.environment
        process = subprocess.Popen(part.command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            outcome = "passed" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    result = {"outcome": outcome, "seconds": round(time.monotonic() - started)}
    result |= read_log(log_path.read_text(errors="replace"))
    if outcome == "passed" and "tests" in result and not result["tests"].get("passed"):
        result |= {"outcome": "failed", "reason": "every test was skipped"}
    return result


def read_log(text):
    """A part that was stopped has no closing line, so its tests are counted one by one."""
    result = {}
    if verdicts := re.findall(r"(?m)^\[gw\d+\].*? (PASSED|FAILED|SKIPPED) ", text):
        result["tests"] = dict(Counter(map(str.lower, verdicts)))
    for line in text.splitlines():
        if line.startswith('{"model"'):
            result["figures"] = json.loads(line)
        elif line.startswith('{"'):
            result.setdefault("rows", []).append(json.loads(line))
        elif re.search(r"\d+ (passed|failed|skipped|errors?)\b.* in [\d.]+s", line):
            result["tests"] = {word: int(count) for count, word in re.findall(r"(\d+) ([a-z]+)", line)}
    return result


def run_parts(parts, folder, machine, total_seconds=math.inf):
    """Keep `report.json` up to date as the parts start and end. Return whether none of them failed."""
    folder.mkdir(parents=True, exist_ok=True)
    path, deadline = folder / "report.json", time.monotonic() + total_seconds
    report = json.loads(path.read_text()) if path.exists() else {}

    def record(name, result):
        report[name] = result | {"machine": machine}
        (partial := path.with_suffix(".partial")).write_text(json.dumps(report, indent=1) + "\n")
        partial.replace(path)

    for name, part in parts.items():
        left = deadline - time.monotonic()
        if left < _SHORTEST_TRY:
            record(name, {"outcome": "not reached", "reason": f"run it alone with `.ci/gpu {name}`"})
            continue
        print(f"{name}: {part.purpose}", flush=True)
        record(name, {"outcome": "unfinished"})
        log = folder / f"{name}.log"
        record(name, result := run_part(part, log, min(PART_SECONDS, left)))
        if result["outcome"] in ("failed", "timed out"):
            print(*log.read_text(errors="replace").splitlines()[-30:], sep="\n")
        print(f"{name}: {summary(result)}\n", flush=True)
    print(*(f"{name}: {summary(report[name])}" for name in parts), f"The figures are in {path}.", sep="\n")
    return all(report[name]["outcome"] in ("passed", "not run") for name in parts)


def summary(result):
    facts = [result["outcome"], *(f"{count} {word}" for word, count in result.get("tests", {}).items())]
    if figures := result.get("figures"):
        facts.append(f"{figures['decode'][0]['tokens_per_second']['median']:.1f} tokens/s decoding")
        facts.append(f"{figures['prompt']['tokens_per_second']['median']:.0f} tokens/s on a prompt")
        facts.append(f"8 rows cost {figures['steps'][7]['relative']['median']:.2f} steps of one")
    facts += map(json.dumps, result.get("rows", []))
    if "seconds" in result:
        facts.append(f"{result['seconds']} s")
    return ", ".join([*facts, *([result["reason"]] if "reason" in result else [])])


def describe_machine(needs_card):
    import torch
    import triton

    machine = {"torch": torch.__version__, "triton": triton.__version__, "cpus": len(os.sched_getaffinity(0))}
    if torch.cuda.is_available():
        return {"card": torch.cuda.get_device_name()} | machine
    if needs_card:
        sys.exit("torch finds no CUDA card here. Without one, `pytest -m gpu` runs the tests in the PTX executor.")
    return machine


def main():
    listing = "\n".join(f"  {name:14} {part.purpose}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        ".ci/gpu", description=__doc__, epilog=f"parts:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all of them")
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for report.json and the logs")
    flags = parser.parse_args()
    if unknown := [name for name in flags.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}")
    parts = {name: PARTS[name] for name in flags.parts or PARTS}
    machine = describe_machine(any(part.needs_card for part in parts.values()))
    sys.exit(0 if run_parts(parts, flags.out, machine, math.inf if flags.parts else DEFAULT_RUN_SECONDS) else 1)


if __name__ == "__main__":
    main()
