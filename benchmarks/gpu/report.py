"""The samples of a run, and the table that compares them."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.gpu.contenders import BEAMSPLIT
from benchmarks.gpu.trial import Workload
from benchmarks.results import BOUNDS

# Workload, then figure, then contender: a value for each repeat.
Samples = dict[str, dict[str, dict[str, list[float]]]]
CPU = "CPU ms a request: "


def compare(values: dict[str, list[float]], peer: str) -> list[float]:
    """Beamsplit's over the peer's, repeat by repeat, so that a slow spell cancels out."""
    pairs = zip(values.get(BEAMSPLIT, ()), values.get(peer, ()), strict=False)
    return [ours / theirs for ours, theirs in pairs if theirs]


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def is_met(ratios: list[float], target: str) -> bool:
    bound, limit = target.split()
    return BOUNDS[bound](statistics.median(ratios), float(limit))


def format_ratio(ratios: list[float], target: str) -> str:
    """The median and its range. A miss is never rounded onto its target."""
    middle = statistics.median(ratios)
    text = f"{round(middle, 2) or middle:.3g}"
    if target and is_met([float(text)], target) != is_met(ratios, target):
        text = f"{middle:.4g}"
    return f"{text} ({min(ratios):.2g} to {max(ratios):.2g})" if len(ratios) > 1 else text


def format_table(samples: Samples, workloads: Sequence[Workload], names: Sequence[str]) -> str:
    headings = ["Workload", "Figure", *names, "Ratio (range)", "Target"]
    rows = [headings, ["---"] * len(headings)]
    for workload in workloads:
        rows += _list_rows(workload, samples.get(workload.name, {}), names)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _list_rows(
    workload: Workload, figures: dict[str, dict[str, list[float]]], names: Sequence[str]
) -> Iterator[list[str]]:
    for figure, values in figures.items():
        if figure.startswith(CPU):
            continue
        medians = [
            format_number(statistics.median(values[n])) if n in values else "" for n in names
        ]
        ratio, target = "", workload.targets.get(figure, "")
        if ratios := compare(values, workload.peer):
            ratio = f"{format_ratio(ratios, target)} of {workload.peer}"
            if target:
                target += ", met" if is_met(ratios, target) else ", MISSED"
        yield [workload.name, figure, *medians, ratio, target]
