"""Puts a run's samples in the docs: `python -m benchmarks.gpu.publish build/performance.json`."""

import json
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.catalogue import WORKLOADS
from benchmarks.gpu.contenders import BEAMSPLIT, PYTHON, RAY, RUST
from benchmarks.gpu.report import Samples, compare, format_number, format_ratio, is_met
from benchmarks.results import merged_into

DOCS = Path(__file__).parents[2] / "docs"
SERVERS = {BEAMSPLIT: "Beamsplit", RUST: "vLLM, Rust", PYTHON: "vLLM, Python", RAY: "Ray Serve LLM"}


class Line(NamedTuple):
    label: str
    workload: str
    figure: str


class Table(NamedTuple):
    heading: str
    """Of the first column. The table is found on the page by it."""
    servers: tuple[str, ...]
    lines: tuple[Line, ...]


FLEETS = {
    "agents": "40 agents, 2.5 times the cache",
    "agents-reseeded": "Another seed",
    "agents-slow-tools": "Tools of 0.1 to 10 s",
    "agents-leaving": "Sessions that hang up",
    "agents-two-replicas": "80 agents, two replicas, two ingresses",
    "agents-fit": "10 agents, which fit",
}
FLEET_FIGURES = ("turns/s", "cached, %", "mean turn, s", "slowest turn, s")
TABLES = (
    Table(
        "Spare capacity",
        (BEAMSPLIT, RUST),
        (
            Line("Live first token when idle, ms ↓", "live", "idle first token, ms"),
            Line("Beside flex work: median, ms ↓", "live", "first token, ms"),
            Line("Beside flex work: slowest, ms ↓", "live", "slowest first token, ms"),
            Line(
                "Median over twice idle plus 100 ms (target ≤ 1) ↓",
                "live",
                "share of the allowance",
            ),
            Line("Flex alone, tokens/s ↑", "flex", "tokens/s"),
            Line("Batch about 48 documents, lines/s ↑", "batch", "lines/s"),
            Line("Batch with nothing to share, lines/s ↑", "batch-unrelated", "lines/s"),
            Line("Live first token beside a batch, ms ↓", "batch-live", "first token, ms"),
        ),
    ),
    Table(
        "Text",
        tuple(SERVERS),
        (
            Line("256 streams, tokens/s ↑", "streams", "tokens/s"),
            Line("Their median gap, ms ↓", "streams", "median gap, ms"),
            Line("Their p99 gap, ms ↓", "streams", "p99 gap, ms"),
            Line("Their serving CPU, µs a token ↓", "streams", "serving CPU, µs a token"),
            Line("8-token replies, 64 clients, requests/s ↑", "short", "requests/s"),
            Line("One client's first token, ms ↓", "first-token", "first token, ms"),
            Line("First token after 27,000 cached, ms ↓", "long-turn", "first token, ms"),
            Line("64 tool-call streams, tokens/s ↑", "tools", "tokens/s"),
            Line("Start-up, s ↓", "start-up", "time to ready, s"),
        ),
    ),
    Table(
        "Other requests",
        (BEAMSPLIT, PYTHON),
        (
            Line("12 MP photos on LLaVA, requests/s ↑", "llava", "12 MP, requests/s"),
            Line("12 MP photos on Qwen2-VL, requests/s ↑", "qwen2-vl", "12 MP, requests/s"),
            Line("Small image on LLaVA, ms ↓", "llava", "one small image, first token, ms"),
            Line("One-sentence embeddings, requests/s ↑", "embeddings", "one sentence, requests/s"),
            Line("One embedding alone, ms ↓", "embeddings", "one client, ms"),
            Line("Batches of 128, passages/s ↑", "embeddings", "128 passages, passages/s"),
            *(
                Line(f"{name.title()}: {label}", name, figure)
                for name in ("responses", "messages")
                for label, figure in (
                    ("64 streams, tokens/s ↑", "tokens/s at 64 clients"),
                    ("first token, ms ↓", "first token, ms"),
                    ("after 100 turns, ms ↓", "first token after 100 turns, ms"),
                )
            ),
        ),
    ),
    Table(
        "Beamsplit alone",
        (BEAMSPLIT,),
        (
            Line("1-page PDF: first token, ms ↓", "pdfs", "1-page PDF: first token, ms"),
            Line("Its words as text, ms", "pdfs", "1-page text: first token, ms"),
            Line("30-page PDF: first token, ms ↓", "pdfs", "30-page PDF: first token, ms"),
            Line("Its words as text, ms", "pdfs", "30-page text: first token, ms"),
            Line("Resident memory of all processes, MiB ↓", "memory", "resident at the start, MiB"),
            Line(
                "Growth in 5,000 requests, MiB ↓",
                "memory",
                "growth over the first 5,000 requests, MiB",
            ),
            Line("In the next 5,000, MiB ↓", "memory", "growth over the next 5,000, MiB"),
        ),
    ),
)


def fill_tables(page: str, samples: Samples) -> str:
    """Returns the page with each of its tables written from the samples."""
    for rows in (_list_fleets(samples), *(_list_lines(table, samples) for table in TABLES)):
        head, *lines = (f"| {' | '.join(row)} |" for row in rows)
        text = "\n".join([head, "|---" * len(rows[0]) + "|", *lines])
        page, found = re.subn(rf"\| {rows[0][0]} \|.*(\n\|.*)*", text, page)
        if found != 1:
            raise ValueError(f"the page needs one table whose first heading is {rows[0][0]!r}")
    return page


def _list_fleets(samples: Samples) -> list[list[str]]:
    figures = ["Turns/s ↑", "Cached, % ↑", "Mean turn, s ↓", "Slowest turn, s ↓"]
    rows = [["Agents", *figures, "Ratio", "Target"]]
    for name, label in FLEETS.items():
        if measured := samples.get(name):
            pairs = [_list_medians(measured[f], (BEAMSPLIT, RUST)) for f in FLEET_FIGURES]
            rows.append([label, *map(" / ".join, pairs), *_judge(samples, name, "turns/s")])
    return rows


def _list_lines(table: Table, samples: Samples) -> list[list[str]]:
    found = [(line, samples.get(line.workload, {}).get(line.figure, {})) for line in table.lines]
    servers = tuple(s for s in table.servers if any(s in values for _, values in found))
    rows = [[table.heading, *map(SERVERS.get, servers), "Ratio", "Target"]]
    for (label, name, figure), values in found:
        if values:
            rows.append([label, *_list_medians(values, servers), *_judge(samples, name, figure)])
    return rows if len(table.servers) > 1 else [row[:2] for row in rows]


def _list_medians(values: dict[str, list[float]], servers: tuple[str, ...]) -> list[str]:
    return [format_number(statistics.median(values[s])) if s in values else "" for s in servers]


def _judge(samples: Samples, name: str, figure: str) -> list[str]:
    workload = WORKLOADS[name]
    if not (ratios := compare(samples[name][figure], workload.peer)):
        return ["", ""]
    target = workload.targets.get(figure, "")
    verdict = target if not target or is_met(ratios, target) else f"{target}, **missed**"
    return [format_ratio(ratios, target), verdict]


if __name__ == "__main__":
    run = json.loads(Path(sys.argv[1]).read_text())["gpu"]
    merged_into(DOCS / "performance.json", "gpu", run)
    path = DOCS / "performance.md"
    path.write_text(fill_tables(path.read_text(), run["samples"]))
