"""Draws RSS per round from the series that memory.py writes to stdin: `chart.py memory.svg`."""

import json
import sys
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# Middle tones on no background, so that one file reads on light pages and on dark ones.
INK = "#7a828c"
COLOURS = {
    "nnscript": "#1a9c5b",
    "PyTorch": "#9a6ae0",
    "Keras on JAX": "#e0544b",
    "Keras on TensorFlow": "#bf7d0a",
}


def spread(heights: list[float], gap: float) -> list[float]:
    """Moves rising heights apart, each as little as it can, until no two are closer than `gap`."""
    placed = list(heights)
    for _ in range(100):
        for upper in range(1, len(placed)):
            overlap = max(0, gap - (placed[upper] - placed[upper - 1]))
            placed[upper - 1] -= overlap / 2
            placed[upper] += overlap / 2
    return placed


def draw(series: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(8.6, 4.4))
    axes = figure.add_axes((0.07, 0.115, 0.5, 0.715))
    series = sorted(series, key=lambda line: line["rss_mb"][-1])
    rounds = range(1, len(series[0]["rss_mb"]) + 1)
    top = 1.05 * max(max(line["rss_mb"]) for line in series)

    def note(across: float, height: float, text: str, **style: object) -> None:
        axes.text(across, height, text, transform=axes.get_yaxis_transform(), va="center", **style)

    gap = top / 16
    heights = spread([line["rss_mb"][-1] for line in series], gap)
    for line, height in zip(series, heights, strict=True):
        colour, ours = COLOURS[line["family"]], line["family"] == "nnscript"
        dashes = (0, (3, 2)) if line["cleanup"] else "-"
        axes.plot(rounds, line["rss_mb"], color=colour, linewidth=3 if ours else 1.8, linestyle=dashes)
        axes.plot(rounds[-1], line["rss_mb"][-1], "o", color=colour, markersize=5, clip_on=False)
        style = {"color": colour, "weight": "bold" if ours else "normal"}
        note(1.025, height, line["label"], **style)
        note(1.7, height, f"{line['rss_mb'][-1]:,.0f}", ha="right", **style)
        note(1.84, height, f"{line['peak_rss_mb']:,.0f}", ha="right", **style)
    note(1.7, heights[-1] + 1.2 * gap, "last", ha="right", color=INK)
    note(1.84, heights[-1] + 1.2 * gap, "peak", ha="right", color=INK)

    axes.set(xlim=(1, rounds[-1]), ylim=(0, top), xticks=rounds)
    axes.set_xlabel("Round", color=INK)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(colors=INK, length=0, pad=6)
    axes.grid(axis="y", color=INK, alpha=0.25, linewidth=0.7)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.spines["bottom"].set_color(INK)
    figure.text(0.01, 0.945, "Resident memory after each round (MiB)", color=INK, size=13, weight="bold")
    method = "A round builds a 22-million-weight autoencoder, trains it for an epoch and drops it."
    figure.text(0.01, 0.89, method, color=INK)
    return figure


def main() -> None:
    # With a fixed salt and no date, the same figures give the same file.
    matplotlib.rcParams.update({"font.size": 10, "svg.hashsalt": "nnscript"})
    draw(json.load(sys.stdin)).savefig(sys.argv[1], transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
