"""One chart of every figure that has a target."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.load import Json
from benchmarks.results import median, target

COLOURS = {True: "#2b7bba", False: "#d95f02"}


def draw(checks: list[Json], path: Path) -> None:
    """Units differ, so each bar is drawn against its own target. Longer is better."""
    checks = [check for check in checks if "target" in check]
    figure = Figure(figsize=(11, 1.2 + 0.27 * len(checks)), layout="constrained")
    axes = figure.subplots()
    for place, check in enumerate(checks):
        low, middle, high = sorted(_margin(check, key) for key in ("min", "median", "max"))
        spread = [[middle - low], [high - middle]]
        axes.barh(place, middle, 0.66, color=COLOURS[check["met"]], xerr=spread, ecolor="#222")
        note = f"{median(check)}  ({target(check)})"
        axes.annotate(note, (1.01, place), xycoords=("axes fraction", "data"), va="center")
    axes.axvline(1, color="#222", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(checks)), [check["label"] for check in checks])
    axes.set(xlim=(0, 2.5), ylim=(len(checks) - 0.4, -0.6))
    axes.set_xlabel("Margin over the target: 1 meets it, longer is better")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Beamsplit against its targets: medians and ranges; orange is a miss")
    figure.savefig(path, dpi=100)


def _margin(check: Json, key: str) -> float:
    return check[key] / check["target"] if check["bound"] == "≥" else check["target"] / check[key]
