"""Plot throughput, latency and memory against the number of targets."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

PANELS = {"fps": "Frames per second", "p99_ms": "p99 latency, ms", "memory_mb": "Memory, MB"}
LINE_STYLES = ["-", "--", ":", "-."]


def save_plot(rows: list[dict[str, Any]], model: str, path: Path) -> None:
    """Plot one row of panels per path, with colors by frame size and styles by stream count."""
    paths, sizes, streams, targets = (
        list(dict.fromkeys(row[key] for row in rows))
        for key in ("path", "size", "streams", "targets")
    )
    figure = Figure(figsize=(13, 3.8 * len(paths)), layout="constrained")
    figure.suptitle(
        f"{model} on {rows[0]['device']}, {rows[0]['footage']} footage", parse_math=False
    )
    for name, panels in zip(paths, figure.subplots(len(paths), 3, squeeze=False), strict=True):
        lines = defaultdict(list)
        for row in sorted(rows, key=lambda row: row["targets"]):
            if row["path"] == name:
                lines[row["size"], row["streams"]].append(row)
        for panel, (key, title) in zip(panels, PANELS.items(), strict=True):
            for (size, count), line in lines.items():
                panel.plot(
                    [row["targets"] for row in line],
                    [row[key] for row in line],
                    marker="o",
                    color=colormaps["tab10"](sizes.index(size) % 10),
                    linestyle=LINE_STYLES[streams.index(count) % len(LINE_STYLES)],
                    label=f"{count} x {size}",
                )
            panel.set(title=f"{name}: {title}", xlabel="Targets per stream", xscale="log")
            panel.set_xticks(targets, labels=map(str, targets))
            panel.set_xticks([], minor=True)
            if key == "memory_mb":
                panel.set_ylim(0, 1.1 * panel.get_ylim()[1])
            else:
                panel.set_yscale("log")
                panel.yaxis.set_major_formatter("{x:g}")
                panel.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.4)))
            panel.grid(alpha=0.3)
        panels[0].legend(title="Streams", fontsize="small")
    figure.savefig(path, dpi=110)
