"""The whole check of a CUDA card, in parts. `.ci/gpu` runs it.

The most telling part comes first. A part that fails, or that runs out of time, does not stop the rest.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

PART_SECONDS = 570


@dataclass(frozen=True)
class Part:
    purpose: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def gpu_tests(*names, workers=8):
    """Compiling kernels takes most of the time, so several processes share the card."""
    files = [f"tests/test_{name}.py" for name in names]
    options = ["-o", "addopts=", "-m", "gpu and not slow", "-q", "--tb=short", "--durations=5"]
    return [sys.executable, "-m", "pytest", *options, "-n", str(min(workers, os.cpu_count() or 1)), *files]


def bench(model, layers):
    """With all its layers. Otherwise `bench` would cut the model down to fit a small host."""
    return [
        sys.executable,
        "-m",
        "cli",
        "bench",
        "--synthetic",
        model,
        "--layers",
        str(layers),
        "--backend",
        "cuda",
        "--json",
    ]


def sanitized(tool, *names, only):
    """Without torch's cache, each tensor is an allocation of its own, so that an access just past it is seen."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *gpu_tests(*names, workers=0), "-k", only]
    return Part(f"compute-sanitizer's {tool}", command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


_OP_FILES = "weights", "experts", "attention", "sampler"
_SOME_OPS = "Q4_K or MXFP4 or grouped or more_parts or across_a_cut or large_vocabulary"

PARTS = {
    "real-size": Part(
        "real sizes: 1,000 replays of products with equal bits, and layers against the reference and across widths",
        gpu_tests("real_sizes", workers=4),
    ),
    "ops": Part("each op and weight type against the reference", gpu_tests(*_OP_FILES, "cuda_loading", "guards")),
    "promise": Part(
        "the promise across widths, graphs, splits and drafters",
        gpu_tests("promise", "split", "recurrent", "rules", "constraint"),
    ),
    "sequences": Part(
        "the promise across requests: random arrivals, cancels, forks, pre-emptions and drafts",
        gpu_tests("many_sequences"),
    ),
    "bench-dense": Part("the speed of Llama-2-7B Q4_0", bench("llama-2-7b", 32)),
    "bench-experts": Part("the speed of Qwen3.6-35B-A3B Q4_K_M", bench("qwen3.6-35b-a3b", 40)),
    "runs": Part(
        "whole commands: a drafted run, -dev CUDA0,CUDA0, a head after allocator churn, and the DeepSeek soak",
        gpu_tests("whole_runs", "reference_line"),
    ),
    "models": Part(
        "each architecture and draft head against its oracle, and doctor's kernel checks",
        gpu_tests("answers", "qwen", "deepseek", "mtp", "block_drafters", "doctor"),
    ),
    "families": Part(
        "the other families against the reference, and their promise",
        gpu_tests("families", "eagle3", "block_drafter_families"),
    ),
    "cache-and-fp8": Part("each cache type and its promise, and FP8 weights", gpu_tests("cache_types", "fp8")),
    "memcheck": sanitized("memcheck", *_OP_FILES, only=_SOME_OPS),
    "racecheck": sanitized("racecheck", *_OP_FILES, only="Q4_K or more_parts"),
}


def run_part(part, log_path):
    """Return the part's outcome and its time, with its test counts or its figures."""
    if not shutil.which(part.command[0]):
        return {"outcome": "not run", "reason": f"{part.command[0]} is not installed"}
    started = time.monotonic()
    with log_path.open("w") as log:
        environment = os.environ | part.environment
        process = subprocess.Popen(part.command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            outcome = "passed" if process.wait(PART_SECONDS) == 0 else "failed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    result = {"outcome": outcome, "seconds": round(time.monotonic() - started)}
    for line in log_path.read_text(errors="replace").splitlines():
        if line.startswith('{"model"'):
            result["figures"] = json.loads(line)
        elif re.search(r"\d+ (passed|failed|skipped|errors?)\b.* in [\d.]+s", line):
            result["tests"] = {word: int(count) for count, word in re.findall(r"(\d+) ([a-z]+)", line)}
    if outcome == "passed" and "tests" in result and not result["tests"].get("passed"):
        result |= {"outcome": "failed", "reason": "every test was skipped"}
    return result


def run_parts(parts, folder, machine):
    """Add each part's result to `report.json` as soon as it ends. Return whether none of these parts failed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "report.json"
    report = json.loads(path.read_text()) if path.exists() else {}
    for name, part in parts.items():
        print(f"{name}: {part.purpose}", flush=True)
        log = folder / f"{name}.log"
        report[name] = result = run_part(part, log) | {"machine": machine}
        path.write_text(json.dumps(report, indent=1) + "\n")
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
    if "seconds" in result:
        facts.append(f"{result['seconds']} s")
    return ", ".join([*facts, *([result["reason"]] if "reason" in result else [])])


def describe_machine():
    import torch
    import triton

    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA card here, so there is nothing to check.")
    return {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}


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
    sys.exit(0 if run_parts({name: PARTS[name] for name in flags.parts or PARTS}, flags.out, describe_machine()) else 1)


if __name__ == "__main__":
    main()
