"""Draws the charts in the docs."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Kwon et al., SOSP 2023, for OPT-13B.
PAPER = {
    "useful memory": [20.4, 26.8, 38.2, 96.3],
    "saved by sampling": [6.09, 8.53, 9.79],
    "saved by beams": [37.56, 53.13, 55.16],
    "shared prefix": [1.67, 3.58],
}
THEIRS, OURS, OTHER = "#a0a0a0", "#1f6fb2", "#d9822b"


def plot_paper(figures: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    axes = iter(figure.subplots(2, 3).flat)

    def bars(name: str, title: str, values: dict[Any, float], scale: float = 100) -> None:
        panel, places = next(axes), np.arange(len(values))
        ours = [scale * value for value in values.values()]
        for offset, heights, colour, label in (
            (-0.2, PAPER[name], THEIRS, "paper"),
            (0.2, ours, OURS, "here"),
        ):
            panel.bar_label(
                panel.bar(places + offset, heights, 0.4, color=colour, label=label), fmt="%.1f", size=8
            )
        panel.set_xticks(places, list(map(str, values)), size=8 if len(values) > 3 else None)
        _finish(panel, title)

    def lines(title: str, series: dict[str, dict[int, float]], logarithmic: bool = False) -> None:
        panel = next(axes)
        for (label, values), colour in zip(series.items(), (OURS, OTHER), strict=True):
            panel.plot(list(map(str, values)), list(values.values()), "o-", color=colour, label=label)
        panel.set(xlabel="block size", **({"yscale": "log"} if logarithmic else {"ylim": 0}))
        _finish(panel, title)

    useful = {
        name.replace("batchgen", "paged"): each["useful"] for name, each in figures["useful memory"].items()
    }
    bars("useful memory", "Pool that holds tokens (%)", useful)
    bars(
        "saved by sampling",
        "Blocks saved by n samples, Alpaca lengths (%)",
        figures["saved by sampling"]["Alpaca"],
    )
    bars("saved by beams", "Blocks saved by beams (%)", figures["saved by beams"])
    bars("shared prefix", "Speed-up from a shared prefix", figures["shared prefix"], scale=1)
    rows = {
        name: {size: each["rows"] for size, each in sizes.items()}
        for name, sizes in figures["block sizes"].items()
    }
    lines("Rows that run at once", rows)
    ways = {
        way: {size: each[way] for size, each in figures["recovery"].items()} for way in ("swap", "recompute")
    }
    lines("Milliseconds to recover 512 tokens", ways, logarithmic=True)
    figure.savefig(path, dpi=90)


def plot_cpu(rows: list[dict[str, Any]], path: Path) -> None:
    """Draw the CPU benchmark. A bar is the median of the rounds, and a dot is one round."""
    jobs = list(dict.fromkeys(row["job"] for row in rows))
    figure = Figure(figsize=(4 * len(jobs), 2), layout="constrained")
    for job, panel in zip(jobs, figure.subplots(1, len(jobs), sharey=True, squeeze=False)[0], strict=True):
        for row in (row for row in rows if row["job"] == job):
            name, rates = " ".join(row["engine"].split()[:2]), row["tokens_per_s"]
            panel.barh(name, np.median(rates), color=OURS if name.startswith("batchgen") else THEIRS)
            panel.plot(rates, [name] * len(rates), "k.", markersize=4)
        panel.set(title=job, xlabel="tokens/s")
        panel.spines[["top", "right"]].set_visible(False)
    panel.invert_yaxis()
    figure.savefig(path, dpi=90)


def _finish(panel: Axes, title: str) -> None:
    panel.set_title(title, size=11)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
