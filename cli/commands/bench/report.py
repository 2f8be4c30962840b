"""Shows a benchmark's results as tables and as a plot."""

from itertools import groupby
from pathlib import Path
from typing import Any

from longdraft.cli.terminal.tables import captioned_table, paragraph
from longdraft.runtime.bench.figures import shown
from longdraft.runtime.config.options import AUTO
from longdraft.runtime.wording import counted, mebibytes

_SPEED_CAPTION = "Speed without drafts. The depth is the number of tokens already in the context."
_PEER_CAPTION = " The ratio is longdraft's speed divided by llama.cpp's."
_STEPS_CAPTION = "Time of one forward pass, by batch size. Verifying a draft of 3 tokens takes a batch of 4."
_DRAFTS_CAPTION = (
    "Speed with drafts. The speed-up and the extra prompt time and memory are relative to no drafts (none). "
    "Tokens/pass is how many tokens one forward pass of the model yields."
)


def _speed_row(test: str, row: dict[str, Any]) -> dict[str, Any]:
    peer = {"llama.cpp tokens/s": shown(row["peer"]), "ratio": shown(row["ratio"], 2)} if "peer" in row else {}
    return {"test": test, "tokens/s": shown(row["tokens_per_second"])} | peer


def _step_row(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "batch size": row["rows"],
        "ms": shown(row["milliseconds"]),
        "relative to batch size 1": shown(row["relative"], 2),
    }


def _draft_row(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "prompt": row["prompt"],
        "drafter": row["drafter"],
        "max draft": row["length"],
        "tokens/s": f"{row['tokens_per_second']['median']:.1f}",
        "speed-up": shown(row["speed_up"], 2),
        "tokens/pass": f"{row['accepted_length']:.2f}",
        "prompt time": f"{row['added_prompt_seconds']:+.2f} s",
        "memory": f"+{mebibytes(row['added_bytes'])} MiB",
    }


def _rounds(rounds: int) -> str:
    if rounds == 1:
        return "Each figure comes from 1 round. Raise --rounds to see how much it varies."
    return f"Each figure is the median of {rounds} rounds, with the lowest and the highest in brackets."


def _bandwidth(memory: dict[str, Any]) -> str:
    return paragraph(
        f"Decoding reads {mebibytes(memory['bytes_per_token'])} MiB of weights for each token. "
        f"That uses {memory['share']['median']:.0%} of the measured memory bandwidth, "
        f"which is {memory['bytes_per_second']['median'] / 1e9:.1f} GB/s."
    )


def _conclusion(drafts: list[dict[str, Any]], best: dict[str, Any] | None) -> str:
    if not best:
        return ""
    if all(row["drafter"] == "none" for row in drafts):
        return "Drafting is off with these flags, so no drafter was measured."
    same_text = "Every draft setting produced the same text as decoding without drafts."
    if best["flags"] == "--spec-type none":
        return f"{same_text}\nUse --spec-type none. No drafter was faster than decoding without drafts."
    return f"{same_text}\nUse {best['flags']}. It decoded {best['speed_up']:.2f} times as fast as no drafts."


def as_text(results: dict[str, Any], placement: str) -> str:
    prompt = results["prompt"]
    speeds = [_speed_row(f"prompt processing, {counted(prompt['tokens'], 'token')}", prompt)]
    speeds += [_speed_row(f"decoding at depth {row['depth']:,}", row) for row in results["decode"]]
    sections = [
        f"{results['model']} ran on {placement}.\n{_rounds(results['rounds'])}",
        captioned_table(_SPEED_CAPTION + (_PEER_CAPTION if "peer" in prompt else ""), speeds),
        _bandwidth(results["bandwidth"]),
        captioned_table(_STEPS_CAPTION, list(map(_step_row, results["steps"]))),
        captioned_table(_DRAFTS_CAPTION, list(map(_draft_row, results["drafts"]))),
        _conclusion(results["drafts"], results["recommendation"]),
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
        panels[0].plot(*zip(*points, strict=True), marker="o", label="upper bound: every draft accepted, at no cost")
    for panel in panels:
        panel.set(xlabel="maximum draft length", xticks=range(0, 16, 3))
    panels[0].set(ylabel="tokens per second", ylim=(0, None))
    panels[0].legend()
    figure.suptitle(results["model"], parse_math=False)
    figure.savefig(path)
