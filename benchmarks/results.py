"""Repeats, their medians and spreads, and the file that keeps them."""

import json
import operator
import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.load import Json

BOUNDS = {"≥": operator.ge, "≤": operator.le}
HEADINGS = "| Figure | Median | Range | Target | Met |"


@dataclass
class Row:
    """One comparison: what was measured in each repeat, and how that stands against targets."""

    repeats: int
    smoke: bool = False
    """Tiny sizes, to see that everything runs."""
    gpu: str = ""
    """The card's name, if the row used one."""
    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    checks: list[Json] = field(default_factory=list)

    def size(self, full: int, smoke: int) -> int:
        return smoke if self.smoke else full

    def turns(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Who runs in each repeat. A different contender goes first each time."""
        for repeat in range(self.repeats):
            first = repeat % len(names)
            yield [*names[first:], *names[:first]]

    def add(self, name: str, value: float) -> None:
        self.samples[name].append(value)
        print(f"  {name}: {value:.4g}", flush=True)

    def ratio(self, top: str, bottom: str) -> list[float]:
        """Repeat by repeat, so that a slow spell of the machine cancels out."""
        return [a / b for a, b in zip(self.samples[top], self.samples[bottom], strict=True)]

    def check(self, label: str, values: list[float], unit: str, target: str = "") -> None:
        """`target` is a bound, such as "≥ 0.9". A figure that is only reported has none."""
        check = {"label": label, "unit": unit, **_spread(values)}
        if target:
            bound, limit = target.split()
            met = BOUNDS[bound](statistics.median(values), float(limit))
            check |= {"bound": bound, "target": float(limit), "met": met}
        self.checks.append(check)


def merged_into(path: Path, name: str, result: Json) -> Json:
    """Replace one row of the results file, and return them all."""
    results = (json.loads(path.read_text()) if path.exists() else {}) | {name: result}
    text = json.dumps(results, indent=1, ensure_ascii=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(re.sub(r"\{[^{}]*\}", lambda leaf: " ".join(leaf[0].split()), text) + "\n")
    return results


def table(checks: list[Json]) -> str:
    lines = [HEADINGS, "|---|---|---|---|---|"]
    for check in checks:
        spread = f"{check['min']:.3g} to {check['max']:.3g}"
        met = {True: "yes", False: "**no**", None: ""}[check.get("met")]
        lines.append(f"| {check['label']} | {median(check)} | {spread} | {target(check)} | {met} |")
    return "\n".join(lines)


def median(check: Json) -> str:
    """Never rounded onto a target that it missed."""
    short = f"{check['median']:.3g}"
    hides_miss = float(short) == check.get("target") and not check["met"]
    return f"{check['median'] if hides_miss else short}{check['unit']}"


def target(check: Json) -> str:
    return f"{check['bound']} {check['target']:g}{check['unit']}" if "bound" in check else ""


def _spread(values: list[float]) -> Json:
    figures = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: float(f"{value:.4g}") for name, value in figures.items()} | {"n": len(values)}


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    cpu = names[0] if names else platform.machine()
    return f"{psutil.cpu_count()} cores of {cpu}, {psutil.virtual_memory().total / 2**30:.0f} GiB"
