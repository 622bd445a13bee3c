"""Plots the recording of the `plot` measure: `draw.py RECORDING.json OUTPUT.svg`."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot  # type: ignore

PANELS = {
    "Waiting jobs": {"backlog": "waiting"},
    "Workers": {"workers": "in the pool", "busy": "running a job"},
    "Host CPU, cores": {"cpu": "in use"},
}


def draw_plot(recording_path: Path, output_path: Path) -> None:
    run = json.loads(recording_path.read_text())
    seconds = [point["seconds"] for point in run["points"]]
    # Text elements and deterministic ids keep the SVG and its diffs small.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shiftboss"})
    figure, panels = pyplot.subplots(len(PANELS), sharex=True, figsize=(9, 6), layout="constrained")
    for panel, (title, series) in zip(panels, PANELS.items()):
        for key, label in series.items():
            panel.plot(seconds, [point[key] for point in run["points"]], label=label)
        for phase_start in run["phases"].values():
            panel.axvline(phase_start, color="grey", linestyle=":")
        panel.set(ylabel=title, ylim=(0, None), xlim=(0, seconds[-1]))
        panel.spines[["top", "right"]].set_visible(False)
        if len(series) > 1:
            panel.legend(frameon=False)
    for label, phase_start in run["phases"].items():
        panels[0].text(phase_start, 1.04, label, transform=panels[0].get_xaxis_transform())
    panels[-1].set_xlabel("Seconds")
    figure.savefig(output_path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw_plot(Path(sys.argv[1]), Path(sys.argv[2]))
