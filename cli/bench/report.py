"""Shows a benchmark's results as tables and as a plot."""

from itertools import groupby
from pathlib import Path
from typing import Any

from cli.bench.figures import shown
from cli.plan_report import mebibytes
from cli.tables import table
from runtime.preparing.options import AUTO


def _speed_row(work: str, row: dict[str, Any]) -> dict[str, Any]:
    peer = {"llama.cpp": shown(row["peer"]), "ratio": shown(row["ratio"], 2)} if "peer" in row else {}
    return {"work": work, "tokens/s": shown(row["tokens_per_second"])} | peer


def _draft_row(row: dict[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in ("prompt", "drafter", "length")} | {
        "tokens/s": f"{row['tokens_per_second']['median']:.1f}",
        "speed-up": shown(row["speed_up"], 2),
        "tokens a step": f"{row['accepted_length']:.2f}",
        "prompt time": f"{row['added_prompt_seconds']:+.2f} s",
        "memory": f"+{mebibytes(row['added_bytes'])} MiB",
    }


def as_text(results: dict[str, Any]) -> str:
    speeds = [_speed_row(f"reading {results['prompt']['tokens']} tokens", results["prompt"])]
    speeds += [_speed_row(f"decoding at depth {row['depth']:,}", row) for row in results["decode"]]
    steps = [
        {"rows in a step": row["rows"], "ms": shown(row["milliseconds"]), "of one row": shown(row["relative"], 2)}
        for row in results["steps"]
    ]
    memory, best = results["bandwidth"], results["recommendation"]
    sections = [
        f"{results['model']} on {results['placement']}: medians of {results['rounds']} rounds, with their range",
        table(speeds),
        f"Decoding reads {mebibytes(memory['bytes_per_token'])} MiB a token: {memory['share']['median']:.0%} of the "
        f"{memory['bytes_per_second']['median'] / 1e9:.1f} GB/s that a loop of plain reads reaches.",
        table(steps),
        table(list(map(_draft_row, results["drafts"]))),
        best and f"Use {best['flags']}. Over these prompts it gives {best['speed_up']:.2f} times the plain speed.",
    ]
    return "\n\n".join(filter(None, sections))


def plot(results: dict[str, Any], path: Path) -> None:
    """Speed against draft length. With no drafts to show, it is the speed if every guess were right and free."""
    from matplotlib.figure import Figure

    prompts = {name: list(rows) for name, rows in groupby(results["drafts"], lambda row: row["prompt"])}
    figure = Figure((3.4 * max(len(prompts), 1.6), 3.4), layout="constrained")
    panels = figure.subplots(1, max(len(prompts), 1), sharey=True, squeeze=False)[0]
    for panel, (name, (plain, *rows)) in zip(panels, prompts.items(), strict=False):
        for drafter, own in groupby(rows, lambda row: row["drafter"]):
            points = [(0, plain["tokens_per_second"]), *((row["length"], row["tokens_per_second"]) for row in own)]
            if drafter == AUTO:
                panel.axhline(points[1][1]["median"], color="black", linestyle="--", label=drafter)
                continue
            lengths, (medians, lows, highs) = [n for n, _ in points], zip(*(x.values() for _, x in points), strict=True)
            panel.plot(lengths, medians, marker="o", label=drafter)
            panel.fill_between(lengths, lows, highs, alpha=0.15)
        panel.set_title(name)
    if not prompts:
        points = [(row["rows"] - 1, 1e3 * row["rows"] / row["milliseconds"]["median"]) for row in results["steps"]]
        panels[0].plot(*zip(*points, strict=True), marker="o", label="if every guess were right and free")
    for panel in panels:
        panel.set(xlabel="longest draft", xticks=range(0, 16, 3))
    panels[0].set(ylabel="tokens per second", ylim=(0, None))
    panels[0].legend()
    figure.suptitle(results["model"], parse_math=False)
    figure.savefig(path)
